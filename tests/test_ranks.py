"""Two real processes reach one verdict."""

import datetime

import pytest
import torch
import torch.distributed as dist

import corechecker
from corechecker.faults import Fault, inject


def run_rank(rank, store):
    torch.set_num_threads(1)
    timeout = datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", f"file://{store}", timeout, world_size=2, rank=rank)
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
        with pytest.raises(corechecker.CheckError, match="on rank 1, no GEMM"), checker.step():
            rank or torch.eye(2) @ torch.eye(2)

    own_group = [dist.new_group([member]) for member in range(2)][rank]
    with corechecker.protect(model, process_group=own_group, on_fault="continue") as checker:
        with inject(Fault(sm=17, bit=30, rank=1)):
            step(checker)
        assert bool(checker.report().findings) == (rank == 1)
    dist.destroy_process_group()


def test_all_ranks_raise_together(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path / "store",), nprocs=2)
