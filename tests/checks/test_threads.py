"""Another thread gets no healthy GPU accused, and no rerun disturbs it."""

import functools
import itertools
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
import tqdm
import triton.language as tl
from torch import nn

import corechecker
from corechecker.checks import runs
from corechecker.checks.recompute import RecomputeCheck
from corechecker.devices.simulated import arithmetic
from corechecker.faults import Fault, inject
from corechecker.intercept import kernel_call
from corechecker.intercept.kernel_call import ExtensionCall, KernelCall
from corechecker.intercept.overrides import bypassed
from corechecker.intercept.threads import is_alone
from corechecker.runtime.router import ROUTER
from tests.checks.checkpointed import Stack, both_kinds, one_step
from tests.checks.support import outcomes, randn, twinning
from tests.checks.test_triton_kernels import axpy, kernel
from tests.support import FAULT

CPU = torch.device("cpu")
ALIASES = {
    "itself": lambda x: x.detach(),
    "data": lambda x: x.data,
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()),
    "dlpack": lambda x: torch.from_dlpack(x.detach()),
}
each_alias = pytest.mark.parametrize("alias", ALIASES.values(), ids=ALIASES)


@pytest.fixture
def elsewhere():
    """Runs a function on a second thread, and waits for it."""
    with ThreadPoolExecutor(1) as thread:
        thread.submit(int).result()
        yield lambda function: thread.submit(bypassed()(function)).result()


@pytest.fixture
def meddle(elsewhere, monkeypatch):
    """From now on, the second thread acts just before the function runs."""

    def before(owner, name, action):
        function = getattr(owner, name)

        def preceded(*args, **kwargs):
            elsewhere(action)
            return function(*args, **kwargs)

        monkeypatch.setattr(owner, name, preceded)

    return before


READERS = {
    "tanh": torch.tanh,
    "add_": lambda x: torch.zeros_like(x).add_(x),
    "cat": lambda x: torch.cat([x.T, x.T]),
    "mm": lambda x: x @ x.T,
    "attention": lambda x: F.scaled_dot_product_attention(*[x.view(2, 2, 4, 16)] * 3),
}


@each_alias
@pytest.mark.parametrize("op", READERS)
def test_an_input_that_keeps_changing_is_no_finding_and_hides_no_fault(meddle, alias, op):
    x = randn(CPU, 16, 16)
    expected = READERS[op](x)
    with twinning(CPU, gemm="vendor") as checker:
        meddle(runs.Runs, "next", alias(x).neg_)  # after two runs it is as it was
        healthy = READERS[op](x)
        with inject(Fault(op=op, strikes=1)):
            repaired = READERS[op](x)
    assert torch.equal(healthy, expected)
    assert torch.equal(repaired, expected)
    assert [outcome for _, outcome in outcomes(checker)] == ["repaired"]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[1:, 3:],
        lambda x: x.T,
        lambda x: x[:1].expand(9, 40),
        lambda x: x[0].unfold(0, 8, 3),
        lambda x: torch.complex(x, x).conj(),
        lambda x: nn.Parameter(x),
    ],
)
def test_a_copy_is_laid_out_like_its_original(view):
    x = view(randn(CPU, 24, 40))
    copy = runs._copy(x.detach().requires_grad_(x.requires_grad))

    def facts(x):
        return x.stride(), x.data_ptr() % 64, x.is_conj(), x.requires_grad, x.tolist()

    assert facts(copy) == facts(x)
    assert copy.untyped_storage().data_ptr() != x.untyped_storage().data_ptr()


@each_alias
def test_an_in_place_op_loses_no_update_of_another_thread(meddle, alias):
    total = torch.zeros(8)
    with twinning(CPU) as checker:
        meddle(runs.Runs, "next", functools.partial(alias(total).add_, 10))
        assert total.add_(1) is total
    assert (total.tolist(), outcomes(checker)) == ([21] * 8, [])


def test_an_op_that_writes_some_elements_leaves_the_others_to_another_thread(meddle):
    slots, mine = torch.zeros(4), torch.tensor([0, 1])
    with twinning(CPU) as checker:
        meddle(runs.Runs, "deliver", functools.partial(slots[3:].fill_, 7))
        slots.index_put_((mine,), torch.ones(()))
    assert (slots.tolist(), outcomes(checker)) == ([1, 1, 0, 7], [])


@pytest.mark.parametrize("op", ["native_dropout", "bernoulli_"])
def test_no_random_number_is_drawn_twice(meddle, op):
    call = {
        "native_dropout": lambda: torch.native_dropout(torch.ones(64), 0.5, True)[0],
        "bernoulli_": lambda: torch.empty(64).bernoulli_(0.5),
    }[op]
    theirs = []
    with twinning(CPU) as checker:
        meddle(runs.Runs, "next", lambda: theirs.append(torch.rand(())))
        mine = call()
    stream = torch.cat([mine, torch.stack(theirs), torch.rand(1)])
    torch.manual_seed(0)
    first = torch.rand(1)
    assert torch.equal(stream, torch.cat([call(), first, torch.rand(1)]))
    assert (outcomes(checker), op in checker.report().coverage["left"]) == ([], True)


def test_a_progress_bar_and_a_loaders_queues_are_no_company():
    loader = torch.utils.data.DataLoader(range(4), num_workers=1)
    for _ in tqdm.tqdm(loader):
        assert threading.active_count() > 2
        assert is_alone()


