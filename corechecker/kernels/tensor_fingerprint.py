"""The fingerprint of a whole tensor: the 64-bit sum of ``mix(word + position·SPREAD)``.

A word is 8 bytes of neighbours along the last dimension, and the last word of a row is padded with
zeros. Positions count words in the order of the indices, so strides do not matter, and a sum can
be taken in the order of memory. ``mix`` is a bijection, so a change to one word always shows.
Mixing words and not elements costs a 16-bit tensor a quarter of the multiplies.
"""

import functools
import math
import threading
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from corechecker.kernels.numerics import mix
from corechecker.kernels.runners import Runner, Start
from corechecker.records.tiling import cdiv

WORD = 8
SPREAD = tl.constexpr(0x9E3779B97F4A7C15)
BLOCK = tl.constexpr(1024)
WARPS = 4
BLOCKS_PER_SM = 32  # several waves, so that the last one leaves little idle
ZEROS_AT_A_TIME = 256
INTEGERS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}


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
            part = tl.load(pointers, mask=inside & (lanes > lane), other=0)
            words |= part.to(tl.uint64) << (lane * BITS)
        terms += tl.where(inside, scramble(words, positions, first), 0)
    add_to(total, terms)


class Sweep(NamedTuple):
    """One launch."""

    variant: tuple[int, int] | None  # bytes in a load and outer axes; None for the flat kernel
    offset: int  # in bytes
    tiles: int
    arguments: tuple[Any, ...]


@functools.lru_cache(maxsize=4096)
def plan(
    shape: tuple[int, ...], strides: tuple[int, ...], size: int, misalignment: int
) -> tuple[Sweep, ...]:
    """A sweep over the whole words, and one over the padded ones. ``size`` is an element's."""
    dimensions = [(n, stride * size) for n, stride in zip(shape, strides, strict=True) if n != 1]
    *leading, (length, pitch) = dimensions or [(1, size)]
    lanes = WORD // size
    axes, step = [], cdiv(length, lanes)
    for n, stride in reversed(leading):
        axes.append(Axis(n, stride, step))
        step *= n
    whole, spare = divmod(length, lanes)
    sweeps = []
    if whole:
        all_axes = _merged([Axis(whole, pitch * lanes, 1), *axes])
        adjacent = pitch == size or lanes == 1
        aligned = not any(at % WORD for at in (misalignment, *(a.stride for a in all_axes)))
        if adjacent and not misalignment and [a[1:] for a in all_axes] == [(WORD, 1)]:
            words = all_axes[0].size
            sweeps.append(Sweep(None, 0, cdiv(words, BLOCK.value), (words,)))
        elif adjacent and aligned:
            sweeps.append(_strided(all_axes, WORD, 1, 0, 0))
        else:
            sweeps.append(_strided(all_axes, size, lanes, pitch, 0))
    if spare:
        sweep = _strided(_merged(axes), size, spare, pitch, whole)
        sweeps.append(sweep._replace(offset=whole * lanes * pitch))
    return tuple(sweeps)


def _merged(axes: list[Axis]) -> list[Axis]:
    """The same words along fewer axes. The innermost comes first."""
    merged: list[Axis] = []
    for axis in axes:
        if merged and axis[1:] == tuple(merged[-1].size * x for x in merged[-1][1:]):
            merged[-1] = merged[-1]._replace(size=merged[-1].size * axis.size)
        elif axis.size > 1:
            merged.append(axis)
    return merged


def _strided(axes: list[Axis], size: int, lanes: int, pitch: int, origin: int) -> Sweep:
    """Columns run along memory, so that loads coalesce. Rows take the longest other axis."""
    axes = sorted((a._replace(stride=a.stride // size) for a in axes), key=_order_in_memory)
    columns, *others = axes + [Axis(1, 0, 0)] * (2 - len(axes))
    rows, *outer = sorted(others, reverse=True)
    shift = (min(columns.size, BLOCK.value) - 1).bit_length()
    tiles = cdiv(columns.size, 1 << shift) * cdiv(rows.size, BLOCK.value >> shift)
    tiles *= math.prod(axis.size for axis in outer)
    assert tiles < 2**30
    arguments = tiles, origin, lanes, pitch // size, shift, columns, rows, tuple(outer)
    return Sweep((size, len(outer)), 0, tiles, arguments)


def _order_in_memory(axis: Axis) -> float:
    return axis.stride or math.inf


class Fingerprinter:
    """Launches the kernels on one device, which must be the current one. Safe on any thread."""

    def __init__(self, runner: Runner, where: torch.device, sms: int) -> None:
        self._runner, self._where, self._most_blocks = runner, where, BLOCKS_PER_SM * sms
        self._started: dict[tuple[int, int] | None, Start] = {}
        self._zeros: dict[int, list[torch.Tensor]] = {}
        self._lock = threading.Lock()

    def __call__(self, tensor: torch.Tensor, *, capturing: bool = False) -> torch.Tensor:
        """``tensor`` has elements, of at most 8 bytes. ``capturing`` is for a CUDA graph."""
        runner, address = self._runner, tensor.data_ptr()
        sweeps = plan(tensor.shape, tensor.stride(), tensor.element_size(), address & 15)
        stream = runner.stream()
        with self._lock:
            total = self._new_zeros(1)[0] if capturing else self._zero(stream)
            for variant, offset, tiles, arguments in sweeps:
                start = self._started.get(variant) or self._bind(variant)
                dtype = INTEGERS[variant[0] if variant else WORD]
                data = runner.address(address + offset, dtype)
                blocks = min(tiles, self._most_blocks)
                start(blocks, stream, 0, data, runner.pointer(total), *arguments)
        return total

    def _zero(self, stream: int) -> torch.Tensor:
        """From a stock that was zeroed on this stream, which saves a launch."""
        if not self._zeros.get(stream):
            self._zeros[stream] = self._new_zeros(ZEROS_AT_A_TIME)
        return self._zeros[stream].pop()

    def _new_zeros(self, count: int) -> list[torch.Tensor]:
        with torch.inference_mode(False):
            return list(torch.zeros(count, dtype=torch.int64, device=self._where).unbind())

    def _bind(self, variant: tuple[int, int] | None) -> Start:
        any_number = 2**31 + 1  # 64 bits wide, and nothing that Triton specialises on
        if variant is None:
            kernel, dtype = flat_kernel, INTEGERS[WORD]
            rest: tuple[Any, ...] = (any_number,)
        else:
            kernel, dtype, axis = strided_kernel, INTEGERS[variant[0]], Axis(*[any_number] * 3)
            rest = *[any_number] * 5, axis, axis, (axis,) * variant[1]
        specimen = triton.MockTensor(dtype), triton.MockTensor(torch.int64), *rest
        self._started[variant] = self._runner.bind(kernel, specimen, {"num_warps": WARPS})
        return self._started[variant]
