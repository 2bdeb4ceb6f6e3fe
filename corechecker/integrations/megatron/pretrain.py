"""Protects the training loop of Megatron-LM, which has no callbacks, by wrapping its functions."""

import functools
import importlib
import inspect
import warnings
from collections.abc import Callable
from typing import Any, Unpack

from corechecker.checker import Checker, begin_step, end_step, history
from corechecker.errors import CheckError
from corechecker.integrations.megatron.entry import open_on
from corechecker.intercept.patches import Patches
from corechecker.options import Keywords, Options

_LOOP = "megatron.training.training"
_BY_HAND = "Call corechecker.integrations.megatron.protect in your training loop instead."


class ProtectedPretrain:
    """Checks the training steps of the ``pretrain(...)`` that is called inside this context.

    It takes the options of ``corechecker.protect``. ``checker`` is None until training starts.
    """

    def __init__(self, **options: Unpack[Keywords]) -> None:
        self.checker: Checker | None = None
        self._options = Options.of(options)
        self._patches = Patches()
        self._training = False

    def __enter__(self) -> "ProtectedPretrain":
        try:
            loop = importlib.import_module(_LOOP)
        except ModuleNotFoundError as error:
            raise CheckError(
                f"{_LOOP} cannot be imported ({error}). Install megatron-core 0.17 or later, or "
                f"run from a clone of Megatron-LM. Otherwise: {_BY_HAND}"
            ) from error
        step = getattr(loop, "train_step", None)
        takes = inspect.signature(step).parameters if step and hasattr(loop, "train") else ()
        if "model" not in takes or "optimizer" not in takes:
            raise CheckError(
                f"{loop.__file__} does not have the train() and train_step(model, optimizer, ...) "
                f"of Megatron-LM 0.16 to 0.21. {_BY_HAND}"
            )
        self._patches.around(loop, "train", self._train)
        self._patches.around(loop, "train_step", functools.partial(self._train_step, loop))
        return self

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._patches.remove()
        self._close()
        if self.checker is None and kind is None:
            warnings.warn(
                f"corechecker checked nothing: no step went through {_LOOP}.train_step. If the job "
                f"trained all the same: {_BY_HAND}",
                RuntimeWarning,
                stacklevel=2,
            )

    def _train(self, train: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """An in-process restart calls this again, with another model and other process groups."""
        try:
            return train(*args, **kwargs)
        finally:
            self._close()

    def _train_step(self, loop: Any, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(step).bind(*args, **kwargs).arguments
        optimizer = given["optimizer"]
        if self.checker is None or not self._training:
            # Newer loops pass the iteration, and leave curr_iteration at 0.
            if (first_step := given.get("iteration")) is None:
                first_step = loop.get_args().curr_iteration
            self.checker = open_on(given["model"], optimizer, self._options, first_step)
            self._training = True
        if (iteration := given.get("iteration")) is None:
            iteration = history(self.checker).next_step
        # The step lasts until the update, and so includes the passes that Megatron repeats to
        # validate a result.
        begin_step(checker := self.checker, is_last=_is_last(iteration, loop.get_args()))
        try:
            with Patches().around(optimizer, "step", functools.partial(_update, checker)):
                result = step(*args, **kwargs)
        except BaseException as error:
            end_step(checker, error)
            raise
        end_step(checker)
        return result

    def _close(self) -> None:
        self._training = False
        if self.checker is not None:
            self.checker.close()


def _is_last(iteration: int, args: Any) -> bool:
    interval = getattr(args, "exit_interval", None)
    if interval and (iteration + 1) % interval == 0:
        return True
    return iteration + 1 == getattr(args, "train_iters", None)


def _update(checker: Checker, update: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    end_step(checker)
    return update(*args, **kwargs)
