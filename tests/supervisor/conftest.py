import json

import pytest

from corechecker.record import journal
from corechecker.supervisor import gpus, processes
from tests.recovery.support import command
from tests.supervisor.support import ENVIRONMENT, JOBS, PYTHON


@pytest.fixture
def launch(tmp_path, monkeypatch, capfd):
    """Runs jobs/pretend.py. Gives the exit status, and each attempt's count and list of GPUs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    monkeypatch.setattr(processes.signal, "signal", lambda *handler: None)

    def scan(self, device, planted, runner):
        run.scanned.append(device)
        verdict = "corruption" if device in run.failing else "clean"
        return journal.Scanned(device=device, verdict=verdict, sms=[])

    def run(devices, *plans, flags=()):
        attempts = tmp_path / "attempts.txt"
        attempts.write_text("")
        job = PYTHON, JOBS / "pretend.py", "{gpus}", json.dumps(plans)
        status, _, run.told = command("run", "--run-dir=r", f"--simulated={devices}", *flags, *job)
        return status, attempts.read_text().splitlines()

    run.scanned, run.failing = [], []
    monkeypatch.setattr(gpus.Gpus, "scan", scan)
    return run
