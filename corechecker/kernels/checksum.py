"""The expected row sums ``A·(B·w)`` of every tile, and how a tile is graded against them."""

import triton
import triton.language as tl

from corechecker.kernels.blocks import allowance, current_sm, sign, standing_of, take
from corechecker.kernels.geometry import Tile, addresses, locate, tile_in, tiles_across
from corechecker.kernels.injection import ACCUMULATOR, corrupt
from corechecker.kernels.layout import BARRED, ENCODE_QUEUE, EXPECT_QUEUE, Board, Problem, Scratch
from corechecker.kernels.numerics import dot, load_operand, narrow, to_tf32, widen
from corechecker.records import limit

CHUNK = tl.constexpr(64)
"""Rows of a panel that one item of the encoding covers."""

PANELS = tl.constexpr(16)
"""Panels that one item of the expected sums covers."""

ENCODING_ERROR = tl.constexpr(limit.ENCODING_ERROR)
LIMIT_FACTOR = tl.constexpr(limit.LIMIT_FACTOR)
LIMIT_FLOOR = tl.constexpr(limit.LIMIT_FLOOR)
GROSS_FACTOR = tl.constexpr(limit.GROSS_FACTOR)
GROSS_FLOOR = tl.constexpr(limit.GROSS_FLOOR)
LOST_SQUARE = tl.constexpr(limit.LOST_SQUARE)
SMALLEST_SQUARES = tl.constexpr(limit.SMALLEST_SQUARES)
LARGEST_SCALE = tl.constexpr(limit.LARGEST_SCALE)
INFINITY = tl.constexpr(float("inf"))
PASS = tl.constexpr(int(limit.Grade.PASS))
DOUBT = tl.constexpr(int(limit.Grade.DOUBT))
FAIL = tl.constexpr(int(limit.Grade.FAIL))
GROSS = tl.constexpr(int(limit.Grade.GROSS))


@triton.jit
def panel_of(p: Problem, group: tl.tensor, across: tl.tensor, V: tl.constexpr) -> tl.tensor:
    return group.to(tl.int64) * tiles_across(p, V) + across


