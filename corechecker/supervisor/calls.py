"""Tells one listener of each call of a module, or of what torch.compile made, before it runs.

That takes a global forward hook, which compiled code and exports must not meet.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from corechecker import torch_private

listener: Callable[[nn.Module | None], None] | None = None
"""It gets None for compiled code, which does not show its modules."""

_is_hooked = False
_hiding: set[object] = set()  # a token for each call, on any thread, that must not meet the hook


def listen(function: Callable[[nn.Module | None], None] | None) -> None:
    global listener
    listener = function
    _hook(True)


@contextlib.contextmanager
def unheard() -> Iterator[None]:
    _hiding.add(token := object())
    _hook(False)
    try:
        yield
    finally:
        _hiding.discard(token)
        if not _hiding:
            _hook(True)


def make_context(make: Callable[..., None], context: Any, /, *args: Any, **kwargs: Any) -> None:
    """Dynamo's. No public hook sees both compiled modules and compiled functions."""
    make(context, *args, **kwargs)
    context.enter_exit_hooks.append(_before_compiled)


def _hook(on: bool) -> None:
    global _is_hooked
    _is_hooked = on and listener is not None
    torch_private.set_global_pre_hook(_before_forward if _is_hooked else None)


def _before_forward(module: nn.Module, args: object) -> None:
    if not torch.compiler.is_compiling() and (hear := listener):
        hear(module)


def _before_compiled() -> Callable[[], object]:
    """Gives what to call once that has returned."""
    if _is_hooked and (hear := listener):
        hear(None)
    (hidden := unheard()).__enter__()
    return functools.partial(hidden.__exit__, None, None, None)
