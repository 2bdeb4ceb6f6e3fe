"""Fault injection. With ``faults=None`` none of it is compiled."""

import functools

import torch
import triton
import triton.language as tl

from corechecker.kernels.numerics import mix
from corechecker.records.fault import Fault

CERTAIN = tl.constexpr(2**62)
FIELDS = tl.constexpr(4)


@functools.lru_cache(maxsize=256)
def fault_table(faults: tuple[Fault, ...], device: torch.device) -> torch.Tensor:
    """The number of faults, then the SM, chance, seed and bit of each."""
    cells = [len(faults)]
    for fault in faults:
        cells += [fault.sm, int(fault.rate * CERTAIN.value), int(fault.seed) % 2**63, fault.bit]
    return torch.tensor(cells, dtype=torch.int64, device=device)


@triton.jit
def corrupt(
    acc: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    faults: tl.tensor,
    sm: tl.tensor,
    launch: tl.tensor,
    item: tl.tensor,
) -> tl.tensor:
    """Applies the faults of ``sm`` to the part of ``acc`` that is not padding."""
    if faults is not None:
        for i in range(tl.load(faults).to(tl.int32)):
            fault = faults + 1 + i * FIELDS
            if tl.load(fault) == sm:
                who = mix(tl.load(fault + 2).to(tl.uint64)) + (sm * 65536 + i).to(tl.uint64)
                draw = mix(mix(who) + (launch.to(tl.uint64) << 32) + item.to(tl.uint64))
                if (draw >> 2).to(tl.int64) < tl.load(fault + 1):
                    place = (mix(draw + 1) >> 33).to(tl.int32)
                    row = (place >> 16) % tl.minimum(rows, acc.shape[0])
                    column = (place & 0xFFFF) % tl.minimum(columns, acc.shape[1])
                    hit = (tl.arange(0, acc.shape[0]) == row)[:, None]
                    hit &= (tl.arange(0, acc.shape[1]) == column)[None, :]
                    flip = tl.where(hit, 1 << tl.load(fault + 3).to(tl.int32), 0)
                    acc = (acc.to(tl.int32, bitcast=True) ^ flip).to(tl.float32, bitcast=True)
    return acc
