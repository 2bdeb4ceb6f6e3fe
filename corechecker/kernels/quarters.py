"""The fused product's checksum: each quarter of a tile must satisfy ``u·C·w = (u·A)·(B·w)``.

fused/ forms the left side and the two encodings. Here they are judged: by ``verify`` for every
tile, and by ``grade_quarters`` for a witness's own result.
"""

import triton
import triton.language as tl

from corechecker.datatypes import limit
from corechecker.kernels import layout as at
from corechecker.kernels.blocks import may_work, take
from corechecker.kernels.checksum import (
    DOUBT,
    FAIL,
    GROSS,
    GROSS_FACTOR,
    GROSS_FLOOR,
    INFINITY,
    LARGEST_SCALE,
    LIMIT_FLOOR,
    LOST_SQUARE,
    PASS,
    SMALLEST_SQUARES,
)
from corechecker.kernels.geometry import Tile, addresses, position_of
from corechecker.kernels.injection import corrupt
from corechecker.kernels.layout import DeviceBuffers, Injection, Matrix, Problem, Scratch
from corechecker.kernels.numerics import widen

weight, lane_weight = triton.jit(limit.weight), triton.jit(limit.lane_weight)

SIDE = tl.constexpr(2)
"""An item of ``verify`` is this many tiles by this many, which share their encodings' reads."""

FILING = tl.constexpr(256)
SUM_ERROR = tl.constexpr(limit.SUM_ERROR)
QUARTER_ERROR_PER_TERM = tl.constexpr(limit.QUARTER_ERROR_PER_TERM)
ONE_SIGN_FACTOR = tl.constexpr(limit.ONE_SIGN_FACTOR)
SAME_SUMS = tl.constexpr(limit.SAME_SUMS)


@triton.jit
def row_weight(i: tl.tensor) -> tl.tensor:
    return weight(i + 64)


@triton.jit
def column_weight(j: tl.tensor) -> tl.tensor:
    """In two factors, so that all threads' registers have the same weights, as immediates."""
    return weight(j & ~6) * lane_weight(j)


