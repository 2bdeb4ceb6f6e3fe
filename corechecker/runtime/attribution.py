"""Turns what a step's checks recorded into incidents, each on its device, layer and SM."""

import socket
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from torch import nn

from corechecker.checks.op_checks import Dispute
from corechecker.checks.recompute import Difference
from corechecker.checks.replica_check import Mismatch
from corechecker.datatypes.fault import SAVED, ArmedFault
from corechecker.datatypes.ledger import Ledger
from corechecker.datatypes.limit import Grade
from corechecker.devices import Device
from corechecker.diagnostics.scan import short_scan
from corechecker.distributed import this_rank
from corechecker.intercept.layers import layer_names, name_between
from corechecker.record.findings import Finding
from corechecker.runtime.observations import Incident, Observations
from corechecker.voting import Ruling, Tally


class GemmCall(NamedTuple):
    op: str
    shape: tuple[int, ...]
    module: nn.Module | None
    phase: str


@dataclass
class FaultHistory:
    """What a whole run has shown against its devices, by their ids."""

    tallies: dict[str, Tally] = field(default_factory=dict)
    unnamed_steps: Counter[str] = field(default_factory=Counter)
    """Those that had a finding with no SM."""

    def tally(self, device: Device) -> Tally:
        return self.tallies.setdefault(device.id, Tally(len(device.sms)))


class Attributor:
    """Fills in this rank's observations, and watches or quarantines SMs that lost votes."""

    def __init__(self, index: int, model: nn.Module, history: FaultHistory) -> None:
        self.result = Observations(step=index)
        self.model, self._history = model, history

    @cached_property
    def names(self) -> dict[int, str]:
        return layer_names(self.model)

    def read_ledger(self, device: Device, ledger: Ledger, calls: Sequence[GemmCall]) -> None:
        result = self.result
        if ledger.unwitnessed:
            result.problems.append(
                f"{ledger.unwitnessed} suspect tiles on {device.id} found too few SMs to "
                "witness them. Other streams or processes may be holding the GPU's sound SMs: "
                "run the step again, and if this repeats, move the job to a GPU of its own."
            )
        if ledger.miscounted:
            result.problems.append(
                f"{device.id} did not compute each tile once: the count is off by "
                f"{ledger.miscounted}. Discard the step, and run `corechecker selftest`."
            )
        if ledger.overflowed:
            result.problems.append(
                f"{ledger.overflowed} disputed tiles on {device.id} did not fit its ledger, so "
                "their outcome is unknown. Discard the step, and take this GPU out of service."
            )
        if ledger.ballots:
            for ruling in self._history.tally(device).judge(ledger.ballots):
                self._add_ruling(device, ruling, calls[ruling.ballot.call])
            self._restrict(device)

    def add_convictions(self, device: Device, test: str, sms: Sequence[int]) -> None:
        """The self-test's. An SM that is convicted already gets no new finding."""
        tally = self._history.tally(device)
        fields = {"layer": None, "phase": "forward", "op": test, "outcome": "outvoted"}
        for sm in sorted(set(sms) - tally.convicted):
            self._add(device, loser=sm, check="selftest", **fields)
            tally.convicted.add(sm)
            self._restrict(device)

    def add_non_finite(self, op: str, module: nn.Module | None) -> None:
        """Takes the first product of a forward pass that met NaN or infinity. It is no incident."""
        layer = self.names.get(id(module))
        self.result.first_non_finite = f"the forward {op}" + (f" of {layer!r}" if layer else "")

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
            layer=name_between(difference.before, difference.since, self.names),
            phase="backward",
            op=SAVED if difference.in_argument else "checkpoint",
            check="recompute",
            outcome="unresolved",
        )

    def add_mismatch(self, device: Device, mismatch: Mismatch) -> None:
        self._add(
            device,
            layer=mismatch.tensor,
            phase="update",
            op=mismatch.kind,
            check="replica",
            outcome="unresolved",
            tied_with=mismatch.tied_with,
        )

    def scan_if_unnamed(self, device: Device, faults: Sequence[ArmedFault]) -> None:
        """Looks for the SM behind a finding that has none, or behind an anomaly that a rerun did
        not repeat: often at first, then ever less.
        """
        result, history = self.result, self._history
        named = result.named.get(device.id, ())
        unnamed = [
            f for f, loser in result.incidents if f.device == device.id and loser not in named
        ]
        if not (unnamed or result.anomaly_gone):
            return
        history.unnamed_steps[device.id] += 1
        if history.unnamed_steps[device.id].bit_count() > 1:
            return
        scan = short_scan(device, faults)
        for symptom in scan.symptoms:
            self._add(
                device,
                loser=symptom.sm,
                layer=None,
                phase=unnamed[0].phase if unnamed else "forward",
                op=symptom.unit,
                check="scan",
                outcome="outvoted" if symptom.kind == "outvoted" else "unexplained",
                error=symptom.error,
            )
        if scan.faulty:
            history.tally(device).convicted.update(scan.faulty)
            self._restrict(device)
        if scan.problems:
            # The step itself was checked, and has its finding already.
            warnings.warn(
                f"The scan of {device.id} after step {self.result.step} was not complete. "
                f"{scan.problems[0]}",
                RuntimeWarning,
                stacklevel=2,
            )

    def _restrict(self, device: Device) -> None:
        tally = self._history.tally(device)
        self.result.named[device.id] = sorted(tally.named)
        self.result.convicted[device.id] = sorted(tally.convicted)
        tally.restrict(device)

    def _add_ruling(self, device: Device, ruling: Ruling, call: GemmCall) -> None:
        ballot = ruling.ballot
        self._add(
            device,
            loser=ruling.loser,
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

    def _add(self, device: Device, *, loser: int | None = None, **fields: Any) -> None:
        step, host, rank = self.result.step, socket.gethostname(), this_rank()
        finding = Finding(step=step, host=host, rank=rank, device=device.id, sm=None, **fields)
        self.result.incidents.append(Incident(finding, loser))
