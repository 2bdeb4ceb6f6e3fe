"""Gives a Lightning Trainer our callback."""

from collections.abc import Callable
from typing import Any

from corechecker.checker import open_checker
from corechecker.integrations.lightning import CoreCheckerCallback
from corechecker.supervisor import loop, settings, worker


def fit(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps what ``fit`` runs in each rank's process, however the strategy starts those."""
    ours = CoreCheckerCallback(
        check_evaluation=settings.given().check_evaluation, **worker.keywords()
    )

    def make_way() -> None:
        if ours in trainer.callbacks:
            trainer.callbacks.remove(ours)
        if ours.checker is not None:
            ours.checker.close()

    with loop.standing_aside(make_way):
        if not (open_checker() or any(isinstance(c, type(ours)) for c in trainer.callbacks)):
            trainer.callbacks.append(ours)
        try:
            return original(trainer, *args, **kwargs)
        finally:
            make_way()
