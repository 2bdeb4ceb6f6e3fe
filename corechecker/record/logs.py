"""Merges the logs and reports of any ranks and runs, in memory that does not grow with them."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path

from corechecker.identity import is_simulated
from corechecker.record import events
from corechecker.record.events import Conviction, Event, LogStart, Omitted, RunId
from corechecker.record.findings import Finding, Report
from corechecker.record.gpus import GpuRecords
from corechecker.record.runs import RunRecord

EXAMPLES_OF_A_GPU = 50
EXAMPLES_IN_ALL = 5000

Note = Callable[[str, bool], None]
_NO_START = LogStart(log="", rank=0, world_size=1)


class LogMerger:
    """Of two accounts of the same steps it keeps the first."""

    def __init__(
        self, runs: dict[str, RunRecord], gpus: GpuRecords, min_coverage: float | None
    ) -> None:
        self._runs, self._gpus, self._min_coverage = runs, gpus, min_coverage
        self._events_read: Counter[tuple[str, str]] = Counter()
        self._kept: set[tuple[str, str | None]] = set()
        self._first_findings: set[Finding] = set()
        self._examples = 0

    def add_logs(self, lines: Iterable[tuple[Event, str | None]], file: Path, note: Note) -> None:
        """A log that was moved away begins anew under its id, so a copy has its first step too."""
        log, start, seen, began = None, _NO_START, 0, None
        for event, time in lines:
            if isinstance(event, LogStart):
                self._keep(log, start.log, began, note)
                log, start, seen, began = RunRecord.from_start(event, time, file), event, 0, None
            elif log is not None and isinstance(event, RunId | events.Card | Conviction):
                self._add(event, time, log, start)
            elif log is not None:
                seen, began = seen + 1, began or time or "some time"
                # Of a copy, only what goes beyond the other file is news.
                if seen > self._events_read[start.log, began]:
                    self._events_read[start.log, began] = seen
                    self._add(event, time, log, start)
        self._keep(log, start.log, began, note)

    def add_report(self, report: Report, digest: str, file: Path, note: Note) -> None:
        run = RunRecord.from_report(report, digest, file, self._min_coverage)
        step = max((finding.step for finding in report.findings), default=0)
        # A report names no run, and every rank's has the findings of all.
        if not self._first_findings.isdisjoint(map(_unnamed, report.findings)):
            note("repeats the findings of another file, which are counted once.", False)
        else:
            listed = Counter((finding.device, finding.outcome) for finding in report.findings)
            omitted = [
                Omitted(step=step, device=device, check="unknown", outcome=outcome, count=rest)
                for device, outcomes in report.totals.items()
                for outcome, total in outcomes.items()
                if (rest := total - listed[device, outcome])
            ]
            found: list[Event] = [*report.findings, *omitted]
            for event in found:
                self._add(event, None, run, _NO_START)
            self._keep(run, digest, None, note)
        for device, sms in report.faulty_sms.items():
            self._add(Conviction(step=step, device=device, sms=sms), None, run, _NO_START)

    def _add(self, event: Event, time: str | None, log: RunRecord, start: LogStart) -> None:
        log.last_heard = time or log.last_heard
        match event:
            case events.Step():
                log.add_step(event, self._min_coverage)
            case Finding() | Omitted():
                gpu = self._gpus[event.device]
                if isinstance(event, Finding):
                    if not log.findings_logged:
                        self._first_findings.add(_unnamed(event))
                    gpu.seen_on(event.host, event.rank, time)
                    most = EXAMPLES_OF_A_GPU if self._examples < EXAMPLES_IN_ALL else 1
                    if len(gpu.examples) < most:
                        gpu.examples.append((log.id, time, event))
                        self._examples += 1
                log.add_findings(event.step, event.count if isinstance(event, Omitted) else 1)
                gpu.found_at(time)
                gpu.add(event, log.source, log.id, start.boot_id)
                log.simulated |= is_simulated(event.device)
            case Conviction():
                log.found_in(event.step)
                self._gpus[event.device].accuse(log.source, event.sms)
                self._gpus[event.device].seen_on(event.host, event.rank, time)
            case events.Card():
                log.devices.add(event.device)
                self._gpus[event.device].logs.add(log.source)
                self._gpus[event.device].describe(event)
                self._gpus[event.device].seen_on(start.host, start.rank, time)
                log.simulated |= is_simulated(event.device)
            case RunId():
                log.id, log.met = event.run, True
            case events.LogEnd():
                log.end(event.steps)

    def _keep(self, log: RunRecord | None, name: str, began: str | None, note: Note) -> None:
        if log is None:
            return
        if (name, began) in self._kept:
            note("is a copy of another file, and is counted once.", False)
            log.unfinished = 0
            if not (log.met or log.has_finding):
                return
        self._kept |= {(name, began), (name, None)}
        # Ranks that never met have no id in common. They are taken together, not as a run each.
        alone = log.met or not log.members[1:2] or log.has_finding
        key = log.id if alone else f"never met: {log.members}"
        if self._runs.setdefault(key, log) is not log:
            self._runs[key].add_rank(log)


def _unnamed(finding: Finding) -> Finding:
    """A report may name an SM that the log did not know of yet."""
    return dataclasses.replace(finding, sm=None)
