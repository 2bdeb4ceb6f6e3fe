"""What one rank's checks saw in a step, and the part of it that the ranks tell each other."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from corechecker.record.findings import Finding, count

MOST_FINDINGS = 1000
MOST_PROBLEMS = 8
LONGEST_PROBLEM = 1000

SmsByDevice = Mapping[str, Collection[int]]


class Incident(NamedTuple):
    """A finding before it is shown. To have lost a vote is not yet a reason to be named."""

    finding: Finding  # with no SM
    loser: int | None

    def named_sm(self, named: SmsByDevice) -> int | None:
        return self.loser if self.loser in named.get(self.finding.device, ()) else None

    def replaced(self) -> "Incident":
        """Once a rerun has computed its step anew."""
        if self.finding.outcome != "unresolved":
            return self
        return self._replace(finding=replace(self.finding, outcome="repaired"))


def publish(incidents: Iterable[Incident], named: SmsByDevice) -> list[Finding]:
    """Makes the findings that users see. Nothing else puts an SM into one."""
    return [replace(each.finding, sm=each.named_sm(named)) for each in incidents]


@dataclass(frozen=True, kw_only=True)
class News:
    """What went wrong, on any number of ranks or in any number of steps. Its size is bounded."""

    incidents: list[Incident] = field(default_factory=list)  # a sample
    total: int = 0
    totals: dict[str, dict[str, int]] = field(default_factory=dict)  # by device and outcome
    named: dict[str, list[int]] = field(default_factory=dict)  # the SMs that findings may name
    convicted: dict[str, list[int]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # why a step could not be checked

    def __bool__(self) -> bool:
        return bool(self.incidents or self.problems or self.named or self.convicted)


@dataclass(kw_only=True)
class Observations:
    """The checks fill this in while a step, or a span of inference, is open."""

    step: int
    inference: bool = False  # it is of no step, but of what ran before that one
    incidents: list[Incident] = field(default_factory=list)
    named: dict[str, list[int]] = field(default_factory=dict)
    convicted: dict[str, list[int]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    idle: str | None = None  # if it had nothing to check, the problem should no other rank have
    first_non_finite: str | None = None  # where a forward pass met NaN or infinity
    partly_checked: bool = False  # too few of its matrix FLOPs had any check
    gemms_checked: int = 0
    tiles_replayed: int = 0
    unchecked: Counter[str] = field(default_factory=Counter)
    coverage: dict[str, dict[str, float]] = field(default_factory=dict)
    unknown_flops: list[str] = field(default_factory=list)  # the ops that coverage leaves out
    failed_hooks: dict[str, str] = field(default_factory=dict)  # by the check that needs each
    unseen_attention: str | None = None  # a fused kind that the model should have run
    anomaly_gone: bool = False  # it is a rerun, and did not repeat what made the step suspicious

    def follow(self, first: "Observations", *, is_whole: bool) -> None:
        """A rerun takes over what the step's first run found, whose results it has replaced."""
        earlier = first.incidents
        outcomes = {each.finding.outcome for each in self.incidents}
        if is_whole and not self.problems and "unresolved" not in outcomes:
            earlier = [each.replaced() for each in earlier]
        self.incidents[:0] = earlier
        self.named, self.convicted = first.named | self.named, first.convicted | self.convicted
        self.gemms_checked += first.gemms_checked
        self.tiles_replayed += first.tiles_replayed
        self.unchecked += first.unchecked

    def news(self) -> News:
        return News(
            incidents=sample(self.incidents, self.named),
            total=len(self.incidents),
            totals=count(each.finding for each in self.incidents),
            named=dict(self.named),
            convicted=dict(self.convicted),
            problems=[problem[:LONGEST_PROBLEM] for problem in self.problems[:MOST_PROBLEMS]],
        )


def merge(parts: Sequence[News]) -> News:
    """Adds up that of several ranks, or of several steps."""
    totals: dict[str, Counter[str]] = {}
    convicted: dict[str, set[int]] = {}
    for part in parts:
        for device, counts in part.totals.items():
            totals.setdefault(device, Counter()).update(counts)
        for device, sms in part.convicted.items():
            convicted.setdefault(device, set()).update(sms)
    # The last word on a device holds, since more evidence may withdraw a name. But two ranks may
    # share a GPU, and each knows only its own convictions.
    latest = {device: sms for part in parts for device, sms in part.named.items()}
    named = {d: sorted({*sms, *convicted.get(d, ())}) for d, sms in latest.items()}
    return News(
        incidents=sample([each for part in parts for each in part.incidents], named),
        total=sum(part.total for part in parts),
        totals={device: dict(counts) for device, counts in totals.items()},
        named=named,
        convicted={device: sorted(sms) for device, sms in convicted.items()},
        problems=[problem for part in parts for problem in part.problems][:MOST_PROBLEMS],
    )


def sample(incidents: Sequence[Incident], named: SmsByDevice) -> list[Incident]:
    """Keeps at most MOST_FINDINGS, in their order: the first of each kind, then the earliest."""
    if len(incidents) <= MOST_FINDINGS:
        return list(incidents)
    kinds = [
        (
            (f := each.finding).outcome,
            f.check,
            f.device,
            (f.device, each.named_sm(named)),
            (f.device, f.outcome, f.check),
            (f.device, each.loser),  # it may be convicted later
        )
        for each in incidents
    ]
    chosen: list[int] = []
    for column in zip(*kinds, strict=True):
        firsts: dict[object, int] = {}
        for index, kind in enumerate(column):
            firsts.setdefault(kind, index)
        chosen += firsts.values()
    kept = list(dict.fromkeys([*chosen, *range(MOST_FINDINGS)]))[:MOST_FINDINGS]
    return [incidents[index] for index in sorted(kept)]
