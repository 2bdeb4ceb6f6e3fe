"""Saves and loads a model and its optimizer through torch.distributed.checkpoint.

The optimizer's state is read and rebuilt here, since torch's helpers take a step with a fresh
optimizer, and drop its state in silence if a gradient is set.
"""

import contextlib
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader, FileSystemWriter
from torch.distributed.checkpoint.metadata import TensorStorageMetadata
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    set_model_state_dict,
)
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from corechecker.record.manifest import Digests, Framework
from corechecker.recovery import digests
from corechecker.recovery.collective import World
from corechecker.recovery.errors import ResumeError, SaveError
from corechecker.recovery.inspection import external
from corechecker.recovery.state.extra import pack, unpack

_MODEL, _STATE, _SETTINGS = "model.", "optimizer.state.", "optimizer.settings."
_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module")
_NOT_DATA = ("tp", "mp", "cp", "sp", "pp", "tensor", "model", "context", "pipe")
_NOT_DISTRIBUTED = "torch.distributed is (disabled|unavailable)"


class TorchState:
    """All ranks call each method, as they do those of ``MegatronState``."""

    kind: Framework = "torch"
    writes_in_thread = True

    def __init__(self, modules: Sequence[nn.Module], optimizers: Sequence[Any]) -> None:
        for optimizer in optimizers:
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise TypeError(f"The optimizer must be torch's, not {type(optimizer).__name__}.")
        parts = [part for module in modules for part in module.modules()]
        if any(isinstance(part, FullyShardedDataParallel) for part in parts) or any(
            hasattr(optimizer, "consolidate_state_dict") for optimizer in optimizers
        ):
            raise TypeError(
                "FullyShardedDataParallel and ZeroRedundancyOptimizer hide how their state is "
                "sharded. Use fully_shard, or save with other code and call Checkpoints.adopt()."
            )
        # Not in a catch_warnings block, which is not safe while another thread saves.
        warnings.filterwarnings("ignore", _NOT_DISTRIBUTED, UserWarning)
        self._modules, self._optimizers, self._parts = modules, optimizers, parts
        # First, because it makes FSDP put back the parameters that a forward pass left gathered.
        self._weights = [get_model_state_dict(module) for module in modules]
        self._names = {p: name for module in modules for name, p in _parameters(module)}
        if twice := [name for name, n in Counter(self._names.values()).items() if n > 1]:
            raise ValueError(
                f"Two of the modules have a parameter named {twice[0]}, so one would be lost. Give "
                "each pipeline stage the whole model's names, or use an nn.ModuleDict."
            )
        if any(p not in self._names for optimizer in optimizers for p in _owned(optimizer)):
            raise ValueError(
                "The optimizer has a parameter that is not the model's. Make the optimizer after "
                "sharding the model, and put anything else that is trained in the model too."
            )
        if any(parameter.is_meta for parameter in self._names):
            raise ValueError("The model is on the meta device. Call model.to_empty() first.")

    def topology(self, world_size: int) -> dict[str, int]:
        return {"world_size": world_size, "data_parallel": self._data_parallel(world_size)}

    def dimensions(self) -> dict[str, int]:
        configs = (vars(part).get("config") for part in self._parts)
        found = (external.dimensions(getattr(config, "__dict__", {})) for config in configs)
        return next(filter(None, found), {})

    def begin_save(
        self, folder: Path, world: World, *, asynchronous: bool
    ) -> Callable[[World], Digests]:
        writer, system = FileSystemWriter(folder), digests.DigestingFileSystem()
        writer.fs = system
        with world.together():
            state = writer.stage(self._state()) if asynchronous else self._state()

        def finish(world: World) -> Digests:
            with failing_as(SaveError):
                state_dict_saver.save(state, storage_writer=writer, process_group=world.group)
            return world.combine(lambda: system.digests, digests.merged)

        return finish

    def begin_load(self, folder: Path, world: World) -> Callable[[], None]:
        """Refuses what does not fit. Only the function that it returns changes anything."""
        with world.together():
            saved = FileSystemReader(folder).read_metadata().state_dict_metadata
        weights = self._flat_weights()
        names = [self._names[p] for optimizer in self._optimizers for p in _owned(optimizer)]
        packed: dict[str, Any] = {_SETTINGS + name: b"" for name in names}
        check_fit(
            folder,
            world,
            wanted={key: _spec(value) for key, value in (weights | packed).items()},
            saved={
                key: (tuple(each.size), each.properties.dtype)
                if isinstance(each, TensorStorageMetadata)
                else None
                for key, each in saved.items()
                if not key.startswith(_STATE)
            },
        )
        _load(packed, folder, world)
        settings = {name: unpack(packed[_SETTINGS + name]) for name in names}
        with world.together():
            groups = [self._groups(each, settings, folder) for each in self._optimizers]

        def load() -> None:
            with world.together():
                tensors = weights | dict(self._room(settings, saved))
            _load(tensors, folder, world)
            with world.together():
                self._install(tensors, settings, groups)

        return load

    def _flat_weights(self) -> dict[str, Any]:
        """What is not a tensor, such as a module's extra state, is kept in one piece."""
        return {
            _MODEL + name: value if _is_weight(name, value) else pack(value)
            for weights in self._weights
            for name, value in weights.items()
        }

    def _state(self) -> dict[str, Any]:
        """Everything goes by a parameter's name, so that pipeline stages may be cut anew."""
        state = self._flat_weights()
        for optimizer in self._optimizers:
            whole = optimizer.state_dict()
            common = _common_state(whole, _owned(optimizer))
            for group, packed in zip(optimizer.param_groups, whole["param_groups"], strict=True):
                options = {k: v for k, v in packed.items() if k not in ("params", "param_names")}
                for parameter, index in zip(group["params"], packed["params"], strict=True):
                    name, own = self._names[parameter], whole["state"].get(index, {})
                    tensors = {k: v for k, v in own.items() if isinstance(v, torch.Tensor)}
                    others = {k: v for k, v in own.items() if k not in tensors}
                    if isinstance(parameter, DTensor) and not _reshardable(own, parameter):
                        raise TypeError(
                            f"The optimizer's state for {name} is not sharded like the parameter, "
                            "so it could not be put together again. Save with the optimizer's own "
                            "code, and call Checkpoints.adopt()."
                        )
                    state |= {f"{_STATE}{name}.{key}": value for key, value in tensors.items()}
                    state[_SETTINGS + name] = pack(
                        {
                            "optimizer": _class_name(optimizer),
                            "group": options,
                            "tensors": list(tensors),
                            "others": others,
                            "common": common,
                        }
                    )
                    common = {}  # it goes with the optimizer's first parameter
        return state

    def _groups(
        self, optimizer: Any, settings: Mapping[str, Any], folder: Path
    ) -> list[dict[str, Any]]:
        """The optimizer's groups with their saved options, as ``load_state_dict`` takes them."""
        groups: list[dict[str, Any]] = optimizer.state_dict()["param_groups"]
        for group, packed in zip(optimizer.param_groups, groups, strict=True):
            names = [self._names[parameter] for parameter in group["params"]]
            for name in names:
                if (theirs := settings[name]["optimizer"]) != (ours := _class_name(optimizer)):
                    raise ResumeError(f"{folder} was saved with {theirs} for {name}, not {ours}.")
                if repr(settings[name]["group"]) != repr(settings[names[0]]["group"]):
                    raise ResumeError(
                        f"{names[0]} and {name} are in one parameter group, but have different "
                        f"options in {folder}. Group the parameters as the saving run did."
                    )
            for key, value in settings[names[0]]["group"].items() if names else ():
                both = isinstance(value, torch.Tensor) and isinstance(group.get(key), torch.Tensor)
                packed[key] = value.to(group[key].device) if both else value
        return groups

    def _room(
        self, settings: Mapping[str, Any], saved: Mapping[str, Any]
    ) -> Iterator[tuple[str, torch.Tensor]]:
        """Tensors to load the optimizer's state into: its own where it has them, to save memory."""
        for optimizer in self._optimizers:
            for parameter in _owned(optimizer):
                name = self._names[parameter]
                for key in settings[name]["tensors"]:
                    stored = saved[full := f"{_STATE}{name}.{key}"]
                    size, dtype = stored.size, stored.properties.dtype
                    present = optimizer.state.get(parameter, {}).get(key)
                    if _spec(present) == (tuple(size), dtype):
                        yield full, present
                    elif size == parameter.shape and key != "step":
                        yield full, torch.empty_like(parameter, dtype=dtype)
                    else:
                        yield full, torch.empty(size, dtype=dtype)

    def _install(
        self, tensors: Mapping[str, Any], settings: Mapping[str, Any], groups: list[Any]
    ) -> None:
        for module, weights in zip(self._modules, self._weights, strict=True):
            loaded = {
                name: value if _is_weight(name, value) else unpack(tensors[_MODEL + name])
                for name, value in weights.items()
            }
            set_model_state_dict(module, loaded, options=StateDictOptions(strict=False))
            module.zero_grad()  # after a rollback they are those of the faulty step
        for optimizer, own_groups in zip(self._optimizers, groups, strict=True):
            state, whole = {}, optimizer.state_dict()
            indices = [index for group in own_groups for index in group["params"]]
            for parameter, index in zip(_owned(optimizer), indices, strict=True):
                name = self._names[parameter]
                own = {key: tensors[f"{_STATE}{name}.{key}"] for key in settings[name]["tensors"]}
                own |= settings[name]["others"]
                if own:
                    state[index] = own
                whole |= (common := settings[name].get("common", {}))
                state |= common.get("state", {})
            with _without_casts(getattr(optimizer, "optimizer", optimizer)):
                optimizer.load_state_dict(whole | {"state": state, "param_groups": own_groups})

    def _data_parallel(self, world_size: int) -> int:
        for part in self._parts:
            if isinstance(part, DistributedDataParallel):
                return int(part.process_group.size())
        meshes = {p.device_mesh for p in self._names if isinstance(p, DTensor)}
        if not meshes:
            return world_size
        if not any(isinstance(part, FSDPModule) for part in self._parts):
            return world_size // max(mesh.size() for mesh in meshes)
        return max(
            math.prod(
                size
                for size, name in zip(m.shape, m.mesh_dim_names or [""] * m.ndim, strict=True)
                if not name.lower().startswith(_NOT_DATA)
            )
            for m in meshes
        )


