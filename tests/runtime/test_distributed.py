"""Real processes reach one verdict."""

import contextlib
import os
import socket
import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import corechecker
from corechecker import CheckError, CorruptionError, Report, distributed
from corechecker.devices.simulated import device as simulated
from corechecker.faults import Fault, inject
from corechecker.runtime import consensus, observations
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
    small_gemm,
    traffic,
    train,
)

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