@triton.jit
def owners_sums(
    s: Scratch, position: tl.tensor, lower: tl.tensor, right: tl.tensor, CFG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A quarter's ``u·C·w`` and its squares, from the partial sums of its owner's warps."""
    WARPS: tl.constexpr = CFG.BLOCK_M // 32
    partials = s.observed + (2 * position.to(tl.int64) + lower) * (4 * WARPS) + 2 * right
    seen, squares = tl.load(partials), tl.load(partials + 1)
    for warp in tl.static_range(1, WARPS):
        seen += tl.load(partials + 4 * warp)
        squares += tl.load(partials + 4 * warp + 1)
    return seen, squares


@triton.jit
def unit_of(p: Problem) -> tl.tensor:
    return p.k.to(tl.float32) * QUARTER_ERROR_PER_TERM + SUM_ERROR


@triton.jit
def grade_sums(
    seen: tl.tensor, squares: tl.tensor, expected: tl.tensor, scale: tl.tensor, p: Problem
) -> tl.tensor:
    """Up to FAIL. ``scale`` is ``‖u·A‖·‖B·w‖``, negative if that is too small to be known.

    The weights have random signs, so the norms of weighted sums estimate those of their terms.
    Every comparison is written so that NaN fails.
    """
    k = p.k.to(tl.float32)
    size, spread = tl.sqrt(squares), tl.abs(scale) / tl.sqrt(k)
    # The share of the squares that terms of random sign would not explain.
    aligned = tl.where(spread < size, 1 - (spread / size) * (spread / size), 0.0)
    shrinkage = k * (ONE_SIGN_FACTOR * QUARTER_ERROR_PER_TERM) * aligned
    bound = unit_of(p) * (size + spread) + shrinkage * tl.maximum(size, tl.abs(expected))
    bound += LIMIT_FLOOR
    passes = (tl.abs(seen - expected) <= bound) & (bound < INFINITY)
    measurable = (scale > 0) & (scale < LARGEST_SCALE) & (tl.abs(expected) < INFINITY)
    return tl.where(passes, PASS, tl.where(measurable, FAIL, DOUBT))


@triton.jit
def judge_item(
    p: Problem, s: Scratch, faults: Injection, sm: tl.tensor, item: tl.tensor, CFG: tl.constexpr
) -> None:
    """Multiplies the encodings of SIDE by SIDE tiles, and grades them. The threads divide K."""
    HALVES: tl.constexpr = 2 * SIDE
    SPAN: tl.constexpr = 8 * CFG.BLOCK_M  # four values for each thread
    tiles_m, tiles_n = tl.cdiv(p.m, CFG.BLOCK_M), tl.cdiv(p.n, CFG.BLOCK_N)
    depth, across = tl.cdiv(p.k, CFG.BLOCK_K) * CFG.BLOCK_K, (tiles_n + SIDE - 1) // SIDE
    rows = item // across * HALVES + tl.arange(0, HALVES)[:, None]
    columns = item % across * HALVES + tl.arange(0, HALVES)[None, :]
    inside = (rows < 2 * tiles_m) & (columns < 2 * tiles_n)
    rows, columns = tl.minimum(rows, 2 * tiles_m - 1), tl.minimum(columns, 2 * tiles_n - 1)
    position = rows // 2 * tiles_n + columns // 2
    seen, squares = owners_sums(s, position, rows % 2, columns % 2, CFG)
    record = s.suspects + position.to(tl.int64) * at.RECORD
    flagged = tl.load(record + at.STATE) & (at.READ_BACK | at.MISROUNDED) != 0

    ks = tl.arange(0, SPAN)[None, None, :]
    a_codes = s.encoded + rows.to(tl.int64)[:, :, None] * depth + ks
    b_codes = s.encoded + (2 * tiles_m + columns).to(tl.int64)[:, :, None] * depth + ks
    products = tl.full((HALVES, HALVES, SPAN), 0, tl.float32)
    a_squares = tl.full((HALVES, 1, SPAN), 0, tl.float32)
    b_squares = tl.full((1, HALVES, SPAN), 0, tl.float32)
    for k in tl.range(0, depth, SPAN, num_stages=1):
        a = tl.load(a_codes + k, mask=ks < depth - k, other=0.0)
        b = tl.load(b_codes + k, mask=ks < depth - k, other=0.0)
        products += a * b
        a_squares += a * a
        b_squares += b * b
    a_total, b_total = tl.sum(a_squares, 2), tl.sum(b_squares, 2)
    scale = tl.sqrt(a_total) * tl.sqrt(b_total)
    scale = tl.where(tl.minimum(a_total, b_total) >= SMALLEST_SQUARES, scale, -scale)
    height, width = 2 * tiles_m - item // across * HALVES, 2 * tiles_n - item % across * HALVES
    expected = corrupt(
        tl.sum(products, 2), height, width, faults.checksums, sm, faults.launch, -1 - item
    )
    kept = s.expected + (4 * position.to(tl.int64) + rows % 2 * 2 + columns % 2) * 2
    tl.store(kept, expected, mask=inside)
    tl.store(kept + 1, scale, mask=inside)

    grades = tl.where(inside, grade_sums(seen, squares, expected, scale, p), PASS)
    if tl.max(tl.max(tl.where(flagged, DOUBT, grades), 1), 0) != PASS:
        tl.atomic_or(record + at.OWNER_GRADE, grades, mask=grades != PASS, sem="relaxed")
        failed, everyone = grades == FAIL, position * 0
        tl.atomic_or(s.lines + rows // 2 + everyone, at.FAILED, mask=failed, sem="relaxed")
        of_columns = s.lines + tiles_m + columns // 2 + everyone
        tl.atomic_or(of_columns, at.FAILED, mask=failed, sem="relaxed")
        tl.atomic_or(s.counters + at.WANTED, 1, sem="relaxed")
        a_sms = s.a_sms + rows // 2 * CFG.words + (sm >> 5) + everyone
        tl.atomic_or(a_sms, 1 << (sm & 31), mask=failed, sem="relaxed")


@triton.jit
def file_suspects(
    p: Problem, s: Scratch, buffers: DeviceBuffers, tiles: tl.tensor, CFG: tl.constexpr
) -> None:
    """Lists the tiles that were read back or did not pass, and all that encode for a failed one.

    A tile that encodes from its own corrupt copy of an operand passes, and the others of its
    tile-row or tile-column fail.
    """
    tiles_m, tiles_n = tl.cdiv(p.m, CFG.BLOCK_M), tl.cdiv(p.n, CFG.BLOCK_N)
    has_moved, filed = tl.load(s.counters + at.MOVED) != 0, 0
    for first in range(0, tiles, FILING):
        position = first + tl.arange(0, FILING)
        inside, record = position < tiles, s.suspects + position.to(tl.int64) * at.RECORD
        lines = tl.load(s.lines + position // tiles_n, mask=inside, other=0)
        lines |= tl.load(s.lines + tiles_m + position % tiles_n, mask=inside, other=0)
        contested = lines & at.FAILED != 0
        grades = tl.load(record + at.OWNER_GRADE, mask=inside, other=PASS)
        state = tl.load(record + at.STATE, mask=inside, other=0)
        doubted = contested | (grades != PASS) | (state & at.MISROUNDED != 0)
        state |= tl.where(contested, at.CONTESTED, 0) | tl.where(doubted, at.OWED, 0)
        wanted = state & (at.OWED | at.READ_BACK) != 0
        tl.store(record + at.STATE, state, mask=wanted)
        grades = tl.where(grades >= FAIL, FAIL, DOUBT)  # its quarters' grades were joined by OR
        tl.store(record + at.OWNER_GRADE, grades, mask=doubted)
        tl.store(record + at.OWNER, at.NOBODY, mask=wanted & has_moved)
        count = wanted.to(tl.int32)
        tl.store(s.filed + filed + tl.cumsum(count, 0) - 1, position, mask=wanted)
        filed += tl.sum(count, 0)
        owed = tl.sum((state & at.OWED != 0).to(tl.int32), 0)
        tl.atomic_add(buffers.totals + at.UNWITNESSED, owed.to(tl.int64), sem="relaxed")
    tl.store(s.counters + at.FILED, filed)


@triton.jit
def verify(
    p: Problem,
    s: Scratch,
    buffers: DeviceBuffers,
    faults: Injection,
    sm: tl.tensor,
    barred: tl.tensor,
    tiles: tl.tensor,
    CFG: tl.constexpr,
) -> tl.tensor:
    """Grades all tiles together with the other blocks, and returns how many suspects there are.

    The last block to finish files them. The others wait for that, which is safe: by then running
    blocks have taken every item. A barred block does not wait, and so is told of no suspect.
    """
    items = tl.cdiv(p.m, SIDE * CFG.BLOCK_M) * tl.cdiv(p.n, SIDE * CFG.BLOCK_N)
    queue = s.counters + at.EXPECT_QUEUE
    working, done = may_work(queue, barred), 0
    item = take(queue, working, items)
    while item < items:
        judge_item(p, s, faults, sm, item, CFG)
        item, done = take(queue, working, items), done + 1
    if done > 0:
        tl.debug_barrier()
        if tl.atomic_add(s.counters + at.VERIFIED, done, sem="acq_rel") + done == items:
            if tl.load(s.counters + at.WANTED) != 0:
                file_suspects(p, s, buffers, tiles, CFG)
                tl.debug_barrier()
            tl.atomic_or(s.counters + at.READY, 1, sem="acq_rel")
    filed = 0
    if ~barred:
        ready = 0
        while ready == 0:
            ready = tl.atomic_add(s.counters + at.READY, 0, sem="acquire")
        filed = tl.load(s.counters + at.FILED)
    return filed


@triton.jit
def norm_of(
    x: Matrix, first: tl.tensor, end: tl.tensor, depth: tl.tensor, ROWS: tl.constexpr
) -> tl.tensor:
    """Of ROWS rows of ``x``, with room for what their squares lose to underflow."""
    rows, total = first + tl.arange(0, ROWS), tl.full((ROWS, 16), 0, tl.float32)
    for k in tl.range(0, depth, 16, num_stages=1):
        ks = k + tl.arange(0, 16)
        inside = (rows < end)[:, None] & (ks < depth)[None, :]
        values = widen(tl.load(addresses(x, first * 0, rows, ks), mask=inside, other=0.0))
        total += values * values + LOST_SQUARE
    return tl.sqrt(tl.sum(tl.sum(total, 1), 0))


@triton.jit
def sum_quarters(room: tl.tensor, CFG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The owner's sums and squares, of an accumulator in memory."""
    ROWS: tl.constexpr = CFG.BLOCK_M // 2
    COLUMNS: tl.constexpr = CFG.BLOCK_N // 2
    rows, lanes = tl.arange(0, CFG.BLOCK_M)[:, None], tl.arange(0, 8)[None, :]
    first = room + rows * CFG.BLOCK_N + lanes // 4 * COLUMNS + lanes % 4 * 2
    sums = tl.full((CFG.BLOCK_M, 8), 0, tl.float32)
    for column in tl.range(0, COLUMNS, 8, num_stages=1):
        sums += tl.load(first + column) * weight(column)
        sums += tl.load(first + column + 1) * weight(column + 1)
    sums = tl.reshape(sums * row_weight(rows % ROWS) * lane_weight(lanes * 2), (2, ROWS, 2, 4))
    return tl.sum(tl.sum(sums, 3), 1), tl.sum(tl.sum(sums * sums, 3), 1)


@triton.jit
def grade_quarters(
    room: tl.tensor, p: Problem, s: Scratch, t: Tile, CFG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A witness's grade, and whether the owner's sums differ from its own."""
    seen, squares = sum_quarters(room, CFG)
    lower, right = tl.arange(0, 2)[:, None], tl.arange(0, 2)[None, :]
    kept = s.expected + (4 * position_of(p, t, CFG) + 2 * lower + right) * 2
    expected = tl.load(kept)
    grades = grade_sums(seen, squares, expected, tl.load(kept + 1), p)
    grade = tl.max(tl.max(grades, 1), 0)
    if grade == FAIL:
        residuals = tl.abs(seen - expected)
        residuals = tl.where(residuals == residuals, residuals, INFINITY)
        residual = tl.max(tl.max(tl.where(grades == FAIL, residuals, 0.0), 1), 0)
        grade = grade_failure(residual, p, s, t, CFG)
    theirs, _squares = owners_sums(s, position_of(p, t, CFG), lower, right, CFG)
    alike = tl.abs(theirs - seen) <= SAME_SUMS * tl.sqrt(squares) + LIMIT_FLOOR
    alike |= ~(tl.abs(theirs) < INFINITY) & ~(tl.abs(seen) < INFINITY)
    return grade, tl.max(tl.max(tl.where(alike, 0, 1), 1), 0) != 0


@triton.jit
def grade_failure(
    residual: tl.tensor, p: Problem, s: Scratch, t: Tile, CFG: tl.constexpr
) -> tl.tensor:
    """FAIL or GROSS. That takes the operands' own norms: the estimates can be far too small.

    A checksum in which a watched SM had a hand is void, so it is never worth a ballot.
    """
    lines = tl.load(s.lines + t.tile_m) | tl.load(s.lines + tl.cdiv(p.m, CFG.BLOCK_M) + t.tile_n)
    grade = tl.full((), FAIL, tl.int32)
    if lines & at.TAINTED == 0:
        b_transposed = Matrix(p.b.data, 0, p.b.column_stride, p.b.row_stride)
        scale = norm_of(p.a, t.row, p.m, p.k, CFG.BLOCK_M)
        scale *= norm_of(b_transposed, t.column, p.n, p.k, CFG.BLOCK_N)
        if (scale < LARGEST_SCALE) & (residual > GROSS_FACTOR * unit_of(p) * scale + GROSS_FLOOR):
            grade = tl.full((), GROSS, tl.int32)
    return grade
