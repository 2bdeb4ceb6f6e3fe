"""Puts a GPU on the host's list as it is convicted or fails a scan, if the policy says so."""

import socket
import time
from collections.abc import Sequence

from corechecker import policy
from corechecker.datatypes.fault import Planting
from corechecker.record import host_list
from corechecker.record.gpus import GpuRecord, GpuRecords
from corechecker.reporting.messages import LOG, Folder
from corechecker.reporting.restarts import iso_time
from corechecker.runtime.verdict import Listener, Verdict
from corechecker.text import printable


class KeepOut(Listener):
    """Each rank speaks for its own GPUs, since the list is its host's."""

    def __init__(self, run_dir: Folder | None) -> None:
        self._run_dir = None if run_dir is None else str(run_dir)
        self._done: set[str] = set()

    def step_ended(self, verdict: Verdict) -> None:
        gpus = GpuRecords()
        for finding in verdict.own_findings:
            gpus[finding.device].add(finding)
        for device in gpus.keys() - self._done:
            gpus[device].convicted.update(verdict.report.faulty_sms.get(device, ()))
            if _enter(gpus[device], Planting.has_begun, self._run_dir):
                self._done.add(device)


def after_failed_test(device: str, sms: Sequence[int], *, planted: bool) -> None:
    """For a scan or a self-test."""
    _enter(GpuRecord(device, convicted=set(sms), failed_scan=True), planted, None)


def _enter(gpu: GpuRecord, planted: bool, run_dir: str | None) -> bool:
    """Returns whether it belongs on the list. A failure to write is only logged."""
    if not policy.stays_out(gpu, planted=planted, lists_simulated=host_list.is_chosen()):
        return False
    listing = host_list.Listing(
        device=gpu.device,
        host=socket.gethostname(),
        time=iso_time(time.time()),
        reason=policy.blame(gpu) or "",
        sms=sorted(gpu.convicted),
        run_dir=run_dir,
    )
    try:
        if host_list.add(listing):
            LOG.warning(
                "corechecker: %s is now on this host's list, so `corechecker run` leaves it out. "
                "`corechecker devices` shows the list.",
                gpu.device,
            )
    except (OSError, ImportError) as error:
        LOG.warning(
            "corechecker could not put %s on this host's list (%s), so the next job may use it. "
            "Set %s to a folder that can be written.",
            *(gpu.device, printable(str(error)), host_list.VARIABLE),
        )
    return True
