"""The bytes and launches that the checks add to a training step. Computed, not measured.

A model's linear layers go through real autograd and corechecker's real host code, with no kernel
run. The bytes are those of the buffers that each launch reads or writes. They are counted once, as
if the L2 cache served each repeated read, and again with every one. Replays are left out.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import nn

from corechecker.intercept.operands import READERS
from corechecker.launch.gemm import Form
from corechecker.records.fault import ArmedFault
from corechecker.records.gemm import Gemm, Versions
from corechecker.records.tiling import cdiv
from eval.models import MODELS
from scripts import shapes
from scripts.offline import IdleRunner, OfflineDevice, checking_on


@dataclass
class AddedWork:
    gemms: int = 0
    launches: int = 0  # beyond one for each GEMM
    bytes: int = 0
    bytes_reread: int = 0  # in addition
    bytes_unshared: int = 0  # reading A and B once for each GEMM, and nothing else
    memory: int = 0  # the most that the checker holds


class _CountingDevice(OfflineDevice):
    def __init__(self) -> None:
        super().__init__(90)
        self.launcher.runner = IdleRunner()
        self.work = AddedWork()

    def checked_mm(
        self, form: Form, a: torch.Tensor, b: torch.Tensor, versions: Versions | None, call: int
    ) -> torch.Tensor:
        reading = READERS["mm"](a, b)
        assert reading is not None
        self.checked_gemm(reading[0], call)
        return reading[1]

    def checked_gemm(self, gemm: Gemm, call: int, faults: Sequence[ArmedFault] = ()) -> None:
        with self.stages(gemm) as stages:
            stages.checksum(())
        plan, work, reused = stages.plan, self.work, stages.reused[2]
        a, b = _distinct_bytes(gemm.a), _distinct_bytes(gemm.b)
        a, b = (b, a) if plan.transposed else (a, b)
        zeroed = sum(count * dtype.itemsize for count, dtype in plan.zeroed_parts)
        encoded = 4 * plan.other_parts[0][0] if reused is None else reused.nbytes
        work.gemms += 1
        work.launches += 2 if stages.flavour.reuses else 3
        work.bytes_unshared += a + b
        work.bytes += a + encoded + (0 if stages.flavour.reuses else b + encoded)
        work.bytes += 0 if (published := stages.published[2]) is None else published.nbytes
        work.bytes += 4 * zeroed  # wiped, read and written by the sums, and read by the product
        passes = cdiv(plan.tiles // plan.tiles_m, plan.config.panels)
        work.bytes_reread += a * (passes - 1) + encoded * (plan.tiles_m // plan.shape[0] - 1)
        held = self.launcher.workspaces[0].bytes + self.launcher.encodings.bytes
        work.memory = max(work.memory, held + self._buffers.ballots.nbytes)


def _distinct_bytes(x: torch.Tensor) -> int:
    sizes = (size for size, stride in zip(x.shape, x.stride(), strict=True) if stride)
    return math.prod(sizes) * x.element_size()


def added_work(model: str) -> AddedWork:
    """For 8 x 1,024 tokens in bf16 on an H100, with fused attention and no recomputation."""

    def empty(*shape: int) -> torch.Tensor:  # never touched, so it takes no real memory
        return torch.empty(shape, dtype=torch.bfloat16, requires_grad=True)

    device = _CountingDevice()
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
    return device.work
