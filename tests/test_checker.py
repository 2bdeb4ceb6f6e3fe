"""``protect``, ``step`` and ``inject``, as a user meets them."""

import pickle
import subprocess
import sys

import pytest
import torch
from torch import nn

import corechecker
from corechecker import CheckError, CorruptionError
from corechecker.checker import history, listen
from corechecker.devices.simulated import device as simulated
from corechecker.faults import Fault, inject
from corechecker.options import Options
from corechecker.reporting.listeners import LISTENING_TO_ALL
from corechecker.runtime.history import History
from tests.models import backward, same_weights, tiny, train
from tests.support import FAULT, one_gemm, registrations


@pytest.fixture
def model():
    return tiny()


def test_import_patches_nothing_and_loads_only_torch():
    script = (
        "import sys, torch; before = torch._C._dispatch_dump('aten::mm');"
        "import corechecker, corechecker.faults;"
        "assert torch._C._dispatch_dump('aten::mm') == before;"
        "assert not {'transformers', 'triton', 'typer', 'rich'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_raise_stops_the_first_faulty_step_and_says_where(model):
    checker = corechecker.protect(model)
    train(model, checker, steps=1)
    with inject(FAULT), pytest.raises(CorruptionError, match="SM 17 is convicted") as caught:
        train(model, checker)
    findings = caught.value.findings
    assert (
        findings == checker.report().findings == pickle.loads(pickle.dumps(caught.value)).findings
    )
    assert {(f.step, f.rank, f.device, f.sm) for f in findings} == {(1, 0, "simulated-0", 17)}
    assert checker.report().faulty_sms == {"simulated-0": [17]}


def test_continue_warns_and_quarantines(model):
    checker = corechecker.protect(model, on_fault="continue")
    with inject(FAULT), pytest.warns(RuntimeWarning, match="SM 17") as caught:
        train(model, checker)
    assert [warning.filename for warning in caught] == [train.__code__.co_filename]
    assert {finding.step for finding in checker.report().findings} == {0}


def test_continue_raises_for_what_is_unresolved():
    checker = corechecker.protect(nn.Identity(), on_fault="continue")
    everywhere = [Fault(sm=sm, bit=30) for sm in range(132)]
    with inject(*everywhere), pytest.raises(CorruptionError, match="NOT repaired"), checker.step():
        one_gemm()
    findings = checker.report().findings
    assert {f.outcome for f in findings if f.check != "scan"} == {"unresolved"}
    assert {f.sm for f in findings} == {None}
    assert checker.report().faulty_sms == {}


def test_what_is_unexplained_names_no_sm_and_does_not_stop_continue(monkeypatch):
    a, checksum = torch.randn(64, 64), simulated._Stages.checksum
    monkeypatch.setattr(simulated._Stages, "checksum", lambda *args: checksum(*args) or a.neg_())
    checker = corechecker.protect(nn.Identity(), on_fault="continue")
    with pytest.warns(RuntimeWarning, match="names no SM"), checker.step():
        a @ torch.randn(64, 64)
    assert {(f.outcome, f.sm) for f in checker.report().findings} == {("unexplained", None)}


def test_one_lost_vote_is_a_finding_but_no_conviction():
    checker = corechecker.protect(nn.Identity())
    with inject(FAULT), pytest.raises(CorruptionError, match="SM 17 lost a vote"), checker.step():
        one_gemm()
    assert {(f.sm, f.shape) for f in checker.report().findings} == {(17, (1, 1056, 64, 64))}
    assert checker.report().faulty_sms == {}


def test_every_checks_whole_steps_and_then_all_after_a_finding(model):
    checker, before, checked = (
        corechecker.protect(model, every=3, on_fault="continue"),
        registrations(),
        [],
    )
    for step in range(9):
        with inject(FAULT) if step == 6 else torch.enable_grad(), checker.step():
            checked += [step] * (registrations() != before)
            backward(model)
    assert checked == [0, 3, 6, 7, 8]
    assert (checker.report().steps, checker.report().steps_checked) == (9, 5)


def test_a_fault_hits_unchecked_steps_and_repeats_exactly():
    def faulty():
        with inject(FAULT):
            return train(tiny())

    with inject():
        healthy = train(tiny())
    assert same_weights(faulty(), faulty())
    assert not same_weights(faulty(), healthy)


def test_inject_and_protect_close_in_either_order(model):
    before = registrations()
    injection = inject(FAULT)
    injection.__enter__()
    checker = corechecker.protect(model, on_fault="continue")
    with checker.step():
        backward(model)
        injection.__exit__(None, None, None)
    checker.close()
    assert checker.report().faulty_sms
    assert registrations() == before


def test_a_fault_for_another_rank_does_nothing(model):
    with corechecker.protect(model) as checker, inject(Fault(sm=17, rank=1)):
        train(model, checker)
    assert checker.report().findings == []


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_exception_leaves_torch_as_it_was_and_loses_no_finding(model, error):
    before, checker = registrations(), corechecker.protect(model)

    def dying_step():
        with inject(FAULT), checker.step():
            backward(model)
            raise error

    with pytest.raises(error), pytest.warns(RuntimeWarning, match="SM 17"):
        dying_step()
    assert registrations() == before
    train(model, checker, steps=1)
    assert {finding.step for finding in checker.report().findings} == {0}
    assert checker.report().steps_checked == 1


def test_checking_draws_no_random_numbers(model):
    state = torch.get_rng_state()
    with corechecker.protect(model, on_fault="continue") as checker, inject(FAULT):
        train(model, checker)
    assert torch.equal(torch.get_rng_state(), state)


def test_coarse_cpu_matmuls_do_not_reach_the_simulation():
    a, b = torch.randn(256, 256), torch.randn(256, 256)
    exact = a @ b
    torch.set_float32_matmul_precision("medium")
    try:
        with corechecker.protect(nn.Identity()) as checker, checker.step():
            assert torch.equal(a @ b, exact)
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_a_step_that_checked_nothing_is_an_error():
    checker = corechecker.protect(nn.Identity(), on_fault="continue")
    with pytest.raises(CheckError, match=r"no GEMM was checked.*mm \(1\).*vendor"), checker.step():
        torch.ones(4, 4).double() @ torch.ones(4, 4).double()
    assert checker.report().steps_checked == 0


def test_a_suspect_without_witnesses_is_could_not_check(monkeypatch):
    monkeypatch.setattr(simulated.SimulatedDevice, "_witnesses", lambda _, each: [[]] * len(each))
    checker = corechecker.protect(nn.Identity())
    with pytest.raises(CheckError, match="too few SMs"), checker.step():
        torch.full((4, 4), torch.nan) @ torch.ones(4, 4)
    assert checker.report().findings == []


def test_an_overflowing_ledger_stops_even_continue(model, monkeypatch):
    monkeypatch.setattr(simulated.SimulatedDevice.__init__, "__defaults__", (0, 2))
    checker = corechecker.protect(model, on_fault="continue")
    with inject(FAULT), pytest.raises(CorruptionError, match="did not fit"):
        train(model, checker)


def test_on_finding_hears_each_finding_before_the_error_and_cannot_lose_it(model, caplog):
    heard = []

    def page(finding):
        heard.append((finding, checker.report().findings_total))
        raise ConnectionError

    checker = corechecker.protect(model, on_finding=page)
    with inject(FAULT), pytest.raises(CorruptionError) as caught:
        train(model, checker)
    findings = caught.value.findings
    assert heard == [(finding, len(findings)) for finding in findings]
    assert caplog.text.count("on_finding raised") == 1


class Recorder:
    def __init__(self, fails=False):
        self.verdicts, self.fails = [], fails

    def step_ended(self, verdict):
        self.verdicts.append(verdict)
        assert not self.fails

    def closed(self, report):
        assert not self.fails


def test_the_history_says_which_steps_are_in_doubt_whatever_a_listener_does(caplog):
    broken, recorder = Recorder(fails=True), Recorder()
    listen(recorder)
    with corechecker.Checker(nn.Identity(), Options(every=3), first_step=2) as checker:
        checker._listeners.add(broken)
        for _ in range(4):
            with checker.step():
                one_gemm()
        with inject(FAULT), pytest.raises(CorruptionError, match="steps 4 to 6"), checker.step():
            one_gemm()
    LISTENING_TO_ALL.remove(recorder)  # the logged traceback keeps it alive for later tests
    assert [(v.step, v.checked, v.report.last_clean_step) for v in recorder.verdicts] == [
        (2, True, 2),
        (3, True, 3),
        (4, False, 3),
        (5, False, 3),
        (6, True, 3),
    ]
    assert history(checker) == History(
        first_step=2,
        steps=5,
        steps_checked=3,
        steps_at_last_check=5,
        last_clean_step=3,
        settled_step=3,
    )
    assert "Recorder failed" in caplog.text


def test_other_misuse_says_what_to_do():
    with pytest.raises(TypeError, match=r"nn\.Module"):
        corechecker.protect("model")
    with pytest.raises(TypeError, match=r"inject\(\*faults\)"):
        inject([FAULT])
    with pytest.raises(ValueError, match="from 0 to 131"), inject(Fault(sm=132)):
        one_gemm()
    checker = corechecker.protect(nn.Identity())
    with pytest.raises(CheckError, match="close"):
        corechecker.protect(nn.Identity())
    with pytest.raises(CheckError, match="already open"), checker.step(), checker.step():
        pass
    before = registrations()
    with pytest.raises(CheckError, match="closed inside"), checker.step():  # noqa: PT012
        one_gemm()
        checker.close()
        assert registrations() == before
    with pytest.raises(CheckError, match="closed"), checker.step():
        pass
