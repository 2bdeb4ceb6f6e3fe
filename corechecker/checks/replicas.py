"""What data-parallel ranks must hold alike. Whatever may rightly differ is left out."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle

from corechecker import torch_private

PARAMETERS = "parameters"

_DATA_PARALLEL = re.compile(r"d?dp|(dp_)?replica(te)?|data(_parallel)?", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Replicated:
    """Tensors that have the same names, order and bits on all ranks of ``group``."""

    tensors: Mapping[str, torch.Tensor]
    group: "dist.ProcessGroup"
    kind: str = PARAMETERS
    may_drift: bool = False
    """The ranks were seen to update on their own, so a difference proves nothing."""


Supply = Callable[[], Iterable[Replicated]]


class ReplicaFinder:
    """Finds the replicas of DDP and of DTensors, and their optimizers. ``supplies`` give more."""

    def __init__(self) -> None:
        self.supplies: list[Supply] = []
        self._wrappers = WeakKeyDictionary[DistributedDataParallel, bool]()  # True if it may drift
        self._optimizers = WeakKeyDictionary[torch.optim.Optimizer, None]()
        self._hook: RemovableHandle | None = None

    def notice(self, modules: Iterable[nn.Module]) -> None:
        for module in modules:
            if isinstance(module, DistributedDataParallel) and module not in self._wrappers:
                self._wrappers[module] = any(
                    type(state).__name__ == "PostLocalSGDState"
                    for state in torch_private.comm_hook_states(module)
                )

    def find(self, model: nn.Module) -> Iterator[Replicated]:
        self.notice(model.modules())
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        owners: list[tuple[nn.Module, dist.ProcessGroup, list[nn.Parameter], bool]] = [
            (wrapper, wrapper.process_group, _synchronised(wrapper), may_drift)
            for wrapper, may_drift in self._wrappers.items()
        ]
        owners += [(model, *pair, False) for pair in _replicated_dtensors(model).items()]
        if owners and self._hook is None:
            self._hook = register_optimizer_step_post_hook(self._stepped)
        for owner, group, parameters, may_drift in owners:
            known = {id(p): name for name, p in owner.named_parameters()} | names
            # An embedding with max_norm rescales, in place, the rows that this rank looked up.
            rescaled = {
                id(module.weight)
                for module in owner.modules()
                if isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.max_norm
            }
            kept = (p for p in parameters if id(p) not in rescaled)
            named = {torch_private.uncompiled_name(known[id(p)]): p for p in kept}
            yield Replicated(tensors=named, group=group, may_drift=may_drift)
            state = {
                f"{name}.{key}": value
                for optimizer in self._optimizers
                for name, parameter in named.items()
                for key, value in sorted(optimizer.state.get(parameter, {}).items())
                if isinstance(value, torch.Tensor)
            }
            yield Replicated(
                tensors=state, group=group, kind="optimizer state", may_drift=may_drift
            )
        for supply in self.supplies:
            yield from supply()

    def close(self) -> None:
        self.supplies = []
        if self._hook is not None:
            self._hook.remove()

    def _stepped(self, optimizer: torch.optim.Optimizer, *arguments: object) -> None:
        if torch.compiler.is_compiling():
            return
        # Other optimizers may shard their state in ways that nothing here can see. If theirs is
        # corrupted, the parameters show it one update later.
        if type(optimizer).__module__.startswith("torch.optim."):
            self._optimizers[optimizer] = None
        for wrapper, may_drift in list(self._wrappers.items()):
            synchronised = wrapper.require_forward_param_sync
            if not (may_drift or synchronised) and _updates(optimizer, wrapper):
                self._wrappers[wrapper] = True


def _updates(optimizer: torch.optim.Optimizer, wrapper: nn.Module) -> bool:
    updated = {id(p) for group in optimizer.param_groups for p in group["params"]}
    return any(id(p) in updated and p.grad is not None for p in wrapper.parameters())


def _synchronised(wrapper: DistributedDataParallel) -> list[nn.Parameter]:
    """No buffers: BatchNorm's follow each rank's own data."""
    named = list(wrapper.module.named_parameters(remove_duplicate=False))
    # DDP spells a parameter of the root module both with and without a leading dot.
    ignored = {id(p) for name, p in named if {name, f".{name}"} & wrapper.parameters_to_ignore}
    return [p for _, p in named if id(p) not in ignored]


def _replicated_dtensors(model: nn.Module) -> "dict[dist.ProcessGroup, list[nn.Parameter]]":
    """Only along a data-parallel dimension, where one reduced gradient updates all copies.

    Tensor-parallel ranks each compute the gradient of their copy, and atomics make those differ.
    """
    if "torch.distributed.tensor" not in sys.modules:
        return {}
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor

    sharded = {id(p) for m in model.modules() if isinstance(m, FSDPModule) for p in m.parameters()}
    groups: dict[dist.ProcessGroup, list[nn.Parameter]] = {}
    for parameter in model.parameters():
        if not isinstance(parameter, DTensor) or parameter.device_mesh.get_coordinate() is None:
            continue
        mesh = parameter.device_mesh
        replicated = [placement.is_replicate() for placement in parameter.placements]
        hybrid = id(parameter) in sharded and replicated[:2] == [True, False]
        for dim, name in enumerate(mesh.mesh_dim_names or [""] * mesh.ndim):
            by_fsdp = hybrid and dim == 0 and name != "tp"
            if replicated[dim] and (by_fsdp or _DATA_PARALLEL.fullmatch(name)):
                groups.setdefault(mesh.get_group(dim), []).append(parameter)
    return groups


def local_parts(tensors: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """This rank's part of each tensor that has bits to read, in the order given."""
    parts = {}
    for name, tensor in tensors.items():
        part = tensor.detach()
        if hasattr(part, "to_local"):
            part = part.to_local()
        dense = part.layout == torch.strided and not (part.is_meta or part.is_quantized)
        if dense and part.numel() and not torch_private.is_wrapper_subclass(part):
            parts[name] = part
    return parts
