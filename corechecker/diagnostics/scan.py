"""The scan: every SM runs the same probes, and the odd one out is named."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from corechecker.datatypes.fault import ArmedFault
from corechecker.datatypes.gemm import DTYPES
from corechecker.datatypes.ledger import VOTE_SLOTS, most_barred
from corechecker.datatypes.probes import (
    OPERATIONS,
    RANGES,
    TENSOR_CORE_UNITS,
    Poll,
    Probe,
    TileProbe,
    UnitProbe,
)
from corechecker.devices import Device
from corechecker.diagnostics.probe_values import draw, reference
from corechecker.diagnostics.probers import prober_for
from corechecker.intercept.overrides import bypassed
from corechecker.voting import Tally

MOST_LAUNCHES = 8
"""Of one probe: to reach the SMs that a launch missed, and to see if a dissent comes again."""

PROBES_IN_A_PASS = len(RANGES) * sum(map(len, OPERATIONS.values()))


@dataclass(frozen=True, kw_only=True)
class Symptom:
    """One way in which one unit went wrong. docs/scan.md describes the kinds."""

    kind: str  # "outvoted", "scattered", "common" or "memory"
    unit: str
    sm: int | None  # only if it is convicted
    probe: str  # the first that showed it
    launches: int
    error: float | None  # the largest, as a share of the largest right value


class _Truth(NamedTuple):
    """What most SMs make of a probe."""

    digest: int
    words: torch.Tensor


class Scanner:
    """Puts probes to one device, and keeps the score.

    An SM is convicted as in training, by losing in separate launches. Each launch has a fresh copy
    of the operands, and counts against no SM if that copy changed in memory.
    """

    def __init__(self, device: Device, faults: Sequence[ArmedFault] = ()) -> None:
        self.device = device
        self.prober = prober_for(device)
        self.majority_error: float | None = None
        """How far the majority's last result was from the CPU's, as in ``Symptom.error``."""
        self.sms = set(device.sms)
        self.probed: Counter[str] = Counter()  # by unit
        self.failure: str | None = None
        self._faults = faults
        self._tally = Tally(self.prober.sm_count)
        self._launches = itertools.count()
        self._symptoms: dict[tuple[str, str, int | None], Symptom] = {}
        self._reached: Counter[int] = Counter()  # how many probes have reached each SM

    def examine(self, probe: Probe) -> None:
        """Does nothing if the device lacks the probe's unit, or has failed."""
        if probe.unit not in self.prober.units or self.failure:
            return
        try:
            with bypassed(), torch.no_grad():
                self._reached.update(self._examine(probe))
            self.probed[probe.unit] += 1
        except Exception as error:  # a GPU that stops must not take the findings so far with it
            self.failure = f"The {probe.unit} probe ({probe.name}) could not run: {error!r}"

    @property
    def symptoms(self) -> list[Symptom]:
        """With any, the device is corrupt."""
        merged: dict[tuple[str, str, int | None], Symptom] = {}
        for each in self._symptoms.values():
            _add(merged, each if each.sm in self._tally.convicted else replace(each, sm=None))
        return list(merged.values())

    @property
    def faulty(self) -> dict[int, list[str]]:
        """The convicted SMs, each with the units in which it lost."""
        convicted = sorted(self._tally.convicted)
        return {sm: [unit for _, unit, loser in self._symptoms if loser == sm] for sm in convicted}

    @property
    def unreached(self) -> list[int]:
        """The SMs that missed some probe."""
        return sorted(sm for sm in self.sms if self._reached[sm] < max(1, self.probed.total()))

    @property
    def problems(self) -> list[str]:
        """Why it could not check."""
        missed = len(self.unreached) + max(0, self.prober.sm_count - len(self.sms))
        if missed and not self.failure:
            return [
                f"{missed} SMs were not reached by every probe. Other work may be holding them: "
                "scan again when the GPU is idle."
            ]
        return [self.failure] if self.failure else []

    def _examine(self, probe: Probe) -> set[int]:
        """Returns the SMs whose results were judged."""
        faults = [armed for armed in self._faults if _hits(armed, probe)]
        reached: set[int] = set()
        dissenters: set[int] = set()
        truth = None
        for _ in range(MOST_LAUNCHES):
            poll = self.prober.poll(probe, faults)
            voters = {reading.sm for reading in poll.readings}
            self.sms |= voters
            if poll.operands_changed or poll.readings_changed:
                self._note("memory", probe)
            if poll.operands_changed or (truth is None and len(voters) < VOTE_SLOTS):
                continue
            reached |= voters
            truth = truth or self._majority(probe, poll)
            if truth is not None:
                dissenters |= self._count(probe, poll, truth)
            if len(reached) >= self.prober.sm_count and dissenters <= self._tally.convicted:
                break
        return reached

    def _majority(self, probe: Probe, poll: Poll) -> _Truth | None:
        """None if there is none that can be trusted, which is a symptom."""
        blocks = {(reading.sm, reading.digest): reading.block for reading in poll.readings}
        ((digest, votes),) = Counter(digest for _, digest in blocks).most_common(1)
        if 2 * votes <= len({sm for sm, _ in blocks}):
            self._note("scattered", probe)
            return None
        first, *_, last = (block for (_, its), block in blocks.items() if its == digest)
        words, right = poll.result(first), reference(probe)
        if not torch.equal(words, poll.result(last)):  # they were equal in the registers
            self._note("memory", probe)
            return None
        self.majority_error = right.error(words)
        if right.refutes(words):
            self._note("common", probe, error=self.majority_error)
            return None
        return _Truth(digest, words)

    def _count(self, probe: Probe, poll: Poll, truth: _Truth) -> set[int]:
        """Counts the votes that were lost, and returns the losers."""
        losers = {r.sm: r.block for r in poll.readings if r.digest != truth.digest}
        if len(losers) > most_barred(self.prober.sm_count):
            self._note("scattered", probe)  # more likely something that they share, such as a cache
            return set()
        launch = next(self._launches)
        self._tally.count((sm, launch) for sm in losers)
        for sm, block in losers.items():
            words = poll.result(block)  # it may be right, if a later round went wrong
            error = None if torch.equal(words, truth.words) else reference(probe).error(words)
            self._note("outvoted", probe, sm, error)
        return set(losers)

    def _note(
        self, kind: str, probe: Probe, sm: int | None = None, error: float | None = None
    ) -> None:
        new = Symptom(kind=kind, unit=probe.unit, sm=sm, probe=probe.name, launches=1, error=error)
        _add(self._symptoms, new)


