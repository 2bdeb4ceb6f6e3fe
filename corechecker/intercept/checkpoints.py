"""Watches gradient checkpointing: the forward run of each call, and its recomputations."""

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from corechecker.intercept import torch_private

Watcher = Callable[[Sequence[Any]], AbstractContextManager[Callable[[Any], None]]]
"""Is entered with the arguments of each run of one checkpointed call, the forward run first. It
gives a function to which a run that finishes may pass its result."""

REENTRANT = {
    "torch.utils.checkpoint": "CheckpointFunction",
    "megatron.core.tensor_parallel.random": "CheckpointFunction",
    "transformer_engine.pytorch.distributed": "_CheckpointFunction",
}
"""Autograd functions whose ``forward`` takes the function to run, and keeps it for ``backward``."""


class CheckpointPatches:
    def __init__(self, watch: Callable[[], Watcher]) -> None:
        self._watch = watch
        self._originals: dict[tuple[Any, str], Any] = {}

    def install(self) -> None:
        for module, name in REENTRANT.items():
            if (function := getattr(sys.modules.get(module), name, None)) is not None:
                self._patch(function, "forward", self._reentrant)
        self._patch(*torch_private.NON_REENTRANT_CHECKPOINT, self._non_reentrant)

    def remove(self) -> None:
        while self._originals:
            (owner, name), original = self._originals.popitem()
            setattr(owner, name, original)

    def _patch(self, owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
        if (owner, name) not in self._originals:
            self._originals[owner, name] = inspect.getattr_static(owner, name)
            setattr(owner, name, wrap(getattr(owner, name)))

    def _reentrant(self, forward: Callable[..., Any]) -> Any:
        @functools.wraps(forward)
        def watched(ctx: Any, function: Callable[..., Any], *args: Any) -> Any:
            if any(ctx.needs_input_grad) and not torch.compiler.is_compiling():
                function = _watched(function, self._watch())
            return forward(ctx, function, *args)

        return staticmethod(watched)

    def _non_reentrant(self, generator: Callable[..., Iterator[None]]) -> Any:
        """torch runs the function itself while this generator waits, and ``function`` later."""
        kinds = [parameter.kind for parameter in inspect.signature(generator).parameters.values()]
        options = kinds.index(inspect.Parameter.VAR_POSITIONAL) - 1
        original = contextlib.contextmanager(generator)

        @functools.wraps(generator)
        def watched(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Iterator[None]:
            if not torch.is_grad_enabled() or torch.compiler.is_compiling():
                yield from generator(function, *args, **kwargs)
                return
            watcher = self._watch()
            with original(_watched(function, watcher), *args, **kwargs), watcher(args[options:]):
                yield

        return watched


def _watched(function: Callable[..., Any], watcher: Watcher) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        with watcher(args) as finished:
            result = function(*args, **kwargs)
            finished(result)
            return result

    return run
