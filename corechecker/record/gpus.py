"""What the record says about one GPU, over all runs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from corechecker.record.events import Card, Omitted
from corechecker.record.findings import Finding
from corechecker.record.host_list import Listing

FACTS = {"name": "Model", "serial": "Serial", "pci": "PCI", "vbios": "VBIOS", "driver": "Driver"}


@dataclass
class GpuRecord:
    """The facts. ``policy`` says what they mean."""

    device: str
    convicted: set[int] = field(default_factory=set)
    failed_scan: bool = False
    named: bool = False
    """A finding points at this GPU alone, and not at several ranks that cannot be told apart."""

    source: Path | None = None
    """The first file that has the gravest of these three."""

    listed: Listing | None = None
    """Its entry in the host's list."""

    host: str | None = None
    """Where it was last seen."""

    ranks: set[int] = field(default_factory=set)
    facts: dict[str, str | None] = field(default_factory=lambda: dict.fromkeys(FACTS))
    sms: list[int] = field(default_factory=list)
    outcomes: Counter[str] = field(default_factory=Counter)
    checks: Counter[str] = field(default_factory=Counter)
    by_sm: Counter[int] = field(default_factory=Counter)
    layers: Counter[str] = field(default_factory=Counter)
    """Of the findings that were logged in full."""

    examples: list[tuple[str, str | None, Finding]] = field(default_factory=list)
    """Each with its run and its time."""

    spells: dict[str, tuple[int, int]] = field(default_factory=dict)
    """For each run, the first and last step in which it was named."""

    boots: set[str] = field(default_factory=set)
    """Those in which an SM was named."""

    found_between: tuple[str, str] | None = None
    """The times of its first and last finding."""

    logs: set[Path] = field(default_factory=set)
    """Those of the ranks that used it."""

    scans: dict[Path, str] = field(default_factory=dict)
    """The files of its scans and replays, and what each says of it."""

    _seen: str = ""

    @property
    def findings(self) -> int:
        return self.outcomes.total()

    def accuse(self, source: Path | None, sms: Sequence[int] = (), *, scan: bool = False) -> None:
        if not self.convicted and (sms or not self.named or (scan and not self.failed_scan)):
            self.source = source
        self.convicted.update(sms)
        self.named, self.failed_scan = True, self.failed_scan or scan

    def seen_on(self, host: str | None, rank: int | None, time: str | None) -> None:
        if rank is not None:
            self.ranks.add(rank)
        if host is not None and (time or "") >= self._seen:
            self.host, self._seen = host, time or ""

    def found_at(self, time: str | None) -> None:
        if time is not None:
            times = time, *(self.found_between or ())
            self.found_between = min(times), max(times)

    def describe(self, card: Card) -> None:
        self.facts |= {name: value for name in FACTS if (value := getattr(card, name)) is not None}
        self.sms = sorted({*self.sms, *card.sms})

    def add(
        self,
        found: Finding | Omitted,
        source: Path | None = None,
        run: str = "",
        boot: str | None = None,
    ) -> None:
        number = found.count if isinstance(found, Omitted) else 1
        self.outcomes[found.outcome] += number
        self.checks[found.check] += number
        if found.sm is not None:
            self.by_sm[found.sm] += number
            self.boots.update(filter(None, [boot]))
        if isinstance(found, Finding) and found.layer is not None:
            self.layers[found.layer] += 1
        if not found.tied_with:
            self.accuse(source, scan=found.check == "scan")
            first, last = self.spells.get(run, (found.step, found.step))
            self.spells[run] = min(first, found.step), max(last, found.step)


class GpuRecords(dict[str, GpuRecord]):
    """By the device's id. To ask for one is to add it."""

    def __missing__(self, device: str) -> GpuRecord:
        return self.setdefault(device, GpuRecord(device))
