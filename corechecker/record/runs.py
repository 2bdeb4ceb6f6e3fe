"""What the record says about one run."""

import itertools
from collections import Counter
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from corechecker.record.counts import StepCounts
from corechecker.record.events import Inference, LogStart, Step
from corechecker.record.findings import MIN_COVERAGE, Report, checked_share, proven_share
from corechecker.record.timeline import Timeline

_MOST_MISSING = 1000
# Ranks take the same steps, and each does its own work.
_ALIKE = [each.name for each in fields(StepCounts) if each.name.startswith("steps")]
_OWN = ["inferences_checked", "inferences_partly_checked", "gemms_checked", "tiles_replayed"]


@dataclass(kw_only=True)
class RunRecord(StepCounts):
    """First one rank's log, and then the sum of all that have the same ``id``."""

    id: str
    source: Path
    """The first file that told of it."""

    met: bool = False
    """Its ranks have agreed on ``id``, which they do in their first checked step."""

    ranks: set[int] = field(default_factory=set)
    devices: set[str] = field(default_factory=set)
    members: range | list[int] = range(0)
    options: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    started: str | None = None
    last_heard: str | None = None
    unfinished: int = 0
    """Logs that have no "end" event."""

    simulated: bool = False
    problem: str | None = None
    restart: str | None = None
    first_non_finite: str | None = None
    unknown_flops: list[str] = field(default_factory=list)
    gemms_checked: int = 0
    tiles_replayed: int = 0
    unchecked: Counter[str] = field(default_factory=Counter)
    first_finding_step: int | None = None
    last_clean_step: int | None = None
    """The last one before the first finding."""

    findings_logged: int = 0
    timeline: Timeline = field(default_factory=Timeline)
    _shares: dict[str, dict[str, float]] = field(default_factory=dict)  # summed over steps

    @classmethod
    def from_start(cls, start: LogStart, time: str | None, source: Path) -> "RunRecord":
        return cls(
            id=start.log,
            source=source,
            ranks={start.rank},
            members=start.group or range(start.world_size),
            options=start.options,
            versions=start.versions,
            started=time,
            last_heard=time,
            unfinished=1,
        )

    @classmethod
    def from_report(
        cls, report: Report, digest: str, source: Path, min_coverage: float | None
    ) -> "RunRecord":
        alike = {each.name for each in fields(cls)}.intersection(vars(report))
        run = cls(id=digest, source=source, met=True, **{n: getattr(report, n) for n in alike})
        run.unchecked, run._shares = Counter(report.unchecked), report.coverage
        if report.steps_after_last_check is not None:
            run.steps_at_last_check = report.steps - report.steps_after_last_check
        if min_coverage is not None:  # it has only the coverage of all steps together
            share = proven_share(report.coverage, report.unchecked, report.unknown_flops)
            run.steps_partly_checked = report.steps_checked if share < min_coverage else 0
        return run

    def add_step(self, event: Step, min_coverage: float | None) -> None:
        """Without ``min_coverage``, the run's own holds."""
        step, inference, partly = event.step, isinstance(event, Inference), event.partly_checked
        if min_coverage is not None:
            share = proven_share(event.coverage, event.unchecked, event.unknown_flops)
            partly = share < min_coverage
        elif not inference and "min_coverage" not in self.options:
            # Earlier releases did not say, and they logged the share all the same.
            partly |= checked_share(event.coverage) < MIN_COVERAGE
        self.steps, self.restart = event.steps, event.restart or self.restart
        self.count(
            inference=inference,
            checked=event.checked,
            failed=bool(event.problem),
            partly=partly,
            non_finite=bool(event.non_finite),
            rerun=event.rerun,
            recovered=event.recovered,
        )
        self.simulated |= event.simulated
        self.gemms_checked += event.gemms_checked
        self.tiles_replayed += event.tiles_replayed
        self.unchecked.update(event.unchecked)
        self.unknown_flops = sorted({*self.unknown_flops, *event.unknown_flops})
        if inference or event.checked:
            self._add_shares(event.coverage)
        if not inference:  # which is before its step, and that may never come
            self.timeline.at(step).update(
                checked=int(event.checked), failed=int(bool(event.problem))
            )
            if event.problem:
                self.problem = self.problem or f"step {step}: {event.problem}"
            if event.checked and event.non_finite:
                where = f"step {step}, in {event.non_finite}"
                self.first_non_finite = self.first_non_finite or where
            elif event.checked and not event.findings and self.first_finding_step is None:
                self.last_clean_step = step
        if event.findings:
            self.timeline.at(step)["told"] += event.findings
            self.found_in(step)
            clean, before = event.last_clean_step, self.last_clean_step
            if step != self.first_finding_step:  # a later replica check can widen the doubt
                clean = None if clean is None or before is None else min(clean, before)
            self.last_clean_step = clean

    def end(self, steps: int) -> None:
        if self.timeline.last is not None and steps > self.steps:
            self.timeline.at(self.timeline.last + steps - self.steps)  # they were not checked
        self.steps, self.unfinished = steps, 0

    def add_findings(self, step: int, number: int) -> None:
        self.findings_logged += number
        self.timeline.at(step)["logged"] += number
        self.found_in(step)

    def found_in(self, step: int) -> None:
        if self.first_finding_step is None or step < self.first_finding_step:
            self.first_finding_step = step
            if self.last_clean_step is not None and self.last_clean_step >= step:
                self.last_clean_step = None  # a stored report has only the newest one

    def add_rank(self, other: "RunRecord") -> None:
        mine, theirs = vars(self), vars(other)
        for name in (*_ALIKE, "simulated"):
            mine[name] = max(mine[name], theirs[name])
        for name in (*_OWN, "unchecked", "findings_logged", "unfinished"):
            mine[name] += theirs[name]
        for name in ("problem", "restart", "first_non_finite"):
            mine[name] = mine[name] or theirs[name]
        self.ranks |= other.ranks
        self.devices |= other.devices
        self.started = min(filter(None, (self.started, other.started)), default=None)
        self.last_heard = max(filter(None, (self.last_heard, other.last_heard)), default=None)
        self.unknown_flops = sorted({*self.unknown_flops, *other.unknown_flops})
        known = min(self, other, key=RunRecord._seniority)
        self.first_finding_step = known.first_finding_step
        self.last_clean_step = known.last_clean_step
        self.timeline.add_rank(other.timeline)
        self._add_shares(other._shares)

    @property
    def findings(self) -> int:
        """With those of ranks whose logs are missing, which the others have counted."""
        return sum(span.findings for span in self.timeline.spans())

    @property
    def has_finding(self) -> bool:
        return self.first_finding_step is not None

    @property
    def missing_ranks(self) -> list[int]:
        missing = (rank for rank in self.members if rank not in self.ranks)
        return list(itertools.islice(missing, _MOST_MISSING)) if self.met else []

    @property
    def coverage(self) -> dict[str, dict[str, float]]:
        """The mean over the ranks, and over the steps in which it was measured."""
        totals = {measure: sum(shares.values()) for measure, shares in self._shares.items()}
        totals["left"] = totals.get("sites", 0)  # its ops are a part of all sites
        return {
            measure: {name: share / totals[measure] for name, share in shares.items()}
            for measure, shares in self._shares.items()
            if totals[measure]
        }

    def _seniority(self) -> tuple[bool, int]:
        """Least for the log with the earliest finding, or else for the one that went furthest."""
        if self.first_finding_step is not None:
            return False, self.first_finding_step
        return True, 1 if self.last_clean_step is None else -self.last_clean_step

    def _add_shares(self, coverage: dict[str, dict[str, float]]) -> None:
        for measure, shares in coverage.items():
            sums = self._shares.setdefault(measure, {})
            for check, share in shares.items():
                sums[check] = sums.get(check, 0) + share
