"""Injected faults. They come as arguments, so that they meet the very kernels that users run.

A block first asks ``choose`` which faults hit its item, and then passes the answer to ``strike``.
These serve Triton and Gluon kernels alike, so the caller brings each element's indices.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from corechecker.datatypes.fault import SITES
from corechecker.kernels.numerics import mix, narrow, widen

ACCUMULATOR = tl.constexpr(SITES.index("accumulator"))
OUTPUT = tl.constexpr(SITES.index("output"))

# A fault's cells in the table. Those from SCALE on hold the bits of an fp32.
SM, SITE, CHANCE, SEED, STRIKES_LEFT, ROWS, COLUMNS, RUN, PERIOD = map(tl.constexpr, range(9))
CLEAR, FLIP, SCALE, SHIFT, RMS_SHIFT, LOW, HIGH, CELLS = map(tl.constexpr, range(9, 17))

MOST_ON_AN_SM, MOST_FAULTS = 31, 1 << 16
"""What the answer of ``choose`` has room for."""


class Target(NamedTuple):
    """A tile without its padding, and the strikes on it."""

    height: Any
    width: Any
    rms: Any  # of its accumulator
    table: Any
    strikes: Any


@triton.jit
def cells_at(address: tl.tensor) -> tl.tensor:
    return tl.cast(address, tl.int64).to(tl.pointer_type(tl.int64))


@triton.jit
def choose(table: tl.tensor, sm: tl.tensor, launch: tl.tensor, item: tl.tensor) -> tl.tensor:
    """The strikes on this item, or 0. ``table`` is an address, or 0 if nothing is injected.

    From the lowest bit: 32 for which of the SM's faults strike, 16 for where those begin in the
    table, and 15 random ones.
    """
    strikes = sm.to(tl.int64) * 0
    if table != 0:
        dice = mix((tl.cast(launch, tl.uint64) << 32) + tl.cast(item, tl.uint64))
        first = strikes
        for i in range(tl.load(cells_at(table)).to(tl.int32)):
            fault = cells_at(table) + 1 + i * CELLS
            first += (tl.load(fault + SM) < sm).to(tl.int64)
            if tl.load(fault + SM) == sm:
                draw = mix(tl.load(fault + SEED).to(tl.uint64) + dice)
                if (draw >> 2).to(tl.int64) < tl.load(fault + CHANCE):
                    if tl.atomic_add(cells_at(tl.load(fault + STRIKES_LEFT)), -1) > 0:
                        strikes |= 1 << (i - first)
        if strikes != 0:
            strikes |= first << 32 | (dice >> 49).to(tl.int64) << 48
    return strikes


@triton.jit
def spaced(
    places: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    run: tl.tensor,
    given: tl.tensor,
    draw: tl.tensor,
) -> tl.tensor:
    """Marks ``count`` runs among the first ``size`` places, ``given`` or evenly apart."""
    period = tl.where(given > 0, given, tl.maximum(size // count, run))
    slack = tl.where(given > 0, tl.maximum(size - (count - 1) * period - run, 0), period - run)
    start = draw % (slack + 1)
    length = tl.maximum(tl.minimum(tl.minimum(count, size) * period, size - start), 0)
    # In fixed point, offset / period. Dividing each offset would take far more registers.
    reciprocal, offset = (1 << 30) // period + 1, (places - start).to(tl.uint32)
    fraction = offset * (reciprocal << 2).to(tl.uint32)
    in_run = fraction <= tl.where(run < period, (run * reciprocal << 2) - 1, -1).to(tl.uint32)
    return (offset < length.to(tl.uint32)) & in_run


@triton.jit
def cell(fault: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    value = tl.load(fault + WHICH).to(tl.int32)
    if WHICH >= SCALE:
        value = value.to(tl.float32, bitcast=True)
    return value


@triton.jit
def rms_of(x: tl.tensor, height: tl.tensor, width: tl.tensor) -> tl.tensor:
    """Of a tile whose padding is zero. Triton 3.7 cannot sum axis by axis for sm_100."""
    return tl.sqrt(tl.sum(x * x) / (height * width))


@triton.jit
def strike(
    x: tl.tensor, rows: tl.tensor, columns: tl.tensor, target: Target, AT: tl.constexpr
) -> tl.tensor:
    """Applies the strikes at site AT to ``x``, which is those ``rows`` and ``columns``."""
    height, width, rms, table, strikes = target
    fault, left = cells_at(table) + 1 + (strikes >> 32 & 0xFFFF) * CELLS, strikes.to(tl.int32)
    while left != 0:
        draw = (mix((tl.load(fault + SEED) ^ strikes).to(tl.uint64)) >> 33).to(tl.int32)
        run, period = cell(fault, RUN), cell(fault, PERIOD)
        hit = spaced(rows, height, cell(fault, ROWS), 1, 0, draw >> 16)
        hit &= (left & 1 != 0) & (cell(fault, SITE) == AT)
        hit = hit & spaced(columns, width, cell(fault, COLUMNS), run, period, draw & 0xFFFF)
        wide = widen(x)
        hit &= ~((tl.abs(wide) < cell(fault, LOW)) | (tl.abs(wide) > cell(fault, HIGH)))
        bits = x.to(tl.int32 if x.dtype == tl.float32 else tl.int16, bitcast=True)
        bits = (bits & ~cell(fault, CLEAR).to(bits.dtype)) ^ cell(fault, FLIP).to(bits.dtype)
        of_rms = cell(fault, RMS_SHIFT)
        shift = tl.where(of_rms != 0, rms * of_rms, cell(fault, SHIFT))
        changed = narrow(wide * cell(fault, SCALE) + shift, x.dtype)
        changed = tl.where(cell(fault, FLIP) != 0, bits.to(x.dtype, bitcast=True), changed)
        x = tl.where(hit, changed, x)
        fault, left = fault + CELLS, left >> 1
    return x


@triton.jit
def strike_small(
    x: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    table: tl.tensor,
    strikes: tl.tensor,
    AT: tl.constexpr,
) -> tl.tensor:
    """``strike`` for a whole tile in a Triton kernel that has registers to spare."""
    if strikes != 0:
        down, along = tl.minimum(height, x.shape[0]), tl.minimum(width, x.shape[1])
        rows, columns = tl.arange(0, x.shape[0])[:, None], tl.arange(0, x.shape[1])[None, :]
        target = Target(down, along, rms_of(widen(x), down, along), table, strikes)
        x = strike(x, rows, columns, target, AT)
    return x


@triton.jit
def strike_in_memory(
    room: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    LEFT: tl.constexpr,
    target: Target,
    AT: tl.constexpr,
) -> None:
    """``strike`` for the ``columns`` from LEFT of a tile that would fill the registers.

    The block has just stored them in ``room``, row after row. It takes some ``rows`` at a time.
    """
    tl.debug_barrier()
    for first in range(0, target.height, rows.shape[0]):
        down, along = first + rows[:, None], columns[None, :]
        cells = room + down * columns.shape[0] + along
        part = strike(tl.load(cells), down, along + LEFT, target, AT)
        tl.debug_barrier()  # several threads may hold one element
        tl.store(cells, part)
    tl.debug_barrier()


@triton.jit
def corrupt(
    x: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    table: tl.tensor,
    sm: tl.tensor,
    launch: tl.tensor,
    item: tl.tensor,
) -> tl.tensor:
    """``choose`` and ``strike_small`` in one, for the sums of a checksum."""
    return strike_small(x, height, width, table, choose(table, sm, launch, item), ACCUMULATOR)
