"""Reduces reports to the few numbers that go into logs and metrics."""

import contextlib
import os
from pathlib import Path

from corechecker.distributed import this_rank
from corechecker.record import events, reader
from corechecker.record.findings import Report


class Counters:
    """For a checker that has just opened.

    A finding mostly ends its process. So findings are counted for the whole job, with those that
    earlier runs have logged in ``run_dir``. Only rank 0 reads that, since it feeds the loggers.
    """

    def __init__(self, run_dir: str | os.PathLike[str] | None) -> None:
        past = reader.Record()
        if run_dir is not None and this_rank() == 0:
            with contextlib.suppress(OSError, ValueError):  # damage is for the report
                past = reader.read(Path(run_dir).glob(events.PATTERN), steps=False)
        self._findings = sum(run.findings for run in past.runs.values())
        self._repaired = sum(gpu.outcomes["repaired"] for gpu in past.gpus.values())
        self._faulty = {(gpu.device, sm) for gpu in past.gpus.values() for sm in gpu.convicted}

    def of(self, report: Report) -> dict[str, float]:
        """Every key is always there, so that a chart starts at 0."""
        repaired = sum(counts.get("repaired", 0) for counts in report.totals.values())
        faulty = {(device, sm) for device, sms in report.faulty_sms.items() for sm in sms}
        numbers = {
            "steps_checked": report.steps_checked,
            "steps_rerun": report.steps_rerun,
            "steps_recovered": report.steps_recovered,
            "gemms_checked": report.gemms_checked,
            "tiles_replayed": report.tiles_replayed,
            "unchecked_ops": sum(report.unchecked.values()),
            "findings": self._findings + report.findings_total,
            "repaired": self._repaired + repaired,
            "faulty_sms": len(self._faulty | faulty),
        }
        return {f"corechecker/{name}": number for name, number in numbers.items()}
