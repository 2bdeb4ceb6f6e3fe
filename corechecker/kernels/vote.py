"""The vote on a suspect: who may witness it, when it is decided, and its repair and ballot."""

import triton
import triton.language as tl

from corechecker.datatypes import ledger
from corechecker.kernels import layout as at
from corechecker.kernels.checksum import FAIL, GROSS, INFINITY, panel_of
from corechecker.kernels.fingerprint import PIECE, fingerprint
from corechecker.kernels.geometry import Tile, part_of
from corechecker.kernels.layout import DeviceBuffers, Matrix, Problem, Scratch
from corechecker.kernels.numerics import INTERPRETED, widen

ISOLATED = tl.constexpr(ledger.ISOLATED)
SLIVER = tl.constexpr(32 if INTERPRETED else 1)
"""Rows measured at a time. A dissent is rare, so few registers matter more than speed."""


@triton.jit
def take_vote_slot(record: tl.tensor, sm: tl.tensor) -> tl.tensor:
    """The first free slot; NOBODY if there is none or this SM's TPC already has a say."""
    tpc = (sm >> 1).to(tl.int64)
    undecided = tl.atomic_or(record + at.STATE, 0, sem="relaxed") & at.DECIDED == 0
    looking = undecided & (tpc != tl.load(record + at.OWNER) >> 1)
    slot = tl.full((), at.NOBODY, tl.int32)
    for i in tl.static_range(at.VOTE_SLOTS):
        if looking:
            cell = record + at.FIRST_SLOT + i * at.SLOT + at.SLOT_TPC
            holder = tl.atomic_cas(cell, tl.full((), at.NOBODY, tl.int64), tpc)
            slot = tl.where(holder == at.NOBODY, i, slot)
            looking = (holder != at.NOBODY) & (holder != tpc)
    return slot


@triton.jit
def replay_tile_for(s: Scratch, t: Tile, CFG: tl.constexpr) -> Matrix:
    """This block's replay tile, as a matrix that holds only tile ``t``."""
    row = tl.program_id(0).to(tl.int64) * CFG.BLOCK_M - t.row
    return Matrix(s.replay_tiles + row * CFG.BLOCK_N - t.column, 0, CFG.BLOCK_N, 1)


