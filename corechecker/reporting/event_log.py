"""Writes one rank's event log. docs/formats.md describes the format."""

import errno
import os
import uuid
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch.distributed as dist

from corechecker import distributed, identity
from corechecker.formats import stamp
from corechecker.options import Options
from corechecker.record import events
from corechecker.record.events import Event
from corechecker.record.findings import Report
from corechecker.reporting.log_file import LogFile
from corechecker.reporting.redaction import redacted
from corechecker.reporting.restart_command import restart_command
from corechecker.runtime.verdict import Listener, Verdict

MOST_IN_A_STEP = 100
MOST_IN_A_LOG = 10_000
"""Beyond these, findings are only counted, except for the first of each kind."""

_KIND = ("device", "sm", "check", "outcome", "tied_with")


class EventLog(Listener):
    """Each has a file of its own, so that a restart does not overwrite the evidence."""

    def __init__(self, run_dir: str | os.PathLike[str], options: Options) -> None:
        log, rank = uuid.uuid4().hex, distributed.this_rank()
        self._file = LogFile(_folder(run_dir) / f"events-{stamp(f'rank{rank}', token=log)}.jsonl")
        self._run: str | None = None
        self._devices: set[str] = set()
        self._convicted: dict[str, list[int]] = {}
        self._kinds: set[tuple[Any, ...]] = set()
        self._findings_written = 0
        self._closed = False
        settings = {
            name: value
            for name, value in vars(options).items()
            if isinstance(value, int | float | str) and name != "run_dir"
        }
        size = distributed.world_size()
        members = options.process_group and dist.get_process_group_ranks(options.process_group)
        group = members if members and len(members) < size else None
        self._file.introduce(
            events.LogStart(
                log=log,
                rank=rank,
                world_size=size,
                group=group,
                options=settings,
                **identity.host(),
            )
        )
        self._file.append([])

    def step_ended(self, verdict: Verdict) -> None:
        if verdict.is_empty:
            return
        for each in self._introductions(verdict):
            self._file.introduce(each)
        grave = bool(verdict.findings or verdict.problems or verdict.suspicion.recovered)
        self._file.append([*self._findings(verdict), self._step(verdict)], durable=grave)
        if grave:
            self._file.flag_if_behind()
        if self._closed:  # inside the step
            self._file.close()

    def closed(self, report: Report) -> None:
        self._file.append([events.LogEnd(report.steps)], durable=True)
        self._file.close()
        self._closed = True

    def _introductions(self, verdict: Verdict) -> Iterator[Event]:
        if verdict.run is not None and verdict.run != self._run:
            self._run = verdict.run
            yield events.RunId(verdict.run)
        opened = {device.id: device for device in verdict.devices}
        for device in sorted({*opened, *(f.device for f in verdict.own_findings)} - self._devices):
            self._devices.add(device)
            known = opened.get(device)
            name, sms = (known.name, list(known.sms)) if known else (None, [])
            yield events.Card(device=device, name=name, sms=sms, **identity.gpu(device))
        # Every rank logs every conviction: the faulty node's own log may be out of reach.
        for device, sms in verdict.report.faulty_sms.items():
            if self._convicted.get(device) != sms:
                self._convicted[device] = sms
                found = next((f for f in verdict.findings if f.device == device), None)
                host, rank = (found.host, found.rank) if found else (None, None)
                yield events.Conviction(
                    step=verdict.step, device=device, sms=sms, host=host, rank=rank
                )

    def _findings(self, verdict: Verdict) -> Iterator[Event]:
        most = min(self._findings_written + MOST_IN_A_STEP, MOST_IN_A_LOG)
        omitted: Counter[tuple[Any, ...]] = Counter()
        for finding in verdict.own_findings:
            kind = tuple(getattr(finding, name) for name in _KIND)
            if self._findings_written < most or kind not in self._kinds:
                self._kinds.add(kind)
                self._findings_written += 1
                yield finding
            else:
                omitted[kind] += 1
        for kind, count in omitted.items():
            yield events.Omitted(
                step=verdict.step, count=count, **dict(zip(_KIND, kind, strict=True))
            )

    def _step(self, verdict: Verdict) -> Event:
        now = verdict.report
        restart = restart_command(verdict, self._file.path.parent) if verdict.findings else None
        non_finite = verdict.first_non_finite or "another rank's forward pass"
        return (events.Inference if verdict.inference else events.Step)(
            step=verdict.step,
            steps=now.steps,
            checked=verdict.checked,
            simulated=now.simulated,
            findings=verdict.total,
            gemms_checked=verdict.gemms_checked,
            tiles_replayed=verdict.tiles_replayed,
            coverage={
                measure: {check: round(share, 6) for check, share in shares.items()}
                for measure, shares in verdict.coverage.items()
                if shares
            },
            last_clean_step=now.last_clean_step,
            unchecked=dict(verdict.unchecked),
            partly_checked=verdict.partly_checked,
            non_finite=non_finite if verdict.non_finite else None,
            problem=redacted(verdict.problems[0]) if verdict.problems else None,
            restart=restart and redacted(restart),
            unknown_flops=list(verdict.unknown_flops),
            rerun=verdict.suspicion.rerun,
            recovered=verdict.suspicion.recovered,
        )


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
