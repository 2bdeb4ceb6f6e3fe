"""The replay: witnesses recompute each suspect, and bring their result to its vote."""

import triton
import triton.language as tl

from corechecker.kernels import layout as at
from corechecker.kernels.blocks import await_previous_kernel, current_sm, status_of
from corechecker.kernels.checksum import DOUBT, PASS, grade, limits_of, worst
from corechecker.kernels.fingerprint import PIECE, total_of, words_of
from corechecker.kernels.geometry import Tile, extent, part_of, tile_at
from corechecker.kernels.injection import (
    ACCUMULATOR,
    OUTPUT,
    Target,
    choose,
    strike,
    strike_in_memory,
)
from corechecker.kernels.layout import DeviceBuffers, Injection, Problem, Scratch
from corechecker.kernels.numerics import narrow
from corechecker.kernels.product import accumulate, describe_operands, finish, room_in
from corechecker.kernels.quarters import grade_quarters, verify
from corechecker.kernels.vote import cast_vote, replay_tile_for, take_vote_slot

WIPE = tl.constexpr(2048)


@triton.jit
def recompute(
    p: Problem, s: Scratch, t: Tile, A_TMA: tl.constexpr, B_TMA: tl.constexpr, CFG: tl.constexpr
) -> None:
    """Lays out a tile's accumulator in this block's room.

    An order of "any" is told from the strides. One binary, which is slow to compile, then serves
    all three passes of a linear layer.
    """
    if A_TMA == "any":
        if p.a.column_stride == 1:
            recompute(p, s, t, "rows", B_TMA, CFG)
        else:
            recompute(p, s, t, "columns", B_TMA, CFG)
    elif B_TMA == "any":
        if p.b.column_stride == 1:
            recompute(p, s, t, A_TMA, "rows", CFG)
        else:
            recompute(p, s, t, A_TMA, "columns", CFG)
    else:
        a_described, b_described = describe_operands(p, A_TMA, B_TMA, CFG)
        acc = accumulate(p, a_described, b_described, t, A_TMA, B_TMA, CFG)
        tl.debug_barrier()  # the last tile may still be in use
        rows, columns = tl.arange(0, CFG.BLOCK_M), tl.arange(0, CFG.BLOCK_N)
        tl.store(room_in(s, CFG) + rows[:, None] * CFG.BLOCK_N + columns[None, :], acc)
        tl.debug_barrier()


@triton.jit
def target_in(
    room: tl.tensor, p: Problem, t: Tile, table: tl.tensor, strikes: tl.tensor, CFG: tl.constexpr
) -> Target:
    """Only a tile that is struck has its RMS taken."""
    height, width = extent(p, t, CFG)
    places = tl.arange(0, PIECE * CFG.BLOCK_N)
    squares = tl.full(places.shape, 0, tl.float32)
    for first in tl.range(0, tl.where(strikes != 0, height, 0), PIECE, num_stages=1):
        part = tl.load(room + first * CFG.BLOCK_N + places)
        squares += part * part
    return Target(height, width, tl.sqrt(tl.sum(squares, 0) / (height * width)), table, strikes)