TensorSpec = tuple[tuple[int, ...], torch.dtype] | None
"""A tensor's whole shape and its dtype. None for anything else."""


def check_fit(
    folder: Path, world: World, *, wanted: Mapping[str, TensorSpec], saved: Mapping[str, TensorSpec]
) -> None:
    """Refuses unless the ranks, between them, want just what was saved."""

    def compare() -> set[str]:
        for key, spec in wanted.items():
            if key not in saved:
                raise ResumeError(f"{folder} does not fit: it holds nothing for {key}.")
            if spec != saved[key]:
                raise ResumeError(
                    f"{folder} does not fit: {key} is {saved[key]} there, and {spec} here."
                )
        return set(saved.keys() - wanted.keys())

    if spare := world.combine(
        compare, lambda parts: digests.listed(list(set.intersection(*parts)))
    ):
        raise ResumeError(f"{folder} does not fit: this run has no place for {spare}.")


@contextlib.contextmanager
def failing_as(kind: type[Exception]) -> Iterator[None]:
    """torch raises one rank's failure on all, but as a BaseException full of tracebacks."""
    try:
        yield
    except CheckpointException as error:
        rank, (cause, _) = min(error.failures.items())
        if not isinstance(cause, Exception):
            raise cause from None
        text = str(cause) if isinstance(cause, OSError) else repr(cause)
        raise kind(text + (f" (on rank {rank})" if rank else "")) from error


