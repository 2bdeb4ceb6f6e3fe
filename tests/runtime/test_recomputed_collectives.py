"""A collective inside a checkpointed function gets no healthy GPU accused."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.utils.checkpoint import checkpoint

import corechecker
from corechecker import CorruptionError, distributed
from corechecker.faults import Fault, inject
from corechecker.runtime import checks
from tests.parallel import (
    mlp,
    on_each_of,
)


@on_each_of(2)
def test_a_recomputation_that_a_partner_spoiled_accuses_no_healthy_gpu():
    class Summing(nn.Module):
        def forward(self, x):
            total = x.detach().clone()
            dist.all_reduce(total)
            return x + total

    model = nn.Sequential(nn.Linear(16, 16), nn.SiLU(), Summing(), nn.Linear(16, 16))

    def blamed(fault):
        checker = corechecker.protect(model, twins=0, replicas_every=0)
        with pytest.raises(CorruptionError) as caught, checker, inject(fault), checker.step():
            checkpoint(model, torch.randn(8, 16), use_reentrant=False).sum().backward()
        return [(f.rank, f.op, f.tied_with) for f in caught.value.findings]

    assert blamed(Fault(op="saved", rank=1)) == [(0, "checkpoint", (1,)), (1, "saved", None)]
    both = [(0, "checkpoint", (1,)), (1, "checkpoint", (0,))]
    assert blamed(Fault(op="silu", call=0, rank=1)) == both


@on_each_of(2)
def test_a_reduction_that_may_not_repeat_excuses_what_a_checkpoint_computes_after_it():
    model, world = mlp(), dist.group.WORLD
    reductions = {
        "allreduce_": lambda x: dist.all_reduce(x) or x,
        "_reduce_scatter_base_": lambda x: dist.reduce_scatter_tensor(y := x[:1] * 1, x) or y,
        "allreduce_coalesced_": lambda x: functional.all_reduce_coalesced([x], "sum", world)[0] * 1,
    }

    def step(reduce, repeats):
        checks.reductions_repeat = lambda gpu: repeats
        rounding = iter([0.0, 1e-3])

        def layer(x):
            total = reduce(torch.ones(2))[0]
            assert total == 2
            return model(x + total + next(rounding))

        with corechecker.protect(model) as checker, checker.step():
            x = torch.ones(4, 16, requires_grad=True)
            checkpoint(layer, x * 1, use_reentrant=True).sum().backward()
        return checker.report()

    for op, reduce in reductions.items():
        assert step(reduce, repeats=False).unchecked == {f"recompute ({op} does not repeat)": 1}
        with pytest.raises(CorruptionError):
            step(reduce, repeats=True)


@pytest.mark.parametrize(
    ("capability", "driver", "nvls", "repeats"),
    [
        ((9, 0), "550.54.15", "1", False),
        ((9, 0), None, "1", False),
        ((9, 0), "570.86.10", "1", True),
        ((9, 0), "550.54.15", "0", True),
        ((8, 0), "550.54.15", "1", True),
    ],
)
def test_where_reductions_repeat(monkeypatch, tmp_path, capability, driver, nvls, repeats):
    if driver:
        text = f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {driver}  Release Build"
        (tmp_path / "version").write_text(f"{text}\nGCC version:  gcc version 12.3.0\n")
    monkeypatch.setattr(distributed, "_DRIVER", tmp_path / "version")
    monkeypatch.setattr(distributed, "_driver", distributed._driver.__wrapped__)
    monkeypatch.setattr(distributed, "is_distributed", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: capability)
    monkeypatch.setenv("NCCL_NVLS_ENABLE", nvls)
    assert distributed.reductions_repeat(torch.device("cuda", 0)) == repeats
