"""The table of tile shapes. Nothing is tuned at run time, so equal shapes give equal bits."""

from typing import NamedTuple

from corechecker.records.gemm import DTYPES, Gemm, Precision


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


_HALF = (Tiling(128, 256, 64, 8, 3), Tiling(128, 128, 64, 8, 3), Tiling(64, 64, 64, 4, 3))

TILINGS: dict[Precision, tuple[Tiling, ...]] = {
    "bf16": _HALF,
    "fp16": _HALF,
    "tf32": (Tiling(128, 128, 32, 8, 3), Tiling(64, 64, 32, 4, 3)),
    "fp32": (Tiling(64, 64, 16, 4, 3),),
}
"""Largest first."""


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def slots(size: int, block: int, groups: int, ragged: bool) -> int:
    """How many blocks cover an axis in all groups. On a ragged axis some may be empty."""
    return size // block + groups if ragged else cdiv(size, block) * groups


def tilings_within(precision: Precision, shared_memory: int) -> tuple[Tiling, ...]:
    """The tilings whose pipeline fits a block's shared memory, in bytes."""
    itemsize = DTYPES[precision].itemsize
    return tuple(
        t
        for t in TILINGS[precision]
        if (t.rows + t.columns) * t.depth * t.stages * itemsize <= shared_memory
    )


def choose_tiling(gemm: Gemm, candidates: tuple[Tiling, ...], sms: int) -> Tiling:
    """The largest tiling that is more than half filled and gives most SMs a tile."""
    groups, m, n, _ = gemm.shape
    for tiling in candidates:
        strips = slots(m, tiling.rows, groups, gemm.ragged == "rows")
        filled = 2 * m > tiling.rows and 2 * n > tiling.columns
        if filled and 4 * strips * cdiv(n, tiling.columns) >= 3 * sms:
            return tiling
    return candidates[-1]