@triton.jit
def read_vote(
    record: tl.tensor, state: tl.tensor, slot: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Whether a slot had voted by ``state``; its result, view of memory, accumulator and grade."""
    voted = (state >> slot) & 1 != 0
    cells = record + at.FIRST_SLOT + slot * at.SLOT
    result = tl.load(cells + at.SLOT_RESULT, mask=voted, other=0, volatile=True)
    stored = tl.load(cells + at.SLOT_STORED, mask=voted, other=0, volatile=True)
    both = tl.load(cells + at.SLOT_GRADE, mask=voted, other=0, volatile=True)
    return voted, result, stored, both >> at.GRADE_BITS, both & at.GRADE_MASK


@triton.jit
def watch(buffers: DeviceBuffers, sm: tl.tensor, bar: tl.tensor) -> None:
    """Has every later tile of an SM replayed, without waiting for the host."""
    if sm != at.NOBODY:
        before = tl.atomic_or(
            buffers.sm_status + sm, tl.where(bar, at.WATCHED | at.OUTVOTED, at.WATCHED)
        )
        if bar & (before & at.OUTVOTED == 0):
            barred = tl.atomic_add(buffers.totals + at.BARRED_SMS, 1)
            if barred < buffers.most_barred:
                tl.atomic_or(buffers.sm_status + sm, at.BARRED)


@triton.jit
def watch_dissenters(
    buffers: DeviceBuffers,
    record: tl.tensor,
    state: tl.tensor,
    owner_result: tl.tensor,
    truth: tl.tensor,
    by_sums: tl.tensor,
    true_sums: tl.tensor,
) -> None:
    """One whose accumulator alone is wrong goes on voting: no other loss may ever convict it."""
    if owner_result != truth:
        watch(buffers, tl.load(record + at.OWNER), True)
    for slot in range(at.VOTE_SLOTS):
        voted, result, _stored, sums, _grade = read_vote(record, state, slot)
        if voted & ((result != truth) | (by_sums & (sums != true_sums))):
            cell = record + at.FIRST_SLOT + slot * at.SLOT + at.SLOT_SM
            watch(buffers, tl.load(cell, volatile=True), result != truth)


@triton.jit
def close(s: Scratch, record: tl.tensor) -> None:
    """The ballot needs no further witness."""
    tl.atomic_or(record + at.STATE, at.DECIDED)
    tl.atomic_add(s.counters + at.CLOSED, 1)


@triton.jit
def raise_alarm(buffers: DeviceBuffers) -> None:
    tl.store(buffers.alarm, 1)  # not an atomic, which the host's memory may not take


@triton.jit
def log_ballot(
    p: Problem,
    s: Scratch,
    buffers: DeviceBuffers,
    t: Tile,
    record: tl.tensor,
    state: tl.tensor,
    owner_result: tl.tensor,
    call: tl.tensor,
    CFG: tl.constexpr,
) -> None:
    slot = tl.atomic_add(buffers.totals + at.LOGGED, 1)
    raise_alarm(buffers)
    if slot < buffers.capacity:
        ballot = buffers.ballots + slot * (at.RECORD + CFG.words)
        fields = tl.arange(0, at.RECORD)
        # Other blocks may still be changing the state, and the slots that have not voted.
        slots = tl.maximum(fields - at.FIRST_SLOT, 0) // at.SLOT
        settled = tl.where(fields < at.FIRST_SLOT, fields != at.STATE, (state >> slots) & 1 != 0)
        settled &= fields != slots * at.SLOT + at.FIRST_SLOT + at.SLOT_TPC
        cells = tl.load(record + fields, mask=settled, other=0, volatile=True)
        cells = tl.where(fields == at.STATE, state, tl.where(fields == at.CALL, call, cells))
        cells = tl.where(fields == at.OWNER_RESULT, owner_result, cells)
        cells = tl.where(fields == at.EXTENT, CFG.BLOCK_M * 65536 + CFG.BLOCK_N, cells)
        tl.store(ballot + fields, cells)
        words = tl.arange(0, CFG.words)
        sms = tl.load(s.b_sms + panel_of(p, t.group, t.tile_n, CFG) * CFG.words + words)
        sms |= tl.load(s.a_sms + t.tile_m * CFG.words + words)
        tl.store(ballot + at.RECORD + words, sms.to(tl.int64))


@triton.jit
def finite_size(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < INFINITY, tl.abs(x), 0.0)


@triton.jit
def store_error(cell: tl.tensor, gap: tl.tensor, sizes: tl.tensor) -> None:
    error = tl.where(gap == 0, 0.0, gap / tl.max(tl.max(sizes, 1), 0))
    tl.atomic_xchg(cell, error.to(tl.int32, bitcast=True).to(tl.int64))


@triton.jit
def measure_dissent(
    replay_tile: Matrix, p: Problem, t: Tile, slot: tl.tensor, CFG: tl.constexpr
) -> tl.tensor:
    """Fills in the slot's errors, as the simulator's ``error_of`` does. Counts what differs."""
    gaps = tl.full((SLIVER, CFG.BLOCK_N), 0, tl.float32)
    own_sizes, stored_sizes, differing = gaps, gaps, gaps
    for first in range(0, CFG.BLOCK_M, SLIVER):
        own_at, inside = part_of(replay_tile, p, t, first, 0, SLIVER, CFG.BLOCK_N)
        in_memory, inside = part_of(p.out, p, t, first, 0, SLIVER, CFG.BLOCK_N)
        own = widen(tl.load(own_at, mask=inside, other=0.0, cache_modifier=".cg"))
        stored = widen(tl.load(in_memory, mask=inside, other=0.0, cache_modifier=".cg"))
        apart = tl.abs(own - stored)
        alike = (own == stored) | ((own != own) & (stored != stored))
        gaps = tl.maximum(gaps, tl.where(alike, 0.0, tl.where(apart != apart, INFINITY, apart)))
        differing += tl.where(alike, 0.0, 1.0)
        own_sizes = tl.maximum(own_sizes, finite_size(own))
        stored_sizes = tl.maximum(stored_sizes, finite_size(stored))
    gap = tl.max(tl.max(gaps, 1), 0)
    store_error(slot + at.SLOT_STORED_ERROR, gap, own_sizes)
    store_error(slot + at.SLOT_OWN_ERROR, gap, stored_sizes)
    return tl.sum(tl.sum(differing, 1), 0)


@triton.jit
def repair(replay_tile: Matrix, p: Problem, t: Tile, CFG: tl.constexpr) -> None:
    for first in range(0, CFG.BLOCK_M, PIECE):
        source, inside = part_of(replay_tile, p, t, first, 0, PIECE, CFG.BLOCK_N)
        target, inside = part_of(p.out, p, t, first, 0, PIECE, CFG.BLOCK_N)
        tl.store(target, tl.load(source, mask=inside), mask=inside)


@triton.jit
def needs_witness(state: tl.tensor) -> tl.tensor:
    """1 if to leave an undecided record so is "could not check", and else 0.

    An audit may be left, and so may a tile that a witness has confirmed: on a busy GPU a second
    may never come. But neither may once a witness has seen something wrong.
    """
    unconfirmed = state & (at.OWED | at.CONFIRMED) == at.OWED
    return (unconfirmed | (state & at.DOUBTED != 0)).to(tl.int64)


@triton.jit
def cast_vote(
    p: Problem,
    s: Scratch,
    buffers: DeviceBuffers,
    t: Tile,
    record: tl.tensor,
    slot: tl.tensor,
    witness: tl.tensor,
    sums: tl.tensor,
    my_grade: tl.tensor,
    other_sums: tl.tensor,
    call: tl.tensor,
    flags: tl.tensor,
    CFG: tl.constexpr,
) -> None:
    """Votes for this block's replay tile, and acts if this vote decides the ballot.

    The first witness to agree with an earlier one decides it, or else the last to vote. So exactly
    one block does, and the votes it counts were all cast before the tile could be rewritten.
    If the two differ in their ``sums``, one has an error that rounding hid. The ballot then stays
    open for a third witness, which shows only whose error it is.

    An owner that has not read its tile back answers for what is stored only if its own registers
    were wrong: it has ``other_sums``, or has found its own rounding wrong.
    """
    replay_tile = replay_tile_for(s, t, CFG)
    result = fingerprint(replay_tile, p, t, CFG)
    stored = fingerprint(p.out, p, t, CFG)
    cells = record + at.FIRST_SLOT + slot * at.SLOT
    tl.atomic_xchg(cells + at.SLOT_SM, witness.to(tl.int64))
    tl.atomic_xchg(cells + at.SLOT_RESULT, result)
    tl.atomic_xchg(cells + at.SLOT_STORED, stored)
    tl.atomic_xchg(cells + at.SLOT_GRADE, sums << at.GRADE_BITS | my_grade.to(tl.int64))
    filed_as = tl.atomic_or(record + at.STATE, 0, sem="relaxed")
    read_back, misrounded = filed_as & at.READ_BACK != 0, filed_as & at.MISROUNDED != 0
    if result != stored:
        differing = measure_dissent(replay_tile, p, t, cells, CFG)
        if CFG.fused:
            flags |= tl.where((differing > ISOLATED) & ~misrounded, at.OPERAND_IN_DOUBT, 0)
    owner_result = tl.where(read_back, tl.load(record + at.OWNER_RESULT), stored)
    doubts = (result != stored) | (result != owner_result)
    # A block that has moved may have shared its TPC with the other.
    apart = (witness != at.NOBODY) & (tl.load(record + at.OWNER) != at.NOBODY)
    confirms = tl.where(apart & (my_grade < GROSS), at.CONFIRMED, 0)
    mine = (1 << slot) | tl.where(doubts, at.DOUBTED, confirms)
    before = tl.atomic_or(record + at.STATE, mine.to(tl.int64), sem="acq_rel")
    state = before | mine | flags

    x_voted, x_result, x_stored, x_sums, x_grade = read_vote(
        record, before, (slot + 1) % at.VOTE_SLOTS
    )
    y_voted, y_result, y_stored, y_sums, y_grade = read_vote(
        record, before, (slot + 2) % at.VOTE_SLOTS
    )
    last = x_voted & y_voted
    if ~(last & (x_result == y_result) & (x_stored == y_stored)):
        with_x = x_voted & (x_result == result) & (x_stored == stored)
        with_y = y_voted & (y_result == result) & (y_stored == stored)
        agreed = with_x | with_y
        closing = agreed | last
        still_needed = tl.where(closing, 0, needs_witness(state))
        tl.atomic_add(buffers.totals + at.UNWITNESSED, still_needed - needs_witness(before))
        if closing:
            split = sums != tl.where(with_x, x_sums, y_sums)
            if last | ~split:
                close(s, record)
            tl.atomic_add(buffers.totals + at.REPLAYED, 1)
            pair_grade = tl.minimum(my_grade, tl.where(with_x, x_grade, y_grade))
            # If the owner met the checksum and the witnesses do not, an operand has changed since.
            # If none of them does, the checksum may be at fault, and the host decides.
            credible = (pair_grade < FAIL) | (tl.load(record + at.OWNER_GRADE) >= FAIL)
            credible |= state & at.CONTESTED != 0
            if CFG.has_addend:
                if read_back:
                    credible &= fingerprint(p.addend, p, t, CFG) == tl.load(record + at.ADDEND)
            if agreed & credible & (result != stored):
                repair(replay_tile, p, t, CFG)
                state |= at.REWRITTEN
                if ~(read_back | other_sums | misrounded):
                    owner_result = result
                    watch(buffers, tl.load(record + at.OWNER), False)  # so that it reads back
            if last | split | (result != stored) | (pair_grade == GROSS):
                truth = tl.where(agreed, result, owner_result)
                watch_dissenters(buffers, record, state, owner_result, truth, False, sums)
                log_ballot(p, s, buffers, t, record, state, owner_result, call, CFG)
    elif (result != x_result) | (sums != x_sums) | (sums != y_sums):
        # The other two have decided the ballot. If they logged it, the host merges the two.
        if x_sums != y_sums:
            close(s, record)
        middle = tl.where(x_sums == y_sums, x_sums, sums)
        by_sums = (middle == x_sums) | (middle == y_sums)
        owner_result = tl.where(read_back, owner_result, x_result)
        watch_dissenters(buffers, record, state, owner_result, x_result, by_sums, middle)
        state |= (1 << slot) * at.LATE
        log_ballot(p, s, buffers, t, record, state, owner_result, call, CFG)
