"""Writes one rank's event log. docs/monitoring.md describes the format."""

import errno
import os
import time
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from corechecker import distributed, identity
from corechecker.formats import EVENTS
from corechecker.options import Options
from corechecker.records.findings import Report
from corechecker.reporting import events, messages
from corechecker.reporting.counters import counts_between
from corechecker.reporting.events import Event, event
from corechecker.reporting.log_file import LogFile
from corechecker.reporting.redaction import redacted
from corechecker.reporting.restart_command import restart_command
from corechecker.runtime.result import StepResult

MOST_IN_A_STEP = 100
MOST_IN_A_LOG = 10_000
"""Beyond these, findings are only counted, except for the first of each kind."""

_KIND = ("device", "sm", "check", "outcome", "tied_with")


class EventLog:
    """A listener. Each has a file of its own, so that a restart does not overwrite the evidence."""

    def __init__(self, run_dir: str | os.PathLike[str], options: Options) -> None:
        started, log = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime()), uuid.uuid4().hex
        name = f"events-{started}-rank{distributed.this_rank()}-{log[:8]}.jsonl"
        self._file = LogFile(_folder(run_dir) / name)
        self._run: str | None = None
        self._devices: set[str] = set()
        self._convicted: dict[str, list[int]] = {}
        self._kinds: set[tuple[Any, ...]] = set()
        self._findings_written = 0
        self._before: Report | None = None
        self._closed = False
        settings = {
            name: value
            for name, value in vars(options).items()
            if isinstance(value, int | float | str) and name != "run_dir"
        }
        size = dist.get_world_size() if distributed.is_distributed() else 1
        members = options.process_group and dist.get_process_group_ranks(options.process_group)
        host = identity.host()
        start = events.Start(
            log=log,
            rank=distributed.this_rank(),
            world_size=size,
            group=members if members and len(members) < size else None,
            host=host["host"],
            boot_id=host["boot_id"],
            versions=host["versions"],
            options=settings,
        )
        self._file.introduce(EVENTS.header | event("start", start))
        self._file.append([])

    def step_ended(self, result: StepResult) -> None:
        if not (result.checked or result.problems or result.findings or result.inference):
            return
        assert result.report is not None
        report = result.report()
        for each in self._introductions(result):
            self._file.introduce(each)
        grave = bool(result.findings or result.problems)
        self._file.append([*self._findings(result), self._step(result, report)], durable=grave)
        if grave:
            self._file.flag_if_behind()
        self._before = report
        if self._closed:  # inside the step
            self._file.close()

    def closed(self, report: Report) -> None:
        self._file.append([event("end", events.End(steps=report.steps))], durable=True)
        self._file.close()
        self._closed = True

    def _introductions(self, result: StepResult) -> Iterator[Event]:
        if result.run not in (None, self._run):
            self._run = result.run
            yield event("run", events.Run(run=result.run))
        opened = {device.id: device for device in result.devices}
        for device in sorted({*opened, *(f.device for f in result.own)} - self._devices):
            self._devices.add(device)
            known = opened.get(device)
            name, sms = (known.name, known.sms) if known else (None, ())
            record = events.Device(device=device, name=name, sms=sms, **identity.gpu(device))
            yield event("device", record)
        # Every rank logs every conviction: the faulty node's own log may be out of reach.
        for device, faulty in result.faulty_sms.items():
            if self._convicted.get(device) != faulty:
                self._convicted[device] = faulty
                conviction = events.Conviction(step=result.step, device=device, sms=faulty)
                if found := next((f for f in result.findings if f.device == device), None):
                    conviction.update({"host": found.host, "rank": found.rank})
                yield event("conviction", conviction)

    def _findings(self, result: StepResult) -> Iterator[Event]:
        most = min(self._findings_written + MOST_IN_A_STEP, MOST_IN_A_LOG)
        omitted: Counter[tuple[Any, ...]] = Counter()
        for finding in result.own:
            kind = tuple(getattr(finding, name) for name in _KIND)
            if self._findings_written < most or kind not in self._kinds:
                self._kinds.add(kind)
                self._findings_written += 1
                yield event("finding", finding.to_dict())
            else:
                omitted[kind] += 1
        for (device, sm, check, outcome, tied), count in omitted.items():
            record = events.Omitted(
                step=result.step,
                device=device,
                sm=sm,
                check=check,
                outcome=outcome,
                tied_with=tied,
                count=count,
            )
            yield event("omitted", record)

    def _step(self, result: StepResult, now: Report) -> Event:
        counts = counts_between(self._before, now)
        record = events.Step(
            step=result.step,
            steps=now.steps,
            checked=result.checked,
            simulated=now.simulated,
            findings=result.total,
            gemms_checked=counts.gemms_checked,
            tiles_replayed=counts.tiles_replayed,
            coverage={
                measure: {check: round(share, 6) for check, share in shares.items()}
                for measure, shares in result.coverage.items()
                if shares
            },
        )
        if counts.unchecked:
            record["unchecked"] = counts.unchecked
        if result.partly_checked:
            record["partly_checked"] = True
        if result.non_finite:
            record["non_finite"] = messages.non_finite_place(result)
        if result.problems:
            record["problem"] = redacted(result.problems[0])
        if result.findings:
            record["last_clean_step"] = result.last_clean_step
            if restart := restart_command(result.findings, self._file.path.parent):
                record["restart"] = redacted(restart)
        if result.unknown_flops:
            record["unknown_flops"] = result.unknown_flops
        return event("inference" if result.inference else "step", record)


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
