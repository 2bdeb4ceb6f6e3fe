"""The warps that multiply the stages, store the tile, and sum ``u·C·w``."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from corechecker.kernels import layout as at
from corechecker.kernels.blocks import raw_sm
from corechecker.kernels.fingerprint import fingerprint_by
from corechecker.kernels.fused.ring import (
    COLUMN,
    ROW,
    STRUCK,
    TAG,
    TO_READ_BACK,
    Ring,
    await_full,
    next_turn,
    read_ticket,
    record_at,
    release,
    view,
)
from corechecker.kernels.fused.tools import (
    accumulator_layout,
    by_lane,
    index_along,
    reinterpret,
    some_rows,
    swizzled,
    sync_warps,
    tma_store,
    unseen_zero,
)
from corechecker.kernels.geometry import Tile, extent, tile_in
from corechecker.kernels.injection import (
    ACCUMULATOR,
    OUTPUT,
    Target,
    rms_of,
    strike,
    strike_in_memory,
)
from corechecker.kernels.layout import Problem, Scratch
from corechecker.kernels.numerics import (
    FP16_TINY,
    larger_or_nan,
    narrow_tile,
    rounding_excess,
    widen_tile,
)
from corechecker.kernels.product import room_in
from corechecker.kernels.quarters import lane_weight, row_weight, weight

ROUNDING_STEPS = gl.constexpr("prmt.b32 $1, $3, $4, 0x7632; sub.s32 $0, $2, $1;")
"""Two bf16 values in one word, less the upper halves of two fp32 values."""


class Work(NamedTuple):
    """What the multiplier knows of its tile: the ticket, and the table of faults."""

    row: Any
    column: Any
    tag: Any
    table: Any


@gluon.jit
def tile_of(p: Problem, work: Work, CFG: gl.constexpr) -> Tile:
    return tile_in(p, work.row // CFG.BLOCK_M, work.column // CFG.BLOCK_N, CFG)


@gluon.jit
def target_of(p: Problem, s: Scratch, work: Work, rms: gl.tensor, CFG: gl.constexpr) -> Target:
    height, width = extent(p, tile_of(p, work, CFG), CFG)
    strikes = gl.load(record_at(s.suspects, work.tag) + at.TILE_STRIKES)
    return Target(height, width, rms, work.table, strikes)


@gluon.jit
def strike_accumulator(acc: gl.tensor, room: gl.tensor, target: Target) -> gl.tensor:
    room += unseen_zero() * 4
    x = by_lane(acc)
    of_thread = room + index_along(x, 0) * acc.shape[1] + 2 * index_along(x, 2)
    places = of_thread + (8 * index_along(x, 1) + index_along(x, 3))
    gl.store(places, x)
    rows, columns = some_rows(acc.shape[1])
    strike_in_memory(room, rows, columns, 0, target, ACCUMULATOR)
    return gl.convert_layout(gl.load(places).reshape(acc.shape), acc.type.layout, True)


@gluon.jit
def strike_output(staging: gl.shared_memory_descriptor, LEFT: gl.constexpr, target: Target) -> None:
    """In place, eight rows of one swizzled block of columns at a time."""
    WIDTH: gl.constexpr = min(staging.shape[1], 64)
    DOWN: gl.constexpr = staging.shape[0] // 8
    PIECES: gl.constexpr = DOWN * staging.shape[1] // WIDTH
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0])
    pieces = reinterpret(staging, staging.dtype, [PIECES, 8, WIDTH], swizzled(WIDTH))
    sync_warps()
    for i in range(PIECES):
        x = pieces.index(i).load(LAYOUT)
        rows, columns = i % DOWN * 8 + index_along(x, 0), i // DOWN * WIDTH + index_along(x, 1)
        pieces.index(i).store(strike(x, rows, LEFT + columns, target, OUTPUT))


@gluon.jit
def misrounded(stored: gl.tensor, exact: gl.tensor) -> gl.tensor:
    """For each row and lane. It does not convert again, which would repeat the converter's fault.

    A bf16 value must be the upper half of its fp32 value, or the next one.
    """
    if stored.dtype == gl.bfloat16:
        given = [stored, exact]
        steps = gl.inline_asm_elementwise(ROUNDING_STEPS, "=r,=r,r,r,r", given, gl.int32, False, 2)
        wrong = gl.reduce_or(gl.split(by_lane(steps))[0], 1) & ~0x10001
    else:
        low, high = gl.split(by_lane(rounding_excess(stored, exact)))
        wrong = gl.where(gl.reduce(larger_or_nan(low, high), 1, larger_or_nan) <= FP16_TINY, 0, 1)
    return wrong


@gluon.jit
def write_half(
    acc: gl.tensor,
    LEFT: gl.constexpr,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    p: Problem,
    s: Scratch,
    work: Work,
    rms: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    """Stores half of a tile's columns, and notes in its record if they are ``misrounded``.

    It looks at what has arrived in shared memory, while the TMA takes that on.
    """
    LAYOUT: gl.constexpr = accumulator_layout(gl.num_warps(), acc.shape[1])
    exact = gl.convert_layout(acc, LAYOUT, assert_trivial=True)
    if CFG.has_addend:
        x = by_lane(exact)
        run, first = 8 * index_along(x, 1), work.column + LEFT
        of_thread = p.addend.data + gl.multiple_of(first, 8) + 2 * index_along(x, 2)
        bias = gl.load(of_thread + (run + index_along(x, 3)), run < p.n - first, 0.0)
        exact = gl.convert_layout((x + widen_tile(bias)).reshape(acc.shape), LAYOUT, True)
    result = narrow_tile(exact, staging.dtype)
    tma.store_wait(0)
    sync_warps()
    staging.store(result)
    if work.tag & STRUCK != 0:
        strike_output(staging, LEFT, target_of(p, s, work, rms, CFG))
    hopper.fence_async_shared()
    sync_warps()
    tma_store(out, [work.row, work.column + LEFT], staging)
    wrong = misrounded(staging.load(LAYOUT), exact).reshape((gl.num_warps(), 2, 32))
    wrong = gl.reduce_or(wrong, 1)
    state = record_at(s.suspects, work.tag) + at.STATE + 0 * wrong
    gl.atomic_or(state, gl.full_like(wrong, at.MISROUNDED), wrong != 0, sem="relaxed")


@gluon.jit
def add_lanes(one: gl.tensor, other: gl.tensor, BIT: gl.constexpr) -> gl.tensor:
    """Sums two values over pairs of lanes in one shuffle. The lane with BIT set gets ``other``."""
    upper = index_along(one, 2) & BIT != 0
    given = [gl.where(upper, one, other), gl.full(one.shape, BIT, gl.int32, one.type.layout)]
    SHUFFLE: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    theirs = gl.inline_asm_elementwise(SHUFFLE, "=f,f,r", given, gl.float32, False, 1)
    return gl.where(upper, other, one) + theirs


@gluon.jit
def sum_half(acc: gl.tensor) -> gl.tensor:
    """By warp, row and lane: partial sums of ``u·C·w``, and in the odd lanes of their squares."""
    x = by_lane(acc)
    terms = x * weight(8 * index_along(x, 1) + index_along(x, 3))
    sums = gl.sum(terms.permute((0, 2, 1, 3)).reshape((x.shape[0], 4, 2 * x.shape[1])), 2)
    rows, lanes = index_along(sums, 0) % (x.shape[0] // 2), index_along(sums, 1)
    sums = (sums * (row_weight(rows) * lane_weight(2 * lanes))).reshape((gl.num_warps(), 2, 8, 4))
    return add_lanes(gl.sum(sums, 1), gl.sum(sums * sums, 1), 1)


@gluon.jit
def observe(left: gl.tensor, right: gl.tensor, s: Scratch, work: Work) -> None:
    partials = gl.sum(add_lanes(sum_half(left), sum_half(right), 2), 1)
    of_warp = (work.tag >> 2) * gl.num_warps() + index_along(partials, 0)
    gl.store(s.observed + (4 * of_warp + index_along(partials, 1)).to(gl.uint32), partials)


@gluon.jit
def read_back(p: Problem, s: Scratch, work: Work, CFG: gl.constexpr) -> None:
    """So that the vote can tell a wrong result from a later change in memory."""
    # Triton only waits until a TMA store has left shared memory, not until it has arrived.
    ARRIVED: gl.constexpr = "cp.async.bulk.wait_group 0; fence.proxy.async.global; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(ARRIVED, "=r", [], gl.int32, False, 1)
    sync_warps()
    rows, columns = some_rows(CFG.BLOCK_N)
    t, record = tile_of(p, work, CFG), record_at(s.suspects, work.tag)
    gl.store(record + at.OWNER_RESULT, fingerprint_by(p.out, p, t, rows, columns, CFG))
    if CFG.has_addend:
        gl.store(record + at.ADDEND, fingerprint_by(p.addend, p, t, rows, columns, CFG))


@gluon.jit
def start_step(
    ring: Ring, stage: gl.tensor, acc: gl.tensor, ADDS: gl.constexpr, CFG: gl.constexpr
) -> gl.tensor:
    a, b = view(ring.a, stage, CFG.a_tma != "rows"), view(ring.b, stage, CFG.b_tma != "rows")
    return hopper.warpgroup_mma(a, b, acc, use_acc=ADDS, is_async=True)


@gluon.jit
def multiply(
    ring: Ring,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    p: Problem,
    s: Scratch,
    table: gl.tensor,
    sm: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = accumulator_layout(gl.num_warps(), CFG.BLOCK_N)
    turn = 0
    tag = read_ticket(ring, await_full(ring, turn), TAG)
    while tag >= 0:
        stage = turn >> 1
        work = Work(read_ticket(ring, stage, ROW), read_ticket(ring, stage, COLUMN), tag, table)
        # The first step stands apart, so that the last tile's registers are free in its epilogue.
        zeros = gl.zeros((CFG.BLOCK_M, CFG.BLOCK_N), gl.float32, LAYOUT)
        pending, turn = start_step(ring, stage, zeros, False, CFG), next_turn(turn, ring)
        for _ in range(CFG.BLOCK_K, p.k, CFG.BLOCK_K):
            before, stage = stage, await_full(ring, turn)
            pending = start_step(ring, stage, pending, True, CFG)
            pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (pending,)))
            release(ring, before)
            turn = next_turn(turn, ring)
        acc = hopper.warpgroup_mma_wait(0, (pending,))
        release(ring, stage)

        rms = 0.0
        if tag & STRUCK != 0:
            height, width = extent(p, tile_of(p, work, CFG), CFG)
            rms = rms_of(acc, height, width)
            acc = strike_accumulator(acc, room_in(s, CFG), target_of(p, s, work, rms, CFG))
        left, right = gl.split(acc.reshape((CFG.BLOCK_M, 2, CFG.BLOCK_N // 2)).permute((0, 2, 1)))
        observe(left, right, s, work)
        write_half(left, 0, out, staging, p, s, work, rms, CFG)
        write_half(right, CFG.BLOCK_N // 2, out, staging, p, s, work, rms, CFG)
        if tag & TO_READ_BACK != 0:
            read_back(p, s, work, CFG)
        tag = read_ticket(ring, await_full(ring, turn), TAG)
    tma.store_wait(0)
    if raw_sm() != sm:
        gl.atomic_or(s.counters + at.MOVED, 1, sem="relaxed")
