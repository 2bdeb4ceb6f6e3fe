"""Real ranks save, and another number of them resumes."""

import contextlib
import datetime
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

import corechecker
from corechecker.recovery import Checkpoints, ResumeError, collective, digests
from tests.processes import on_ranks
from tests.recovery.support import BATCH, Job, assert_same, flip, network, trusts


def job_with(style, seed):
    model, mesh = network(seed), init_device_mesh("cpu", (dist.get_world_size(),))
    if style == "fsdp":
        fully_shard(model[0], mesh=mesh)
        fully_shard(model, mesh=mesh)
    elif style == "tp":
        parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    else:
        model = DistributedDataParallel(model)
    return Job(model, shares_batch=style != "tp")


def before(style, folder, asynchronous):
    job, checkpoints = job_with(style, 0), Checkpoints(folder)
    job.train(3)
    state = job.state()
    with torch.no_grad():
        job.model(torch.ones(1, 16))  # an evaluation leaves FSDP's root gathered
    job.save(checkpoints, asynchronous=asynchronous)
    losses = job.train(5)
    checkpoints.wait()
    return state, losses


def after(style, folder):
    job = job_with(style, 1)
    start = job.resume(Checkpoints(folder), micro_batch=9)
    return job.state(), job.train(5), start


@pytest.mark.parametrize(
    ("first", "ranks", "second", "others"),
    [
        ("fsdp", 4, "fsdp", 3),
        ("fsdp", 2, "fsdp", 3),
        ("fsdp", 8, "fsdp", 1),
        ("ddp", 2, "tp", 2),
        pytest.param("tp", 2, "ddp", 3, marks=pytest.mark.slow),
        pytest.param("fsdp", 32, "fsdp", 4, marks=pytest.mark.slow),
    ],
)
def test_state_is_equal_and_five_more_losses_match(tmp_path, first, ranks, second, others):
    state, losses = on_ranks(ranks, before, first, tmp_path, ranks == 2)[0]
    for resumed_state, resumed_losses, start in on_ranks(others, after, second, tmp_path):
        assert_same(resumed_state, state)
        assert resumed_losses == pytest.approx(losses, rel=1e-5)
        assert (start.step, start.samples, start.micro_batch) == (3, 3 * BATCH, 8)
        assert start.data_parallel == (1 if second == "tp" else others)
        assert start.accumulation * start.data_parallel == 12


class Position:
    def __init__(self, at):
        self.at = at

    def state_dict(self):
        return self.at

    def load_state_dict(self, at):
        self.at = at


def on_three(folder):
    rank = dist.get_rank()
    job, checkpoints = job_with("fsdp", 0), Checkpoints(folder)
    torch.manual_seed(rank)
    for _ in range(2):
        job.train(1)
        drawn_from = torch.get_rng_state()
        newest = job.save(checkpoints, extra={"loader": Position(rank)})
    if rank == 0:
        flip(newest / "__2_0.distcp")
    read, digest, position = [], digests.digest, Position(None)
    digests.digest = lambda path: read.append(path) or digest(path)
    torch.manual_seed(7)
    start = job.resume(checkpoints, extra={"loader": position})
    assert (start.step, position.at) == (1, rank)
    assert "__2_0.distcp has changed" in start.passed_over[newest]
    assert_same(torch.get_rng_state(), drawn_from)
    with pytest.raises(ResumeError, match="nearest world sizes that fit are 2 and 4"):
        job.resume(Checkpoints(folder / "new"), global_batch=8, start_afresh=True)
    job.optimizer.state[job.model[0].weight]["own_part"] = torch.zeros(2)
    with pytest.raises(TypeError, match="not sharded like the parameter"):
        job.save(checkpoints)

    # Pipeline stages, of which one is wrong: the others must not load either.
    whole = Job(shares_batch=False)
    whole.train(1)
    whole.save(stages := Checkpoints(folder / "stages"))
    layers, own = (slice(1), slice(2)) if rank == 0 else (slice(2, 3), slice(2, 4))
    stage = Job(network(1, width=11 if rank == 2 else 10)[layers])
    untouched = stage.state()
    with pytest.raises(ResumeError, match=r"does not fit.*on rank 2"):
        stage.resume(stages, data_parallel=1)
    assert_same(stage.state(), untouched)
    stage = Job(network(1)[layers])
    stage.resume(stages, data_parallel=1)
    assert_same(stage.state()["state"], whole.state()["state"][own])
    return [path.name for path in read if path.parent == start.path]


def test_ranks_share_the_reading_keep_their_own_states_and_refuse_together(tmp_path):
    read = on_ranks(3, on_three, tmp_path)
    assert all(read)
    assert sorted(name for names in read for name in names) == sorted(
        [".metadata", "companions.pt", *(f"__{rank}_0.distcp" for rank in range(3))]
    )
    with pytest.raises(ResumeError, match=r"'loader'.* differs from rank to rank"):
        Job().resume(Checkpoints(tmp_path), extra={"loader": Position(0)})


def drift(folder):
    job, checkpoints = job_with("ddp", 0), Checkpoints(folder, keep=1)
    checker = corechecker.protect(job.model, replicas_every=3)
    with checker, contextlib.suppress(corechecker.CorruptionError):
        while job.step < 9:
            job.train(1, checker)
            if job.step == 4 and dist.get_rank() == 1:
                job.model.module[0].bias.data[0] += 1
            job.save(checkpoints)
    return job.resume(checkpoints).step


def test_a_replica_mismatch_reaches_back_past_clean_steps_and_pruning_allows_for_it(tmp_path):
    steps = on_ranks(2, drift, tmp_path)
    assert steps[0] == steps[1] in (2, 3)
    assert {trust for step, trust in trusts(tmp_path) if step > steps[0]} == {"suspect"}


def as_under_nccl(folder, connects):
    """The groups that objects went over in a save and a resume. The default one is None."""
    collective.has_cpu_backend = lambda group: False
    new_group, groups = dist.new_group, set()

    def connect(**options):
        group = new_group(**options)
        if dist.get_rank() and not connects:
            raise RuntimeError("Gloo connectFullMesh failed")
        return group

    def noting(collective, position):
        def call(*args, **kwargs):
            groups.add(args[position] if len(args) > position else kwargs.get("group"))
            return collective(*args, **kwargs)

        return call

    positions = {"gather_object": 3, "scatter_object_list": 3, "broadcast_object_list": 2}
    noted = {name: noting(getattr(dist, name), at) for name, at in positions.items()}
    job = job_with("fsdp", 0)
    job.train(1)
    with mock.patch.multiple(dist, new_group=connect, **noted):
        job.save(Checkpoints(folder))
        assert job.resume(Checkpoints(folder)).step == 1
    if connects:
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=0.1))
        collective.World().on_rank0(lambda: time.sleep(0.5))
    return [group is None for group in groups]


@pytest.mark.parametrize("connects", [True, False])
def test_under_nccl_objects_go_over_one_gloo_group_if_all_ranks_can_make_it(tmp_path, connects):
    assert on_ranks(2, as_under_nccl, tmp_path, connects) == [[not connects]] * 2
