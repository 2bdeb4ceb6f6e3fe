"""Observes gradient checkpointing: the forward run of each call, and its recomputations."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch

from corechecker.intercept.hooks import Function, Observer, Router


def reentrant(router: Router, forward: Function) -> Any:
    """Of an autograd function that takes the function to run, and keeps it for ``backward``."""

    @functools.wraps(forward)
    def observed(ctx: Any, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling() and router.active and any(ctx.needs_input_grad):
            function = _observed(function, router.observe())
        return forward(ctx, function, *args, **kwargs)

    return staticmethod(observed)


def non_reentrant(router: Router, generator: Callable[..., Iterator[None]]) -> Any:
    """torch runs the function itself while this generator waits, and ``function`` later."""
    bind, original = inspect.signature(generator).bind, contextlib.contextmanager(generator)

    @functools.wraps(generator)
    def observed(function: Function, /, *args: Any, **kwargs: Any) -> Iterator[None]:
        if not _will_recompute(router):
            yield from generator(function, *args, **kwargs)
            return
        # The function's own are ``*args`` of the generator, or from torch 2.14 ``args``.
        observer, own = router.observe(), bind(function, *args, **kwargs).arguments.get("args", ())
        with original(_observed(function, observer), *args, **kwargs), observer(own, None):
            yield

    return observed


def te_non_reentrant(router: Router, hooks: Callable[..., AbstractContextManager[Any]]) -> Any:
    """Transformer Engine runs the function inside ``hooks``, and ``recompute_fn`` later."""

    @contextlib.contextmanager
    def observed(frame: Any, args: Sequence[Any], kwargs: Any) -> Iterator[None]:
        with hooks(frame, args, kwargs), contextlib.ExitStack() as stack:
            if _will_recompute(router):
                observer = router.observe()
                frame.recompute_fn = _observed(frame.recompute_fn, observer)
                stack.enter_context(observer(args, None))
            yield

    return observed


def without_output(router: Router, checkpoint: Function) -> Any:
    """Megatron's checkpoint that frees its output, and runs the function again to refill it."""

    @functools.wraps(checkpoint)
    def observed(owner: Any, /, run_function: Function, *args: Any, **kwargs: Any) -> Any:
        if _will_recompute(router):
            run_function = _observed(run_function, router.observe())
        return checkpoint(owner, run_function, *args, **kwargs)

    return observed


def _will_recompute(router: Router) -> bool:
    return not torch.compiler.is_compiling() and torch.is_grad_enabled() and router.active


def _observed(function: Function, observer: Observer) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        with observer(args, functools.partial(function, **kwargs)) as finished:
            result = function(*args, **kwargs)
            finished(result)
            return result

    return run
