"""One checked step: its GEMMs on the way in, and its findings on the way out."""

import math
import socket
import threading
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import nn

from corechecker.checks import recompute
from corechecker.checks.coverage import Coverage
from corechecker.checks.rota import Rota
from corechecker.checks.sites import SiteChecks
from corechecker.devices import Device
from corechecker.errors import CheckError
from corechecker.intercept.checkpoints import Watcher
from corechecker.intercept.layers import Locator, calling_modules, layer_names, name_between
from corechecker.options import Options
from corechecker.ranks import is_distributed, this_rank
from corechecker.records.fault import SAVED, ArmedFault
from corechecker.records.findings import Finding
from corechecker.records.gemm import Gemm
from corechecker.records.limit import Grade
from corechecker.records.ops import FULL_NAMES, OPS, Kind
from corechecker.records.work import Site
from corechecker.router import ROUTER, Devices
from corechecker.verdict import Ruling, Tally

_UNREPEATABLE = [op for op, name in FULL_NAMES.items() if OPS[name] is Kind.UNREPEATABLE]


class _Call(NamedTuple):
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


class Checks:
    """What a checker's checked steps share, and what they add up to."""

    def __init__(self, options: Options, model: nn.Module) -> None:
        self.options = options
        self.devices = Devices()
        self.tallies: dict[str, Tally] = {}
        self.rota = Rota(options.twins)
        self.recomputed = recompute.Memory()
        self.immovable: set[str] = set()
        self.in_doubt = False
        """The next step twins everything, to tell a program's own differences from a fault's."""

        self.steps = self.gemms_checked = self.tiles_replayed = 0
        self.unchecked: Counter[str] = Counter()
        self.simulated = not any(parameter.is_cuda for parameter in model.parameters())
        self._coverage = Coverage()

    def begin(self, index: int, model: nn.Module) -> "CheckedStep":
        ROUTER.keeps_vendor = self.options.gemm == "vendor"
        self.rota.advance(everything=self.in_doubt)
        self.in_doubt = False
        return CheckedStep(index, model, self)

    def conclude(self, step: "CheckedStep") -> News:
        """Waits for the devices, and judges the step."""
        try:
            news = step.conclude()
        except RuntimeError as error:
            # A GPU in an error state must not leave the other ranks waiting.
            news = News(problems=[f"the ledger could not be read: {error}"])
        self.steps += 1
        self.gemms_checked += len(step.calls) + step.sites.products
        self.tiles_replayed += step.replayed
        self.unchecked += step.sites.unchecked
        if self.rota.is_census:
            # A simulated step has no speed to protect.
            self.rota.learn(step.sites.costs, step.sites.seconds if step.on_gpu else math.inf)
        own = Coverage()
        for coverage in (own, self._coverage):
            coverage.merge(step.sites.coverage, sites=self.rota.is_census)
        news.coverage = own.shares()
        if self.devices:
            self.simulated = any(device.simulated for device in self.devices.values())
        return news

    def coverage(self) -> dict[str, dict[str, float]]:
        return self._coverage.shares()

    def synchronize(self) -> None:
        self.devices.synchronize()

    def close(self) -> None:
        """Lets go of the devices' memory."""
        ROUTER.keeps_vendor = False
        self.devices = Devices()


