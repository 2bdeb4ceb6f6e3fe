"""What every device does."""

import abc
import logging
import random
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Protocol

import torch

from corechecker.datatypes.fault import ArmedFault
from corechecker.datatypes.gemm import Gemm, Precision
from corechecker.datatypes.ledger import VOTE_SLOTS, Ballot, Ledger, SmStatus, most_barred
from corechecker.datatypes.tiling import (
    NO_TILES,
    Tiling,
    cdiv,
    choose_fused,
    choose_tiling,
    fused_tilings_for,
    tilings_for,
)

AUDIT_CHANCE = 1 / 32
"""A replay costs one wave however few its tiles, so few GEMMs are audited, each with a wave."""

LEDGER_CAPACITY = 65536

_said: set[str] = set()


class Stages(Protocol):
    """The three stages of one GEMM, to be run in this order.

    ``faults`` act on the arithmetic alone: no check reads them.
    """

    tiling: Tiling
    tiles: int
    accumulator: torch.Tensor | None = None
    """A dense product's fp32 sums, for the evaluation's other detectors. Kernels keep none."""

    def checksum(self, faults: Sequence[ArmedFault]) -> None:
        """A fused product takes its checksum later, and there these faults hit it."""

    def product(
        self, faults: Sequence[ArmedFault], *, check: bool, audit: range | None = None
    ) -> None:
        """``audit`` holds the indices of tiles to replay whatever their grade. Unless it is None,
        the audits that open a step come on top of those.
        """

    def replay(self, faults: Sequence[ArmedFault], call: int) -> None: ...


class Device(abc.ABC):
    """Computes GEMMs on numbered SMs, and keeps a ledger of the votes. Safe on any thread."""

    id: str
    name: str
    simulated: bool
    torch_device: torch.device
    sms: tuple[int, ...]
    capability: int
    needs_selftest = False
    has_kernels = False
    """Whether it is a KernelDevice. Asking so does not import Triton."""

    def __init__(self) -> None:
        self.audit_chance = AUDIT_CHANCE
        """0 turns all audits off, those that open a step too."""
        self.audit_draws = random.Random(0)
        self._lock = threading.RLock()
        self._fuses = True
        self.vet: Callable[[Gemm, Tiling], None] | None = None
        """Sees each new kind of GEMM before its kernels run. It may raise, or ``stop_fusing``."""

    def tilings(self, precision: Precision) -> Mapping[str, Tiling]:
        """Those of the general path, by class of shape. There is always a "small" one."""
        return tilings_for(self.capability, precision)

    def fused_tilings(self, precision: Precision) -> Mapping[str, Tiling]:
        return fused_tilings_for(self.capability, precision) if self._fuses else {}

    def tiling_for(self, gemm: Gemm) -> Tiling:
        precision, sms = gemm.precision, len(self.sms)
        fused = choose_fused(self.fused_tilings(precision), gemm, sms)
        return fused or choose_tiling(self.tilings(precision), gemm.shape, gemm.ragged, sms)

    def stop_fusing(self, reason: str) -> None:
        """Sends all later GEMMs down the general path."""
        self._fuses = False
        if self.name not in _said:
            _said.add(self.name)
            logging.getLogger("corechecker").warning(
                f"corechecker's fused kernel cannot be used on the {self.name}: {reason}. Its "
                "GEMMs take the general path, which checks as much and costs more. Please report "
                "this as a bug."
            )

    @abc.abstractmethod
    def stages(self, gemm: Gemm, tiling: Tiling | None = None) -> AbstractContextManager[Stages]:
        """Prepares one GEMM, by default in the tiling that the table gives its shape."""

    def checked_gemm(self, gemm: Gemm, call: int, faults: Sequence[ArmedFault] = ()) -> None:
        """Computes, checks and repairs ``gemm.out``. ``call`` comes back in the ballots."""
        with self.stages(gemm) as stages:
            stages.checksum(faults)
            audit = self.choose_audit(stages.tiles)
            stages.product(faults, check=True, audit=audit)
            stages.replay(faults, call)

    def unchecked_gemm(self, gemm: Gemm, faults: Sequence[ArmedFault] = ()) -> None:
        """Computes ``gemm.out`` with the same bits, and looks at nothing."""
        with self.stages(gemm) as stages:
            stages.product(faults, check=False)

    def compile_ahead(self, gemms: Sequence[tuple[Tiling, Gemm]]) -> None:  # noqa: B027
        """Compiles the kernels of several GEMMs side by side, if the device has kernels."""

    @abc.abstractmethod
    def drain(self) -> Ledger:
        """Waits for all GEMMs, and empties the ledger. The next GEMM opens a new step."""

    @abc.abstractmethod
    def take_alarm(self) -> bool:
        """Whether a ballot has been logged since the last call. It never waits, so it may lag."""

    @abc.abstractmethod
    def ballots_of(self, call: int) -> list[Ballot]:
        """Waits for the current stream's last GEMM, and gives some of its ballots if it has any.

        They stay in the ledger.
        """

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Waits for all work on the device."""

    def restrict(
        self,
        *,
        watched: Collection[int],
        quarantined: Collection[int],
        voting: Collection[int] = (),
    ) -> None:
        """Replaces the status of every SM, between steps. Of the watched, only ``voting`` do."""
        sm_status = dict.fromkeys(watched, SmStatus.WATCHED)
        unconvicted = [sm for sm in watched if sm not in quarantined and sm not in voting]
        for sm in unconvicted:
            sm_status[sm] |= SmStatus.OUTVOTED
        for sm in unconvicted[: most_barred(len(self.sms))]:
            sm_status[sm] |= SmStatus.BARRED
        for sm in quarantined:
            sm_status[sm] = (
                SmStatus.WATCHED | SmStatus.OUTVOTED | SmStatus.BARRED | SmStatus.QUARANTINED
            )
        with self._lock:
            self._set_sm_status(sm_status, barred=len(unconvicted))

    @abc.abstractmethod
    def _set_sm_status(self, sm_status: dict[int, SmStatus], *, barred: int) -> None: ...

    def choose_audit(self, tiles: int) -> range | None:
        """The ``audit`` of this call: mostly no tile, and now and then one wave of them."""
        if not self.audit_chance:
            return None
        if self.audit_chance <= self.audit_draws.random() or not tiles:
            return NO_TILES
        stride = cdiv(tiles, max(1, len(self.sms) // VOTE_SLOTS))
        return range(self.audit_draws.randrange(stride), tiles, stride)
