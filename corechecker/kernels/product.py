"""The product. The replay shares its dot routine and epilogue, so that the bits agree."""

import triton
import triton.language as tl

from corechecker.kernels import layout as at
from corechecker.kernels.blocks import allowance, current_sm, standing_of, take
from corechecker.kernels.checksum import DOUBT, INFINITY, PASS, grade, worst
from corechecker.kernels.fingerprint import fingerprint
from corechecker.kernels.geometry import Tile, addresses, tile_at, tile_of
from corechecker.kernels.injection import ACCUMULATOR, OUTPUT, corrupt
from corechecker.kernels.layout import Board, Matrix, Problem, Scratch
from corechecker.kernels.numerics import dot, load_operand, narrow, widen


@triton.jit
def accumulate(p: Problem, t: Tile, V: tl.constexpr) -> tl.tensor:
    """One tile of ``A·B`` in fp32. Padding is zero."""
    rows = t.row + tl.arange(0, V.rows)
    columns = t.column + tl.arange(0, V.columns)
    ks = tl.arange(0, V.depth)
    a_block = addresses(p.a, t.group, rows, t.k_start + ks)
    b_block = addresses(p.b, t.group, t.k_start + ks, columns)
    step = tl.full((), V.depth, tl.int64)
    acc = tl.full((V.rows, V.columns), 0, tl.float32)
    for k in range(t.k_start, t.k_end, V.depth):
        left = ks < t.k_end - k
        a = load_operand(a_block, (rows < t.row_end)[:, None] & left[None, :], V.precision)
        b = load_operand(b_block, left[:, None] & (columns < p.n)[None, :], V.precision)
        acc = dot(a, b, acc, V.precision)
        a_block += step * p.a.column_stride
        b_block += step * p.b.row_stride
    return acc


@triton.jit
def finish(acc: tl.tensor, p: Problem, t: Tile, V: tl.constexpr) -> tl.tensor:
    """``alpha·acc + beta·addend``, in fp32."""
    if V.scaled:
        acc *= p.alpha
    if V.has_addend:
        pointers, inside = tile_of(p.addend, p, t, 0, V.rows, V)
        acc += widen(tl.load(pointers, mask=inside, other=0.0)) * p.beta
    return acc


@triton.jit
def store_tile(target: Matrix, result: tl.tensor, p: Problem, t: Tile, V: tl.constexpr) -> None:
    pointers, inside = tile_of(target, p, t, 0, V.rows, V)
    tl.store(pointers, result, mask=inside)


@triton.jit
def grade_rounding(result: tl.tensor, exact: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """DOUBT if a 16-bit result is over half an ulp from its fp32 value, which no sum can tell."""
    if result.dtype == tl.bfloat16:
        near = tl.fma(tl.abs(exact), -(2.0**-8), tl.abs(widen(result) - exact)) <= 2.0**-126
    else:
        near = tl.fma(tl.abs(exact), -(2.0**-11), tl.abs(widen(result) - exact)) <= 2.0**-25
    if V.has_addend:
        near |= ~(tl.abs(exact) < INFINITY)  # an attention mask
    return worst(tl.max(tl.where(near, PASS, DOUBT), 1))


@triton.jit
def file_suspect(
    p: Problem,
    s: Scratch,
    board: Board,
    t: Tile,
    index: tl.tensor,
    owner: tl.tensor,
    owner_grade: tl.tensor,
    owed: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Opens a record, with every seat free, for a tile that has just been stored."""
    # Reading the tile back now lets the vote tell a wrong result from a later change in memory.
    result = fingerprint(p.out, p, t, V)
    fields = tl.arange(0, at.RECORD)
    record = tl.full((at.RECORD,), at.NOBODY, tl.int64)
    record = tl.where(fields == at.INDEX, index, record)
    record = tl.where(fields == at.STATE, tl.where(owed, at.OWED, 0), record)
    record = tl.where(fields == at.GROUP, t.group, record)
    record = tl.where(fields == at.ROW, t.row, record)
    record = tl.where(fields == at.COLUMN, t.column, record)
    record = tl.where(fields == at.OWNER, owner, record)
    record = tl.where(fields == at.OWNER_RESULT, result, record)
    record = tl.where(fields == at.OWNER_GRADE, owner_grade, record)
    slot = tl.atomic_add(s.counters + at.FILED, 1, sem="relaxed")
    tl.store(s.suspects + slot.to(tl.int64) * at.RECORD + fields, record)
    tl.atomic_add(board.totals + at.UNWITNESSED, owed.to(tl.int64), sem="relaxed")


@triton.jit(do_not_specialize=["tiles", "share", "launch", "audit_stride", "audit_phase"])
def product_kernel(
    p: Problem,
    s: Scratch,
    board: Board,
    placement: tl.tensor,
    faults: tl.tensor,
    tiles: tl.tensor,
    share: tl.tensor,
    launch: tl.tensor,
    audit_stride: tl.tensor,
    audit_phase: tl.tensor,
    V: tl.constexpr,
    CHECK: tl.constexpr,
) -> None:
    """``out = alpha·A·B + beta·addend``. Each block takes tiles from a queue until it is empty.

    With CHECK, it grades each accumulator before rounding. It files a tile for replay if the grade
    is not PASS, if its SM is watched, or if ``index % audit_stride == audit_phase``.
    """
    sm = current_sm(placement, 0)
    standing = standing_of(board, sm)
    queue = s.counters + at.PRODUCT_QUEUE
    share = allowance(queue, share, standing & at.QUARANTINED != 0)
    index = take(queue, share, tiles)
    while index < tiles:
        t = tile_at(p, index, tiles, V)
        if t.row < t.row_end:
            acc = accumulate(p, t, V)
            acc = corrupt(
                acc, t.row_end - t.row, p.n - t.column, faults, sm, launch, index, ACCUMULATOR
            )
            if CHECK:
                owner_grade = grade(acc, p, s, board, t, V)
            exact = finish(acc, p, t, V)
            result = narrow(exact, p.out.data.dtype.element_ty)
            result = corrupt(
                result, t.row_end - t.row, p.n - t.column, faults, sm, launch, index, OUTPUT
            )
            if CHECK and result.dtype != tl.float32:
                owner_grade = tl.maximum(owner_grade, grade_rounding(result, exact, V))
            store_tile(p.out, result, p, t, V)
            if CHECK:
                owner = sm
                sm = current_sm(placement, 1)
                if sm != owner:
                    owner = tl.full((), at.NOBODY, tl.int32)
                    standing |= standing_of(board, sm)
                owed = (owner_grade != PASS) | (standing & at.WATCHED != 0)
                if owed | (index % audit_stride == audit_phase):
                    file_suspect(p, s, board, t, index, owner, owner_grade, owed, V)
        share -= 1
        index = take(queue, share, tiles)
