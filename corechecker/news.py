"""From what a step's checks recorded to its findings: one rank's news."""

import socket
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from corechecker.checks.recompute import Difference
from corechecker.checks.scan import short_scan
from corechecker.checks.sites import Dispute
from corechecker.devices import Device
from corechecker.intercept.layers import layer_names, name_between
from corechecker.ranks import this_rank
from corechecker.records.fault import SAVED, ArmedFault
from corechecker.records.findings import Finding
from corechecker.records.ledger import Ledger
from corechecker.records.limit import Grade
from corechecker.verdict import Ruling, Tally


class GemmCall(NamedTuple):
    op: str
    shape: tuple[int, ...]
    module: nn.Module | None
    phase: str
    ragged: bool


@dataclass
class News:
    """What one rank has to say about one step."""

    findings: list[Finding] = field(default_factory=list)
    """``sm`` is the SM that lost the vote, which is not yet a reason to name it."""

    named: dict[str, set[int]] = field(default_factory=dict)
    convicted: dict[str, set[int]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    """Why it could not check."""

    idle: str | None = None
    """If this rank had nothing to check, what to tell the user should no other rank have either."""

    coverage: dict[str, dict[str, float]] = field(default_factory=dict)


@dataclass
class Suspicions:
    """What a whole run has shown against its devices, by their ids."""

    tallies: dict[str, Tally] = field(default_factory=dict)
    unnamed_steps: Counter[str] = field(default_factory=Counter)
    """Those that had a finding with no SM."""

    def tally(self, device: Device) -> Tally:
        return self.tallies.setdefault(device.id, Tally(len(device.sms)))


class NewsWriter:
    """Writes one step's News, and watches or quarantines the SMs that lost votes."""

    def __init__(self, index: int, model: nn.Module, suspicions: Suspicions) -> None:
        self.news = News()
        self._index, self._model, self._suspicions = index, model, suspicions

    @cached_property
    def names(self) -> dict[int, str]:
        return layer_names(self._model)

    def read_ledger(self, device: Device, ledger: Ledger, calls: Sequence[GemmCall]) -> None:
        news = self.news
        if ledger.unwitnessed:
            news.problems.append(
                f"{ledger.unwitnessed} suspect tiles on {device.id} found too few SMs to "
                "witness them. Other streams or processes may be holding the GPU's sound SMs: "
                "run the step again, and if this repeats, move the job to a GPU of its own."
            )
        if ledger.miscounted:
            news.problems.append(
                f"{device.id} did not compute each tile once: the count is off by "
                f"{ledger.miscounted}. Discard the step, and run `corechecker selftest`."
            )
        if ledger.stale and not ledger.ballots:
            warnings.warn(
                f"In step {self._index} on {device.id}, a tensor seems to have changed between "
                "two GEMMs without torch's knowledge. A write through .data or a custom kernel "
                "does that, and so would faulty hardware. The products were confirmed by "
                "replay, and from now on each GEMM reads its operands anew.",
                RuntimeWarning,
                stacklevel=2,
            )
        if ledger.overflowed:
            news.problems.append(
                f"{ledger.overflowed} disputed tiles on {device.id} did not fit its ledger, so "
                "their outcome is unknown. Discard the step, and take this GPU out of service."
            )
        if ledger.ballots:
            for ruling in self._suspicions.tally(device).judge(ledger.ballots):
                self._add_ruling(device, ruling, calls[ruling.ballot.call])
            self._restrict(device)

    def add_dispute(self, device: Device, dispute: Dispute) -> None:
        self._add(
            device,
            layer=self.names.get(id(dispute.module)),
            phase=dispute.phase,
            op=dispute.op,
            check="twin",
            outcome=dispute.outcome,
            shape=dispute.shape,
        )

    def add_difference(self, device: Device, difference: Difference) -> None:
        self._add(
            device,
            layer=name_between(difference.before, difference.module, self.names),
            phase="backward",
            op=SAVED if difference.in_argument else "checkpoint",
            check="recompute",
            outcome="unresolved",
        )

    def scan_if_unnamed(self, device: Device, faults: Sequence[ArmedFault]) -> None:
        """Looks for the SM behind a finding that has none: often at first, then ever less."""
        news, suspicions = self.news, self._suspicions
        named = news.named.get(device.id, ())
        unnamed = [f for f in news.findings if f.device == device.id and f.sm not in named]
        if not unnamed:
            return
        suspicions.unnamed_steps[device.id] += 1
        if suspicions.unnamed_steps[device.id].bit_count() > 1:
            return
        scan = short_scan(device, faults)
        for symptom in scan.symptoms:
            self._add(
                device,
                sm=symptom.sm,
                layer=None,
                phase=unnamed[0].phase,
                op=symptom.unit,
                check="scan",
                outcome="outvoted" if symptom.kind == "outvoted" else "unexplained",
                error=symptom.error,
            )
        if scan.faulty:
            suspicions.tally(device).convicted.update(scan.faulty)
            self._restrict(device)
        if scan.problems:
            # The step itself was checked, and has its finding already.
            warnings.warn(
                f"The scan of {device.id} after step {self._index} was not complete. "
                f"{scan.problems[0]}",
                RuntimeWarning,
                stacklevel=2,
            )

    def _restrict(self, device: Device) -> None:
        tally = self._suspicions.tally(device)
        self.news.named[device.id] = tally.named
        self.news.convicted[device.id] = set(tally.convicted)
        device.restrict(watched=tally.losers, quarantined=tally.convicted)

    def _add_ruling(self, device: Device, ruling: Ruling, call: GemmCall) -> None:
        ballot = ruling.ballot
        self._add(
            device,
            sm=ruling.loser,
            layer=self.names.get(id(call.module)),
            phase=call.phase,
            op=call.op,
            check="audit" if ballot.owner_grade == Grade.PASS else "checksum",
            outcome=ruling.outcome,
            gemm=ballot.call,
            shape=call.shape,
            tile=ballot.tile,
            error=ballot.error,
        )

    def _add(self, device: Device, *, sm: int | None = None, **fields: Any) -> None:
        host, rank = socket.gethostname(), this_rank()
        self.news.findings.append(
            Finding(step=self._index, host=host, rank=rank, device=device.id, sm=sm, **fields)
        )
