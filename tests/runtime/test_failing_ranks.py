"""A rank that raises, lags or dies holds up no other for ever."""

import datetime
import os
import threading
import time
import types

import pytest
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import corechecker
from corechecker import CheckError, CorruptionError, distributed
from corechecker.devices.simulated import device as simulated
from corechecker.faults import Fault, inject
from tests.parallel import (
    backward,
    mlp,
    on_each_of,
    small_gemm,
)
from tests.processes import on_ranks


@on_each_of(3)
def test_an_exception_on_some_ranks_reaches_the_rest_and_all_can_go_on():
    rank, model = dist.get_rank(), mlp()
    distributed._FIRST_LOOK, distributed.GRACE = 0.01, 60

    def step(checker, failing, *faults):
        with inject(*faults), checker.step():
            backward(model)
            if rank in failing:
                raise MemoryError("no room")

    with corechecker.protect(model) as checker:
        for failing in ([1], [0, 2], [0, 1, 2]):
            expected = MemoryError if rank in failing else CheckError
            with pytest.raises(expected, match="no room"):
                step(checker, failing)
            step(checker, [])
        with pytest.raises(MemoryError if rank == 1 else CorruptionError):
            step(checker, [1], Fault(sm=17, bit=28, rank=1))
    assert checker.report().faulty_sms == {"simulated-1": [17]}
    assert (checker.report().steps_checked, checker.report().last_clean_step) == (3, 5)


def fail_before_the_gradients_are_reduced():
    distributed.GRACE = 0.2
    model = DistributedDataParallel(mlp())
    try:
        with corechecker.protect(model) as checker, checker.step():
            backward(model) if dist.get_rank() == 0 else 1 / 0
    except Exception as error:
        return type(error).__name__
    return None


def test_an_exception_is_not_held_up_by_ranks_inside_the_models_collective():
    # Had the verdict been paired with DDP's all-reduce, gloo would have aborted the process.
    waiting, failed = on_ranks(2, fail_before_the_gradients_are_reduced)
    assert (waiting, failed) == ("RuntimeError", "ZeroDivisionError")


@on_each_of(2)
def test_a_rank_that_comes_after_another_has_left_is_told_why():
    distributed._FIRST_LOOK, distributed.GRACE = 0.01, 0.05
    rank, store = dist.get_rank(), dist.group.WORLD.get_group_store()

    def step():
        with corechecker.protect(nn.Identity()) as checker, checker.step():
            small_gemm()
            if rank:
                raise MemoryError("no room")
            store.wait(["done 1"])

    told = "no room" if rank else r"on rank 1, the step raised MemoryError.*restart"
    with pytest.raises(MemoryError if rank else CheckError, match=told):
        step()
    store.set(f"done {rank}", "")
    store.wait(["done 0"])


@on_each_of(3)
def test_gpus_that_are_held_in_a_collective_do_not_hold_up_an_exception():
    """Rank 1 raises. Its GPU and rank 0's never finish, as behind an unmatched NCCL call."""
    distributed._FIRST_LOOK, distributed.GRACE = 0.01, 0.2
    rank, store = dist.get_rank(), dist.group.WORLD.get_group_store()

    def held(device):
        threading.Event().wait(30)
        store.set("held", "")

    def step():
        with corechecker.protect(nn.Identity()) as checker, checker.step():
            small_gemm()
            if rank < 2:
                simulated.SimulatedDevice.synchronize = simulated.SimulatedDevice.drain = held
            if rank == 1:
                raise MemoryError("no room")

    with pytest.raises(MemoryError if rank == 1 else CheckError, match="no room"):
        step()
    assert not store.check(["held"])
    store.set(f"done {rank}", "")
    store.wait([f"done {other}" for other in range(3)])


@on_each_of(2)
def test_a_slow_gpu_is_waited_for():
    distributed._FIRST_LOOK, distributed.GRACE = 0.01, 0.02
    simulated.SimulatedDevice.synchronize = lambda device: time.sleep(0.2)
    with corechecker.protect(nn.Identity()) as checker, checker.step():
        small_gemm()
    assert checker.report().steps_checked == 1


@on_each_of(2)
def test_a_long_first_wait_is_explained():
    distributed._HINT, store = 0.01, dist.group.WORLD.get_group_store()
    distributed._LOG = types.SimpleNamespace(
        warning=lambda text, size: store.set("said", text % size)
    )
    with corechecker.protect(nn.Identity()) as checker, checker.step():
        small_gemm()
        if dist.get_rank():
            assert b"All 2 ranks must open a checker" in store.get("said")


def lose_a_rank(how):
    group = dist.new_group(timeout=datetime.timedelta(seconds=2 if how == "freezes" else 60))
    rank, model, store = dist.get_rank(), mlp(), dist.group.WORLD.get_group_store()
    dist.barrier()
    checker = corechecker.protect(model, process_group=group)
    try:
        with inject(Fault(sm=17, bit=28, rank=0)), checker.step():
            backward(model)
            if rank == 2:
                if how == "freezes":
                    store.wait(["done 0", "done 1"])
                os._exit(1)
            started = time.monotonic()
    except (CheckError, CorruptionError) as error:
        store.set(f"done {rank}", "")
        in_time = time.monotonic() - started < 50
        return type(error), "did not answer" in str(error), in_time, checker.report().faulty_sms
    return "no error"


@pytest.mark.parametrize("how", ["dies", "freezes"])
def test_a_lost_rank_gives_the_others_an_error_and_they_keep_their_findings(how):
    assert on_ranks(3, lose_a_rank, how) == [
        (CorruptionError, True, True, {"simulated-0": [17]}),
        (CheckError, True, True, {}),
        None,
    ]
