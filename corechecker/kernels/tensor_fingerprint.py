"""The fingerprint of a whole tensor: the 64-bit sum of ``mix(word + position·SPREAD)``.

A word is 8 bytes of neighbours along the last dimension, and the last word of a row is padded with
zeros. Positions count words in the order of the indices, so strides do not matter, and a sum can
be taken in the order of memory. ``mix`` is a bijection, so a change to one word always shows.
Mixing words and not elements costs a 16-bit tensor a quarter of the multiplies.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from corechecker.kernels.numerics import mix

SPREAD = tl.constexpr(0x9E3779B97F4A7C15)
BLOCK = tl.constexpr(1024)


class Axis(NamedTuple):
    """A dimension of a tensor's words."""

    size: Any
    stride: Any  # in bytes, until the launch turns it into elements
    step: Any  # in positions


@triton.jit
def scramble(words: tl.tensor, positions: tl.tensor, first: tl.tensor) -> tl.tensor:
    return mix(words + (first + positions).to(tl.uint64) * SPREAD)


@triton.jit
def divide(x: tl.tensor, by: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """In 32 bits, which is enough for tiles and far quicker. The remainder is widened."""
    return x // by, (x % by).to(tl.int64)


@triton.jit
def add_to(total: tl.tensor, terms: tl.tensor) -> None:
    tl.atomic_add(total, tl.sum(terms, 0).to(tl.int64, bitcast=True), sem="relaxed")


@triton.jit(do_not_specialize=["total", "words"])
def flat_kernel(data: tl.tensor, total: tl.tensor, words: tl.tensor) -> None:
    """Adds adjacent words to ``total``. Only the last ones are masked, which keeps loads wide."""
    places = tl.arange(0, BLOCK)
    terms = tl.full((BLOCK,), 0, tl.uint64)
    words = words.to(tl.int64)
    whole = words // BLOCK
    for block in range(tl.program_id(0), whole, tl.num_programs(0)):
        first = tl.cast(block, tl.int64) * BLOCK
        terms += scramble(tl.load(data + first + places), places, first)
    if tl.program_id(0) == tl.num_programs(0) - 1:
        first = whole * BLOCK
        inside = places < words - first
        last = tl.load(data + first + places, mask=inside, other=0)
        terms += tl.where(inside, scramble(last, places, first), 0)
    add_to(total, terms)


@triton.jit(do_not_specialize=["data", "total"])
def strided_kernel(
    data: tl.tensor,
    total: tl.tensor,
    tiles: tl.tensor,
    origin: tl.tensor,
    lanes: tl.tensor,
    lane_stride: tl.tensor,
    shift: tl.tensor,
    columns: Axis,
    rows: Axis,
    outer: tl.tuple,
) -> None:
    """Adds words to ``total``, in tiles of ``2**shift`` columns. Positions start at ``origin``.

    Each word is put together from ``lanes`` elements of ``data``'s type.
    """
    BITS: tl.constexpr = data.dtype.element_ty.primitive_bitwidth
    places = tl.arange(0, BLOCK)
    shift, lanes = shift.to(tl.int32), lanes.to(tl.int32)
    row = places >> shift
    column = places - (row << shift)
    offsets = row * rows.stride + column * columns.stride
    positions = row * rows.step + column * columns.step
    width = tl.full((), 1, tl.int32) << shift
    height = tl.full((), BLOCK, tl.int32) >> shift
    across = ((columns.size + width - 1) // width).to(tl.uint32)
    down = ((rows.size + height - 1) // height).to(tl.uint32)
    terms = tl.full((BLOCK,), 0, tl.uint64)
    for tile in range(tl.program_id(0), tiles.to(tl.int32), tl.num_programs(0)):
        rest, left = divide(tl.cast(tile, tl.uint32), across)
        rest, top = divide(rest, down)
        left, top = left * width, top * height
        start = data + top * rows.stride + left * columns.stride
        first = origin + top * rows.step + left * columns.step
        for i in tl.static_range(len(outer)):
            rest, index = divide(rest, outer[i].size.to(tl.uint32))
            start += index * outer[i].stride
            first += index * outer[i].step
        inside = row < tl.minimum(rows.size - top, height).to(tl.int32)
        inside &= column < tl.minimum(columns.size - left, width).to(tl.int32)
        words = tl.full((BLOCK,), 0, tl.uint64)
        for lane in tl.static_range(64 // BITS):
            pointers = start + lane_stride * lane + offsets
            # Not ``&``, whose result Triton 3.9's interpreter refuses as a mask.
            part = tl.load(pointers, mask=tl.where(lanes > lane, inside, False), other=0)
            words |= part.to(tl.uint64) << (lane * BITS)
        terms += tl.where(inside, scramble(words, positions, first), 0)
    add_to(total, terms)
