"""Two real processes reach one verdict."""

import datetime
import types

import pytest
import torch
import torch.distributed as dist

import corechecker
from corechecker.faults import Fault, inject
from corechecker.router import ROUTER


def run_rank(rank, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group(None, f"file://{store}", timeout, world_size=2, rank=rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64))

    def step(checker):
        with checker.step():
            for _ in range(2):
                model(torch.randn(1056, 64)).sum().backward()

    with corechecker.protect(model) as checker:
        step(checker)
        with (
            inject(Fault(sm=17, bit=30, rank=1)),
            pytest.raises(corechecker.CorruptionError) as caught,
        ):
            step(checker)
        assert {(f.rank, f.sm, f.layer) for f in caught.value.findings} == {(1, 17, "module")}
        assert checker.report().faulty_sms == {"simulated-1": [17]}
        with checker.step():
            rank or torch.eye(2) @ torch.eye(2)

    own_group = [dist.new_group([member]) for member in range(2)][rank]
    with corechecker.protect(model, process_group=own_group, on_fault="continue") as checker:
        with inject(Fault(sm=17, bit=30, rank=1)):
            step(checker)
        assert bool(checker.report().findings) == (rank == 1)

    # Checking is free on rank 0 and doubles a step on rank 1, whose interval both must use.
    clock = [0.0]
    corechecker.schedule.time = types.SimpleNamespace(perf_counter=lambda: clock[0])
    with corechecker.protect(model, budget=0.125) as checker:
        for _ in range(45):
            with checker.step():
                torch.eye(2) @ torch.eye(2)
                clock[0] += 2 if rank == 1 and ROUTER._step else 1
    assert checker.report().steps_checked == len([0, 4, 14, 24, 34, 44])
    dist.destroy_process_group()


def test_all_ranks_raise_together(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
