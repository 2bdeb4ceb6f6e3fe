"""What a checker writes into its run_dir, also when the disk fails."""

import contextlib
import ctypes
import errno
import os
import resource
import shutil
import socket
import warnings
from pathlib import Path

import pynvml
import pytest
import torch

import corechecker
from corechecker import CheckError, CorruptionError, Finding, identity, policy
from corechecker.options import Options
from corechecker.reporting import accounts, event_log, log_file
from corechecker.reporting.summary import summarise
from tests.reporting.support import (
    FAULT,
    REPORT,
    events,
    finding,
    log_in,
    run,
    small_model,
    step,
    verdict,
)


def test_a_healthy_run_logs_where_it_ran_and_its_checked_steps(tmp_path):
    report = run(tmp_path / "new", steps=5, every=2)
    start, *rest = events(log_in(tmp_path / "new"))
    assert (start["format"], start["version"]) == ("corechecker-events", 2)
    assert (start["host"], start["rank"], start["world_size"]) == (socket.gethostname(), 0, 1)
    assert start["versions"]["torch"] == torch.__version__
    assert start["options"]["every"] == 2
    assert [event["event"] for event in rest] == ["run", "device", "step", "step", "step", "end"]
    assert (rest[1]["device"], rest[1]["sms"]) == ("simulated-0", list(range(132)))
    assert [(e["step"], e["gemms_checked"]) for e in rest[2:5]] == [(0, 3), (2, 3), (4, 3)]
    assert rest[-1]["steps"] == report.steps == 5


def test_a_finding_is_synced_before_the_error_and_outlasts_a_restart(tmp_path, monkeypatch):
    synced, model = [], small_model()
    checker = corechecker.protect(model, run_dir=tmp_path)
    file = log_in(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda _: synced.append(events(file, "finding")))
    step(checker, model)
    assert not synced
    with pytest.raises(CorruptionError) as caught:
        step(checker, model, FAULT)
    for event in synced[-1]:
        del event["event"], event["time"]
    assert [Finding.from_dict(event) for event in synced[-1]] == caught.value.findings
    assert None not in (synced[-1][0][name] for name in ("shape", "tile", "error"))
    checker.close()
    run(tmp_path)
    assert [accounts.verdict(r) for r in summarise([tmp_path]).runs] == ["corruption", "clean"]


def test_a_step_that_could_not_be_checked_is_logged_as_such(tmp_path):
    model = small_model()
    with corechecker.protect(model, run_dir=tmp_path) as checker:
        step(checker, model)
        with pytest.raises(CheckError), checker.step():
            pass
    summary = summarise([tmp_path])
    assert summary.verdict == "could not check"
    assert summary.runs[0].problem.startswith("step 1: no GEMM was checked")


