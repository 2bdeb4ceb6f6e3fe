"""Prometheus metrics. docs/interface.md lists them."""

import math
import os
import time
import weakref
from pathlib import Path

from prometheus_client import REGISTRY, CollectorRegistry, Counter, Gauge, write_to_textfile

from corechecker.checker import listen
from corechecker.distributed import this_rank
from corechecker.record.findings import Report
from corechecker.reporting.messages import LOG, MEASURES
from corechecker.runtime.verdict import Listener, Verdict

__all__ = ["export_metrics"]

_SECONDS_BETWEEN_FILES = 15
_exporters: "weakref.WeakKeyDictionary[CollectorRegistry, _Exporter]" = weakref.WeakKeyDictionary()


def export_metrics(
    *, registry: CollectorRegistry = REGISTRY, textfile_dir: str | os.PathLike[str] | None = None
) -> None:
    """Keeps metrics of this process's open checker, and of all later ones, in ``registry``.

    It starts no server. Calling it again with the same registry only changes ``textfile_dir``.

    Args:
        textfile_dir: The folder of node_exporter's textfile collector. A finding is written there
            before it is raised, so it outlasts a process that ends between two scrapes.
    """
    folder = None if textfile_dir is None else Path(textfile_dir).expanduser().absolute()
    if folder is not None and not os.path.isdir(folder):
        raise ValueError(
            f"textfile_dir {str(folder)!r} is not a folder. Name the one that node_exporter's "
            "--collector.textfile.directory names."
        )
    if (exporter := _exporters.get(registry)) is None:
        exporter = _Exporter()
        registry.register(exporter.metrics)
        _exporters[registry] = exporter
        listen(exporter)
    exporter.folder = folder


class _Exporter(Listener):
    """Each rank counts only its own findings, so that sums over ranks are true."""

    def __init__(self) -> None:
        self.folder: Path | None = None
        self.metrics = CollectorRegistry()
        self._written = -math.inf
        self._warned = False

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(name, meaning, ("rank", *labels), "corechecker", registry=self.metrics)

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, ("rank", *labels), "corechecker", registry=self.metrics)

        self._steps = counter("steps", "Steps that have ended.")
        self._checked = counter("steps_checked", "Steps that were checked.")
        self._failed = counter("steps_failed", "Steps that were due and could not be checked.")
        self._rerun = counter("steps_rerun", "Suspicious steps that were run again.")
        self._recovered = counter("steps_recovered", "Those whose anomaly did not come back.")
        self._gemms = counter("gemms_checked", "GEMMs that were checked.")
        self._tiles = counter("tiles_replayed", "Tiles that were replayed, with audits.")
        self._unchecked = counter("unchecked_calls", "Calls that no check could see.", "op")
        self._findings = counter("findings", "Findings.", "device", "check", "outcome")
        self._convicted = gauge("sm_convicted", "1 for each convicted SM.", "device", "sm")
        self._coverage = gauge("coverage_ratio", "As last measured.", "measure", "check")
        self._time = gauge("last_check_timestamp_seconds", "When the last checked step ended.")
        self._simulated = gauge("simulated", "1 if the GPU is simulated.")

    def step_ended(self, verdict: Verdict) -> None:
        rank = this_rank()
        self._steps.labels(rank).inc(not verdict.inference)
        self._checked.labels(rank).inc(verdict.checked and not verdict.inference)
        self._failed.labels(rank).inc(bool(verdict.problems) and not verdict.inference)
        self._rerun.labels(rank).inc(verdict.suspicion.rerun)
        self._recovered.labels(rank).inc(verdict.suspicion.recovered)
        if verdict.checked or verdict.problems:
            self._count(verdict, rank)
        if verdict.checked:
            self._time.labels(rank).set_to_current_time()
            for measure in MEASURES:
                for check, share in verdict.coverage.get(measure, {}).items():
                    self._coverage.labels(rank, measure, check).set(share)
        overdue = time.monotonic() - self._written > _SECONDS_BETWEEN_FILES
        if overdue or verdict.findings or verdict.problems:
            self._write()

    def closed(self, report: Report) -> None:
        self._write()

    def _count(self, verdict: Verdict, rank: int) -> None:
        report = verdict.report
        self._gemms.labels(rank).inc(verdict.gemms_checked)
        self._tiles.labels(rank).inc(verdict.tiles_replayed)
        self._simulated.labels(rank).set(report.simulated)
        for op, calls in verdict.unchecked.items():
            self._unchecked.labels(rank, op).inc(calls)
        for finding in verdict.own_findings:
            self._findings.labels(rank, finding.device, finding.check, finding.outcome).inc()
        for device in verdict.devices:
            for sm in report.faulty_sms.get(device.id, ()):
                self._convicted.labels(rank, device.id, sm).set(1)

    def _write(self) -> None:
        if self.folder is None:
            return
        self._written = time.monotonic()
        file = self.folder / f"corechecker-rank{this_rank()}.prom"
        try:
            write_to_textfile(str(file), self.metrics)
        except OSError as error:
            if not self._warned:
                LOG.warning("corechecker could not write %s: %s.", file, error.strerror)
            self._warned = True
