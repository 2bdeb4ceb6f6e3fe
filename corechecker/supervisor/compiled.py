"""Tells of each call of what torch.compile made, and of each export, before any of it runs."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

listeners: list[Callable[[bool], Callable[[], None]]] = []
"""Each is told whether it is an export, and gives a function to call once that has returned."""


def watch_calls(eval_frame: ModuleType) -> None:
    """No public hook sees both compiled modules and compiled functions."""
    context = eval_frame._TorchDynamoContext
    make = context.__init__

    @functools.wraps(make)
    def made(self: Any, /, *args: Any, **kwargs: Any) -> None:
        make(self, *args, **kwargs)
        self.enter_exit_hooks.append(_entering)

    context.__init__ = made


def watch_exports(module: ModuleType) -> None:
    """A strict export fails while there is any global hook."""
    export = module.export

    @functools.wraps(export)
    def exported(*args: Any, **kwargs: Any) -> Any:
        leave = _entering(is_export=True)
        try:
            return export(*args, **kwargs)
        finally:
            leave()

    vars(module)["export"] = exported


def _entering(is_export: bool = False) -> Callable[[], None]:
    leaves = [listener(is_export) for listener in listeners]

    def leave() -> None:
        for each in leaves:
            each()

    return leave
