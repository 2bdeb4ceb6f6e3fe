"""How a step ended: on one rank, and then on all."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol

from corechecker.devices import Device
from corechecker.records.findings import Finding, Report, count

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


def publish(incidents: Iterable[Incident], named: SmsByDevice) -> list[Finding]:
    """Makes the findings that users see. Nothing else puts an SM into one."""
    return [replace(each.finding, sm=each.named_sm(named)) for each in incidents]


@dataclass(kw_only=True)
class StepResult:
    """Each rank fills in its own, the ranks merge theirs, and the checker completes that."""

    step: int = 0
    inference: bool = False  # it is of no step, but of what ran before that one

    # What the ranks tell each other.
    incidents: list[Incident] = field(default_factory=list)  # once merged, a bounded sample
    total: int = 0
    totals: dict[str, dict[str, int]] = field(default_factory=dict)  # by device and outcome
    named: dict[str, list[int]] = field(default_factory=dict)  # the SMs that findings may name
    convicted: dict[str, list[int]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)  # why it could not be checked
    interval: int | None = None  # until the next checked step; None if the ranks are out of step
    alerted: bool = False  # an earlier step had a finding
    non_finite: bool = False  # a forward pass met NaN or infinity, which no check can judge
    partly_checked: bool = False  # too few of a rank's matrix FLOPs had any check
    has_replicas: bool = True
    replicas_compared: bool = False
    replicas_differ: bool = False

    # This rank's alone.
    idle: str | None = None  # if it had nothing to check, the problem should no other rank have
    unknown_flops: list[str] = field(default_factory=list)  # the ops that coverage leaves out
    failed_hooks: dict[str, str] = field(default_factory=dict)  # by the check that needs each
    unseen_attention: str | None = None  # a fused kind that the model should have run
    first_non_finite: tuple[str, str | None] | None = None  # the op and its layer
    coverage: dict[str, dict[str, float]] = field(default_factory=dict)
    devices: Sequence[Device] = ()

    # Added by the checker, for its listeners.
    checked: bool = False  # it was due, and every rank checked it to its end
    findings: list[Finding] = field(default_factory=list)  # the incidents, the same on all ranks
    own: list[Finding] = field(default_factory=list)  # all that this rank made
    faulty_sms: dict[str, list[int]] = field(default_factory=dict)  # of the whole run
    last_clean_step: int | None = None
    settled_step: int | None = None
    run: str | None = None  # an id that the ranks have in common, once they have met
    report: Callable[[], Report] | None = None

    @property
    def is_eventful(self) -> bool:
        return bool(self.incidents or self.problems or self.named or self.convicted)

    @property
    def vouches(self) -> bool:
        """Whether it speaks for the steps so far, unless it has a finding."""
        return self.checked and not (self.non_finite or self.inference)

    @property
    def is_partial(self) -> bool:
        return bool(self.partly_checked or self.non_finite or self.problems)

    def bounded(self) -> "StepResult":
        """Counts one rank's incidents, and cuts what it tells the others down to size."""
        return StepResult(
            incidents=sample(self.incidents, self.named),
            total=len(self.incidents),
            totals=count(each.finding for each in self.incidents),
            named=dict(self.named),
            convicted=dict(self.convicted),
            problems=[problem[:LONGEST_PROBLEM] for problem in self.problems[:MOST_PROBLEMS]],
        )


def merge(parts: Sequence[StepResult]) -> StepResult:
    """Adds up bounded results, of several ranks or of several steps."""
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
    return StepResult(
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


class Listener(Protocol):
    """Keeps a checker's record: in a log, in metrics or beside checkpoints."""

    def step_ended(self, result: StepResult) -> None:
        """Called after every step, checked or not, and before any exception is raised for it.

        Also after inference in which there was something to check.
        """

    def closed(self, report: Report) -> None: ...
