"""The fingerprints of tiles, 64 bits each."""

import triton
import triton.language as tl

from corechecker.kernels.geometry import Tile, addresses
from corechecker.kernels.layout import Matrix, Problem
from corechecker.kernels.numerics import INTERPRETED, bits_of, mix, widen

PIECE = tl.constexpr(16 if INTERPRETED else 8)
"""Rows handled at a time. A whole tile would spill registers."""


@triton.jit
def fingerprint_by(
    x: Matrix, p: Problem, t: Tile, rows: tl.tensor, columns: tl.tensor, CFG: tl.constexpr
) -> tl.tensor:
    """``rows`` are those that it reads at a time, and ``columns`` all. Gluon lays them out."""
    positions = rows[:, None] * CFG.BLOCK_N + columns[None, :]
    total = (positions * 0).to(tl.uint64)
    for first in range(0, CFG.BLOCK_M, rows.shape[0]):
        down, along = t.row + first + rows, t.column + columns
        inside = (down < t.row_end)[:, None] & (along < p.n)[None, :]
        pointers = addresses(x, t.group, down, along)
        values = tl.load(pointers, mask=inside, other=0.0, cache_modifier=".cg")
        total += words_of(values, positions + first * CFG.BLOCK_N)
    return total_of(total)


@triton.jit
def fingerprint(x: Matrix, p: Problem, t: Tile, CFG: tl.constexpr) -> tl.tensor:
    tl.debug_barrier()  # other threads of this block may have just stored the tile
    return fingerprint_by(x, p, t, tl.arange(0, PIECE), tl.arange(0, CFG.BLOCK_N), CFG)


@triton.jit
def words_of(values: tl.tensor, positions: tl.tensor) -> tl.tensor:
    """Mixed (position, bits) words, to be summed. Mixing keeps errors from cancelling."""
    bits = bits_of(widen(values)).to(tl.uint32, bitcast=True).to(tl.uint64)
    return mix((positions.to(tl.uint64) << 32) | bits)


@triton.jit
def total_of(words: tl.tensor) -> tl.tensor:
    return tl.sum(tl.sum(words, 1), 0).to(tl.int64, bitcast=True)