def _add(symptoms: dict[tuple[str, str, int | None], Symptom], new: Symptom) -> None:
    key = new.kind, new.unit, new.sm
    if old := symptoms.get(key):
        error = max((s.error for s in (old, new) if s.error is not None), default=None)
        new = replace(old, launches=old.launches + new.launches, error=error)
    symptoms[key] = new


def _hits(armed: ArmedFault, probe: Probe) -> bool:
    fault = armed.fault
    if fault.unit is not None:
        return fault.unit == probe.unit
    in_gemms = isinstance(probe, TileProbe) or probe.unit in TENSOR_CORE_UNITS
    dtypes = [dtype for precision, dtype in DTYPES.items() if precision == probe.unit]
    return fault.op is None and in_gemms and fault.dtype in (None, *dtypes)


def one_pass(seed: int) -> Iterator[UnitProbe]:
    """Every operation of every unit, on every range of values."""
    for values in RANGES:
        for unit, operations in OPERATIONS.items():
            for operation in operations:
                yield draw(unit, operation, values, seed)


def short_scan(device: Device, faults: Sequence[ArmedFault] = ()) -> Scanner:
    """One pass. It leaves the device's ledger and SM statuses, and torch's random state, alone."""
    scanner = Scanner(device, faults)
    for probe in one_pass(0):
        scanner.examine(probe)
    return scanner
