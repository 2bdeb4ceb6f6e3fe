"""One checked step: its GEMMs on the way in, and its findings on the way out."""

import socket
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import nn

from corechecker.devices import Device
from corechecker.intercept.layers import Locator, layer_names
from corechecker.options import Options
from corechecker.ranks import this_rank
from corechecker.records.fault import ArmedFault
from corechecker.records.findings import Finding
from corechecker.records.gemm import Gemm
from corechecker.records.limit import Grade
from corechecker.router import Devices
from corechecker.verdict import Ruling, Tally


class _Call(NamedTuple):
    op: str
    shape: tuple[int, ...]
    module: nn.Module | None
    phase: str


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


class Checks:
    """What a checker's checked steps share, and what they add up to."""

    def __init__(self, options: Options, model: nn.Module) -> None:
        self.options = options
        self.devices = Devices()
        self.tallies: dict[str, Tally] = {}
        self.unchecked: Counter[str] = Counter()
        self.gemms_checked = self.tiles_replayed = 0
        self.simulated = not any(parameter.is_cuda for parameter in model.parameters())

    def begin(self, index: int, model: nn.Module) -> "CheckedStep":
        return CheckedStep(index, model, self.devices)

    def conclude(self, step: "CheckedStep") -> News:
        """Waits for the devices, and judges the step."""
        try:
            news = step.conclude(self.tallies)
        except RuntimeError as error:
            # A GPU in an error state must not leave the other ranks waiting.
            news = News(problems=[f"the ledger could not be read: {error}"])
        self.gemms_checked += len(step.calls)
        self.tiles_replayed += step.replayed
        self.unchecked += step.unchecked
        if self.devices:
            self.simulated = any(device.simulated for device in self.devices.values())
        return news

    def coverage(self) -> dict[str, dict[str, float]]:
        return {}

    def synchronize(self) -> None:
        self.devices.synchronize()

    def close(self) -> None:
        """Lets go of the devices' memory."""
        self.devices = Devices()


class CheckedStep:
    def __init__(self, index: int, model: nn.Module, devices: Devices) -> None:
        self.index = index
        self.unchecked: Counter[str] = Counter()
        self.calls: list[_Call] = []
        self.replayed = 0
        self._model, self._devices = model, devices
        self.on_gpu = any(parameter.is_cuda for parameter in model.parameters())
        self._locator = Locator()
        self._lock = threading.Lock()

    def check(self, op: str, gemm: Gemm, faults: Sequence[ArmedFault]) -> None:
        device = self._devices.ready_for(gemm, faults)
        shape = gemm.shape
        with self._lock:
            call = len(self.calls)
            self.calls.append(_Call(op, shape, *self._locator.locate(shape)))
        device.checked_gemm(gemm, call, faults)

    def count_unchecked(self, op: str) -> None:
        with self._lock:
            self.unchecked[op] += 1

    def conclude(self, tallies: dict[str, Tally]) -> News:
        """Reads the ledgers, and watches or quarantines the SMs that lost votes."""
        news = News()
        if not self.calls:
            news.idle = self._nothing_checked()
        for device in list(self._devices.values()):
            ledger = device.drain()
            self.replayed += ledger.replayed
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
                    f"In step {self.index} on {device.id}, a tensor seems to have changed between "
                    "two GEMMs without torch's knowledge. A write through .data or a custom kernel "
                    "does that, and so would faulty hardware. The products were confirmed by "
                    "replay, and from now on each GEMM reads its operands anew.",
                    RuntimeWarning,
                    stacklevel=2,
                )
            if ledger.ballots:
                tally = tallies.setdefault(device.id, Tally(len(device.sms)))
                names = layer_names(self._model)
                news.findings += [
                    self._finding(device, ruling, names) for ruling in tally.judge(ledger.ballots)
                ]
                news.named[device.id], news.convicted[device.id] = tally.named, set(tally.convicted)
                device.restrict(watched=tally.losers, quarantined=tally.convicted)
            if ledger.overflowed:
                news.problems.append(
                    f"{ledger.overflowed} disputed tiles on {device.id} did not fit its ledger, so "
                    "their outcome is unknown. Discard the step, and take this GPU out of service."
                )
        return news

    def _finding(self, device: Device, ruling: Ruling, names: dict[int, str]) -> Finding:
        ballot = ruling.ballot
        call = self.calls[ballot.call]
        return Finding(
            step=self.index,
            host=socket.gethostname(),
            rank=this_rank(),
            device=device.id,
            sm=ruling.loser,
            layer=names.get(id(call.module)),
            phase=call.phase,
            op=call.op,
            check="audit" if ballot.owner_grade == Grade.PASS else "checksum",
            outcome=ruling.outcome,
            gemm=ballot.call,
            shape=call.shape,
            tile=ballot.tile,
        )

    def _nothing_checked(self) -> str:
        seen = ", ".join(f"{op} ({calls})" for op, calls in sorted(self.unchecked.items()))
        return (
            "no GEMM was checked. "
            + (f"These ran but cannot be checked: {seen}. " if seen else "")
            + "Run the forward and backward pass inside `with checker.step():`, in bf16, fp16 or "
            'fp32, and without CUDA graphs (torch.compile\'s mode="reduce-overhead").'
        )
