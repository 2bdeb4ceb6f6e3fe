"""The two warps that form ``u·A`` and ``B·w`` from the stages."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from corechecker.kernels import layout as at
from corechecker.kernels.fused.ring import (
    COLUMN,
    ROW,
    STRUCK,
    TAG,
    Ring,
    await_full,
    next_turn,
    read_ticket,
    record_at,
    release,
    view,
)
from corechecker.kernels.fused.tools import index_along, some_rows, sync_warps
from corechecker.kernels.injection import ACCUMULATOR, Target, rms_of, strike
from corechecker.kernels.numerics import widen_tile
from corechecker.kernels.quarters import column_weight, row_weight


@gluon.jit
def encode_block(
    block: gl.shared_memory_descriptor,
    codes: gl.tensor,
    depth: gl.tensor,
    weights_of: gl.constexpr,
    ALONG_K: gl.constexpr,
) -> None:
    """Each warp sums half of the rows. A lane has two whole k's, so its weights are immediates."""
    HALF: gl.constexpr = block.shape[0] // 2
    if ALONG_K:
        LAYOUT: gl.constexpr = gl.BlockedLayout([HALF, 2], [1, 32], [2, 1], [1, 0])
    else:
        LAYOUT: gl.constexpr = gl.BlockedLayout([HALF, 1], [1, 32], [2, 1], [0, 1])  # type: ignore[no-redef]
    x = widen_tile(block.load(LAYOUT)).reshape((2, HALF, block.shape[1]))
    sums = gl.sum(x * weights_of(index_along(x, 1)), 1)
    gl.store(codes + (index_along(sums, 0) * depth + index_along(sums, 1)), sums)


@gluon.jit
def strike_encoding(
    codes: gl.tensor, depth: gl.tensor, table: gl.tensor, strikes: gl.tensor, STEP: gl.constexpr
) -> None:
    halves, ks = some_rows(STEP)
    places = codes + halves[:, None] * depth + ks[None, :]
    sync_warps()
    sums, height, width = gl.load(places), gl.to_tensor(2), gl.to_tensor(STEP)
    target = Target(height, width, rms_of(sums, height, width), table, strikes)
    gl.store(places, strike(sums, halves[:, None], ks[None, :], target, ACCUMULATOR))


@gluon.jit
def encode(
    ring: Ring,
    encoded: gl.tensor,
    records: gl.tensor,
    table: gl.tensor,
    tiles_m: gl.tensor,
    tiles_n: gl.tensor,
    steps: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    turn, depth = 0, steps * CFG.BLOCK_K
    tag = read_ticket(ring, await_full(ring, turn), TAG)
    while tag >= 0:
        tile_m = read_ticket(ring, turn >> 1, ROW) // CFG.BLOCK_M
        tile_n = read_ticket(ring, turn >> 1, COLUMN) // CFG.BLOCK_N
        a_due, b_due = tile_n, tile_m
        for step in range(steps):
            stage = await_full(ring, turn)
            if step == a_due:
                codes = encoded + (2 * tile_m).to(gl.int64) * depth + step * CFG.BLOCK_K
                a = view(ring.a, stage, CFG.a_tma != "rows")
                encode_block(a, codes, depth, row_weight, CFG.a_tma == "rows")
                a_due += tiles_n
            if step == b_due:
                codes = encoded + (2 * (tiles_m + tile_n)).to(gl.int64) * depth + step * CFG.BLOCK_K
                b = view(ring.b, stage, CFG.b_tma == "rows")
                encode_block(b, codes, depth, column_weight, CFG.b_tma != "rows")
                b_due += tiles_m
            release(ring, stage)
            turn = next_turn(turn, ring)
        if tag & STRUCK != 0:  # in the first step that it encoded of each operand
            strikes = gl.load(record_at(records, tag) + at.CHECKSUM_STRIKES)
            for of_b in range(2):
                line = gl.where(of_b == 1, tiles_m + tile_n, tile_m).to(gl.int64)
                first = gl.where(of_b == 1, tile_m, tile_n)
                if first < steps:
                    struck = encoded + 2 * line * depth + first * CFG.BLOCK_K
                    strike_encoding(struck, depth, table, strikes, CFG.BLOCK_K)
        tag = read_ticket(ring, await_full(ring, turn), TAG)
