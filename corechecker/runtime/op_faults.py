"""Fault injection into what torch and vendors compute. It works on the host, so it is slow."""

import dataclasses
import itertools
import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from corechecker.datatypes.fault import ATTENTION_BACKWARD, ATTENTION_FORWARD, ArmedFault
from corechecker.datatypes.gemm import PRECISIONS
from corechecker.datatypes.op_call import OpCall, RerunSpec
from corechecker.datatypes.ops import FULL_NAMES, INDUCTOR, MATRIX_KINDS, OPS, OpKind
from corechecker.devices.simulated.injection import corrupt
from corechecker.intercept import custom_ops
from corechecker.intercept.attention import BACKWARD

TILE = (128, 256)


def _names(op: str, kind: OpKind) -> tuple[str, ...]:
    """What a Fault may call an op."""
    if op.startswith(f"{INDUCTOR}::"):
        return op, INDUCTOR
    if kind is not OpKind.ATTENTION:
        return (op,)
    return op, ATTENTION_BACKWARD if op.endswith(BACKWARD) else ATTENTION_FORWARD


def ops_aimed_at(faults: Sequence[ArmedFault]) -> list[str]:
    """The full names of the ops that these faults hit, but for the matrix ops."""
    named = {FULL_NAMES.get(op, op) for armed in faults if (op := armed.fault.op)}
    small = [op for op in named if op in OPS and OPS[op] not in MATRIX_KINDS]
    return [*small, *(custom_ops.defined() & named if named else ())]


def aimed_at(
    op_call: OpCall, faults: Sequence[ArmedFault], phase: str, vendor_gemms: bool
) -> list[ArmedFault]:
    """With ``vendor_gemms``, a fault that would have hit our GEMMs hits the vendor's."""
    names = _names(op_call.op, op_call.kind)
    is_gemm = vendor_gemms and op_call.kind is OpKind.GEMM
    faults = [f for f in faults if f.fault.op in names or (is_gemm and f.fault.op is None)]
    if not faults:
        return []
    dtype = next((x.dtype for x in op_call.inputs if x.is_floating_point()), torch.int64)
    return [
        armed
        for armed in faults
        if (armed.fault.op or armed.hits_gemm(PRECISIONS.get(dtype, "")))
        and armed.applies(dtype, phase)
    ]


class Strikes:
    """The faults that apply to one call, and a count of its runs."""

    def __init__(self, op: str, faults: Sequence[ArmedFault]) -> None:
        numbered = ((armed, next(armed.calls)) for armed in faults)
        self._op = op
        self._faults = [
            (armed, call) for armed, call in numbered if armed.fault.call in (None, call)
        ]
        self._runs = itertools.count()

    def hit(self, outputs: Sequence[Tensor]) -> None:
        """Gives each fault its chance at one tile of the largest output."""
        run, target = next(self._runs), max(outputs, key=Tensor.numel, default=None)
        if target is None or not target.numel() or target.is_complex():
            return
        for armed, call in self._faults:
            fault = armed.fault
            occasion = self._op, call, None if fault.repeats else run
            draw = random.Random(f"{fault.seed} {occasion}")
            _strike(_any_tile(target.data, draw), armed, occasion)


def _any_tile(x: Tensor, draw: random.Random) -> Tensor:
    x = torch.atleast_2d(x)
    x = x[tuple(draw.randrange(size) for size in x.shape[:-2])]
    for axis, most in enumerate(TILE):
        start = draw.randrange(x.shape[axis]) // most * most
        x = x.narrow(axis, start, min(most, x.shape[axis] - start))
    return x


def _strike(tile: Tensor, armed: ArmedFault, occasion: object) -> None:
    fault, found = armed.fault, tile.cpu()
    as_stored = fault.site == "output" and tile.is_floating_point() and tile.itemsize in (2, 4)
    before = found if as_stored else found.float()
    after = before.clone(memory_format=torch.contiguous_format)
    corrupt(after, [armed], fault.sm, fault.site, occasion)
    bits = torch.int32 if before.itemsize == 4 else torch.int16
    changed = after.view(bits) != before.view(bits)
    for row, column in changed.nonzero().tolist():
        tile[row, column] = after[row, column].to(tile.dtype)


class FaultyCall:
    """An OpCall on faulty hardware: every run of it may be hit."""

    def __init__(self, op_call: OpCall, faults: Sequence[ArmedFault]) -> None:
        self._op_call, self._strikes = op_call, Strikes(op_call.op, faults)
        self.op, self.kind, self.flops = op_call.op, op_call.kind, op_call.flops
        self.device, self.inputs = op_call.device, op_call.inputs
        self.sites: int = getattr(op_call, "sites", 1)

    def run(self) -> Any:
        return self.rerun_spec().run(0)

    def rerun_spec(self) -> RerunSpec:
        return self._struck(self._op_call.rerun_spec())

    def _struck(self, healthy: RerunSpec) -> RerunSpec:
        def run(placement: int) -> Any:
            result = healthy.run(placement)
            self._strikes.hit(healthy.outputs(result))
            return result

        if (on := healthy.on) is None:
            return dataclasses.replace(healthy, run=run)
        return dataclasses.replace(healthy, run=run, on=lambda swap: self._struck(on(swap)))
