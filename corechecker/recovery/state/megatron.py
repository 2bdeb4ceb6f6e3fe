"""Saves and loads a Megatron model and its optimizer as a Megatron distributed checkpoint."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import (
    LocalNonpersistentObject,
    ShardedBase,
    ShardedTensor,
    apply_factories,
)
from megatron.core.dist_checkpointing.strategies.async_utils import AsyncCallsQueue
from megatron.core.optimizer import ChainedOptimizer, DistributedOptimizer
from megatron.core.optimizer.optimizer import param_group_identifier_keys
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.utils import unwrap_model
from torch import nn
from torch.distributed.checkpoint.api import CheckpointException

from corechecker.record import markers
from corechecker.record.manifest import Digests, Framework
from corechecker.recovery import digests
from corechecker.recovery.collective import World
from corechecker.recovery.errors import ResumeError, SaveError
from corechecker.recovery.inspection import external
from corechecker.recovery.inspection.external import values_of
from corechecker.recovery.state.extra import RANDOM, Accessors, Stateful
from corechecker.recovery.state.pytorch import TensorSpec, check_fit, failing_as

# Any other format ties the optimizer's state to the topology that saved it.
_FORMAT = {
    "distrib_optim_sharding_type": "fully_reshardable",
    "chained_optim_avoid_prefix": True,
    "singleton_local_shards": False,
}
_RESERVE = 1 << 22


class MegatronState:
    kind: Framework = "megatron"
    writes_in_thread = False

    def __init__(self, chunks: Sequence[nn.Module], optimizer: Any) -> None:
        self._wrapped, self._chunks, self._optimizer = chunks, unwrap_model(list(chunks)), optimizer
        self._parts = [part for part in _chained(optimizer) if not part.is_stub_optimizer]

    def topology(self, world_size: int) -> dict[str, int]:
        config = self._chunks[0].config
        return {
            "world_size": world_size,
            "data_parallel": parallel_state.get_data_parallel_world_size(),
            **external.numbers(vars(config), external.MEGATRON_SIZES),
            "sequence_parallel": int(config.sequence_parallel),
        }

    def dimensions(self) -> dict[str, int]:
        return external.dimensions(vars(self._chunks[0].config))

    def stateful(self, given: dict[str, Stateful]) -> dict[str, Stateful]:
        tracker = get_cuda_rng_tracker()
        # Which ranks must draw alike depends on the topology, so only the same one finds this name.
        name = f"{RANDOM}megatron {self.topology(World().size)}"
        return {
            name: Accessors(tracker.get_states, tracker.set_states),
            **{
                name: Accessors(each.state_dict, functools.partial(_load_schedule, each))
                if isinstance(each, OptimizerParamScheduler)
                else each
                for name, each in given.items()
            },
        }

    def begin_save(
        self, folder: Path, world: World, *, asynchronous: bool
    ) -> Callable[[World], Digests]:
        for chunk in self._wrapped:
            if getattr(getattr(chunk, "ddp_config", None), "overlap_param_gather", False):
                chunk.start_param_sync(force_sync=True)  # type: ignore[operator]
        self._fill_state()
        state = self._weights()
        state["optimizer"] = self._optimizer.sharded_state_dict(state, metadata=dict(_FORMAT))
        state["optimizer_classes"] = self._classes()
        # Where a write of rank 0's own fails, Megatron leaves the others waiting. So the room for
        # those files is taken first, when a full disk can still be told to all.
        reserve = folder / f"{markers.PREFIX}reserve"
        world.on_rank0(
            lambda: [digests.write(p, bytes(_RESERVE)) for p in (folder / "common.pt", reserve)]
        )
        with failing_as(SaveError):
            request = dist_checkpointing.save(
                state, str(folder), async_sharded_save=True, content_metadata=dict(_FORMAT)
            )
        if world.rank == 0:
            request.finalize_fns.insert(0, reserve.unlink)
        write = request.execute_sync
        if asynchronous:
            queue = AsyncCallsQueue()
            queue.schedule_async_request(request)
            write = functools.partial(queue.maybe_finalize_async_calls, blocking=True)

        def finish(world: World) -> Digests:
            with world.together():
                try:
                    write()
                except CheckpointException as error:
                    # Only rank 0 is told who failed, and it is rank 0's words that all ranks raise.
                    rank, (cause, _) = min(error.failures.items(), default=("*", (error, None)))
                    shards = f"{folder}/__{rank}_*.distcp"
                    why = f"{shards} could not be written: {cause}. Is the disk full?"
                    raise SaveError(why) from error
            return digests.digest_folder(folder, world, but=markers.PREFIX)

        return finish

    def begin_load(self, folder: Path, world: World) -> Callable[[], None]:
        """Refuses what does not fit. Only the function that it returns changes anything."""
        common = world.on_rank0(lambda: dist_checkpointing.load_common_state_dict(str(folder)))
        with world.together():
            if (theirs := common["optimizer_classes"]) != (ours := self._classes()):
                raise ResumeError(f"{folder} was saved with the optimizer {theirs}, not {ours}.")
            for part in self._parts:
                for group in part.param_groups:
                    _saved_group(group, common["optimizer"], folder)
            saved: dict[str, TensorSpec] = {
                key: (tuple(each.global_shape), each.dtype)
                for key, each in dist_checkpointing.load_tensors_metadata(str(folder)).items()
                if not key.startswith("optimizer.")
            }
            apply_factories(weights := self._weights())
            wanted = {
                # The vocabulary is padded to a multiple of TP.
                each.key: saved.get(each.key)
                if each.allow_shape_mismatch
                else (tuple(each.global_shape), each.dtype)
                for each in nested_values(weights)
                if isinstance(each, ShardedTensor)
            }
        check_fit(folder, world, wanted=wanted, saved=saved)
        return functools.partial(self._load, folder, common["optimizer"], world)

    def _load(self, folder: Path, saved: Any, world: World) -> None:
        """Each optimizer of the chain is loaded by itself, as EP decides how many there are."""
        self._fill_state()
        weights = self._weights()
        templates = [
            part.sharded_state_dict(weights, is_loading=True, metadata=dict(_FORMAT))
            for part in self._parts
        ]
        with failing_as(ResumeError):
            loaded = dist_checkpointing.load(
                weights | {"parts": dict(enumerate(dict_list_map_outplace(_kept, templates)))},
                str(folder),
            )
        with world.together():
            for chunk, name in zip(self._chunks, weights, strict=True):
                chunk.load_state_dict(loaded[name])
            for index, part in enumerate(self._parts):
                _load_optimizer(part, loaded["parts"][index], saved, folder)

    def _weights(self) -> dict[str, Any]:
        return {
            f"model{stage if len(self._chunks) > 1 else ''}": chunk.sharded_state_dict(
                metadata=dict(_FORMAT)
            )
            for stage, chunk in enumerate(self._chunks)
        }

    def _classes(self) -> list[str]:
        return sorted({type(part).__name__ for part in _chained(self._optimizer)})

    def _fill_state(self) -> None:
        """Megatron cannot describe torch's Adam before its first step. Zeros change nothing."""
        for part in self._parts:
            if part.init_state_fn is not None:
                part.init_state_fn(part.optimizer, part.config)
            if isinstance(part.optimizer, torch.optim.Adam):
                for state in part.optimizer.state.values():
                    state.setdefault("step", torch.zeros(()))


