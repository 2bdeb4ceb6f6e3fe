"""What the program's other threads can do to the tensors and generators of a rerun."""

import re
import threading
import time
from collections.abc import Sequence

import torch
from torch import Tensor

from corechecker.datatypes.op_call import version_of
from corechecker.devices.fingerprints import fingerprint

_HELPERS = re.compile(r"corechecker-|TMonitor|QueueFeederThread|\(_pin_memory_loop\)")
"""By name or class: ours, tqdm's and a DataLoader's. They run none of the program's code."""

LOOKS, SECONDS_BETWEEN_LOOKS = 20, 1e-3


def is_alone() -> bool:
    """Whether no other thread could write to a tensor, or draw a random number."""
    me = threading.get_ident()
    return all(
        each.ident == me or _HELPERS.search(f"{each.name} {type(each).__name__}")
        for each in threading.enumerate()
    )


class WriteWatch:
    """On the arguments of a call that cannot be given copies of them."""

    def __init__(self, read: Sequence[Tensor], others: Sequence[Tensor] = ()) -> None:
        """The call leaves ``read`` as they are. It may write to the ``others``, unseen by torch."""
        read, others = (
            [x for x in each if x.untyped_storage().nbytes()] for each in (read, others)
        )
        self._all = [*read, *others]
        self._versions = list(map(version_of, self._all))
        self._before = list(map(fingerprint, read))

    def saw_a_write(self) -> bool:
        """Versions miss what is written through ``.data``, NumPy or DLPack, so values count too."""
        now = list(map(fingerprint, self._all))
        if not all(map(torch.equal, self._before, now)):
            return True
        # Whoever has put the old values back is likely to write again.
        for _ in range(0 if is_alone() else LOOKS):
            time.sleep(SECONDS_BETWEEN_LOOKS)
            if not all(map(torch.equal, now, map(fingerprint, self._all))):
                return True
        return self._versions != list(map(version_of, self._all))