@triton.jit
def encoded_at(
    p: Problem, s: Scratch, group: tl.tensor, across: tl.tensor, V: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where the high and the low part of a panel's ``B·w`` start."""
    if V.ragged == "depth":
        group = group * 0  # these groups divide one B between them
    length = (p.k + CHUNK - 1) // CHUNK * CHUNK
    high = s.encoded + panel_of(p, group, across, V) * 2 * length
    return high, high + length


@triton.jit(do_not_specialize=["items", "share", "launch"])
def encode_kernel(
    p: Problem,
    s: Scratch,
    board: Board,
    placement: tl.tensor,
    faults: tl.tensor,
    items: tl.tensor,
    share: tl.tensor,
    launch: tl.tensor,
    V: tl.constexpr,
) -> None:
    """``encoded = B·w`` and ``‖B‖²`` for every panel. An item is CHUNK rows of one panel.

    ``B·w`` is kept as a high and a low part, because one would be far coarser than the accumulator.
    """
    sm = current_sm(placement, 0)
    queue = s.counters + ENCODE_QUEUE
    share = allowance(queue, share, standing_of(board, sm) & BARRED != 0)
    weights = tl.load(board.weights + tl.arange(0, V.columns))
    width = tiles_across(p, V)
    item = take(queue, share, items)
    while item < items:
        across = item % width
        group, first, end = locate(p, item // width, p.k, CHUNK, V.ragged == "depth")
        if first < end:
            ks = first + tl.arange(0, CHUNK)
            columns = across * V.columns + tl.arange(0, V.columns)
            inside = (ks < end)[:, None] & (columns < p.n)[None, :]
            b = widen(load_operand(addresses(p.b, group, ks, columns), inside, V.precision))
            sums = tl.sum(b * weights[None, :], 1)[:, None]
            sums = corrupt(sums, end - first, 1, faults, sm, launch, item, ACCUMULATOR)
            if V.precision == "bf16":
                high = narrow(sums, tl.bfloat16)
                low = narrow(sums - widen(high), tl.bfloat16)
            else:
                high = to_tf32(sums)
                low = sums - high
            highs, lows = encoded_at(p, s, group, across, V)
            tl.store(highs + ks[:, None], high, mask=(ks < end)[:, None])
            tl.store(lows + ks[:, None], low, mask=(ks < end)[:, None])
            panel = panel_of(p, group, across, V)
            tl.atomic_add(s.panel_squares + panel, tl.sum(tl.sum(b * b, 1), 0), sem="relaxed")
            sign(s.panel_sms + panel * V.words, sm)
        share -= 1
        item = take(queue, share, items)


@triton.jit(do_not_specialize=["items", "share", "launch", "splits"])
def expect_kernel(
    p: Problem,
    s: Scratch,
    board: Board,
    placement: tl.tensor,
    faults: tl.tensor,
    items: tl.tensor,
    share: tl.tensor,
    launch: tl.tensor,
    splits: tl.tensor,
    V: tl.constexpr,
) -> None:
    """``expected = A·encoded`` and ``‖a‖²`` for every row.

    An item is one strip, PANELS panels, and one of ``splits`` parts of the depth. The parts are
    added in any order: the sums only choose what to replay, and never reach the product.
    """
    sm = current_sm(placement, 0)
    queue = s.counters + EXPECT_QUEUE
    share = allowance(queue, share, standing_of(board, sm) & BARRED != 0)
    width = tiles_across(p, V)
    passes = (width + PANELS - 1) // PANELS
    item = take(queue, share, items)
    while item < items:
        t = tile_in(p, item // passes // splits, item % passes * PANELS, V)
        part = ((t.k_end - t.k_start + V.depth - 1) // V.depth + splits - 1) // splits * V.depth
        start = t.k_start + item // passes % splits * part
        end = tl.minimum(start + part, t.k_end)
        if (t.row < t.row_end) & (start < end):
            within = tl.arange(0, V.rows)
            rows = t.row + within
            panels = t.across + tl.arange(0, PANELS)
            highs, lows = encoded_at(p, s, t.group, panels[None, :], V)
            high_sums = tl.full((V.rows, PANELS), 0, tl.float32)
            low_sums = tl.full((V.rows, PANELS), 0, tl.float32)
            squares = tl.full((V.rows,), 0, tl.float32)
            for k in range(start, end, V.depth):
                ks = k + tl.arange(0, V.depth)
                in_a = (rows < t.row_end)[:, None] & (ks < end)[None, :]
                in_b = (ks < end)[:, None] & (panels < width)[None, :]
                a = load_operand(addresses(p.a, t.group, rows, ks), in_a, V.precision)
                wide = widen(a)
                squares += tl.sum(wide * wide, 1)
                if V.precision == "fp16":
                    a = wide  # TF32 holds every fp16 value, and B·w would overflow fp16
                high = tl.load(highs + ks[:, None], mask=in_b, other=0.0)
                low = tl.load(lows + ks[:, None], mask=in_b, other=0.0)
                high_sums = dot(a, high, high_sums, V.precision)
                low_sums = dot(a, low, low_sums, V.precision)
            sums = high_sums + low_sums
            sums = corrupt(
                sums, t.row_end - t.row, width - t.across, faults, sm, launch, item, ACCUMULATOR
            )
            expected = s.expected + (t.strip * width + panels[None, :]) * V.rows + within[:, None]
            tl.atomic_add(expected, sums, mask=(panels < width)[None, :], sem="relaxed")
            if t.across == 0:
                tl.atomic_add(s.row_squares + t.strip * V.rows + within, squares, sem="relaxed")
            sign(s.strip_sms + t.strip * V.words, sm)
        share -= 1
        item = take(queue, share, items)


@triton.jit
def grade(
    acc: tl.tensor, p: Problem, s: Scratch, board: Board, t: Tile, V: tl.constexpr
) -> tl.tensor:
    """The Grade of the accumulator's worst row. Every comparison is written so that NaN fails."""
    within = tl.arange(0, V.rows)
    expected = tl.load(s.expected + (t.strip * tiles_across(p, V) + t.across) * V.rows + within)
    a_squares = tl.load(s.row_squares + t.strip * V.rows + within)
    b_squares = tl.load(s.panel_squares + panel_of(p, t.group, t.across, V))
    weights = tl.load(board.weights + tl.arange(0, V.columns))
    residual = tl.abs(tl.sum(acc * weights[None, :], 1) - expected)

    k = tl.maximum(t.k_end - t.k_start, 1).to(tl.float32)
    unit = k * V.error_per_term + ENCODING_ERROR
    typical = tl.sqrt(tl.sum(acc * acc, 1)) + tl.sqrt(a_squares) * tl.sqrt(b_squares) / tl.sqrt(k)
    bound = unit * typical * LIMIT_FACTOR + LIMIT_FLOOR
    # A flipped exponent can overflow its own limit.
    passes = (residual <= bound) & (bound < INFINITY)

    scale = tl.sqrt(a_squares + k * LOST_SQUARE) * tl.sqrt(b_squares + k * V.columns * LOST_SQUARE)
    measurable = (scale < LARGEST_SCALE) & (tl.abs(expected) < INFINITY)
    precise = tl.minimum(a_squares, b_squares) >= SMALLEST_SQUARES
    explicable = residual <= unit * scale * GROSS_FACTOR + GROSS_FLOOR
    failure = tl.where(explicable, tl.where(precise, FAIL, DOUBT), GROSS)
    return worst(tl.where(passes, PASS, tl.where(measurable, failure, DOUBT)))


@triton.jit
def worst(grades: tl.tensor) -> tl.tensor:
    # Without the reshape, this reduction to a scalar crashes Triton's compiler for sm_100.
    return tl.max(tl.max(tl.reshape(grades, (2, grades.shape[0] // 2), can_reorder=True), 1), 0)
