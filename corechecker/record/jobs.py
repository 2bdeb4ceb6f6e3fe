"""What the record says about a job: its runs, what stopped it, and its checkpoints."""

import datetime
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from corechecker.record import journal
from corechecker.record.checkpoint import Checkpoint
from corechecker.record.journal import Attempt, End, Entry, Found, Scanned, Training, only
from corechecker.record.reader import Record, home
from corechecker.record.runs import RunRecord


@dataclass(kw_only=True)
class Stop:
    """A finding that stopped the job, and what became of it."""

    step: int
    time: float
    found: dict[str, Found] = field(default_factory=dict)
    scans: dict[str, Scanned] = field(default_factory=dict)
    restarted: bool = False
    ranks: int | None = None
    resumed: Training | None = None
    loop: Training | None = None
    """The one that was stopped."""

    @property
    def lost_steps(self) -> int | None:
        """The updates that were rolled back. None unless it was we who resumed the job."""
        return None if self.resumed is None else max(0, self.step - self.resumed.step)


def stops(entries: Sequence[Entry]) -> list[Stop]:
    """Oldest first. Every rank and node tells of the same one, which is counted once."""
    told: list[Stop] = []
    last: Stop | None = None
    begun: list[Training] = []
    for entry in entries:
        match entry:
            case Found(stops=True):
                if last is None or last.restarted:
                    loop = begun[-1] if begun else None
                    told.append(last := Stop(step=entry.step, time=entry.time, loop=loop))
                last.found[entry.device] = entry
            case Scanned() if last:
                last.scans[entry.device] = entry
            case journal.Opened() if last:
                last.restarted, last.ranks = True, last.ranks or entry.ranks
            case Training():
                if last and last.resumed is None and _takes_up(entry, last.loop, begun):
                    last.restarted, last.resumed = True, entry
                begun.append(entry)
            case End(finished=True):
                last, begun = None, []
    return told


def _takes_up(loop: Training, stopped: Training | None, begun: Sequence[Training]) -> bool:
    """A script may make a new output folder at each start."""
    if stopped is None:
        return True
    is_new = all(loop.folder != each.folder for each in begun)
    return loop.call == stopped.call and (loop.folder == stopped.folder or is_new)


@dataclass(kw_only=True)
class JobRecord:
    """The facts. ``policy`` says what they mean."""

    folder: Path
    runs: list[RunRecord]
    """Oldest first."""

    last_runs: list[RunRecord]
    """Those since it was last started."""

    entries: Sequence[Entry] = ()
    """Empty if it had no launcher."""

    stops: Sequence[Stop] = ()
    ends: Sequence[End] = ()
    """Of its launchers, since it was last started."""

    checkpoints: Sequence[Checkpoint] = ()
    """Those that its last loop saved or went on from, newest first."""

    @property
    def loops(self) -> list[Training]:
        return only(Training, self.entries)

    @property
    def starts(self) -> list[Training]:
        """The loops that did not go on from the job's own steps."""
        first = {(each.folder, each.call): each for each in reversed(self.loops)}.values()
        resumed = [stop.resumed for stop in self.stops]
        return [e for e in self.loops if e.named or (e in first and e not in resumed)]

    @property
    def lacks_a_log(self) -> bool:
        """Whether its journal tells of checked steps that none of its runs has."""
        started = 0.0
        for entry in self.entries:
            started = entry.time if isinstance(entry, Attempt) else started
            if isinstance(entry, journal.Checked) and not any(
                started <= began(run) <= entry.time for run in self.runs
            ):
                return True
        return False


def newest(record: Record) -> JobRecord | None:
    """The job that was started last. None if the record has no run and no attempt."""
    runs = sorted(record.runs.values(), key=began)
    launched = [job for each in record.journals.items() if (job := _launched(*each, runs, record))]
    if runs:  # a log that was named alone may be of another job than its folder's journal
        launched = [
            j for j in launched if j.runs or any(_is_below(j.folder, p) for p in record.holds)
        ]
    job = max(launched, key=lambda job: only(Attempt, job.entries)[-1].time, default=None)
    # An evaluation of its own may follow the training.
    trained = [run for run in runs if run.steps or not run.inferences_checked]
    last = next(reversed(trained or runs), None)
    if last is None or (job and (last in job.runs or began(last) < job.entries[-1].time)):
        return job
    runs = [run for run in runs if run is last or _seconds(run.last_heard) >= began(last)]
    folder, is_alone = last.source.parent, len({r.source.parent for r in record.runs.values()}) == 1
    saved = [
        each
        for each in record.checkpoints.values()
        if each.manifest and each.manifest.saved_at >= began(runs[0])
        if is_alone or _is_below(each.path, folder)
    ]
    return JobRecord(folder=folder, runs=runs, last_runs=runs, checkpoints=_newest_first(saved))


def _launched(
    folder: Path, entries: Sequence[Entry], runs: Sequence[RunRecord], record: Record
) -> JobRecord | None:
    """The folder's last job. Each of its nodes ends it with an entry of its own."""
    if not only(Attempt, entries):
        return None
    since = journal.attempts(entries)[-1]
    entries = [*journal.current_job(entries[: -len(since)]), *since]
    ends = [end for end in only(End, since) if end.status != os.EX_TEMPFAIL]
    # A node that leaves may say so after the others have started again.
    if not ends and (only(Found, since) or all(each.nodes == 1 for each in only(Found, entries))):
        ends = only(End, since)
    first, until = only(Attempt, entries)[0].time, ends[-1].time if ends else math.inf
    runs = [run for run in runs if first <= began(run) <= until]
    runs = [run for run in runs if _is_below(run.source, folder)] or runs
    loops = only(Training, entries)
    last = [
        each for each in loops if (each.folder, each.call) == (loops[-1].folder, loops[-1].call)
    ]

    def is_its_own(checkpoint: Checkpoint) -> bool:
        """A folder may hold those of other loops and jobs."""
        if any(checkpoint is record.origin(each) for each in last):
            return True
        path, saved = checkpoint.path, checkpoint.manifest
        if not saved or not _is_below(path, (last and home(last[-1])) or folder):
            return False
        if last and last[0].checkpoint and checkpoint.step <= last[0].step:
            return saved.saved_at <= until
        return max(first, last[0].after if last else 0) < saved.saved_at <= until

    return JobRecord(
        folder=folder,
        runs=runs,
        last_runs=[run for run in runs if began(run) >= since[0].time],
        entries=entries,
        stops=stops(entries),
        ends=ends,
        checkpoints=_newest_first(list(filter(is_its_own, record.checkpoints.values()))),
    )


def _is_below(path: Path, folder: str | Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _newest_first(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    return sorted(checkpoints, key=lambda each: -each.saved_at)


def began(run: RunRecord) -> float:
    """In seconds since 1970. A stored report does not say, and counts as the oldest."""
    return _seconds(run.started)


def _seconds(time: str | None) -> float:
    try:
        return datetime.datetime.fromisoformat(time or "").timestamp()
    except (OverflowError, ValueError):
        return 0
