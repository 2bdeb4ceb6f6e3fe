"""Opens a checker on a Megatron model."""

import functools
from collections.abc import Sequence
from typing import Any, Unpack

from torch import nn

from corechecker.checker import Checker, add_replicas
from corechecker.errors import CheckError
from corechecker.integrations.megatron.replicas import replicas_of
from corechecker.integrations.megatron.rerun_machine import RerunMachineFollower
from corechecker.integrations.megatron.stage import Stage
from corechecker.options import Keywords, Options


def protect(
    model: nn.Module | Sequence[nn.Module], *, optimizer: Any = None, **options: Unpack[Keywords]
) -> Checker:
    """``corechecker.protect`` for Megatron, with the same options. Call it on every rank.

    Args:
        model: This rank's model, or its list of chunks, as the pipeline schedule gets it. The
            replica check needs it inside Megatron's ``DistributedDataParallel``.

    Keyword Args:
        optimizer (None): Megatron's optimizer, for the replica check to compare its state too.
    """
    return open_on(model, optimizer, Options.of(options))


def open_on(model: Any, optimizer: Any, options: Options, first_step: int | None = None) -> Checker:
    chunks = list(model) if isinstance(model, list | tuple) else [model]
    if not chunks or not all(isinstance(chunk, nn.Module) for chunk in chunks):
        found = ", ".join(type(chunk).__name__ for chunk in chunks) or "an empty list"
        raise TypeError(f"protect() takes a Megatron model or a list of its chunks, not {found}.")
    if optimizer is not None and not hasattr(optimizer, "reload_model_params"):
        raise TypeError(
            f"optimizer must be what get_megatron_optimizer returns, not a "
            f"{type(optimizer).__name__}. Leave it out if you train with another."
        )
    for chunk in chunks:
        # The layers outside the graphs would be checked, and the step would pass for clean.
        if (graphs := getattr(getattr(chunk, "config", None), "cuda_graph_impl", "none")) != "none":
            raise CheckError(
                f"The model runs in CUDA graphs (cuda_graph_impl={graphs!r}), and nothing in a "
                "graph can be checked. Train with --cuda-graph-impl none."
            )
    stage = Stage(chunks)
    checker = Checker(stage, options, first_step=first_step)
    add_replicas(checker, functools.partial(replicas_of, stage, optimizer))
    if options.rerun:
        RerunMachineFollower(checker)
    return checker
