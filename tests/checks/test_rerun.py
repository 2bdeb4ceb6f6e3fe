"""A difference between a checkpoint's two runs is confirmed before it stops a job."""

import contextlib
import copy
import itertools
import random
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.utils.checkpoint import checkpoint

import corechecker
from corechecker.checks import recompute
from corechecker.faults import Fault, inject
from tests.checks.checkpointed import Stack, both_kinds, one_step, places
from tests.processes import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:.*stands down")

REPEATS, CHANGED = "recompute (it differs in every call)", "recompute (a module has changed)"


class OtherKernel(nn.Module):
    def forward(self, x):
        return x / 3 if torch.is_grad_enabled() else x * (1 / 3)


class OtherKernelUnderAutocast(nn.Module):
    def forward(self, x):
        return OtherKernel()(x) if torch.is_autocast_enabled("cpu") else x


class Unwritten(nn.Module):
    """Its last row is never written."""

    junk = itertools.count()

    def __init__(self):
        super().__init__()
        self.act = nn.Identity()

    def forward(self, x):
        padded = torch.empty(len(x) + 1, x.shape[1])
        if corechecker.checker.open_checker()._step is not None:  # the step finds junk there
            padded.data.fill_(next(self.junk))
        padded[:-1] = x
        return self.act(padded)[:-1]


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.ones(()))
        self.calls, self.seen = 0, []

    def forward(self, x):
        self.calls += 1
        self.seen.append(torch.rand(()) + random.random() + np.random.rand())
        self.mean.data.mul_(0.9)
        return x * self.mean.item()


