"""Fault injection, for tests and evaluation."""

from contextlib import AbstractContextManager

import torch

from corechecker.datatypes.fault import Fault, Planting, arm
from corechecker.devices import open_device
from corechecker.distributed import this_rank
from corechecker.runtime.device_registry import require_sms
from corechecker.runtime.router import ROUTER

__all__ = ["Fault", "inject"]


def inject(*faults: Fault) -> AbstractContextManager[None]:
    """Makes SMs faulty inside a ``with`` block, with or without a checker.

    In the block, GEMMs outside checked steps go through corechecker's product too, with the checks
    off, so that the faults hit them as they would hit the vendor's kernels.
    """
    for fault in faults:
        if not isinstance(fault, Fault):
            raise TypeError(
                f"inject() takes Faults, not {type(fault).__name__}: "
                "write inject(Fault(sm=17)), or inject(*faults) for a list."
            )
    mine = arm(*(fault for fault in faults if fault.rank in (None, this_rank())))
    if not torch.cuda.is_available():
        require_sms(mine, open_device(torch.device("cpu")))
    Planting.has_begun |= bool(mine)
    return ROUTER.injecting(mine)
