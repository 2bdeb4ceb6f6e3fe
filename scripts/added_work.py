"""The bytes and launches that the checks add to a training step. Computed, not measured.

A model's linear layers go through real autograd and corechecker's real host code, with no kernel
run. The bytes are those of the buffers that each launch reads or writes. They are counted once, as
if the L2 cache served each repeated read, and again with every one. Replays are left out.
"""

import math
import os
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import torch
from torch import nn

from corechecker.datatypes.fault import ArmedFault
from corechecker.datatypes.gemm import Gemm
from corechecker.datatypes.tiling import Tiling, cdiv
from corechecker.diagnostics import selftest
from corechecker.intercept.operands import READERS
from corechecker.kernels.quarters import SIDE
from corechecker.launch.gemm import BoundGemm
from eval.models import MODELS
from scripts import shapes
from tools.offline import IdleRunner, OfflineDevice, checking_on


@dataclass
class AddedWork:
    gemms: int = 0
    launches: int = 0  # beyond one for each GEMM
    bytes: int = 0
    bytes_reread: int = 0  # in addition
    memory: int = 0  # the most that the checker holds


class _CountingDevice(OfflineDevice):
    def __init__(self) -> None:
        super().__init__(90)
        self.launcher.runner = IdleRunner()
        self.work = AddedWork()

    def checked_mm(
        self, bound: BoundGemm, a: torch.Tensor, b: torch.Tensor, call: int
    ) -> torch.Tensor:
        reading = READERS["mm"](a, b)
        assert reading is not None
        self.checked_gemm(reading[0], call)
        return reading[1]

    def checked_gemm(self, gemm: Gemm, call: int, faults: Sequence[ArmedFault] = ()) -> None:
        super().checked_gemm(gemm, call)
        bound, work = self.launcher.bound_for(gemm, None), self.work
        plan, a, b = bound.plan, _distinct_bytes(gemm.a), _distinct_bytes(gemm.b)
        zeroed = sum(count * dtype.itemsize for count, dtype in plan.zeroed_parts)
        encoded, observed, records = (n * dtype.itemsize for n, dtype in plan.other_parts[:3])
        work.gemms += 1
        work.launches += len(bound.launches[True]) - 1
        work.bytes += 2 * encoded + 4 * zeroed  # written and read; the zeroed are wiped as well
        if plan.tiling.fused:
            work.bytes += 2 * observed + records
            length = encoded // (plan.tiles_m + plan.tiles // plan.tiles_m)
            work.bytes_reread += max(0, 2 * length * plan.tiles // SIDE.value - encoded)
        else:
            passes = cdiv(plan.tiles // plan.tiles_m, plan.config.panels)
            work.bytes += a + b
            work.bytes_reread += a * (passes - 1) + encoded * (plan.tiles_m // plan.shape[0] - 1)
        work.memory = max(work.memory, bound.workspace.bytes + self._buffers.ballots.nbytes)


def _distinct_bytes(x: torch.Tensor) -> int:
    sizes = (size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
    return math.prod(sizes) * x.element_size()


def added_work(model: str) -> AddedWork:
    _run_step(device := _CountingDevice(), model)
    return device.work


def first_step_compilation(model: str) -> tuple[int, int]:
    """The kernels that the linear layers and their self-tests need, and the seconds that those take
    to compile here with an empty cache.
    """
    device = OfflineDevice(90)

    def compile_selftest(gemm: Gemm, tiling: Tiling) -> None:
        device.compile_ahead([(tiling, selftest.sample(device, selftest.Variant.of(gemm, tiling)))])

    device.vet = compile_selftest
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache),
    ):
        started = time.monotonic()
        _run_step(device, model)
        return len(list(Path(cache).glob("*/*.cubin"))), round(time.monotonic() - started)


def _run_step(device: OfflineDevice, model: str) -> None:
    """For 8 x 1,024 tokens in bf16 on an H100, with fused attention and no recomputation."""

    def empty(*shape: int) -> torch.Tensor:  # never touched, so it takes no real memory
        return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)

    layers = [shapes.layer_linears(model)] * MODELS[model]["config"]["num_hidden_layers"]
    pending = []
    with checking_on(device, nn.Identity()):
        for linears in [*layers, [shapes.head(model)]]:
            inputs: dict[str, torch.Tensor] = {}
            for linear in linears:
                rows, experts = shapes.rows_through(model, linear), linear.experts
                x = inputs.setdefault(linear.source, empty(rows, linear.inputs))
                if experts:
                    weight = empty(experts, linear.outputs, linear.inputs)
                    ends = torch.arange(1, experts + 1, dtype=torch.int32) * (rows // experts)
                    y = nn.functional.grouped_mm(x, weight.mT, offs=ends)
                else:
                    weight = empty(linear.outputs, linear.inputs)
                    y = nn.functional.linear(x, weight)
                pending.append((y, x, weight))
        while pending:
            y, x, weight = pending.pop()
            torch.autograd.grad(y, (x, weight), torch.empty_like(y))
