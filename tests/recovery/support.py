"""A small training job whose data depends only on the step."""

import contextlib
import copy
import io
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor

from corechecker import CorruptionError, policy
from corechecker.faults import Fault, inject
from corechecker.recovery.inspection import discovery

BATCH = 96
FAULT = Fault(sm=17, bit=28)


def network(seed=0, width=10):
    """Ten rows leave some of eight ranks with an empty shard."""
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 16))


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.03)


class Job:
    def __init__(self, model=None, optimizer=adam, *, shares_batch=True):
        self.model = network() if model is None else model
        self.optimizer = optimizer(self.model)
        self.step, self.shared = 0, shares_batch and dist.is_initialized()

    def train(self, steps, checker=None):
        losses = []
        for _ in range(steps):
            data = torch.randn(BATCH, 16, generator=torch.Generator().manual_seed(self.step))
            if self.shared:
                data = data.chunk(dist.get_world_size())[dist.get_rank()]
            with checker.step() if checker else contextlib.nullcontext():
                loss = (self.model(data) - data.flip(1)).square().mean()
                loss.backward()
                if checker:  # enough tiles to reach every SM
                    torch.ones(1056, 8) @ torch.ones(8, 64)
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.step += 1
            loss = loss.detach()
            if self.shared:
                dist.all_reduce(loss.div_(dist.get_world_size()))
            losses.append(float(loss))
        return losses

    def fail(self, checker, steps=1, fault=FAULT):
        with inject(fault), pytest.raises(CorruptionError):
            self.train(steps, checker)

    def save(self, checkpoints, **options):
        options = {"step": self.step, "global_batch": BATCH} | options
        return checkpoints.save(self.model, self.optimizer, **options)

    def resume(self, checkpoints, **options):
        start = checkpoints.resume(self.model, self.optimizer, **{"global_batch": BATCH} | options)
        self.step = start.step
        return start

    def state(self):
        """Whole tensors, by position, so that it compares across wrappers and topologies."""

        def whole(value):
            return copy.deepcopy(value.full_tensor() if isinstance(value, DTensor) else value)

        parameters = list(self.model.parameters())
        return {
            "weights": [whole(each.detach()) for each in parameters],
            "state": [
                {
                    key: whole(value)
                    for key, value in sorted(self.optimizer.state.get(p, {}).items())
                }
                for p in parameters
            ],
            "lr": [group["lr"] for group in self.optimizer.param_groups],
        }


def assert_same(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)


def trusts(folder):
    """Oldest first."""
    return [
        (each.contents.step, policy.trust(each))
        for each in reversed(discovery.list_checkpoints(folder))
    ]


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 4
    path.write_bytes(data)


def command(*arguments):
    """The exit status, standard output and standard error of ``corechecker``."""
    from corechecker.cli import main  # here, since every forked rank imports this file

    with (
        mock.patch.object(sys, "argv", ["corechecker", *map(str, arguments)]),
        contextlib.redirect_stdout(io.StringIO()) as out,
        contextlib.redirect_stderr(io.StringIO()) as errors,
        pytest.raises(SystemExit) as caught,
    ):
        main()
    return caught.value.code, out.getvalue(), errors.getvalue()
