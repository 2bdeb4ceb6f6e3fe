"""The fingerprints of a tile in memory, and of its accumulator."""

import triton
import triton.language as tl

from corechecker.kernels.geometry import Tile, part_of
from corechecker.kernels.layout import Matrix, Problem
from corechecker.kernels.numerics import INTERPRETED, bits_of, mix, widen

PIECE = tl.constexpr(16 if INTERPRETED else 8)
"""Rows handled at a time. A whole tile would spill registers."""


@triton.jit
def fingerprint(x: Matrix, p: Problem, t: Tile, CFG: tl.constexpr) -> tl.tensor:
    """The 64-bit sum of mixed (position, bits) words. Mixing keeps errors from cancelling."""
    tl.debug_barrier()  # other threads of this block may have just stored the tile
    positions = tl.arange(0, PIECE)[:, None] * CFG.BLOCK_N + tl.arange(0, CFG.BLOCK_N)[None, :]
    total = tl.full((PIECE, CFG.BLOCK_N), 0, tl.uint64)
    for first in range(0, CFG.BLOCK_M, PIECE):
        pointers, inside = part_of(x, p, t, first, 0, PIECE, CFG.BLOCK_N)
        values = tl.load(pointers, mask=inside, other=0.0, cache_modifier=".cg")
        bits = bits_of(widen(values)).to(tl.uint32, bitcast=True).to(tl.uint64)
        total += mix(((positions + first * CFG.BLOCK_N).to(tl.uint64) << 32) | bits)
    return tl.sum(tl.sum(total, 1), 0).to(tl.int64, bitcast=True)


@triton.jit
def accumulator_fingerprint(acc: tl.tensor) -> tl.tensor:
    """Scrambles and sums each row in 32 bits, to stay within the registers. The scrambling is one
    to one, so no change of a single element passes, and not linear, so periodic flips show too.
    """
    bits = acc.to(tl.uint32, bitcast=True)
    factors = (2 * tl.arange(0, acc.shape[1]) + 1).to(tl.uint32) * 0x2545F491
    scrambled = (bits ^ bits >> 16) * factors[None, :]
    sums = tl.sum(scrambled ^ scrambled >> 15, 1).to(tl.uint64)
    rows = tl.arange(0, acc.shape[0]).to(tl.uint64)
    halves = tl.reshape(mix((rows << 32) | sums), (2, acc.shape[0] // 2))  # as checksum.worst
    return tl.sum(halves).to(tl.int64, bitcast=True)
