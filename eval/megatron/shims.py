"""Lets Megatron-Core, which takes CUDA for granted, run on the CPU over gloo.

The shims last as long as the process, so install them only in one that exists to run Megatron.
They change where tensors live and never what is computed.
"""

import functools
import queue
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

FACTORIES = ("arange", "empty", "empty_like", "full", "ones", "tensor", "zeros")


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, **kwargs: Any) -> torch.Tensor:
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        return factory(*args, **kwargs)

    return make


def _typed_as_cuda(type_of: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron's optimizers tell dtypes apart by names such as ``torch.cuda.FloatTensor``."""

    def type_(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = type_of(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    return type_


def _shared(create_group: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron makes some twenty groups of a few sets of ranks, and each has a polling thread."""
    made: dict[tuple[object, ...], Any] = {}

    def create(ranks: list[int], **options: Any) -> Any:
        if options.get("backend") is not None:  # these few it destroys again
            return create_group(ranks, **options)
        if (key := (dist.group.WORLD, *ranks)) not in made:
            made[key] = create_group(ranks, **options)
        return made[key]

    return create


@functools.cache
def install() -> None:
    from megatron.core import parallel_state
    from megatron.core.dist_checkpointing.strategies import filesystem_async
    from megatron.core.tensor_parallel import random

    replacements: dict[Any, dict[str, Any]] = {
        torch: {name: _on_cpu(getattr(torch, name)) for name in FACTORIES},
        torch.Tensor: {
            "cuda": lambda tensor, *args, **kwargs: tensor,
            "type": _typed_as_cuda(torch.Tensor.type),
        },
        torch.cuda: {
            "current_device": lambda: "cpu",
            "synchronize": lambda device=None: None,
            # Dropout draws from the CPU's generator, so that is the one Megatron has to track.
            "get_rng_state": lambda device=None: torch.get_rng_state(),
            "set_rng_state": lambda state, device=None: torch.set_rng_state(state),
            "manual_seed": torch.default_generator.manual_seed,
        },
        parallel_state: {"create_group": _shared(parallel_state.create_group)},
        random: {
            "_get_cuda_rng_state": lambda *args, **kwargs: torch.get_rng_state(),
            "_set_cuda_rng_state": lambda state, *args, **kwargs: torch.set_rng_state(state),
        },
        # Else each rank spawns a process that imports torch anew. Only async saves need that.
        filesystem_async: {"_results_queue": queue.Queue()},
    }
    for owner, attributes in replacements.items():
        for name, value in attributes.items():
            setattr(owner, name, value)
    # Megatron compiles its small fusions, which takes far longer here than running them.
    torch.compiler.set_stance("force_eager")
