"""Checks a Trainer's evaluations and predictions, batch by batch."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from corechecker.checker import Checker, evaluating, history, open_checker
from corechecker.intercept.patches import Patches
from corechecker.options import Options

trained_under: weakref.WeakKeyDictionary[Any, Checker] = weakref.WeakKeyDictionary()
"""The checker of each Trainer's latest ``train``."""


def checked_batch(
    trainer: Any, checker: Checker, predict: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """The Trainer gathers each batch's results, so all its ranks have the same number of them."""
    with evaluating(checker, together=trainer.args.world_size > 1):
        return predict(*args, **kwargs)


@contextlib.contextmanager
def outside_training(trainer: Any, options: Options) -> Iterator[Checker]:
    """Gives the open checker, or else opens one for every batch: the result may be published."""
    with contextlib.ExitStack() as stack:
        if (checker := open_checker()) is None:
            always = dataclasses.replace(options, every=1, budget=None)
            checker = Checker(trainer.model, always, first_step=trainer.state.global_step)
            stack.enter_context(checker)
            if trainer in trained_under:
                history(checker).last_clean_step = history(trained_under[trainer]).last_clean_step
        wrapper = functools.partial(checked_batch, trainer, checker)
        stack.enter_context(Patches()).around(trainer, "prediction_step", wrapper)
        yield checker
