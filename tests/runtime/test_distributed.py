"""Real processes reach one verdict."""

import contextlib
import datetime
import os
import socket
import subprocess
import sys
import threading
import time
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import _functional_collectives as functional
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import corechecker
from corechecker import CheckError, CorruptionError, Report, distributed
from corechecker.devices.simulated import device as simulated
from corechecker.faults import Fault, inject
from corechecker.runtime import checks, consensus, observations
from corechecker.runtime.attribution import Attributor
from corechecker.runtime.observations import MOST_FINDINGS
from corechecker.runtime.router import ROUTER
from tests.parallel import (
    LAYOUTS,
    backward,
    from_all,
    local,
    mesh,
    mlp,
    on_each_of,
    same_on_all,
    traffic,
    train,
)
from tests.processes import on_ranks

GEMMS = ("aten::mm", "aten::addmm", "aten::bmm")


def profiled(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function()
    return profile.events()


def innermost_gemms(events):
    """A DTensor's GEMM is an event too, around the local one."""

    def has_gemm(event):
        return any(child.name in GEMMS or has_gemm(child) for child in event.cpu_children)

    return sum(event.name in GEMMS and not has_gemm(event) for event in events)


def small_gemm():
    torch.eye(2) @ torch.eye(2)


@pytest.mark.parametrize(
    "layout",
    [
        *("ddp", "fsdp2", "tp"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("hsdp", "fsdp2+tp")),
    ],
)
@on_each_of(4)
def test_a_fault_on_each_rank_in_turn(layout):
    def run(*faults):
        model = LAYOUTS[layout](mlp())
        checker = corechecker.protect(model, on_fault="continue", replicas_every=1)
        with checker, inject(*faults):
            return train(model, checker, 2, layout=layout), checker.report()

    plain = LAYOUTS[layout](mlp())
    unprotected = train(plain, None, 2, layout=layout)
    healthy, report = run()
    assert healthy == pytest.approx(unprotected, rel=1e-5)
    assert (report.findings, report.steps_checked) == ([], 2)
    gemms = innermost_gemms(profiled(lambda: backward(plain, layout=layout)))
    assert report.gemms_checked == 2 * gemms == 10

    for rank in range(4):
        losses, report = run(Fault(sm=17 + rank, bit=28, rank=rank))
        assert losses == healthy
        assert report.faulty_sms == {f"simulated-{rank}": [17 + rank]}
        assert {(f.rank, f.sm) for f in report.findings} == {(rank, 17 + rank)}
        assert {f.layer.removeprefix("module.") for f in report.findings} <= {"0", "2"}
        assert same_on_all(report.findings)

    model, heard = LAYOUTS[layout](mlp()), []
    before = [local(parameter).clone() for parameter in model.parameters()]
    with (
        corechecker.protect(model, on_finding=heard.append) as checker,
        inject(Fault(sm=17, bit=28, rank=2)),
        pytest.raises(CorruptionError, match="rank 2") as caught,
    ):
        train(model, checker, 1, layout=layout)
    assert heard == caught.value.findings != []
    assert same_on_all((heard, str(caught.value)))
    assert all(map(torch.equal, before, map(local, model.parameters())))


@on_each_of(2)
def test_a_healthy_step_costs_one_small_collective_and_an_unchecked_one_none():
    wrapped = DistributedDataParallel(mlp())
    with corechecker.protect(wrapped, every=2) as checker, traffic() as sizes:

        def step():
            with checker.step():
                small_gemm()

        counts = [sum(e.name.startswith("c10d::") for e in profiled(step)) for _ in range(3)]
    assert counts == [1, 0, 1]
    assert sizes == [104, 104]


@on_each_of(2)
def test_a_stage_without_a_gemm_is_no_problem_unless_all_are_idle():
    with corechecker.protect(nn.Identity()) as checker:
        with checker.step():
            dist.get_rank() or small_gemm()
        with pytest.raises(CheckError, match="on all ranks, no GEMM"), checker.step():
            pass
    assert checker.report().steps_checked == 1


@on_each_of(2)
def test_all_raise_when_one_could_not_check():
    rank = dist.get_rank()
    with corechecker.protect(nn.Identity(), on_fault="continue") as checker:
        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(
                simulated.SimulatedDevice, "_witnesses", lambda _, each: [[]] * len(each)
            )
            with pytest.raises(CheckError, match=r"on rank 1, .* too few SMs"), checker.step():
                torch.full((4, 4), torch.nan if rank else 1.0) @ torch.ones(4, 4)
        with pytest.MonkeyPatch.context() as patches:
            if rank:
                patches.setattr(simulated.SimulatedDevice, "drain", lambda self: 1 / 0)
            with pytest.raises(CheckError, match=r"on rank 1, .*ZeroDivision"), checker.step():
                small_gemm()
        with checker.step():
            small_gemm()
    assert checker.report().steps_checked == 1

    def no_kernels(*arguments):
        raise CheckError("the kernels cannot start")

    # Raised in the middle of the pass, this would leave rank 0 in DDP's all-reduce.
    model = DistributedDataParallel(mlp())
    with corechecker.protect(model) as checker, pytest.MonkeyPatch.context() as patches:
        if rank:
            patches.setattr("corechecker.runtime.device_registry.open_device", no_kernels)
        with pytest.raises(CheckError, match="on rank 1, the kernels cannot start"):
            train(model, checker, 1, rows=8)


@on_each_of(2)
def test_a_step_that_was_never_left_does_not_disturb_the_next_checker():
    if dist.get_rank():
        with corechecker.protect(nn.Identity()) as checker:
            abandoned = checker.step()
            abandoned.__enter__()
        del abandoned
    with corechecker.protect(nn.Identity()) as checker, checker.step():
        small_gemm()
    assert same_on_all(dict(distributed._meetings).popitem()[1])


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


@on_each_of(2)
def test_ranks_that_would_drift_apart_are_stopped_in_their_first_step():
    rank = dist.get_rank()
    for options in ({"every": 2}, {"budget": 0.01}, {"on_fault": "continue"}):
        chosen = corechecker.options.Options.of(options if rank else {})
        with corechecker.Checker(nn.Identity(), chosen, first_step=3) as checker:
            for _ in range(3):
                with pytest.raises(CheckError, match="different options"), checker.step():
                    small_gemm()
    with (
        corechecker.Checker(nn.Identity(), corechecker.options.Options(), first_step=rank) as late,
        pytest.raises(CheckError, match="different steps, from 0 to 1"),
        late.step(),
    ):
        small_gemm()


@on_each_of(4)
def test_groups_have_verdicts_of_their_own():
    group, _ = dist.new_subgroups(2)
    model = DistributedDataParallel(mlp())
    options = {"process_group": group, "on_fault": "continue", "replicas_every": 1}
    with corechecker.protect(model, **options) as checker, inject(Fault(sm=17, bit=28, rank=3)):
        train(model, checker, 2)
    assert from_all({f.rank for f in checker.report().findings}) == [set(), set(), {3}, {3}]


@on_each_of(2)
def test_a_budget_follows_the_slowest_rank():
    # Checking is free on rank 0 and doubles a step on rank 1.
    clock = [0.0]
    corechecker.runtime.schedule.time = types.SimpleNamespace(perf_counter=lambda: clock[0])
    with corechecker.protect(nn.Identity(), budget=0.125) as checker:
        for _ in range(45):
            with checker.step():
                small_gemm()
                clock[0] += 2 if dist.get_rank() == 1 and ROUTER._step else 1
    assert checker.report().steps_checked == len([0, 4, 14, 24, 34, 44])


@on_each_of(2)
def test_a_failing_on_finding_on_one_rank_holds_nobody_up():
    model = DistributedDataParallel(mlp())
    on_finding = (lambda finding: 1 / 0) if dist.get_rank() else None
    checker = corechecker.protect(model, on_fault="continue", on_finding=on_finding)
    with checker, inject(Fault(sm=17, bit=28)):
        train(model, checker, 2)
    assert checker.report().faulty_sms == {"simulated-0": [17], "simulated-1": [17]}


@pytest.mark.parametrize("most", [50, pytest.param(MOST_FINDINGS, marks=pytest.mark.slow)])
@on_each_of(2)
def test_traffic_and_report_stay_bounded_with_a_fault_on_every_tile(most):
    observations.MOST_FINDINGS = most
    everywhere, sent, stored = [Fault(sm=sm, bit=30) for sm in range(132)], [], []
    with corechecker.protect(nn.Identity()) as checker, inject(*everywhere):
        for tiles in (2 * most, 4 * most):
            with traffic() as sizes, pytest.raises(CorruptionError) as caught, checker.step():
                [torch.randn(400, 8) @ torch.randn(8, 8) for _ in range(tiles // 50)]
            assert len(caught.value.findings) == most
            sent.append(sum(sizes))
            stored.append(len(checker.report().to_json()))
    report = checker.report()
    assert max(sent) < 2 * (500 + 20 * most)
    assert max(stored) < 1000 + 400 * most
    assert report.findings_total == sum(sum(n.values()) for n in report.totals.values())
    assert report.findings_total >= 2 * 6 * most
    assert {finding.rank for finding in report.findings} == {0, 1}
    assert same_on_all((report.findings, report.totals))


@on_each_of(4)
def test_past_the_most_speakers_the_gravest_are_still_heard():
    consensus.MOST_SPEAKERS = 2
    rank, model = dist.get_rank(), mlp()
    faults = [Fault(sm=sm, bit=30) for sm in (range(132) if rank == 3 else [17])]
    with (
        corechecker.protect(model, on_fault="continue") as checker,
        inject(*faults),
        pytest.raises(CorruptionError, match="NOT repaired"),
        checker.step(),
    ):
        torch.randn(160, 8) @ torch.randn(8, 8)
    report = checker.report()
    assert {finding.rank for finding in report.findings} == {0, 3}
    assert report.findings_total >= len(report.findings) + 2
    assert same_on_all(report.findings)


@on_each_of(2)
def test_findings_damaged_on_their_way_are_not_believed():
    all_gather_bytes = distributed.Peers.all_gather_bytes
    distributed.Peers.all_gather_bytes = lambda *args: {
        p: said[:-1] + b"?" for p, said in all_gather_bytes(*args).items()
    }
    expected = CorruptionError if dist.get_rank() else CheckError
    with contextlib.ExitStack() as stack:
        checker = stack.enter_context(corechecker.protect(nn.Identity()))
        stack.enter_context(inject(Fault(sm=17, bit=28, rank=1)))
        with pytest.raises(expected, match="damaged"), checker.step():
            backward(mlp())


@pytest.mark.parametrize("loop", ["plain", pytest.param("trainer", marks=pytest.mark.slow)])
def test_accelerate_launch(loop, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    # --multi_gpu picks the launcher of several processes. The script then asks for the CPU.
    launch = f"accelerate.commands.launch --multi_gpu --num_processes 2 --main_process_port {port}"
    script = ["--module", "tests.launched", loop, tmp_path]
    environment = os.environ | {"HF_HOME": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", *launch.split(), *script]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True, timeout=600)
    first, second = (Report.from_json((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1))
    assert first.findings == second.findings
    assert {(f.step, f.rank, f.sm) for f in first.findings} == {(2, 1, 17)}
    assert (first.steps, first.steps_checked, first.replica_checks) == (3, 3, 2)


@on_each_of(2)
def test_a_recomputation_that_a_partner_spoiled_accuses_no_healthy_gpu():
    class Summing(nn.Module):
        def forward(self, x):
            total = x.detach().clone()
            dist.all_reduce(total)
            return x + total

    model = nn.Sequential(nn.Linear(16, 16), nn.SiLU(), Summing(), nn.Linear(16, 16))

    def blamed(fault):
        checker = corechecker.protect(model, twins=0, replicas_every=0)
        with pytest.raises(CorruptionError) as caught, checker, inject(fault), checker.step():
            checkpoint(model, torch.randn(8, 16), use_reentrant=False).sum().backward()
        return [(f.rank, f.op, f.tied_with) for f in caught.value.findings]

    assert blamed(Fault(op="saved", rank=1)) == [(0, "checkpoint", (1,)), (1, "saved", None)]
    both = [(0, "checkpoint", (1,)), (1, "checkpoint", (0,))]
    assert blamed(Fault(op="silu", call=0, rank=1)) == both


@on_each_of(2)
def test_a_reduction_that_may_not_repeat_excuses_what_a_checkpoint_computes_after_it():
    model, world = mlp(), dist.group.WORLD
    reductions = {
        "allreduce_": lambda x: dist.all_reduce(x) or x,
        "_reduce_scatter_base_": lambda x: dist.reduce_scatter_tensor(y := x[:1] * 1, x) or y,
        "allreduce_coalesced_": lambda x: functional.all_reduce_coalesced([x], "sum", world)[0] * 1,
    }

    def step(reduce, repeats):
        checks.reductions_repeat = lambda gpu: repeats
        rounding = iter([0.0, 1e-3])

        def layer(x):
            total = reduce(torch.ones(2))[0]
            assert total == 2
            return model(x + total + next(rounding))

        with corechecker.protect(model) as checker, checker.step():
            x = torch.ones(4, 16, requires_grad=True)
            checkpoint(layer, x * 1, use_reentrant=True).sum().backward()
        return checker.report()

    for op, reduce in reductions.items():
        assert step(reduce, repeats=False).unchecked == {f"recompute ({op} does not repeat)": 1}
        with pytest.raises(CorruptionError):
            step(reduce, repeats=True)


@pytest.mark.parametrize(
    ("capability", "driver", "nvls", "repeats"),
    [
        ((9, 0), "550.54.15", "1", False),
        ((9, 0), None, "1", False),
        ((9, 0), "570.86.10", "1", True),
        ((9, 0), "550.54.15", "0", True),
        ((8, 0), "550.54.15", "1", True),
    ],
)
def test_where_reductions_repeat(monkeypatch, tmp_path, capability, driver, nvls, repeats):
    if driver:
        text = f"NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  {driver}  Release Build"
        (tmp_path / "version").write_text(f"{text}\nGCC version:  gcc version 12.3.0\n")
    monkeypatch.setattr(distributed, "_DRIVER", tmp_path / "version")
    monkeypatch.setattr(distributed, "_driver", distributed._driver.__wrapped__)
    monkeypatch.setattr(distributed, "is_distributed", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda gpu: capability)
    monkeypatch.setenv("NCCL_NVLS_ENABLE", nvls)
    assert distributed.reductions_repeat(torch.device("cuda", 0)) == repeats


@on_each_of(1)
def test_a_model_that_is_offloaded_counts_as_on_its_gpu():
    def seen(model, opened=None):
        with corechecker.protect(model) as checker:
            checker._judge.checks.devices.update(opened or {})
            step = checker._judge.checks.begin(Attributor(0, model, checker._judge.checks.faults))
            return checker._judge.checks.gpu(model), step.on_gpu

    gpu, plain = torch.device("cuda", 3), mlp()
    model = fully_shard(mlp(), mesh=mesh(1), offload_policy=CPUOffloadPolicy(pin_memory=False))
    assert seen(model) == seen(plain) == (None, False)
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(type(mesh(1)), "device_type", "cuda")
        patches.setattr(torch.cuda, "current_device", lambda: 3)
        patches.setenv("NCCL_NVLS_ENABLE", "0")
        assert seen(model) == seen(plain, {gpu: None}) == (gpu, True)
        plain.compute_device = gpu  # as FSDP1 has it
        assert seen(plain) == (gpu, True)
        with corechecker.protect(model) as checker:
            assert not checker.report().simulated
