"""Megatron-Core's own models and optimizers, on the CPU over gloo."""

import argparse
import gc
import json
import multiprocessing
import resource

import pytest
import torch
import torch.distributed as dist

from corechecker.recovery import Checkpoints, ResumeError, SaveError
from tests.processes import on_ranks
from tests.recovery.support import assert_same, command, flip

BATCH = 8


class Run:
    def __init__(self, layout, seed, **options):
        from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

        from tests.megatron.tiny import TinyTraining

        options = {"dtype": torch.float32, "seed": seed} | options
        self.training = TinyTraining(layout, **options)
        self.parts = self.training.model, self.training.optimizer
        for group in self.parts[1].param_groups:
            group["min_lr"] = 0.0
        self.scheduler = OptimizerParamScheduler(
            self.parts[1], 1e-3, 1e-2, 0, 0, 20, "linear", 0.01, 0.01, 20, "constant"
        )

    def train(self, steps):
        from tests.megatron.tiny import random_batches

        losses = []
        for step in steps:
            losses.append(self.training.step(random_batches(step, count=4, sequence=8)))
            self.scheduler.step(1)
        return losses

    def save(self, checkpoints, **options):
        options = {"step": 2, "global_batch": BATCH, "scheduler": self.scheduler} | options
        return checkpoints.save(*self.parts, **options)

    def resume(self, checkpoints):
        return checkpoints.resume(*self.parts, global_batch=BATCH, scheduler=self.scheduler)


def whole_tensors(folder):
    """Weights and optimizer state, put together from the shards by torch alone."""
    import torch.distributed.checkpoint as dcp

    stored = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    tensors = {
        key: torch.empty(each.size, dtype=each.properties.dtype)
        for key, each in stored.items()
        if hasattr(each, "size")
    }
    dcp.load(tensors, checkpoint_id=folder, no_dist=True)
    assert any("exp_avg_sq" in key for key in tensors)
    return tensors


def across(folder, first, others, tolerance=1e-5, **options):
    run = Run(first, 0, **options)
    run.train(range(2))
    saved = run.save(Checkpoints(folder))
    losses = run.train(range(2, 7))
    for index, layout in enumerate(others):
        again = Run(layout, 1, **options)
        assert again.resume(Checkpoints(folder)).step == 2
        resaved = again.save(Checkpoints(folder.with_name(f"{folder.name}-{index}")))
        if dist.get_rank() == 0:
            assert_same(whole_tensors(resaved), whole_tensors(saved))
        assert again.train(range(2, 7)) == pytest.approx(losses, rel=tolerance)
    return again


def refusals(folder, run):
    from megatron.core import dist_checkpointing

    (chunk,) = run.training.chunks
    chunk.register_buffer("added", torch.zeros(3))
    before = [each.clone() for each in chunk.parameters()]
    with pytest.raises(ResumeError, match="holds nothing for added"):
        run.resume(Checkpoints(folder / "dense"))
    assert_same(list(chunk.parameters()), before)
    del chunk.added

    metadata = {"distrib_optim_sharding_type": "dp_reshardable"}
    state = {"model": run.training.chunks[0].sharded_state_dict()}
    arguments = argparse.Namespace(global_batch_size=BATCH, tensor_model_parallel_size=2)
    state["optimizer"] = run.parts[1].sharded_state_dict(state, metadata=metadata)
    (theirs := folder / "theirs" / "iter_0000001").mkdir(parents=True, exist_ok=True)
    dist_checkpointing.save(state | {"args": arguments, "iteration": 1}, str(theirs))
    with pytest.raises(SaveError, match="dp_reshardable format, which cannot be resharded"):
        Checkpoints(theirs.parent).adopt(theirs, step=1, global_batch=BATCH)

    if dist.get_rank() == 1:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, resource.RLIM_INFINITY))
    with pytest.raises(SaveError, match=r"__1_\*.distcp could not be written"):
        run.save(Checkpoints(folder / "full"))


def quick(folder):
    gc.freeze()  # Megatron collects in every save and load
    refusals(folder, across(folder / "dense", {"tp": 2, "pp": 2}, [{"pp": 2}, {"tp": 2}]))


def experts(folder):
    gc.freeze()
    across(folder, {"ep": 2}, [{"ep": 1}], experts=4)


def test_experts_move_between_ranks(tmp_path):
    on_ranks(2, experts, tmp_path / "moe")


def test_layouts_change_and_what_cannot_is_refused(tmp_path):
    on_ranks(4, quick, tmp_path, seconds=400)
    dense = tmp_path / "dense"
    assert command("checkpoints", dense, "--world-size", 8, "--tp", 4, "--pp", 1)[0] == 0
    status, out, _ = command("checkpoints", dense, "--world-size", 6, "--pp", 3)
    assert status == 2
    assert "2 layers cannot be split evenly at PP=3. The nearest PP that fits is 2" in out
    _, out, _ = command("checkpoints", tmp_path / "theirs", "--tp", 4)
    assert "would not work: its optimizer is in Megatron's dp_reshardable format" in out
    (row,) = json.loads(command("checkpoints", tmp_path / "theirs", "--json")[1])["checkpoints"]
    assert (row["step"], row["global_batch"], row["topology"]) == (1, 8, {"tensor_parallel": 2})
    flip(shard := dense / "step-00000002" / "__3_1.distcp")
    status, out, _ = command("checkpoints", dense, "--json")
    assert (status, json.loads(out)["resume_from"]) == (1, None)
    assert str(shard) in out


def thorough(folder):
    from megatron.core.dist_checkpointing.strategies import filesystem_async

    gc.freeze()
    first, others = {"tp": 2, "pp": 2}, [{"pp": 2}]
    across(folder / "virtual", first, [{"pp": 2, "virtual_stages": 2}, {"pp": 4}], layers=4)
    across(folder / "plain", first, others, distributed_optimizer=False)
    across(folder / "half", first, others, 5e-3, distributed_optimizer=False, dtype=torch.bfloat16)
    across(folder / "moe", {"ep": 1}, [{"ep": 4}], experts=4, distributed_optimizer=False)
    across(folder / "wide", {"ep": 4}, [{"ep": 2}], experts=4)
    across(folder / "mixed", first, others, 5e-3, dtype=torch.bfloat16)

    # A rollback in the same process, to a checkpoint that was written while training went on.
    run = Run(first, 0, dtype=torch.bfloat16, hidden_dropout=0.1)
    with multiprocessing.get_context("fork").Manager() as manager:
        filesystem_async._results_queue = manager.Queue()  # the shims' own cannot cross a fork
        run.train(range(2))
        run.save(checkpoints := Checkpoints(folder / "later"), asynchronous=True)
        losses = run.train(range(2, 5))
        assert run.resume(checkpoints).step == 2
    assert run.train(range(2, 5)) == losses


@pytest.mark.slow
def test_other_optimizers_and_an_asynchronous_save(tmp_path):
    on_ranks(4, thorough, tmp_path)