def _load(state: dict[str, Any], folder: Path, world: World) -> None:
    with failing_as(ResumeError):
        reader = FileSystemReader(folder)
        state_dict_loader.load(state, storage_reader=reader, process_group=world.group)


def _common_state(whole: Mapping[str, Any], parameters: Sequence[Any]) -> dict[str, Any]:
    """What an optimizer's ``state_dict`` holds that is no one parameter's, such as a counter."""
    indices = {index for group in whole["param_groups"] for index in group["params"]}
    common = {key: value for key, value in whole.items() if key != "param_groups"}
    common["state"] = {key: own for key, own in whole["state"].items() if key not in indices}
    sharded = any(isinstance(parameter, DTensor) for parameter in parameters)
    return {key: value for key, value in common.items() if not sharded or _is_plain(value)}


@contextlib.contextmanager
def _without_casts(optimizer: Any) -> Iterator[None]:
    """torch's ``load_state_dict`` gives all state its parameter's dtype, and garbles strings.

    Hooks undo just that, so a subclass that converts its state afterwards still has the last word.
    """
    given: dict[str, Any] = {}

    def restore(_: object) -> None:
        indices = (index for group in given["param_groups"] for index in group["params"])
        for index, parameter in zip(indices, _owned(optimizer), strict=True):
            if index in given["state"]:
                own = optimizer.state[parameter]
                own.update(_as_saved(given["state"][index], own))

    with contextlib.ExitStack() as hooks:
        with contextlib.suppress(AttributeError):  # a wrapper that skips Optimizer.__init__
            hooks.enter_context(
                optimizer.register_load_state_dict_pre_hook(lambda _, whole: given.update(whole))
            )
            hooks.enter_context(optimizer.register_load_state_dict_post_hook(restore, prepend=True))
        yield