@triton.jit
def examine(
    p: Problem,
    s: Scratch,
    buffers: DeviceBuffers,
    t: Tile,
    target: Target,
    CFG: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Fills the replay tile. Gives the accumulator's fingerprint, its grade on the general path,
    and whether it is finite.

    It goes through memory, some rows at a time. That is far quicker to compile than a whole tile.
    """
    room, rows, columns = room_in(s, CFG), tl.arange(0, PIECE), tl.arange(0, CFG.BLOCK_N)
    if target.strikes != 0:
        strike_in_memory(room, rows, columns, 0, target, ACCUMULATOR)
    words = tl.full((PIECE, CFG.BLOCK_N), 0, tl.uint64)
    grades, probe = tl.full((PIECE,), PASS, tl.int32), tl.full(words.shape, 0, tl.float32)
    for first in tl.range(0, CFG.BLOCK_M, PIECE, num_stages=1):
        positions = (first + rows)[:, None] * CFG.BLOCK_N + columns[None, :]
        part = tl.load(room + positions)
        words += words_of(part, positions)
        probe += part * 0  # NaN for all that is not finite
        if not CFG.fused:
            grades = tl.maximum(grades, grade(part, limits_of(p, s, t, first + rows, CFG), buffers))
        result = narrow(finish(part, p, t, first, 0, CFG), p.out.data.dtype.element_ty)
        if target.strikes != 0:
            result = strike(result, (first + rows)[:, None], columns[None, :], target, OUTPUT)
        pointers, inside = part_of(replay_tile_for(s, t, CFG), p, t, first, 0, PIECE, CFG.BLOCK_N)
        tl.store(pointers, result, mask=inside)
    return total_of(words) >> at.GRADE_BITS, worst(grades), tl.sum(tl.sum(probe, 1), 0) == 0


@triton.jit
def note_non_finite(buffers: DeviceBuffers, call: tl.tensor) -> None:
    if call < at.MOST_CALLS:
        bit = tl.full((), 1, tl.int64) << (call & 31)
        tl.atomic_or(buffers.totals + at.CALL_BITS + (call >> 5), bit, sem="relaxed")
        tl.atomic_or(buffers.totals + at.NON_FINITE, 1, sem="relaxed")


@triton.jit(do_not_specialize=["tiles", "call", "flags", "wipe"])
def replay_kernel(
    p: Problem,
    s: Scratch,
    buffers: DeviceBuffers,
    CFG: tl.constexpr,
    faults: Injection,
    tiles: tl.tensor,
    call: tl.tensor,
    flags: tl.tensor,
    wipe: tl.tensor,
) -> None:
    """Each block passes once over the suspects, and witnesses those where it gets a slot.

    After a fused product, the blocks first find the suspects together.
    ``flags`` go into each ballot's state. The blocks also zero ``wipe`` words for the next call.
    """
    await_previous_kernel(CFG)
    for first in range(tl.program_id(0) * WIPE, wipe, tl.num_programs(0) * WIPE):
        words = first + tl.arange(0, WIPE)
        tl.store(s.next_zeroed + words, 0, mask=words < wipe)
    if CFG.fused:
        sm = current_sm()
        barred = status_of(buffers, sm) & at.BARRED != 0
        filed = verify(p, s, buffers, faults, sm, barred, tiles, CFG)
    else:
        filed = tl.load(s.counters + at.FILED)
    if filed > 0:
        sm = current_sm()
        # Blocks start at different suspects, so that a wave of them is replayed side by side.
        position = tl.program_id(0).to(tl.int64) * filed // tl.num_programs(0)
        end = tl.where(status_of(buffers, sm) & at.BARRED == 0, position + filed, position)
        while position < end:
            record = s.suspects + tl.load(s.filed + position % filed).to(tl.int64) * at.RECORD
            slot = take_vote_slot(record, sm)
            if slot != at.NOBODY:
                index = tl.load(record + at.INDEX).to(tl.int32)
                t = tile_at(p, index, tiles, CFG)
                recompute(p, s, t, CFG.a_tma, CFG.b_tma, CFG)
                strikes = choose(faults.tiles, sm, faults.launch, -1 - index)
                target = target_in(room_in(s, CFG), p, t, faults.tiles, strikes, CFG)
                sums, my_grade, finite = examine(p, s, buffers, t, target, CFG)
                other_sums = True
                if CFG.fused:
                    my_grade, other_sums = grade_quarters(room_in(s, CFG), p, s, t, CFG)
                if (my_grade == DOUBT) & ~finite:  # and not worse, as this SM's own NaN would be
                    note_non_finite(buffers, call)
                now = current_sm()
                witness = tl.where(now == sm, sm, at.NOBODY)
                cast_vote(
                    p, s, buffers, t, record, slot, witness, sums, my_grade, other_sums, call,
                    flags, CFG,
                )  # fmt: skip
                sm = now
            closed = tl.atomic_add(s.counters + at.CLOSED, 0, sem="relaxed")
            position = tl.where(closed == filed, end, position + 1)
