"""What the logs say about one run."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from corechecker.records.findings import MIN_COVERAGE, Report, checked_share, proven_share
from corechecker.reporting import messages
from corechecker.reporting.events import Event
from corechecker.reporting.timeline import Timeline
from corechecker.runtime.history import last_clean_after
from corechecker.text import count

VERDICTS = "corruption", "could not check", "partly checked", "clean"
"""The gravest first."""

CORRUPTION, COULD_NOT_CHECK, PARTLY_CHECKED, CLEAN = VERDICTS

_MOST_MISSING = 1000


@dataclass(kw_only=True)
class Run:
    """First one rank's log, and then the sum of all that have the same ``id``."""

    id: str
    source: str
    """The first file that told of it."""

    met: bool = False
    """Its ranks have agreed on ``id``, which they do in their first checked step."""

    is_copy: bool = False
    ranks: set[int] = field(default_factory=set)
    members: range | list[int] = range(0)
    options: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, Any] = field(default_factory=dict)
    started: str | None = None
    last_heard: str | None = None
    unfinished: int = 0
    """Logs that have no "end" event."""

    simulated: bool = False
    steps: int = 0
    steps_checked: int = 0
    steps_failed: int = 0
    problem: str | None = None
    restart: str | None = None
    steps_partly_checked: int = 0
    steps_non_finite: int = 0
    first_non_finite: str | None = None
    steps_at_last_check: int | None = None
    inferences_checked: int = 0
    inferences_partly_checked: int = 0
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
    def from_start(cls, event: Event, source: str) -> "Run":
        return cls(
            id=event["log"],
            source=source,
            ranks={event["rank"]},
            members=event["group"] or range(event["world_size"]),
            options=event["options"] or {},
            versions=event["versions"] or {},
            started=event["time"],
            last_heard=event["time"],
            unfinished=1,
        )

    @classmethod
    def from_report(
        cls, report: Report, digest: str, source: str, min_coverage: float | None
    ) -> "Run":
        partly, after = report.steps_partly_checked, report.steps_after_last_check
        if min_coverage is not None:  # it has only the coverage of all steps together
            share = proven_share(report.coverage, report.unchecked, report.unknown_flops)
            partly = report.steps_checked if share < min_coverage else 0
        return cls(
            id=digest,
            source=source,
            met=True,
            simulated=bool(report.simulated),
            steps=report.steps,
            steps_checked=report.steps_checked,
            steps_failed=report.steps_failed,
            steps_partly_checked=partly,
            steps_non_finite=report.steps_non_finite,
            steps_at_last_check=None if after is None else report.steps - after,
            inferences_checked=report.inferences_checked,
            inferences_partly_checked=report.inferences_partly_checked,
            unknown_flops=list(report.unknown_flops),
            gemms_checked=report.gemms_checked,
            tiles_replayed=report.tiles_replayed,
            unchecked=Counter(report.unchecked),
            last_clean_step=report.last_clean_step,
            _shares=report.coverage,
        )

    def add_step(self, event: Event, min_coverage: float | None) -> None:
        """Without ``min_coverage``, the run's own holds."""
        step = event["step"]
        # Inference is before its step, which may never come.
        is_seen = event["event"] == "step" or event["findings"]
        counts = (self.timeline if is_seen else Timeline()).at(step)
        self.steps, self.restart = event["steps"], event["restart"] or self.restart
        self.simulated |= event["simulated"]
        self.gemms_checked += event["gemms_checked"]
        self.tiles_replayed += event["tiles_replayed"]
        if event["unchecked"]:
            self.unchecked.update(event["unchecked"])
        if event["unknown_flops"]:
            self.unknown_flops = sorted({*self.unknown_flops, *event["unknown_flops"]})
        unknown = event["unknown_flops"] or ()
        proven = proven_share(event["coverage"], event["unchecked"] or (), unknown)
        if is_inference := event["event"] == "inference":
            self.inferences_checked += event["checked"]
            partly = event["partly_checked"]
            if min_coverage is not None:
                partly = proven < min_coverage
            self.inferences_partly_checked += bool(
                partly or event["non_finite"] or event["problem"]
            )
            self._add_shares(event["coverage"])
        elif event["checked"]:
            self.steps_checked += 1
            counts.checked += 1
            self._add_shares(event["coverage"])
            self.steps_at_last_check = self.steps
            share = checked_share(event["coverage"])
            if min_coverage is not None:
                self.steps_partly_checked += proven < min_coverage
            elif "min_coverage" not in self.options:  # under that, such a step has a problem
                # Earlier releases did not say, and they logged the share all the same.
                self.steps_partly_checked += event["partly_checked"] or share < MIN_COVERAGE
            if event["non_finite"]:
                self.steps_non_finite += 1
                self.first_non_finite = (
                    self.first_non_finite or f"step {step}, in {event['non_finite']}"
                )
        if event["problem"] and not is_inference:
            self.steps_failed += 1
            counts.failed += 1
            self.problem = self.problem or f"step {step}: {event['problem']}"
        if event["findings"]:
            counts.told += event["findings"]
            self.found_in(step)
            clean = [event["last_clean_step"]]
            if step != self.first_finding_step:  # a later replica check can widen the doubt
                clean.append(self.last_clean_step)
            self.last_clean_step = None if None in clean else min(clean)
        elif self.first_finding_step is None and not is_inference:
            vouches = event["checked"] and not event["non_finite"]
            self.last_clean_step = last_clean_after(
                self.last_clean_step, step, checked=vouches, findings=event["findings"]
            )

    def end(self, steps: int) -> None:
        if self.timeline.last is not None and steps > self.steps:
            self.timeline.at(self.timeline.last + steps - self.steps)  # they were not checked
        self.steps, self.unfinished = steps, 0

    def add_findings(self, step: int, number: int) -> None:
        self.findings_logged += number
        self.timeline.at(step).logged += number
        self.found_in(step)

    def found_in(self, step: int) -> None:
        if self.first_finding_step is None or step < self.first_finding_step:
            self.first_finding_step = step
            if self.last_clean_step is not None and self.last_clean_step >= step:
                self.last_clean_step = None  # a stored report has only the newest one

    def add_rank(self, other: "Run") -> None:
        self.ranks |= other.ranks
        self.started = min(filter(None, (self.started, other.started)), default=None)
        self.last_heard = max(filter(None, (self.last_heard, other.last_heard)), default=None)
        self.unfinished += other.unfinished
        self.simulated |= other.simulated
        self.steps = max(self.steps, other.steps)
        self.steps_checked = max(self.steps_checked, other.steps_checked)
        self.steps_failed = max(self.steps_failed, other.steps_failed)
        self.problem, self.restart = self.problem or other.problem, self.restart or other.restart
        self.steps_partly_checked = max(self.steps_partly_checked, other.steps_partly_checked)
        self.steps_non_finite = max(self.steps_non_finite, other.steps_non_finite)
        self.first_non_finite = self.first_non_finite or other.first_non_finite
        checks = filter(None, (self.steps_at_last_check, other.steps_at_last_check))
        self.steps_at_last_check = max(checks, default=None)
        self.inferences_checked += other.inferences_checked
        self.inferences_partly_checked += other.inferences_partly_checked
        self.unknown_flops = sorted({*self.unknown_flops, *other.unknown_flops})
        self.gemms_checked += other.gemms_checked
        self.tiles_replayed += other.tiles_replayed
        self.unchecked += other.unchecked
        self.findings_logged += other.findings_logged
        known = min(self, other, key=Run._seniority)
        self.first_finding_step = known.first_finding_step
        self.last_clean_step = known.last_clean_step
        self.timeline.add_rank(other.timeline)
        self._add_shares(other._shares)

    @property
    def verdict(self) -> str:
        if self.first_finding_step is not None:
            return CORRUPTION
        if self.steps_failed or not (self.steps_checked or self.inferences_checked):
            return COULD_NOT_CHECK
        partly = self.steps_partly_checked, self.steps_non_finite, self.inferences_partly_checked
        return PARTLY_CHECKED if any(partly) else CLEAN

    @property
    def steps_after_last_check(self) -> int | None:
        """None if there was no check, or a stored report does not say."""
        return self.steps - self.steps_at_last_check if self.steps_at_last_check else None

    @property
    def findings(self) -> int:
        """With those of ranks whose logs are missing, which the others have counted."""
        return sum(span.findings for span in self.timeline.spans())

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

    @property
    def shares(self) -> dict[str, dict[str, float]]:
        """Each check's share, under the words for what it is a share of."""
        coverage = self.coverage
        return {words: coverage[key] for key, words in messages.MEASURES.items() if key in coverage}

    @property
    def left(self) -> str:
        """The ops at the sites that no check sees, most first."""
        left = sorted(self.coverage.get("left", {}).items(), key=lambda item: -item[1])
        return messages.some([f"{op} {messages.percent(share)}" for op, share in left])

    @property
    def title(self) -> str:
        when = f" of {self.started[:16].replace('T', ' ')} UTC" if self.started else ""
        return f"Run {self.id[:8]}{when}{' (simulated)' if self.simulated else ''}"

    @property
    def doubt(self) -> str:
        """Steps after a finding count too, because they ran on the same hardware."""
        last = max(self.first_finding_step or 0, self.timeline.last or 0)
        return messages.in_doubt(self.last_clean_step, last)

    def account(self) -> Iterator[str]:
        """What was checked and what is in doubt, in sentences."""
        where = f"on {count(len(self.ranks), 'rank')}" if self.ranks else "in a stored report"
        yield (
            f"Checked {self.steps_checked:,} of {count(self.steps, 'step')} {where}: "
            f"{count(self.gemms_checked, 'GEMM')}, {count(self.tiles_replayed, 'tile')} replayed."
        )
        if (first := self.first_finding_step) is not None:
            yield f"{count(self.findings, 'finding')}, the first in step {first}."
            yield f"In doubt: {self.doubt}."
        if self.steps_failed:
            why = f", first {self.problem}" if self.problem else "."
            yield f"{count(self.steps_failed, 'step')} could not be checked{why}"
        yield from gaps([self])
        if self.first_non_finite:
            yield f"The first NaN or infinity: {self.first_non_finite}."
        if self.unchecked:
            ops = [f"{op} ({count(calls, 'call')})" for op, calls in self.unchecked.most_common()]
            yield f"Not checked: {messages.some(ops)}."

    def to_dict(self) -> dict[str, Any]:
        names = (
            "id verdict simulated source started last_heard missing_ranks steps steps_checked "
            "steps_failed problem steps_partly_checked steps_non_finite first_non_finite "
            "steps_after_last_check restart findings first_finding_step last_clean_step "
            "inferences_checked inferences_partly_checked unknown_flops "
            "gemms_checked tiles_replayed unchecked coverage options versions"
        )
        return {
            **{name: getattr(self, name) for name in names.split()},
            "ranks": sorted(self.ranks),
            "timeline": [span._asdict() for span in self.timeline.spans()],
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


def gaps(runs: Sequence[Run]) -> Iterator[str]:
    yield from messages.gaps(
        partly_checked=sum(run.steps_partly_checked for run in runs),
        non_finite=sum(run.steps_non_finite for run in runs),
        after_last_check=sum(run.steps_after_last_check or 0 for run in runs),
    )
    yield from messages.extras(
        sum(run.inferences_checked for run in runs),
        sum(run.inferences_partly_checked for run in runs),
        sorted({op for run in runs for op in run.unknown_flops}),
    )
