"""``protect``, ``step`` and ``inject``, as a user meets them."""

import multiprocessing
import pickle
import subprocess
import sys
import threading
import types

import pytest
import torch
from torch import nn

import corechecker
from corechecker import CheckError, CorruptionError
from corechecker.checker import history, listen, listen_to_all
from corechecker.checks import selftest
from corechecker.checks.opening import Devices
from corechecker.devices import arithmetic, open_device, simulated
from corechecker.faults import Fault, inject
from corechecker.options import Keywords, Options
from corechecker.records.history import History
from tests.models import backward, same_weights, tiny, train

FAULT = Fault(sm=17, bit=28)


def registrations():
    return [torch._C._dispatch_dump(f"aten::{op}") for op in ("mm", "bmm.out", "_grouped_mm")]


def one_gemm():
    return torch.randn(1056, 64) @ torch.randn(64, 64)  # a tile for each simulated SM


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


def test_gemms_on_other_threads_are_checked():
    with corechecker.protect(nn.Identity()) as checker, checker.step():
        threads = [threading.Thread(target=one_gemm) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert checker.report().gemms_checked == 4


def test_a_worker_forked_inside_a_step_runs_torchs_kernels(monkeypatch):
    with corechecker.protect(nn.Identity()) as checker, checker.step():
        one_gemm()
        monkeypatch.setattr(arithmetic, "accumulate", None)
        worker = multiprocessing.get_context("fork").Process(
            target=lambda: torch.eye(2) @ torch.eye(2)
        )
        worker.start()
        worker.join()
    assert worker.exitcode == 0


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


def fp8_product():
    x, one = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(())
    return torch._scaled_mm(x, x.T, one, one, out_dtype=torch.float32)


UNCHECKED = {
    "mm": lambda: torch.ones(4, 4).double() @ torch.ones(4, 4).double(),
    "_int_mm": lambda: torch._int_mm(*[torch.ones(32, 32, dtype=torch.int8)] * 2),
    "_scaled_mm": fp8_product,
    "mv": lambda: torch.ones(4, 4) @ torch.ones(4),
    "addbmm": lambda: torch.addbmm(torch.ones(4, 4), torch.ones(2, 4, 4), torch.ones(2, 4, 4)),
    "convolution": lambda: nn.functional.conv1d(torch.ones(1, 2, 8), torch.ones(2, 2, 3)),
    "_scaled_dot_product_flash_attention_for_cpu": lambda: (
        nn.functional.scaled_dot_product_attention(*[torch.ones(1, 2, 8, 8)] * 3)
    ),
}


@pytest.mark.parametrize("op", UNCHECKED)
def test_what_cannot_be_checked_runs_as_before_and_is_listed(op):
    with corechecker.protect(nn.Identity()) as checker, checker.step():
        one_gemm()
        result = UNCHECKED[op]()
    assert torch.equal(result, UNCHECKED[op]())
    assert (checker.report().gemms_checked, checker.report().unchecked) == (1, {op: 1})


def test_an_extensions_op_is_listed_once_it_is_defined():
    with corechecker.protect(nn.Identity()) as checker:
        with checker.step():
            one_gemm()

        @torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
        def attention(q: torch.Tensor) -> torch.Tensor:
            return q + 1

        with checker.step():
            attention(one_gemm())
    assert checker.report().unchecked == {"_flash_attn_forward": 1}


def test_products_of_nothing_are_neither_checked_nor_listed():
    with corechecker.protect(nn.Identity()) as checker, checker.step():
        one_gemm()
        assert (torch.ones(0, 3) @ torch.ones(3, 2)).shape == (0, 2)
        assert torch.equal(torch.ones(2, 0) @ torch.ones(0, 2), torch.zeros(2, 2))
    assert (checker.report().gemms_checked, checker.report().unchecked) == (1, {})


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.mm(x, x[:3]),
        lambda x: torch.mm(x, x.bfloat16()),
        lambda x: torch.mm(x, x[0]),
        lambda x: torch.mm(x, x, out=x.bfloat16()),
        lambda x: torch.bmm(x.expand(2, 4, 4), x.expand(3, 4, 4)),
        lambda x: torch.addmm(x[:3], x, x),
        lambda x: torch.addmm(x.bfloat16(), x, x),
        lambda x: x[:1].clone().addmm_(x, x),
        lambda x: torch._grouped_mm(x, x.expand(2, 4, 4)),
    ],
)
def test_an_invalid_call_gets_torchs_own_error(call):
    with pytest.raises(RuntimeError) as expected:
        call(torch.ones(4, 4))
    checker = corechecker.protect(nn.Identity())
    with pytest.raises(RuntimeError) as caught, checker.step():
        call(torch.ones(4, 4))
    assert str(caught.value) == str(expected.value)


def test_a_step_that_checked_nothing_is_an_error():
    checker = corechecker.protect(nn.Identity(), on_fault="continue")
    with pytest.raises(CheckError, match=r"no GEMM was checked.*mm \(1\).*inside"), checker.step():
        UNCHECKED["mm"]()
    assert checker.report().steps_checked == 0


def test_a_suspect_without_witnesses_is_could_not_check(monkeypatch):
    monkeypatch.setattr(simulated.SimulatedDevice, "_witnesses", lambda self, owner: [])
    checker = corechecker.protect(nn.Identity())
    with pytest.raises(CheckError, match="too few SMs"), checker.step():
        torch.full((4, 4), torch.nan) @ torch.ones(4, 4)
    assert checker.report().findings == []


