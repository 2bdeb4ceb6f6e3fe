"""Lays out injected faults as the table that ``kernels.injection`` reads."""

import functools
import math

import torch

from corechecker.records.fault import SITES, ArmedFault

CERTAIN = 2**62


@functools.lru_cache(maxsize=256)
def fault_table(faults: tuple[ArmedFault, ...], device: torch.device) -> torch.Tensor:
    """The number of faults, then the cells of each."""
    cells = [len(faults)]
    for armed in faults:
        fault, (clear, flip, *arithmetic) = armed.fault, armed.effect
        assert fault.sm is not None  # only a fault in an op has none
        cells += [fault.sm, SITES.index(fault.site), int(fault.rate * CERTAIN)]
        cells += [int(fault.seed) % 2**63, armed.strikes_left(device).data_ptr()]
        cells += [fault.rows, fault.columns, fault.run, fault.period or 0, clear, flip]
        floats = [*arithmetic, *(fault.magnitudes or (0, math.inf))]
        cells += torch.tensor(floats, dtype=torch.float32, device="cpu").view(torch.int32).tolist()
    return torch.tensor(cells, dtype=torch.int64, device=device)
