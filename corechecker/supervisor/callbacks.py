"""Gives a trainer our callback while it runs, in place of our other ways to find steps."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from corechecker.checker import open_checker
from corechecker.intercept.patches import around
from corechecker.supervisor import inference, loop, settings, worker
from corechecker.supervisor.worker import PROGRESS


@contextlib.contextmanager
def added(owner: Any, kind: type[Any], *meant: type[Exception]) -> Iterator[None]:
    """One of this kind, unless the script has a checker or such a callback of its own.

    Args:
        owner: Has the trainer's ``callbacks``.
        meant: The errors of the callback's that still end the job.
    """
    ours = kind(check_evaluation=settings.given().check_evaluation, **worker.keywords())
    has_failed = False

    def fail() -> None:
        nonlocal has_failed
        has_failed = True  # to take it off now would have the trainer skip the next callback
        ours._run.close()

    def guarded(hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not has_failed:
            with worker.giving_up(fail, *meant):
                hook(*args, **kwargs)

    def take_off() -> None:
        if ours in owner.callbacks:
            owner.callbacks.remove(ours)
        ours._run.close()  # after an exception, no callback may be called

    for name in (name for name in vars(kind) if name.startswith("on_")):
        setattr(ours, name, around(guarded, getattr(ours, name)))
    loop.LOOP.stop()
    inference.WATCH.stop()
    if not (open_checker() or any(isinstance(each, kind) for each in owner.callbacks)):
        owner.callbacks.append(ours)
    before, PROGRESS.in_trainer = PROGRESS.in_trainer, True
    worker.yielding.append(take_off)
    try:
        yield
    finally:
        worker.yielding.remove(take_off)
        PROGRESS.in_trainer = before
        take_off()
        if not before:
            inference.WATCH.resume()
