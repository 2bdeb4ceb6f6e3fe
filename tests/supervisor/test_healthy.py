"""Healthy jobs, drawn from a seed, end with and without the launcher alike."""

import contextlib
import itertools
import os
import random
import signal

import psutil
import pytest
import torch

from corechecker.reporting.summary import summarise
from tests.supervisor.support import JOBS, PATIENCE, PYTHON, TORCHRUN, Launch, alive, until

SEED = int(os.environ.get("HEALTHY_JOBS_SEED", 0))
SHAPES = "plain", "uneven", "inference", "trainer", "lightning", "accelerate"
LAUNCHERS = {
    "python": (PYTHON,),
    "torchrun": (TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"),
    "accelerate": (PYTHON, "-m", "accelerate.commands.launch", "--cpu", "--num_processes=1"),
}
WRAPPERS = {
    "bare": (),
    "exec": ("sh", "-c", 'exec "$@"', "sh"),
    "script": ("sh", "-c", '"$@"; exit $?', "sh"),
    "tee": ("bash", "-c", '"$@" 2>errors | (trap "" INT TERM; tee log)', "bash"),
    "background": ("sh", "-c", '"$@" & wait $!', "sh"),
}
SIGNALS = {
    "none": None,
    "ctrl-c": (signal.SIGINT, "group"),
    "timeout": (signal.SIGTERM, "group"),
    "slurm": (signal.SIGTERM, "all"),
    "kill": (signal.SIGTERM, "first"),
    "warning": (signal.SIGUSR1, "first"),
}


def would_end_alone(shape, launcher, wrapper, sent):
    """And in the same way each time. A signal must reach the script, or that waits for ever."""
    if sent in ("kill", "warning") and wrapper not in ("bare", "exec"):
        return False
    # These pass on what their workers have had too, and accelerate kills its own soon after.
    left_out = {
        "python": (),
        "torchrun": ("slurm", "warning"),
        "accelerate": set(SIGNALS) - {"none"},
    }
    return sent not in left_out[launcher]


def draw(count):
    """Every shape, launcher, wrapper and signal comes up."""
    generator, columns = random.Random(SEED), (SHAPES, LAUNCHERS, WRAPPERS, SIGNALS)
    possible = [job for job in itertools.product(*columns) if would_end_alone(*job)]
    while True:
        jobs = generator.sample(possible, count)
        if list(map(set, zip(*jobs, strict=True))) == list(map(set, columns)):
            return [(*job, generator.choice([0, 3])) for job in jobs]


def run(folder, prefix, shape, launcher, wrapper, sent, status):
    folder.mkdir()
    command = *WRAPPERS[wrapper], *LAUNCHERS[launcher], JOBS / "healthy.py", shape, status
    number, to = SIGNALS[sent] or (None, None)
    variables = {"SIGNAL": str(int(number))} if number else {}
    job = Launch(folder, *prefix, *command, prefix=("env", "--default-signal"), **variables)
    ranks, family = range(2 if launcher == "torchrun" else 1), []
    try:
        if number:
            family = job.once(lambda: all((folder / f"ready-{rank}").exists() for rank in ranks))
            for process in family if to == "all" else ():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            (os.killpg if to == "group" else os.kill)(job.process.pid, number)
        ended = job.process.wait(PATIENCE)
        until(lambda: not alive(family))
    finally:
        job.process.kill()
    assert all((folder / f"result-{rank}.pt").exists() for rank in ranks), job.output
    results = [torch.load(folder / f"result-{rank}.pt") for rank in ranks]
    return (ended if ended >= 0 else 128 - ended), results


@pytest.mark.parametrize(
    "job",
    [
        ("inference", "python", "script", "timeout", 3),
        *(pytest.param(job, marks=pytest.mark.slow) for job in draw(10)),
    ],
    ids=lambda job: "-".join(map(str, job)),
)
def test_the_status_the_steps_the_signals_and_the_weights_are_the_same(tmp_path, job):
    status, results = run(tmp_path / "alone", (), *job)
    launcher = PYTHON, "-m", "corechecker", "run", "--run-dir=run", "--"
    protected = run(tmp_path / "protected", launcher, *job)
    torch.testing.assert_close(protected, (status, results), rtol=0, atol=1e-6)
    assert results[0]["steps"] > 2
    assert results[0]["signals"] == (job[3] != "none")
    assert summarise([tmp_path / "protected/run"]).verdict == "clean"
