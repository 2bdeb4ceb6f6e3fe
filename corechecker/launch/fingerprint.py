"""Plans and launches the kernels that fingerprint a whole tensor."""

import math
import struct
import threading
from typing import Any, NamedTuple

import torch

from corechecker.datatypes.tiling import cdiv
from corechecker.kernels.tensor_fingerprint import BLOCK, Axis, flat_kernel, strided_kernel
from corechecker.launch.runners import (
    KernelRunner,
    KernelVariant,
    Launch,
    Pointer,
    Slot,
    hash_in_order,
)

WORD = 8
WARPS = 4
BLOCKS_PER_SM = 32  # several waves, so that the last one leaves little idle
ZEROS_AT_A_TIME = 256
MOST_LAYOUTS = 4096
INTEGERS = {1: torch.uint8, 2: torch.uint16, 4: torch.uint32, 8: torch.uint64}
_SLOTS = struct.Struct("2q")

hash_in_order(flat_kernel, strided_kernel)


class Sweep(NamedTuple):
    """One launch."""

    loads: tuple[int, int] | None  # bytes in a load and outer axes; None for the flat kernel
    offset: int  # in bytes
    tiles: int
    arguments: tuple[Any, ...]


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

    def __init__(self, runner: KernelRunner, device: torch.device, sms: int) -> None:
        self._runner, self._device, self._most_blocks = runner, device, BLOCKS_PER_SM * sms
        self._launches: dict[object, list[tuple[int, Launch]]] = {}
        self._zeros: dict[int, list[torch.Tensor]] = {}
        self._lock = threading.Lock()

    def __call__(self, tensor: torch.Tensor, *, capturing: bool = False) -> torch.Tensor:
        """``tensor`` has elements, of at most 8 bytes. ``capturing`` is for a CUDA graph."""
        runner, address = self._runner, tensor.data_ptr()
        stream = runner.stream()
        key = stream, tensor.shape, tensor.stride(), tensor.element_size(), address & 15
        with self._lock:
            launches = self._launches.get(key) or self._bind(*key)
            total = self._new_zeros(1)[0] if capturing else self._zero(stream)
            for offset, launch in launches:
                _SLOTS.pack_into(runner.slots, 0, address + offset, total.data_ptr())
                if error := launch():
                    runner.retry(launch, error)
        return total

    def _zero(self, stream: int) -> torch.Tensor:
        """From a stock that was zeroed on this stream, which saves a launch."""
        if not self._zeros.get(stream):
            self._zeros[stream] = self._new_zeros(ZEROS_AT_A_TIME)
        return self._zeros[stream].pop()

    def _new_zeros(self, count: int) -> list[torch.Tensor]:
        with torch.inference_mode(False):
            return list(torch.zeros(count, dtype=torch.int64, device=self._device).unbind())

    def _bind(self, stream: int, *layout: Any) -> list[tuple[int, Launch]]:
        if len(self._launches) >= MOST_LAYOUTS:
            self._launches.clear()
        sweeps, launches = plan(*layout), []
        variants = [variant_of(sweep.loads) for sweep in sweeps]
        for sweep, variant, kernel in zip(
            sweeps, variants, self._runner.compile(variants), strict=True
        ):
            arguments = Slot(0, variant.examples[0]), Slot(1, variant.examples[1]), *sweep.arguments
            blocks = min(sweep.tiles, self._most_blocks)
            launches.append((sweep.offset, self._runner.bind(kernel, blocks, stream, arguments)))
        self._launches[stream, *layout] = launches
        return launches


def variant_of(loads: tuple[int, int] | None) -> KernelVariant:
    any_number = 2**31 + 1  # 64 bits wide, and nothing that Triton specialises on
    if loads is None:
        kernel, dtype = flat_kernel, INTEGERS[WORD]
        rest: tuple[Any, ...] = (any_number,)
    else:
        kernel, dtype, axis = strided_kernel, INTEGERS[loads[0]], Axis(*[any_number] * 3)
        rest = *[any_number] * 5, axis, axis, (axis,) * loads[1]
    return KernelVariant(
        kernel, (Pointer(dtype), Pointer(torch.int64), *rest), {"num_warps": WARPS}
    )
