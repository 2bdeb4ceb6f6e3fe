"""The expected row sums ``A·(B·w)`` of every tile, and how a tile is graded against them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from corechecker.datatypes import limit
from corechecker.kernels.blocks import (
    await_previous_kernel,
    current_sm,
    may_work,
    sign,
    status_of,
    take,
)
from corechecker.kernels.geometry import (
    Tile,
    addresses,
    locate,
    position_of,
    tile_in,
)
from corechecker.kernels.injection import corrupt
from corechecker.kernels.layout import (
    BARRED,
    ENCODE_QUEUE,
    EXPECT_QUEUE,
    DeviceBuffers,
    Injection,
    Problem,
    Scratch,
)
from corechecker.kernels.numerics import dot, load_operand, narrow, to_tf32, widen

CHUNK = tl.constexpr(64)
"""Rows of a panel that one item of the encoding covers."""

STRIDE = tl.constexpr(128)
"""The part of K that the expected sums take at a time, in bf16."""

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
def panel_of(p: Problem, group: tl.tensor, tile_n: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    return group.to(tl.int64) * tl.cdiv(p.n, CFG.BLOCK_N) + tile_n


@triton.jit
def encoded_at(
    p: Problem, s: Scratch, group: tl.tensor, tile_n: tl.tensor, CFG: tl.constexpr
) -> tl.tensor:
    """Where a panel's ``B·w`` starts."""
    if CFG.ragged == "depth":
        group = group * 0  # these groups divide one B between them
    return s.encoded + panel_of(p, group, tile_n, CFG) * ((p.k + CHUNK - 1) // CHUNK * CHUNK)


@triton.jit(do_not_specialize=["items"])
def encode_kernel(
    p: Problem,
    s: Scratch,
    buffers: DeviceBuffers,
    CFG: tl.constexpr,
    faults: Injection,
    items: tl.tensor,
) -> None:
    """``encoded = B·w`` and ``‖B‖²`` for every panel. An item is CHUNK rows of one panel."""
    await_previous_kernel(CFG)
    sm = current_sm()
    queue = s.counters + ENCODE_QUEUE
    working = may_work(queue, status_of(buffers, sm) & BARRED != 0)
    width = tl.cdiv(p.n, CFG.BLOCK_N)
    item = take(queue, working, items)
    while item < items:
        tile_n = item % width
        group, first, end = locate(p, item // width, p.k, CHUNK, CFG.ragged == "depth")
        if first < end:
            ks = first + tl.arange(0, CHUNK)
            columns = tile_n * CFG.BLOCK_N + tl.arange(0, CFG.BLOCK_N)
            inside = (ks < end)[:, None] & (columns < p.n)[None, :]
            b = widen(load_operand(addresses(p.b, group, ks, columns), inside, CFG.precision))
            sums = tl.sum(b * tl.load(buffers.weights + tl.arange(0, CFG.BLOCK_N))[None, :], 1)
            sums = corrupt(sums[:, None], end - first, 1, faults.checksums, sm, faults.launch, item)
            tl.store(
                encoded_at(p, s, group, tile_n, CFG) + ks[:, None], sums, mask=(ks < end)[:, None]
            )
            panel = panel_of(p, group, tile_n, CFG)
            tl.atomic_add(s.b_squares + panel, tl.sum(tl.sum(b * b, 1), 0), sem="relaxed")
            sign(s.b_sms + panel * CFG.words, sm)
        item = take(queue, working, items)


@triton.jit(do_not_specialize=["items", "splits"])
def expect_kernel(
    p: Problem,
    s: Scratch,
    buffers: DeviceBuffers,
    CFG: tl.constexpr,
    faults: Injection,
    items: tl.tensor,
    splits: tl.tensor,
) -> None:
    """``expected = A·(B·w)`` and ``‖a‖²`` for every row.

    An item is one row of tiles, ``CFG.panels`` panels, and one of ``splits`` parts of K. The parts
    are added in any order: the sums only choose what to replay, and never reach the product.
    """
    STEP: tl.constexpr = STRIDE if CFG.precision == "bf16" else CFG.BLOCK_K
    await_previous_kernel(CFG)
    sm = current_sm()
    queue = s.counters + EXPECT_QUEUE
    working = may_work(queue, status_of(buffers, sm) & BARRED != 0)
    width = tl.cdiv(p.n, CFG.BLOCK_N)
    passes = (width + CFG.panels - 1) // CFG.panels
    item = take(queue, working, items)
    while item < items:
        t = tile_in(p, item // passes // splits, item % passes * CFG.panels, CFG)
        part = ((t.k_end - t.k_start + STEP - 1) // STEP + splits - 1) // splits * STEP
        start = t.k_start + item // passes % splits * part
        end = tl.minimum(start + part, t.k_end)
        if (t.row < t.row_end) & (start < end):
            within = tl.arange(0, CFG.BLOCK_M)
            rows, panels = t.row + within, (t.tile_n + tl.arange(0, CFG.panels))[None, :]
            high_sums = tl.full((CFG.BLOCK_M, CFG.panels), 0, tl.float32)
            low_sums = tl.full((CFG.BLOCK_M, CFG.panels), 0, tl.float32)
            squares = tl.full((CFG.BLOCK_M,), 0, tl.float32)
            for k in range(start, end, STEP):
                ks = k + tl.arange(0, STEP)
                in_a = (rows < t.row_end)[:, None] & (ks < end)[None, :]
                a = load_operand(addresses(p.a, t.group, rows, ks), in_a, CFG.precision)
                wide = widen(a)
                squares += tl.sum(wide * wide, 1)
                in_b = (ks < end)[:, None] & (panels < width)
                encoded = encoded_at(p, s, t.group, panels, CFG) + ks[:, None]
                encoded = tl.load(encoded, mask=in_b, other=0.0)
                # One bf16 or TF32 value for B·w would be far coarser than the accumulator.
                if CFG.precision == "bf16":
                    high = narrow(encoded, tl.bfloat16)
                    low = narrow(encoded - widen(high), tl.bfloat16)
                else:
                    a = wide  # TF32 holds every fp16 value, and B·w would overflow fp16
                    high = to_tf32(encoded)
                    low = encoded - high
                high_sums = dot(a, high, high_sums, CFG.precision)
                low_sums = dot(a, low, low_sums, CFG.precision)
            sums = high_sums + low_sums
            height, across = t.row_end - t.row, width - t.tile_n
            sums = corrupt(sums, height, across, faults.checksums, sm, faults.launch, -1 - item)
            expected = s.expected + (t.tile_m * width + panels) * CFG.BLOCK_M + within[:, None]
            tl.atomic_add(expected, sums, mask=panels < width, sem="relaxed")
            if t.tile_n == 0:
                tl.atomic_add(s.a_squares + t.tile_m * CFG.BLOCK_M + within, squares, sem="relaxed")
            sign(s.a_sms + t.tile_m * CFG.words, sm)
        item = take(queue, working, items)


class Limits(NamedTuple):
    """All that grading needs for the rows of a tile, other than its accumulator."""

    expected: Any
    slope: Any  # a row passes up to a residual of slope·‖row‖ + offset
    offset: Any
    gross: Any
    failure: Any  # the grade of a row that does not pass, up to ``gross``


@triton.jit
def limits_of(p: Problem, s: Scratch, t: Tile, within: tl.tensor, CFG: tl.constexpr) -> Limits:
    """For the rows ``within`` a tile."""
    expected = tl.load(s.expected + position_of(p, t, CFG) * CFG.BLOCK_M + within)
    a_squares = tl.load(s.a_squares + t.tile_m * CFG.BLOCK_M + within)
    b_squares = tl.load(s.b_squares + panel_of(p, t.group, t.tile_n, CFG))

    k = tl.maximum(t.k_end - t.k_start, 1).to(tl.float32)
    unit = k * CFG.error_per_term + ENCODING_ERROR
    slope = unit * LIMIT_FACTOR
    offset = tl.sqrt(a_squares) * tl.sqrt(b_squares) / tl.sqrt(k) * slope + LIMIT_FLOOR

    lost = k * LOST_SQUARE
    scale = tl.sqrt(a_squares + lost) * tl.sqrt(b_squares + lost * CFG.BLOCK_N)
    measurable = (scale < LARGEST_SCALE) & (tl.abs(expected) < INFINITY)
    precise = tl.minimum(a_squares, b_squares) >= SMALLEST_SQUARES
    gross = tl.where(measurable, unit * scale * GROSS_FACTOR + GROSS_FLOOR, -1.0)
    return Limits(expected, slope, offset, gross, tl.where(measurable & precise, FAIL, DOUBT))


@triton.jit
def grade(acc: tl.tensor, limits: Limits, buffers: DeviceBuffers) -> tl.tensor:
    """The Grade of each row. Every comparison is written so that NaN fails."""
    weights = tl.load(buffers.weights + tl.arange(0, acc.shape[1]))
    residual = tl.abs(tl.sum(acc * weights[None, :], 1) - limits.expected)
    bound = tl.sqrt(tl.sum(acc * acc, 1)) * limits.slope + limits.offset
    # A flipped exponent can overflow its own limit.
    passes = (residual <= bound) & (bound < INFINITY)
    explicable = (residual <= limits.gross) | (limits.gross < 0)  # which means "cannot tell"
    return tl.where(passes, PASS, tl.where(explicable, limits.failure, GROSS))


@triton.jit
def worst(grades: tl.tensor) -> tl.tensor:
    # Reduced as the vector that it is, this crashes Triton's compiler for sm_100.
    return tl.max(tl.reshape(grades, (2, grades.shape[0] // 2)))