def _chained(optimizer: Any) -> list[Any]:
    if type(optimizer) is ChainedOptimizer:
        return [part for each in optimizer.chained_optimizers for part in _chained(each)]
    sharding = getattr(optimizer, "ddp_config", None)
    if isinstance(optimizer, ChainedOptimizer) or getattr(sharding, "use_megatron_fsdp", False):
        raise TypeError(
            f"This {type(optimizer).__name__} has no fully_reshardable format, so its checkpoint "
            "could not be resumed on other GPUs. Use Megatron's DDP, with the plain or the "
            "distributed optimizer."
        )
    return [optimizer]


def _kept(value: Any) -> Any:
    """Megatron's load would replace this by what rank 0 had in the same place."""
    sharded = isinstance(value, ShardedBase | LocalNonpersistentObject)
    return value if sharded else LocalNonpersistentObject(value)


def _load_optimizer(part: Any, state: dict[str, Any], saved: Any, folder: Path) -> None:
    inner = state.get("optimizer", state)
    steps = [group["step"] for group in _groups(saved) if group.get("step") is not None]
    inner["param_groups"] = [
        _saved_group(group, saved, folder)
        | {key: group[key] for key in ("params", "is_expert_parallel") if key in group}
        | ({"step": max(steps)} if steps else {})
        for group in inner["param_groups"]
    ]
    if "grad_scaler" in state:
        state["grad_scaler"] = next(values_of(saved, "grad_scaler"))
    plain_adam = isinstance(part.optimizer, torch.optim.Adam)
    if not isinstance(part, DistributedOptimizer):
        if plain_adam:
            inner["state"]["common_step"] = next(values_of(saved, "common_step"), torch.zeros(()))
        part.load_state_dict(state)
    elif not plain_adam:
        part.load_state_dict(state)
    else:
        # With torch's Adam, Megatron gives all parameters one step tensor, which each would then
        # count up, and looks for a step among the saved tensors, where there is none.
        tensors = state.pop("param_state")
        part.load_state_dict(state)
        counts = [(own, own.pop("step")) for own in part.optimizer.state.values()]
        part.load_parameter_state_from_fully_reshardable(tensors)
        for own, count in counts:
            own["step"] = count.clone()


def _saved_group(group: dict[str, Any], saved: Any, folder: Path) -> dict[str, Any]:
    """Experts have groups of their own only when EP is above 1."""
    keys = [key for key in param_group_identifier_keys if key != "is_expert_parallel"]
    wanted = {key: group.get(key) for key in keys}
    alike = [other for other in _groups(saved) if {key: other.get(key) for key in keys} == wanted]
    if not alike:
        raise ResumeError(f"{folder} does not fit: its optimizer has no group with {wanted}.")
    return max(alike, key=lambda o: o.get("is_expert_parallel") == group.get("is_expert_parallel"))


def _groups(saved: Any) -> list[dict[str, Any]]:
    """Of all the optimizers of a chain."""
    return [group for groups in values_of(saved, "param_groups") for group in groups]


def _load_schedule(scheduler: Any, state: Any) -> None:
    scheduler.num_steps = 0  # loading adds the saved count to the present one
    scheduler.load_state_dict(state)
