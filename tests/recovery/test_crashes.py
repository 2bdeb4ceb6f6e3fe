"""Kills and full disks, which are real: a signal, and the limit on a file's size."""

import gc
import itertools
import os
import resource
import shutil
import signal
import sys

import pytest
import torch
import torch.distributed as dist

import corechecker
from corechecker.recovery import Checkpoints, SaveError, digests
from tests.processes import on_ranks
from tests.recovery.support import Job, assert_same, network, trusts

ON_DISK = {"mkdir", "open", "fsync", "rename", "replace", "unlink", "rmdir", "flush"}


def killed(work, point=None):
    """Whether a forked process that does ``work`` came to its ``point``-th call on the disk."""
    if (child := os.fork()) == 0:
        calls = itertools.count()

        def watch(frame, event, function):
            if event == "c_call" and function.__name__ in ON_DISK and next(calls) == point:
                os.kill(os.getpid(), signal.SIGKILL)

        status = 1
        try:
            sys.setprofile(watch)
            work()
            status = 0
        finally:
            os._exit(status)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


def kill_saves(folder):
    dist.destroy_process_group()
    gc.freeze()  # or each child would copy the whole heap
    job, states, steps = Job(torch.nn.Linear(16, 16, bias=False)), {}, []
    job.train(1)
    job.save(Checkpoints(folder / "first"))
    states[1] = job.state()
    job.train(1)
    states[2] = job.state()
    for point in itertools.count(0, 2):
        copy = shutil.copytree(folder / "first", folder / str(point))
        checkpoints = Checkpoints(copy, keep=1)
        died = killed(lambda checkpoints=checkpoints: job.save(checkpoints), point)
        again = Job(torch.nn.Linear(16, 16, bias=False))
        steps.append(again.resume(checkpoints).step)
        assert_same(again.state(), states[again.step])
        again.save(checkpoints, step=3)
        assert trusts(copy) == [(3, "unknown")]
        if not died:
            break
    return steps


def test_a_kill_anywhere_in_a_save_or_its_pruning_leaves_a_checkpoint(tmp_path):
    (steps,) = on_ranks(1, kill_saves, tmp_path)
    assert steps == sorted(steps)
    assert steps.count(1) >= 20
    assert steps.count(2) >= 5


def die_at_a_finding(folder):
    job = Job(shares_batch=False)
    checkpoints = Checkpoints(folder)
    checker = corechecker.protect(job.model)
    for _ in range(2):
        job.train(1, checker)
        job.save(checkpoints)
    job.fail(checker)
    os.kill(os.getpid(), signal.SIGKILL)


def test_suspicion_survives_a_kill(tmp_path):
    on_ranks(1, die_at_a_finding, tmp_path)
    assert trusts(tmp_path) == [(1, "checked"), (2, "suspect")]


def fail_on_rank_one(folder):
    job, checkpoints = Job(network(width=2000)), Checkpoints(folder)
    job.train(1)
    job.save(checkpoints)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    message = r"step-00000002/__1_0.distcp could not be written: File too large"
    with pytest.raises(SaveError, match=message):
        job.save(checkpoints, step=2)
    job.save(checkpoints, step=2, asynchronous=True)
    with pytest.raises(SaveError, match=message):
        checkpoints.wait()
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    with pytest.raises(TypeError, match=r"config must.*on rank 1"):
        job.save(checkpoints, config=dist.get_rank() and object())
    with pytest.raises(ValueError, match="ranks disagree"):
        job.save(checkpoints, step=dist.get_rank())
    assert trusts(folder) == [(1, "unknown")]
    if dist.get_rank() == 1:
        digests.DigestingFileSystem.create_stream = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
    with pytest.raises(RuntimeError):
        job.save(checkpoints, step=2)
    return True


def test_one_ranks_full_disk_bad_input_or_death_stops_all_and_loses_nothing(tmp_path):
    assert on_ranks(2, fail_on_rank_one, tmp_path, group_seconds=60) == [True, None]
    assert Job(network(width=2000)).resume(Checkpoints(tmp_path)).step == 1