def test_an_overflowing_ledger_stops_even_continue(model, monkeypatch):
    monkeypatch.setattr(simulated.SimulatedDevice.__init__, "__defaults__", (0, 2))
    checker = corechecker.protect(model, on_fault="continue")
    with inject(FAULT), pytest.raises(CorruptionError, match="did not fit"):
        train(model, checker)


@pytest.mark.parametrize(
    "options",
    [
        {"every": 0},
        {"every": 1.5},
        {"every": True},
        {"every": "2"},
        {"budget": 0},
        {"budget": 5},
        {"budget": "1%"},
        {"budget": 0.01, "every": 10},
        {"on_fault": "ignore"},
        {"run_dir": 3},
        {"run_dir": ""},
        {"run_dir": __file__},
        {"process_group": "all"},
        {"on_finding": "page me"},
        {"evidence": "no"},
        {"replicas_every": -1},
        {"replicas_every": True},
    ],
)
def test_a_bad_option_is_named_and_opens_nothing(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        corechecker.protect(nn.Identity(), **options)
    corechecker.protect(nn.Identity())


@pytest.mark.parametrize(
    "options",
    [{"sm": -1}, {"bit": 32}, {"rate": 1.1}, {"rate": torch.nan}, {"kind": "x"}, {"rank": "0"}],
)
def test_a_bad_fault_is_named(options):
    with pytest.raises(ValueError, match=f"{next(iter(options))} must be"):
        Fault(**{"sm": 0, **options})


def test_the_options_have_one_list_of_names_and_are_documented():
    assert Keywords.__annotations__ == Options.__annotations__ | {
        "process_group": Keywords.__annotations__["process_group"]
    }
    for name, default in vars(Options()).items():
        assert f"{name} ({default!r}):".replace("'", '"') in corechecker.protect.__doc__
    with pytest.raises(TypeError, match=r"no option 'evry'\. Did you mean every"):
        corechecker.protect(nn.Identity(), evry=2)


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
    listen_to_all(recorder)
    with corechecker.Checker(nn.Identity(), Options(every=3), first_step=2) as checker:
        listen(checker, broken)
        for _ in range(4):
            with checker.step():
                one_gemm()
        with inject(FAULT), pytest.raises(CorruptionError, match="steps 4 to 6"), checker.step():
            one_gemm()
    assert [(v.step, v.checked, v.last_clean_step) for v in recorder.verdicts] == [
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
        last_clean_step=3,
        settled_step=3,
        first_finding_step=6,
    )
    assert "Recorder failed" in caplog.text


def test_one_process_over_two_devices(monkeypatch):
    """Two simulated GPUs stand in: the one with the narrow layers is sound."""
    gpus = {torch.device("cuda", n): simulated.SimulatedDevice(n) for n in range(2)}
    sound, faulty = gpus.values()
    checked_gemm = sound.checked_gemm
    monkeypatch.setattr(sound, "checked_gemm", lambda gemm, call, _: checked_gemm(gemm, call))

    def ready_for(devices, gemm, faults):
        devices.update(gpus)
        return faulty if 48 in gemm.shape else sound

    monkeypatch.setattr(Devices, "ready_for", ready_for)
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 48))
    checker = corechecker.protect(model, on_fault="continue")
    with checker, inject(FAULT), checker.step():
        model(torch.randn(1056, 16)).sum().backward()
    report = checker.report()
    assert {(f.device, f.sm, f.layer) for f in report.findings} == {("simulated-1", 17, "1")}
    assert (report.faulty_sms, report.gemms_checked) == ({"simulated-1": [17]}, 5)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_one_process_over_two_gpus():
    model = nn.ModuleList(nn.Linear(4096, 4096, device=f"cuda:{n}") for n in range(2))
    checker = corechecker.protect(model, on_fault="continue")
    with checker, inject(FAULT), checker.step():
        model[1](model[0](torch.randn(4096, 4096, device="cuda:0")).to("cuda:1")).sum().backward()
    assert len({(f.device, f.layer) for f in checker.report().findings if f.layer}) == 2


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


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_cuda_tensor_never_falls_back_to_the_simulator():
    with pytest.raises(CheckError, match="cannot start on cuda:0"):
        open_device(torch.device("cuda", 0))


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        ((arithmetic, "finish", lambda acc, gemm, where: acc * 2), "products match torch"),
        ((simulated, "fingerprint", lambda tile: torch.rand(()).item()), "agree bit for bit"),
        ((simulated, "fingerprint", lambda tile: 0), "planted fault"),
    ],
)
def test_a_gpu_that_fails_the_selftest_is_never_used(monkeypatch, sabotage, complaint):
    """The simulated device stands in for the GPU, with one part broken."""
    gpu, cpu = torch.device("cuda", 7), torch.device("cpu")
    run = selftest.run
    monkeypatch.setattr(selftest, "run", lambda where, precision: run(cpu, precision))
    gemm = types.SimpleNamespace(
        out=types.SimpleNamespace(device=gpu, get_device=lambda: 7), precision="fp32"
    )
    selftest._failures.cache_clear()
    with monkeypatch.context() as broken:
        broken.setattr(*sabotage)
        with pytest.raises(CheckError, match=complaint):
            Devices().ready_for(gemm, ())
    with pytest.raises(CheckError, match=complaint):
        Devices().ready_for(gemm, ())
    selftest._failures.cache_clear()