class Calibrated(nn.Module):
    """It changes once, so that every later run agrees with the recomputation."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        scale = self.scale.item()
        self.scale.data.fill_(2)
        return x * scale


class WarmedUp(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = 1.0

    def forward(self, x):
        scale, self.scale = self.scale, 2.0
        return x * scale


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (OtherKernel, REPEATS),
        (Unwritten, REPEATS),
        (Averaging, CHANGED),
        (Calibrated, CHANGED),
        (WarmedUp, CHANGED),
    ],
)
def test_a_programs_own_difference_in_a_lone_checkpoint_is_no_finding(middle, reason):
    report = one_step(Stack(middle, blocks=1, use_reentrant=True))
    assert (report.findings, report.unchecked) == ([], {reason: 1})


def test_the_reruns_have_the_autocast_of_their_run():
    def step(model):
        with torch.autocast("cpu"):
            loss = model()
        loss.backward()

    model = Stack(OtherKernelUnderAutocast, blocks=1, use_reentrant=True)
    model.blocks[0][0] = nn.Identity()
    model.blocks[0][2] = nn.Linear(16, 16)
    model.blocks[0].insert(0, nn.LayerNorm(16))
    assert one_step(model, step).unchecked == {REPEATS: 1}


def test_the_reruns_leave_the_modules_and_the_generators_as_they_were():
    def trained(model, step):
        for seed in torch.manual_seed, random.seed, np.random.seed:
            seed(1)
        step(model)
        state = model.blocks[0][1]
        draws = torch.rand(()).item(), random.random(), np.random.rand()
        return state.calls, len(state.seen), state.mean.item(), draws

    model = Stack(Averaging, blocks=1, use_reentrant=False)
    plain = trained(copy.deepcopy(model), lambda model: model().backward())
    assert trained(model, one_step) == plain


def offloading(fetch):
    def step(model):
        x = torch.randn(16, 8, requires_grad=True).T
        with saved_tensors_hooks(lambda x: x.detach().clone(), fetch):
            for block in model.blocks:
                x = checkpoint(block, x, **model.options)
        x.sum().backward()

    return step


@both_kinds
def test_the_same_values_in_other_strides_are_no_finding(reentrant):
    class ByStrides(nn.Module):
        def forward(self, x):
            return x / 3 if x.is_contiguous() else x * (1 / 3)

    model = Stack(blocks=1, use_reentrant=reentrant)
    model.blocks[0].insert(0, ByStrides())
    report = one_step(model, offloading(torch.Tensor.contiguous))
    assert (report.findings, report.unchecked) == ([], {REPEATS: 1})


@both_kinds
@pytest.mark.parametrize(
    "spoil",
    [lambda x: x * (torch.arange(16) > 3), torch.zeros_like, lambda x: x.roll(1)],
    ids=["some zeros", "all zeros", "shifted"],
)
def test_offloaded_inputs_that_all_come_back_spoiled_are_found(reentrant, spoil):
    step = offloading(lambda x: spoil(x) if x.numel() else x)
    assert [f.op for f in one_step(Stack(use_reentrant=reentrant), step).findings] == ["saved"] * 2


@both_kinds
def test_inputs_that_are_saved_in_fewer_bits_are_no_finding(reentrant):
    report = one_step(Stack(use_reentrant=reentrant), offloading(lambda x: x.bfloat16().float()))
    assert not report.findings
    assert report.unchecked == {"recompute (its arguments were saved rounded)": 2}


def test_the_rows_of_no_group_are_compared_as_zeros(monkeypatch):
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.act = nn.Parameter(torch.randn(2, 32, 32)), nn.SiLU()

        def forward(self, x):
            ends = torch.tensor([2, 5], dtype=torch.int32)
            return self.act(F.grouped_mm(x, self.weight, offs=ends))[:5]

    junk, allocate = itertools.count(), torch.Tensor.new_empty_strided
    monkeypatch.setattr(
        torch.Tensor, "new_empty_strided", lambda *args: allocate(*args).fill_(next(junk))
    )
    report = one_step(Stack(Experts, blocks=1, use_reentrant=False))
    assert (report.findings, report.unchecked) == ([], {})


def test_a_place_that_matches_again_is_checked_again():
    model, drift = Stack(blocks=1, use_reentrant=False), [itertools.count()]
    model.blocks[0][1].register_forward_hook(lambda module, args, y: y + next(drift[0]))
    with corechecker.protect(model, twins=0) as checker:
        for drift[0] in itertools.repeat(0), itertools.count(), itertools.repeat(0):
            with checker.step():
                model().backward()
        fault = Fault(op="silu", call=0)
        with pytest.raises(corechecker.CorruptionError), inject(fault), checker.step():
            model().backward()
    assert checker.report().unchecked == {REPEATS: 1}


def test_an_error_in_the_recomputation_of_a_module_that_counts_its_calls_is_found():
    class Counted(nn.SiLU):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x)

    model = Stack(Counted, blocks=1, use_reentrant=False)
    assert one_step(model, lambda m: m().backward(), Fault(op="silu", call=1)).findings


def test_a_faint_fault_in_the_gemms_of_the_reruns_does_not_pass_for_the_programs_own():
    model, faults = Stack(blocks=1, use_reentrant=False), contextlib.ExitStack()

    def step(model):
        with inject(Fault(op="silu", call=0)):
            model().backward()
        faults.enter_context(inject(*[Fault(sm=sm, bit=1, rate=0.5) for sm in range(0, 132, 6)]))

    with faults:
        assert "recompute" in [f.check for f in one_step(model, step).findings]


def test_the_inputs_of_checkpoints_that_agree_are_not_kept():
    model, inputs = Stack(use_reentrant=False), []
    model.blocks[1].register_forward_pre_hook(lambda _, args: inputs.append(weakref.ref(args[0])))

    def step(model):
        model().backward()
        assert [each() for each in inputs] == [None, None]

    one_step(model, step)


def test_with_no_rerun_a_difference_in_every_call_is_left_to_the_next_steps_twins(monkeypatch):
    monkeypatch.setattr(recompute, "is_distributed", lambda: True)
    model = Stack(use_reentrant=False)
    with corechecker.protect(model, on_fault="continue") as checker, inject(Fault(op="silu")):
        with pytest.warns(RuntimeWarning, match="stands down"), checker.step():
            model().backward()
        with checker.step():
            model().backward()
    assert [(f.step, f.check) for f in checker.report().findings] == [(1, "twin")] * 4


def test_under_ddp_a_rank_reruns_alone_and_never_starts_a_collective():
    on_ranks(2, rerun_under_ddp)


def rerun_under_ddp():
    class Summing(nn.SiLU):
        def forward(self, x):
            dist.all_reduce(torch.ones(1))
            return super().forward(x)

    def step(middle, *faults):
        model = nn.parallel.DistributedDataParallel(Stack(middle, blocks=1, use_reentrant=True))
        return places(one_step(model, lambda m: m(0).backward(), *faults))

    assert step(OtherKernel) == []
    assert len(step(Summing, Fault(op="silu", call=0, rank=1))) == 1