def _as_saved(saved: Any, loaded: Any) -> Any:
    """The saved values, on the devices to which torch has moved them."""
    if isinstance(saved, torch.Tensor) and isinstance(loaded, torch.Tensor):
        return saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict):
        return {k: _as_saved(saved[k], v) if k in saved else v for k, v in loaded.items()}
    if isinstance(saved, list | tuple) and type(saved) is type(loaded):
        return type(saved)(map(_as_saved, saved, loaded))
    return saved if isinstance(saved, str) else loaded


def _spec(value: object) -> TensorSpec:
    return (tuple(value.shape), value.dtype) if isinstance(value, torch.Tensor) else None


def _is_weight(name: str, value: object) -> bool:
    return isinstance(value, torch.Tensor) and not name.endswith("_extra_state")


def _owned(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _class_name(optimizer: Any) -> str:
    return type(getattr(optimizer, "optimizer", optimizer)).__name__  # Accelerate wraps it


def _parameters(module: nn.Module, prefix: str = "") -> list[tuple[str, nn.Parameter]]:
    """Named as if DDP, compilation and activation checkpointing had wrapped nothing."""
    found = [(prefix + name, each) for name, each in module.named_parameters(recurse=False)]
    for name, child in module.named_children():
        wrapped = name in _WRAPPED or isinstance(module, DistributedDataParallel)
        found += _parameters(child, prefix if wrapped else f"{prefix}{name}.")
    return found


def _reshardable(state: Mapping[str, Any], parameter: DTensor) -> bool:
    """Anything else might be this rank's own part, and only one rank's would be saved."""
    return all(
        value.shape == parameter.shape if isinstance(value, DTensor) else _is_plain(value)
        for value in state.values()
    )


def _is_plain(value: object) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return not isinstance(value, DTensor) and not (isinstance(value, torch.Tensor) and value.dim())
