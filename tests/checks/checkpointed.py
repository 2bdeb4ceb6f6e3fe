"""A model of checkpointed blocks, and one step of it, for the recompute check's tests."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import corechecker
from corechecker.faults import inject

both_kinds = pytest.mark.parametrize("reentrant", [True, False], ids=["reentrant", "non-reentrant"])


class Stack(nn.Module):
    def __init__(self, middle=nn.SiLU, blocks=2, **options):
        super().__init__()
        self.options = options
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(16, 32), middle(), nn.Linear(32, 16)) for _ in range(blocks)
        )

    def forward(self, x=None):
        torch_device = self.blocks[0][0].weight.device
        x = torch.randn(8, 16, device=torch_device, requires_grad=True) * 1
        for block in self.blocks:
            x = checkpoint(block, x, **self.options)
        return x.square().sum()


def one_step(model, step=lambda model: model().backward(), *faults, **options):
    options = {"twins": 0, "on_fault": "continue", **options}
    with corechecker.protect(model, **options) as checker:
        try:
            with inject(*faults), checker.step():
                step(model)
        except corechecker.CorruptionError as error:
            assert error.findings == checker.report().findings  # noqa: PT017
    return checker.report()


def places(report):
    return [(f.check, f.op, f.layer, f.outcome, f.sm) for f in report.findings]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return x * self.calls.add_(1).item()
