"""Work that every SM does alike, and what each block makes of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from corechecker.datatypes.gemm import Precision

SIDE = 64
"""A probe's operands and its result are squares of this many 32-bit words a side."""

LAPS = 16
"""How many squares the probe of shared memory sends through it: enough to fill the largest."""

STIR = 0x2C1B3C6D

TENSOR_CORE_UNITS = ("bf16", "fp16", "tf32", "fp8")
OPERATIONS = {
    **dict.fromkeys(TENSOR_CORE_UNITS, ("product",)),
    "fp32": ("multiply", "add", "fma"),
    "fp64": ("multiply", "add", "fma", "divide"),
    "integer": ("multiply-add", "high product", "shifts", "logic"),
    "special": ("exp2", "log2", "rsqrt", "sqrt", "reciprocal", "sin", "cos", "tanh"),
    "shuffle": ("prefix sum", "suffix sum"),
    "shared": ("round trip",),
}
"""By unit. The kernel knows an operation by its place here."""

RANGES = ("near one", "small", "large", "mixed", "whole numbers", "edges")


@dataclass(frozen=True, kw_only=True, eq=False)
class UnitProbe:
    """One operation of one unit, on values of one range."""

    unit: str
    operation: str
    values: str
    words: torch.Tensor  # int32 [3, SIDE, SIDE]: the bits of a, b and c; in fp64 their high halves

    @property
    def name(self) -> str:
        return f"{self.operation}, {self.values}"


@dataclass(frozen=True, kw_only=True, eq=False)
class TileProbe:
    """The product of two matrices on the CPU, computed as a GEMM's tile is."""

    unit: Precision
    a: torch.Tensor
    b: torch.Tensor
    name = "the captured tile"


Probe = UnitProbe | TileProbe


class Reading(NamedTuple):
    """One block's word on one probe."""

    block: int
    sm: int
    digest: int  # of all its results, taken in its registers


@dataclass(frozen=True, kw_only=True)
class Poll:
    """One launch of one probe. Blocks that moved to another SM are left out."""

    readings: Sequence[Reading]
    result: Callable[[int], torch.Tensor]  # a block's first result, as int32 words on the CPU
    operands_changed: bool = False  # in memory, so that the blocks may have read different ones
    readings_changed: bool = False  # in memory; those readings are left out too