class CheckedStep:
    def __init__(self, index: int, model: nn.Module, checks: Checks) -> None:
        self.index = index
        self.calls: list[_Call] = []
        self.callers: list[nn.Module] = []
        """The modules on the stack at the first matrix op, wrappers of the model among them."""

        self.replayed = 0
        self._model, self._checks, self._devices = model, checks, checks.devices
        self.on_gpu = any(parameter.is_cuda for parameter in model.parameters())
        self._locator = Locator()
        self._lock = threading.Lock()
        self._failure: str | None = None
        options, rota = checks.options, checks.rota
        self.watches_checkpoints = options.recompute
        self._recompute = recompute.RecomputeCheck(model, checks.recomputed, self.on_gpu)
        self.sites = SiteChecks(
            rota=rota,
            all_products=options.gemm == "vendor" or rota.cycle == 1,
            immovable=checks.immovable,
            recompute=self._recompute,
            locator=self._locator,
            is_ready=self._is_ready,
        )
        self.ops = set(FULL_NAMES if rota.is_census else rota.ops_due())
        if options.recompute and (checks.recomputed.used or not checks.steps):
            self.ops.update(_UNREPEATABLE)

    def check(self, op: str, gemm: Gemm, faults: Sequence[ArmedFault]) -> bool:
        if self._failure is not None:
            return False
        try:
            device = self._devices.ready_for(gemm, faults)
        except CheckError as error:
            return self._fail(error)
        shape = gemm.shape
        if not self.callers:
            self.callers = list(calling_modules())
        with self._lock:
            call = len(self.calls)
            self.calls.append(_Call(op, shape, *self._locator.locate(shape), gemm.ragged != "none"))
        self._recompute.mark_operand(gemm.a, shape)
        device.checked_gemm(gemm, call, faults)
        return True

    def run(self, site: Site) -> Any:
        if not self.callers and site.kind in (Kind.GEMM, Kind.PRODUCT):
            self.callers = list(calling_modules())
        return self.sites.run(site)

    def leave(self, op: str, flops: int) -> None:
        self.sites.leave(op, flops)

    def watch(self) -> Watcher:
        return self._recompute.watch()

    def conclude(self) -> News:
        self._recompute.close()
        news = News(problems=[] if self._failure is None else [self._failure])
        if not (self.calls or self.sites.products):
            news.idle = self._nothing_checked()
        for call in self.calls:
            groups, m, n, k = call.shape
            self.sites.count_checksum(call.op, 2 * m * n * k * (call.ragged or groups))
        self._read_ledgers(news)
        self._judge_sites(news)
        return news

    def _is_ready(self, where: torch.device) -> bool:
        if self._failure is not None:
            return False
        try:
            self._devices.at(where)
        except CheckError as error:
            return self._fail(error)
        return True

    def _fail(self, error: CheckError) -> bool:
        """Raising in one rank's pass would leave the others waiting in their collectives."""
        if not is_distributed():
            raise error
        self._failure = str(error)
        return False

    def _judge_sites(self, news: News) -> None:
        differences, stood_down = self._recompute.conclude(self.sites.coverage)
        for reason, calls in (+self._recompute.reasons).items():
            self.sites.unchecked[f"recompute ({reason})"] += calls
        if stood_down:
            self._checks.in_doubt = True
            warnings.warn(
                f"In step {self.index}, every checkpoint of one kind recomputed other bits than "
                "its forward pass gave. A kernel or a module that does not repeat does that, and "
                "so would a gross fault. The recompute check stands down there, and unless twins=0 "
                "the next checked step runs every op twice. Pass recompute=False to turn it off.",
                RuntimeWarning,
                stacklevel=2,
            )
        if not (differences or self.sites.disputes):
            return
        names = layer_names(self._model)
        news.findings += [
            self._finding(
                self._devices.at(dispute.where),
                layer=names.get(id(dispute.module)),
                phase=dispute.phase,
                op=dispute.op,
                check="twin",
                outcome=dispute.outcome,
                shape=dispute.shape,
            )
            for dispute in self.sites.disputes
        ]
        news.findings += [
            self._finding(
                self._devices.at(difference.where),
                layer=name_between(difference.before, difference.module, names),
                phase="backward",
                op=SAVED if difference.in_argument else "checkpoint",
                check="recompute",
                outcome="unresolved",
            )
            for difference in differences
        ]

    def _read_ledgers(self, news: News) -> None:
        """Also watches or quarantines the SMs that lost votes."""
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
                tally = self._checks.tallies.setdefault(device.id, Tally(len(device.sms)))
                names = layer_names(self._model)
                news.findings += [
                    self._of_tile(device, ruling, names) for ruling in tally.judge(ledger.ballots)
                ]
                news.named[device.id], news.convicted[device.id] = tally.named, set(tally.convicted)
                device.restrict(watched=tally.losers, quarantined=tally.convicted)
            if ledger.overflowed:
                news.problems.append(
                    f"{ledger.overflowed} disputed tiles on {device.id} did not fit its ledger, so "
                    "their outcome is unknown. Discard the step, and take this GPU out of service."
                )

    def _finding(self, device: Device, *, sm: int | None = None, **fields: Any) -> Finding:
        host, rank = socket.gethostname(), this_rank()
        return Finding(step=self.index, host=host, rank=rank, device=device.id, sm=sm, **fields)

    def _of_tile(self, device: Device, ruling: Ruling, names: dict[int, str]) -> Finding:
        ballot = ruling.ballot
        call = self.calls[ballot.call]
        return self._finding(
            device,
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
        seen = ", ".join(f"{op} ({calls})" for op, calls in sorted(self.sites.unchecked.items()))
        return (
            "no GEMM was checked. "
            + (f"These ran but cannot be checked: {seen}. " if seen else "")
            + "Run the forward and backward pass inside `with checker.step():`, in bf16, fp16 or "
            'fp32, and without CUDA graphs (torch.compile\'s mode="reduce-overhead"). For other '
            'dtypes, pass gemm="vendor".'
        )
