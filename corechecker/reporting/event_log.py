"""Writes one rank's event log. docs/monitoring.md describes the format."""

import datetime
import errno
import os
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from corechecker import identity, ranks
from corechecker.listeners import Verdict
from corechecker.options import Options
from corechecker.records.findings import Report
from corechecker.reporting.log_file import Event, LogFile
from corechecker.reporting.work import work_between

FORMAT = "corechecker-events"
VERSION = 1

MOST_IN_A_STEP = 100
MOST_IN_A_LOG = 10_000
"""Beyond these, findings are only counted, except for the first of each kind."""

_KIND = ("device", "sm", "check", "outcome", "tied_with")


class EventLog:
    """A listener. Each has a file of its own, so that a restart does not overwrite the evidence."""

    def __init__(self, run_dir: str | os.PathLike[str], options: Options) -> None:
        started, log = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), uuid.uuid4().hex
        name = f"events-{started}-rank{ranks.this_rank()}-{log[:8]}.jsonl"
        self._file = LogFile(_folder(run_dir) / name)
        self._run: str | None = None
        self._devices: set[str] = set()
        self._convicted: dict[str, list[int]] = {}
        self._kinds: set[tuple[Any, ...]] = set()
        self._findings_written = 0
        self._before: Report | None = None
        self._closed = False
        start = _event("start", log=log, **_place(options), **identity.host())
        settings = {
            name: value
            for name, value in vars(options).items()
            if isinstance(value, int | float | str) and name != "run_dir"
        }
        self._file.introduce({"format": FORMAT, "version": VERSION, **start, "options": settings})
        self._file.append([])

    def step_ended(self, verdict: Verdict) -> None:
        if not (verdict.checked or verdict.problems or verdict.findings):
            return
        assert verdict.report is not None
        report = verdict.report()
        for event in self._introductions(verdict):
            self._file.introduce(event)
        grave = bool(verdict.findings or verdict.problems)
        self._file.append([*self._findings(verdict), self._step(verdict, report)], durable=grave)
        if grave:
            self._file.flag_if_behind()
        self._before = report
        if self._closed:  # inside the step
            self._file.close()

    def closed(self, report: Report) -> None:
        self._file.append([_event("end", steps=report.steps)], durable=True)
        self._file.close()
        self._closed = True

    def _introductions(self, verdict: Verdict) -> Iterator[Event]:
        if verdict.run not in (None, self._run):
            self._run = verdict.run
            yield _event("run", run=verdict.run)
        opened = {device.id: device for device in verdict.devices}
        for device in sorted({*opened, *(f.device for f in verdict.own)} - self._devices):
            self._devices.add(device)
            known = opened.get(device)
            yield _event(
                "device",
                device=device,
                name=known.name if known else None,
                sms=known.sms if known else (),
                **identity.gpu(device),
            )
        # Every rank logs every conviction: the faulty node's own log may be out of reach.
        for device, sms in verdict.faulty_sms.items():
            if self._convicted.get(device) != sms:
                self._convicted[device] = sms
                found = (f for f in verdict.findings if f.device == device)
                where = next(({"host": f.host, "rank": f.rank} for f in found), {})
                yield _event("conviction", step=verdict.step, device=device, sms=sms, **where)

    def _findings(self, verdict: Verdict) -> Iterator[Event]:
        most = min(self._findings_written + MOST_IN_A_STEP, MOST_IN_A_LOG)
        omitted: Counter[tuple[Any, ...]] = Counter()
        for finding in verdict.own:
            kind = tuple(getattr(finding, name) for name in _KIND)
            if self._findings_written < most or kind not in self._kinds:
                self._kinds.add(kind)
                self._findings_written += 1
                yield _event("finding", **finding.to_dict())
            else:
                omitted[kind] += 1
        for kind, count in omitted.items():
            yield _event(
                "omitted", step=verdict.step, **dict(zip(_KIND, kind, strict=True)), count=count
            )

    def _step(self, verdict: Verdict, now: Report) -> Event:
        work = work_between(self._before, now)
        event = _event(
            "step",
            step=verdict.step,
            steps=now.steps,
            checked=verdict.checked,
            simulated=now.simulated,
            findings=verdict.findings_total,
            gemms_checked=work.gemms_checked,
            tiles_replayed=work.tiles_replayed,
            coverage={
                measure: {check: round(share, 6) for check, share in shares.items()}
                for measure, shares in verdict.coverage.items()
                if shares
            },
        )
        if work.unchecked:
            event["unchecked"] = work.unchecked
        if verdict.problems:
            event["problem"] = verdict.problems[0]
        if verdict.findings:
            event["last_clean_step"] = verdict.last_clean_step
        return event


def _event(kind: str, **fields: Any) -> dict[str, Any]:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    return {"event": kind, "time": now.replace("+00:00", "Z"), **fields}


def _place(options: Options) -> dict[str, Any]:
    """This rank, and the ranks that share its verdict: as a list only if those are not all."""
    size = dist.get_world_size() if ranks.is_distributed() else 1
    group = options.process_group
    members = None if group is None else dist.get_process_group_ranks(group)
    some = members is not None and len(members) < size
    return {"rank": ranks.this_rank(), "world_size": size, "group": members if some else None}


def _folder(run_dir: str | os.PathLike[str]) -> Path:
    """A path that can never be a folder is the user's mistake. A failing disk only warns, later."""
    folder = Path(run_dir)
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        if error.errno in (errno.EEXIST, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP):
            raise ValueError(
                f"run_dir {str(folder)!r} cannot be used: {error.strerror}. Name a folder that "
                "can be written to."
            ) from error
    return folder