@each_alias
@pytest.mark.parametrize("written", ["x", "y"])
def test_a_triton_kernels_arguments_may_change(meddle, alias, written):
    """The kernel reads the first half of each, and writes that of y."""
    x, y = torch.ones(128), torch.ones(128)
    theirs = alias(x)[:64] if written == "x" else alias(y)[64:]
    with twinning(CPU) as checker:
        meddle(KernelCall, "run", lambda: theirs.fill_(5))
        kernel(axpy, CPU)(x, y, 64)
    assert (theirs.tolist(), y[0]) == ([5] * 64, 11 if written == "x" else 3)
    assert (outcomes(checker), checker.report().unchecked) == ([], {"triton::axpy": 1})


def once(action):
    turns = itertools.count()
    return lambda: next(turns) or action()


def test_a_write_that_is_undone_shows_when_it_comes_again(meddle):
    x, y = torch.ones(64), torch.ones(64)
    with twinning(CPU) as checker:
        for moment in (KernelCall, "run"), (kernel_call._Runs, "_has_changed"), (time, "sleep"):
            meddle(*moment, once(x.data.neg_))
        kernel(axpy, CPU)(x, y, 64)
    assert (y.tolist(), outcomes(checker)) == ([-1] * 64, [])


def doubling(x, y):
    y.copy_(2 * x)


@pytest.mark.parametrize("syncs", [False, True])
def test_an_extension_is_accused_only_if_its_operands_stood_still(meddle, syncs):
    x, y = torch.ones(8), torch.zeros(8)
    with twinning(CPU, Fault(op="acme::double", strikes=1)) as checker:
        meddle(runs.Runs, "next", functools.partial(x.data.add_, int(syncs)))
        call = ExtensionCall("acme::double", lambda: doubling(x, y), CPU, read=[x], written=[y])
        ROUTER.run_extension(call)
    assert torch.equal(y, 2 * x)
    assert outcomes(checker) == [("acme::double", "repaired")] * (not syncs)


def fill(y):
    tl.store(y + tl.arange(0, 64), 3.0)


def test_a_fault_is_repaired_in_an_output_that_held_its_result_already(elsewhere):
    y = torch.full([64], 3.0)
    with twinning(CPU, Fault(op="triton::fill", strikes=1)) as checker:
        kernel(fill, CPU)(y)
    assert (y.tolist(), outcomes(checker)) == ([3] * 64, [("triton::fill", "repaired")])


@each_alias
@pytest.mark.parametrize("of_the_model", [True, False])
def test_a_gemm_whose_weights_are_synced_meanwhile_is_listed(meddle, alias, of_the_model, tmp_path):
    layer, x = nn.Linear(64, 64), torch.randn(1056, 64)
    meddle(arithmetic, "accumulate", functools.partial(alias(layer.weight).add_, 1))
    model = layer if of_the_model else nn.Identity()
    with corechecker.protect(model, run_dir=tmp_path) as checker, checker.inference():
        layer(x)
    assert checker.report().unchecked == {"addmm (its weights may have changed)": 1}
    assert checker.report().inferences_partly_checked == 1
    assert list(tmp_path.glob("evidence*")) == []


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("fault", "syncs"), [(FAULT, True), (Fault(sm=17, bit=0), False)])
def test_a_faulty_sm_is_found_beside_such_a_thread(elsewhere, fault, syncs):
    layer, x = nn.Linear(64, 64), torch.randn(1056, 64)
    with corechecker.protect(layer, on_fault="continue") as checker:  # noqa: SIM117
        with inject(fault), checker.step():
            for _ in range(2):
                layer(x)
                elsewhere(lambda: syncs and layer.weight.data.add_(1))
    assert checker.report().faulty_sms == {"simulated-0": [17]}


@both_kinds
@each_alias
def test_weights_that_change_before_a_recomputation_are_no_finding(elsewhere, alias, reentrant):
    def step(model):
        loss = model()
        elsewhere(functools.partial(alias(model.blocks[0][0].weight).mul_, 1.01))
        loss.backward()

    report = one_step(Stack(blocks=1, use_reentrant=reentrant), step)
    assert (report.findings, report.unchecked) == ([], {"recompute (a module has changed)": 1})


@pytest.mark.filterwarnings("ignore:.*stands down")
@both_kinds
@pytest.mark.parametrize("moments", [{0}, {2}, {0, 3}], ids=["forward", "again", "both"])
def test_a_thread_that_draws_during_a_checkpoint_is_no_finding(elsewhere, moments, reentrant):
    """It draws just before or just after the dropout of a run."""
    model, moment = Stack(nn.Dropout, blocks=1, use_reentrant=reentrant), itertools.count()

    def draw(*_):
        if next(moment) in moments:
            elsewhere(lambda: torch.rand(8))

    model.blocks[0][1].register_forward_pre_hook(draw)
    model.blocks[0][1].register_forward_hook(draw)
    report = one_step(model)
    assert (report.findings, sum(report.unchecked.values())) == ([], 1)


def test_reruns_find_a_fault_and_leave_another_threads_model_and_numbers(elsewhere, monkeypatch):
    model, theirs = Stack(blocks=1, use_reentrant=False), []
    model.average = nn.BatchNorm1d(1)

    def work():
        model.average.running_mean.add_(1)
        theirs.append(torch.rand(()).item())

    def rerun(*args, original=RecomputeCheck._rerun):
        with model.blocks[0].register_forward_hook(lambda *_: elsewhere(work)):
            return original(*args)

    monkeypatch.setattr(RecomputeCheck, "_rerun", rerun)
    report = one_step(model, lambda model: model().backward(), Fault(op="silu", call=0))
    assert [finding.check for finding in report.findings] == ["recompute"]
    assert len({*theirs, torch.rand(()).item()}) == 5
    assert model.average.running_mean == 4
