"""Tells of each call of what torch.compile made, before any of it runs."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

listeners: list[Callable[[], Callable[[], None]]] = []
"""Each gives a function, which is called once the compiled code has returned."""


def watch_calls(eval_frame: ModuleType) -> None:
    """No public hook sees both compiled modules and compiled functions."""
    context = eval_frame._TorchDynamoContext
    make = context.__init__

    @functools.wraps(make)
    def made(self: Any, /, *args: Any, **kwargs: Any) -> None:
        make(self, *args, **kwargs)
        self.enter_exit_hooks.append(_entering)

    context.__init__ = made


def _entering() -> Callable[[], None]:
    return listeners[-1]() if listeners else lambda: None
