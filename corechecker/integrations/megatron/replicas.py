"""What Megatron's data-parallel ranks must hold alike."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from corechecker.checks.replicas import Replicated
from corechecker.integrations.megatron.stage import Stage


def replicas_of(stage: Stage, optimizer: Any) -> Iterator[Replicated]:
    from megatron.core.distributed import DistributedDataParallel

    names = {id(parameter): name for name, parameter in stage.named_parameters()}
    groups: dict[Any, dict[str, nn.Parameter]] = {}
    for chunk in stage:
        # Megatron's other wrappers shard the parameters.
        for parameter in chunk.parameters() if isinstance(chunk, DistributedDataParallel) else ():
            is_expert = not getattr(parameter, "allreduce", True)
            group: Any = chunk.expt_dp_group if is_expert else chunk.dp_cp_group
            # A quantized parameter is a subclass with no bits of its own.
            if type(parameter) is nn.Parameter and group.size() > 1:
                groups.setdefault(group, {})[names[id(parameter)]] = parameter
    states = {id(key): state for each in _unsharded(optimizer) for key, state in each.state.items()}
    for group, parameters in groups.items():
        yield Replicated(tensors=parameters, group=group)
        tensors: dict[str, torch.Tensor] = {}
        for name, parameter in parameters.items():
            # A half-precision parameter is updated through its fp32 copy.
            main = getattr(parameter, "main_param", parameter)
            state = states.get(id(main), {})
            if state and main is not parameter:
                tensors[f"{name}.main_param"] = main
            tensors |= {f"{name}.{k}": v for k, v in sorted(state.items()) if torch.is_tensor(v)}
        if tensors:
            yield Replicated(tensors=tensors, group=group, kind="optimizer state")


def _unsharded(optimizer: Any) -> Iterator[torch.optim.Optimizer]:
    """Goes by exact types, because subclasses deal the state out among the replicas."""
    from megatron.core.optimizer import optimizer as kinds

    whole = (kinds.Float16OptimizerWithFloat16Params, kinds.FP32Optimizer)
    if type(optimizer) is kinds.ChainedOptimizer:
        for each in optimizer.chained_optimizers:
            yield from _unsharded(each)
    elif type(optimizer) in whole and not optimizer.is_stub_optimizer:
        yield optimizer.optimizer