@contextlib.contextmanager
def full_at(size):
    """The kernel's own short write, and then its error."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_warns_loses_nothing_and_catches_up(tmp_path):
    model = small_model()
    with corechecker.protect(model, run_dir=tmp_path, evidence=False) as checker:
        step(checker, model)
        before = log_in(tmp_path).read_bytes()
        with (
            pytest.warns(RuntimeWarning, match="could not write .*events-"),
            pytest.raises(CorruptionError) as caught,
            full_at(len(before) + 50),
        ):
            step(checker, model, FAULT)
        assert log_in(tmp_path).read_bytes() == before
        assert summarise([tmp_path]).verdict == "could not check"
        assert checker.report().findings == caught.value.findings != []
    summary = summarise([tmp_path])
    assert (summary.findings, summary.notes) == (checker.report().findings_total, [])


def test_a_long_full_disk_drops_routine_events_first_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "MOST_WAITING", 4000)
    log = event_log.EventLog(tmp_path, Options())
    with warnings.catch_warnings(record=True, action="always") as warned, full_at(1):
        for index in range(500):
            log.step_ended(verdict(step=index))
        log.step_ended(verdict(finding(step=500), step=500))
    assert len(warned) == 2
    log.closed(REPORT)
    assert log_in(tmp_path).stat().st_size < 5000
    summary = summarise([tmp_path])
    assert summary.findings == 1
    assert f"lacks {501 - summary.runs[0].steps_checked} events" in summary.notes[0]


def test_a_read_only_disk_cannot_hide_a_finding_even_if_warnings_are_errors(
    tmp_path, monkeypatch, caplog
):
    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    monkeypatch.setattr(Path, "mkdir", refuse)
    model = small_model()
    with (
        warnings.catch_warnings(action="error", category=RuntimeWarning),
        corechecker.protect(model, run_dir=tmp_path / "run", evidence=False) as checker,
        pytest.raises(CorruptionError, match="SM 17"),
    ):
        step(checker, model, FAULT)
    assert "Read-only file system" in caplog.text


def test_a_folder_that_was_cleared_gets_the_finding(tmp_path):
    model, folder = small_model(), tmp_path / "run"
    checker = corechecker.protect(model, run_dir=folder)
    step(checker, model)
    shutil.rmtree(folder)
    with pytest.raises(CorruptionError):
        step(checker, model, FAULT)
    summary = summarise([folder])
    assert summary.faulty_sms == {"simulated-0": [17]}
    assert (len(summary.gpus[0].sms), summary.runs[0].last_clean_step) == (132, 0)


def test_a_log_that_an_editor_saved_anew_gets_the_finding(tmp_path):
    model = small_model()
    with corechecker.protect(model, run_dir=tmp_path, on_fault="continue") as checker:
        step(checker, model)
        (tmp_path / "copy").write_bytes(log_in(tmp_path).read_bytes())
        (tmp_path / "copy").replace(log_in(tmp_path))
        step(checker, model, FAULT)
    assert summarise([tmp_path]).findings == checker.report().findings_total > 0


def test_run_dir_is_a_folder_and_stays_the_same_one(tmp_path, monkeypatch):
    model = small_model()
    with pytest.raises(ValueError, match="mounted folder"):
        corechecker.protect(model, run_dir="s3://bucket/run")
    monkeypatch.chdir(tmp_path)
    with corechecker.protect(model, run_dir="run") as checker:
        monkeypatch.chdir("run")
        with pytest.raises(CorruptionError) as caught:
            step(checker, model, FAULT)
    (evidence,) = (tmp_path / "run").glob("evidence-*")
    assert f"corechecker report {tmp_path / 'run'}\n" in str(caught.value)
    assert f"corechecker replay {evidence} --device simulated" in str(caught.value)


def test_a_fault_that_a_scan_meets_again_is_recurring(tmp_path):
    log = event_log.EventLog(tmp_path, Options())
    log.step_ended(verdict(finding(), finding(check="scan", outcome="unexplained")))
    assert policy.pattern(summarise([tmp_path]).gpus[0]) == "recurring"


def test_a_flood_is_counted_in_full_and_logged_in_part(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log, "MOST_IN_A_LOG", 250)
    log = event_log.EventLog(tmp_path, Options())
    for index in range(10):
        flood = [finding(step=index, sm=17)] * 2000 + [finding(step=index, sm=index)]
        log.step_ended(verdict(*flood, step=index))
    log.closed(REPORT)
    logged = events(log_in(tmp_path), "finding")
    assert len(logged) <= 260
    assert {event["sm"] for event in logged} == {17, *range(10)}
    (gpu,) = summarise([tmp_path]).gpus
    assert gpu.by_sm == {17: 20_000, **dict.fromkeys(range(10), 1)}


@pytest.fixture
def driver(monkeypatch):
    """Stands in for libnvidia-ml under the real nvidia-ml-py: one card, with no VBIOS to tell."""

    def text(value):
        def write(*args):
            args[-2].value = value
            return 0

        return write

    def pci(handle, info):
        ctypes.cast(info, ctypes.POINTER(pynvml.nvmlPciInfo_t)).contents.busId = b"00000000:1B:00.0"
        return 0

    functions = {
        "nvmlInitWithFlags": lambda flags: 0,
        "nvmlShutdown": lambda: 0,
        "nvmlSystemGetDriverVersion": text(b"580.65.06"),
        "nvmlDeviceGetHandleByUUID": lambda uuid, _: (
            0 if uuid.value in (b"GPU-a1", b"MIG-b2") else pynvml.NVML_ERROR_NOT_FOUND
        ),
        "nvmlDeviceGetDeviceHandleFromMigDeviceHandle": lambda *args: 0,
        "nvmlDeviceGetSerial": text(b"1650123"),
        "nvmlDeviceGetPciInfo_v3": pci,
        "nvmlDeviceGetVbiosVersion": lambda *args: pynvml.NVML_ERROR_NOT_SUPPORTED,
    }
    monkeypatch.setattr(pynvml, "_LoadNvmlLibrary", lambda: None)
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer", functions.__getitem__)


def test_the_log_identifies_the_card(driver, tmp_path):
    card = {"serial": "1650123", "pci": "00000000:1B:00.0", "driver": "580.65.06", "vbios": None}
    assert identity.gpu("GPU-b2") == card
    assert identity.gpu("GPU-gone") == dict.fromkeys(card) | {"driver": "580.65.06"}
    log = event_log.EventLog(tmp_path, Options())
    log.step_ended(verdict(finding()))
    log.closed(REPORT)
    assert summarise([tmp_path]).gpus[0].facts == card | {"name": None}


def test_identity_of_this_machine(torch_device, device):
    facts = identity.gpu(device.id)
    assert (facts["pci"] is not None) == (torch_device.type == "cuda")
    assert identity.gpu("GPU-none")["serial"] is None


def test_a_tie_between_ranks_is_corruption_and_blames_no_gpu(tmp_path):
    log = event_log.EventLog(tmp_path, Options())
    log.step_ended(verdict(finding(check="replica", outcome="unresolved", tied_with=(4,))))
    log.closed(REPORT)
    summary = summarise([tmp_path])
    assert (summary.verdict, policy.pattern(summary.gpus[0])) == ("corruption", None)
    assert accounts.grounds(summary.gpus[0]).startswith("Ranks differed")
