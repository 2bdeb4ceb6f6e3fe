"""Fault injection. With ``faults=None`` none of it is compiled."""

import triton
import triton.language as tl

from corechecker.kernels.numerics import mix, narrow, widen
from corechecker.records.fault import SITES

ACCUMULATOR = tl.constexpr(SITES.index("accumulator"))
OUTPUT = tl.constexpr(SITES.index("output"))

# A fault's cells in the table. Those from SCALE on hold the bits of an fp32.
SM, SITE, CHANCE, SEED, STRIKES_LEFT, ROWS, COLUMNS, RUN, PERIOD = map(tl.constexpr, range(9))
CLEAR, FLIP, SCALE, SHIFT, RMS_SHIFT, LOW, HIGH, CELLS = map(tl.constexpr, range(9, 17))


@triton.jit
def corrupt(
    x: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    faults: tl.tensor,
    sm: tl.tensor,
    launch: tl.tensor,
    item: tl.tensor,
    AT: tl.constexpr,
) -> tl.tensor:
    """Applies the faults that ``sm`` has at site AT to the part of ``x`` that is not padding."""
    if faults is not None:
        for i in range(tl.load(faults).to(tl.int32)):
            fault = faults + 1 + i * CELLS
            if (tl.load(fault + SM) == sm) & (tl.load(fault + SITE) == AT):
                who = mix(tl.load(fault + SEED).to(tl.uint64)) + (sm * 65536 + i).to(tl.uint64)
                draw = mix(mix(who) + (launch.to(tl.uint64) << 32) + item.to(tl.uint64))
                if (draw >> 2).to(tl.int64) < tl.load(fault + CHANCE):
                    left = tl.load(fault + STRIKES_LEFT).to(tl.pointer_type(tl.int64))
                    if tl.atomic_add(left, -1) > 0:
                        x = strike(x, rows, columns, fault, (mix(draw + 1) >> 33).to(tl.int32))
    return x


@triton.jit
def spaced(
    SPAN: tl.constexpr,
    size: tl.tensor,
    count: tl.tensor,
    run: tl.tensor,
    given: tl.tensor,
    draw: tl.tensor,
) -> tl.tensor:
    """Marks ``count`` runs among the first ``size`` of SPAN places, ``given`` or evenly apart."""
    period = tl.where(given > 0, given, tl.maximum(size // count, run))
    slack = tl.where(given > 0, tl.maximum(size - (count - 1) * period - run, 0), period - run)
    places = tl.arange(0, SPAN)
    offset = places - draw % (slack + 1)
    return (offset >= 0) & (offset % period < run) & (offset // period < count) & (places < size)


@triton.jit
def cell(fault: tl.tensor, WHICH: tl.constexpr) -> tl.tensor:
    value = tl.load(fault + WHICH).to(tl.int32)
    if WHICH >= SCALE:
        value = value.to(tl.float32, bitcast=True)
    return value


@triton.jit
def strike(
    x: tl.tensor, rows: tl.tensor, columns: tl.tensor, fault: tl.tensor, draw: tl.tensor
) -> tl.tensor:
    rows, columns = tl.minimum(rows, x.shape[0]), tl.minimum(columns, x.shape[1])
    down = spaced(x.shape[0], rows, cell(fault, ROWS), 1, 0, draw >> 16)
    run, period = cell(fault, RUN), cell(fault, PERIOD)
    along = spaced(x.shape[1], columns, cell(fault, COLUMNS), run, period, draw & 0xFFFF)
    wide = widen(x)
    excluded = (tl.abs(wide) < cell(fault, LOW)) | (tl.abs(wide) > cell(fault, HIGH))
    if cell(fault, FLIP) != 0:
        bits = x.to(tl.int32 if x.dtype == tl.float32 else tl.int16, bitcast=True)
        bits = (bits & ~cell(fault, CLEAR).to(bits.dtype)) ^ cell(fault, FLIP).to(bits.dtype)
        changed = bits.to(x.dtype, bitcast=True)
    else:
        shift = cell(fault, SHIFT)
        if cell(fault, RMS_SHIFT) != 0:
            inside = (tl.arange(0, x.shape[0]) < rows)[:, None]
            inside &= (tl.arange(0, x.shape[1]) < columns)[None, :]
            squares = tl.sum(tl.sum(tl.where(inside, wide * wide, 0.0), 1), 0)
            shift = tl.sqrt(squares / (rows * columns)) * cell(fault, RMS_SHIFT)
        changed = narrow(wide * cell(fault, SCALE) + shift, x.dtype)
    return tl.where(down[:, None] & along[None, :] & ~excluded, changed, x)
