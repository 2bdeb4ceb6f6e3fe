"""Lays out injected faults as the table that ``kernels.injection`` reads."""

import functools
import math
import random
from collections import Counter

import torch

from corechecker.datatypes.fault import SITES, ArmedFault
from corechecker.kernels.injection import MOST_FAULTS, MOST_ON_AN_SM

CERTAIN = 2**62


@functools.lru_cache(maxsize=256)
def fault_table(
    faults: tuple[ArmedFault, ...], device: torch.device, in_checksums: bool = False
) -> torch.Tensor:
    """The number of faults, then the cells of each, by SM. A checksum has no output to hit."""
    faults = tuple(f for f in faults if f.fault.site == "accumulator" or not in_checksums)
    on_an_sm = max(Counter(armed.fault.sm for armed in faults).values(), default=0)
    if on_an_sm > MOST_ON_AN_SM or len(faults) > MOST_FAULTS:
        raise ValueError(
            f"The kernels take at most {MOST_ON_AN_SM} faults on one SM, and {MOST_FAULTS} in all."
        )
    rows = []
    for i, armed in enumerate(faults):
        fault, (clear, flip, *arithmetic) = armed.fault, armed.effect
        assert fault.sm is not None  # only a fault in an op has none
        seed = random.Random(f"{fault.seed} {i} {fault.sm} {in_checksums}").getrandbits(63)
        cells = [fault.sm, SITES.index(fault.site), int(fault.rate * CERTAIN), seed]
        cells += [armed.strikes_left(device).data_ptr()]
        cells += [fault.rows, fault.columns, fault.run, fault.period or 0, clear, flip]
        floats = [*arithmetic, *(fault.magnitudes or (0, math.inf))]
        cells += torch.tensor(floats, dtype=torch.float32, device="cpu").view(torch.int32).tolist()
        rows.append(cells)
    cells = [len(rows), *(cell for row in sorted(rows, key=lambda row: row[0]) for cell in row)]
    return torch.tensor(cells, dtype=torch.int64, device=device)
