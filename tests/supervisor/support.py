"""Starts `corechecker run` as a user does."""

import contextlib
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

JOBS = Path(__file__).with_name("jobs")
PYTHON = sys.executable
TORCHRUN = str(Path(PYTHON).with_name("torchrun"))
PATIENCE = 600
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONPATH": str(Path(__file__).parents[2]),
}


class Launch:
    """Output goes to a file, which a process that is left behind cannot hold up."""

    def __init__(self, folder, *words, prefix=(PYTHON, "-m", "corechecker", "run"), **environment):
        self._log = folder / f"output-{time.monotonic_ns()}.txt"
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, *map(str, words)],
                cwd=folder,
                env={**os.environ, **ENVIRONMENT, **environment},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        # gloo's threads spin on a lock whose holder they have preempted, unless they may not.
        with contextlib.suppress(OSError):
            os.sched_setscheduler(self.process.pid, os.SCHED_BATCH, os.sched_param(0))

    @property
    def output(self):
        return self._log.read_text()

    @property
    def story(self):
        """The launcher's last lines."""
        lines = self.output.splitlines()
        others = [at for at, line in enumerate(lines) if not line.startswith("corechecker run: ")]
        return "\n".join(lines[max(others, default=-1) + 1 :])

    def ends(self, status):
        try:
            assert self.process.wait(PATIENCE) == status, self.output
        finally:
            self.process.kill()
        return self

    def once(self, condition):
        """Waits for it, and gives the launcher's processes."""
        try:
            until(lambda: condition() or self.process.poll() is not None)
            assert condition(), self.output
        except BaseException:
            self.process.kill()
            raise
        return psutil.Process(self.process.pid).children(recursive=True)


def on(number, **fields):
    """A finding in a plan for jobs/pretend.py."""
    return {"device": f"simulated-{number}", **fields}


def until(condition, seconds=PATIENCE):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def alive(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return list(filter(is_alive, processes))
