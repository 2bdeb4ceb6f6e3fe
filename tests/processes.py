"""Runs a function on several ranks over gloo. The ranks are forked with torch already imported."""

import datetime
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "corechecker.checker",
        "eval.megatron.gpt",
        "pytest",
        "torch._dynamo",
        "torch._inductor.compile_fx",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.tensor.parallel",
    ]
)


def _rank_main(function, args, rank, size, folder, group_seconds):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
    # gloo's threads spin on a lock whose holder they have preempted, unless they may not preempt.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    torch.manual_seed(0)
    try:
        dist.init_process_group(
            "gloo",
            init_method=f"file://{folder}/rendezvous",
            rank=rank,
            world_size=size,
            timeout=datetime.timedelta(seconds=group_seconds),
        )
        outcome = function(*args), None
    except BaseException:
        outcome = None, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
    os._exit(0)


def on_ranks(size, function, *args, seconds=600, group_seconds=300):
    """What ``function(*args)`` returned on each rank; None for a rank that died without a word."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _CONTEXT.Process(
                target=_rank_main, args=(function, args, rank, size, folder, group_seconds)
            )
            for rank in range(size)
        ]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + seconds
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        hung = [rank for rank, process in enumerate(ranks) if process.is_alive()]
        for process in ranks:
            process.kill()
        files = [Path(folder, str(rank)) for rank in range(size)]
        outcomes = [pickle.loads(f.read_bytes()) if f.exists() else (None, None) for f in files]
    errors = [f"rank {rank}: {error}" for rank, (_, error) in enumerate(outcomes) if error]
    assert not errors, "\n".join(errors)
    assert not hung, f"ranks {hung} hung"
    return [result for result, _ in outcomes]
