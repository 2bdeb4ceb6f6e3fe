"""How `corechecker run` hears of the checkers and the resumes of its job, whoever makes them."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:  # a process of the job that does not train loads this, and no more
    from corechecker.options import Options
    from corechecker.runtime.verdict import Listener


class Supervisor(Protocol):
    def opening(self, options: "Options") -> "Options": ...
    def opened(self, first_step: int | None) -> "Listener": ...
    def misfit(self, global_batch: int, model_parallel: int) -> None: ...
    def resumed(self, step: int, path: str | None, global_batch: int, replicas: int) -> None: ...


current: Callable[[], Supervisor | None] = lambda: None  # noqa: E731
"""The launcher sets this in each process of its job."""
