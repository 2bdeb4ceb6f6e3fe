"""The Trainer callback."""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, Unpack

from transformers import Trainer, TrainerCallback, TrainerState

from corechecker.checker import (
    Checker,
    add_wrapper,
    begin_step,
    close_if_abandoned,
    end_step,
    open_checker,
    options_of,
)
from corechecker.errors import CheckError, CorruptionError
from corechecker.hf_patches import evaluation
from corechecker.hf_patches.checkpoints import TrainerCheckpoints
from corechecker.hf_patches.passes import TrainerPasses
from corechecker.intercept.patches import Patches, around
from corechecker.options import Keywords, Options, require_bools
from corechecker.reporting.counters import Counters
from corechecker.reporting.messages import LOG


class CoreCheckerCallback(TrainerCallback):
    """Checks a Trainer's steps. It takes the options of ``corechecker.protect``.

    A finding raises out of ``trainer.train()`` before that step's update, and the checker is closed
    as it does. ``checker`` is None until training begins, and its report outlasts the run. The
    Trainer's training logs gain counters whose names begin with ``corechecker/``.

    Outside ``train()``, each ``evaluate()`` and ``predict()`` has a checker of its own, for
    every batch. The latest is ``evaluation_checker``.

    Args:
        start_afresh: If ``train(resume_from_checkpoint=True)`` finds none to take, start at step 0.
        allow_suspect: Do not pass over or refuse suspect checkpoints.
        check_evaluation: Check evaluations too. During training, batches as often as steps.
    """

    def __init__(
        self,
        *,
        start_afresh: bool = False,
        allow_suspect: bool = False,
        check_evaluation: bool = True,
        **options: Unpack[Keywords],
    ) -> None:
        require_bools(
            start_afresh=start_afresh,
            allow_suspect=allow_suspect,
            check_evaluation=check_evaluation,
        )
        self._check_evaluation = check_evaluation
        self._options = Options.of(options)
        self.checker: Checker | None = None
        self.evaluation_checker: Checker | None = None
        self._followed: weakref.WeakSet[Trainer] = weakref.WeakSet()
        self._is_in_step = self._has_passes = self._has_verdict = False
        self._passes: TrainerPasses | None = None
        self._log_counters: Callable[[], None] | None = None
        self._run = contextlib.ExitStack()
        self._checkpoints = TrainerCheckpoints(
            start_afresh=start_afresh, allow_suspect=allow_suspect
        )

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        if frame := _frame_of("__init__", inspect.currentframe()):
            self._checkpoints.steer(frame.f_locals["self"], self)
            self._follow_evaluations(frame.f_locals["self"])

    def on_train_begin(self, args: Any, state: TrainerState, *others: Any, **kwargs: Any) -> None:
        self._run.close()  # left open if an earlier train() died outside training_step
        frame = _frame_of("train", inspect.currentframe())
        trainer = frame.f_locals["self"] if frame else None
        if frame:
            self._checkpoints.begin(trainer, frame.f_locals.get("resume_from_checkpoint"))
            self._run.callback(self._checkpoints.stop)
        self.checker = checker = Checker(
            kwargs["model"],
            self._options,
            first_step=state.global_step,
            abandoned=_has_left(trainer),
        )
        self._run.enter_context(checker)
        if trainer is None:
            return
        patches = self._run.enter_context(Patches())
        self._passes = TrainerPasses(trainer, checker, patches)
        counters = Counters(options_of(checker).run_dir)
        self._log_counters = lambda: trainer.log(counters.of(checker.report()))
        self._run.callback(vars(self).update, _passes=None, _log_counters=None)
        patches.around(trainer, "training_step", self._training_step)
        patches.around(trainer, "log", functools.partial(_log, checker, counters))
        patches.around(trainer, "_save_checkpoint", self._save)
        patches.around(trainer, "_load_best_model", self._checkpoints.load_best)
        if self._check_evaluation:
            # The script may catch any other error, such as a lack of memory, and train on.
            closing = self._closing_on(CorruptionError, CheckError)
            checked = functools.partial(evaluation.checked_batch, trainer, checker)
            patches.around(trainer, "prediction_step", closing(checked))
        evaluation.trained_under[trainer] = checker
        self._follow_evaluations(trainer)  # if the callback was added later
        add_wrapper(checker, trainer.model_wrapped)

    def on_step_begin(self, args: Any, state: TrainerState, *others: Any, **kwargs: Any) -> None:
        assert self.checker is not None
        self._has_passes = self._has_verdict = False
        if self._passes is not None:
            self._passes.forget()
        self._is_in_step = True
        begin_step(self.checker, is_last=state.global_step + 1 >= state.max_steps)

    def on_pre_optimizer_step(self, *args: Any, **kwargs: Any) -> None:
        self._is_in_step = False
        # Raising is the only way out: with should_training_stop the update is still applied.
        with self._closing_on(BaseException):
            if not (self._has_verdict or (self.checker and end_step(self.checker))):
                raise CheckError(
                    "The Trainer came to an update without calling on_step_begin, so the step was "
                    "not checked. Wrap it in `with checker.step():` yourself; see "
                    "corechecker.protect."
                )
        self._has_passes = self._has_verdict = False

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        with self._closing_on(BaseException):
            self._checkpoints.saved()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        with self._run:
            if self.checker is not None:
                end_step(self.checker)  # if it stopped between two micro-batches
            self._checkpoints.prune(final=True)

    def _training_step(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._has_passes = True
        with self._closing_on(BaseException):
            # A callback may call it for ends of its own, and a subclass with other arguments.
            if self._passes is None or not self._is_in_step or len(args) < 2:
                return step(*args, **kwargs)
            return self._passes.run(step, *args, **kwargs)

    def _save(self, save: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        """On SIGTERM one rank may save just before its update, while others await its verdict."""
        if self._has_passes and self.checker is not None:
            self._has_passes = False
            with self._closing_on(BaseException):
                self._has_verdict = end_step(self.checker)
        save(*args, **kwargs)
        self._checkpoints.saved_unannounced()

    def _follow_evaluations(self, trainer: Trainer) -> None:
        """No callback hears that ``evaluate`` or ``predict`` begins. Both call this loop."""
        if trainer in self._followed or not self._check_evaluation:
            return
        self._followed.add(trainer)

        def checked(loop: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            close_if_abandoned()
            is_training = self.checker is not None and self.checker is open_checker()
            if is_training or self not in trainer.callback_handler.callbacks:
                return loop(*args, **kwargs)
            with evaluation.outside_training(trainer, self._options) as self.evaluation_checker:
                return loop(*args, **kwargs)

        vars(trainer)["evaluation_loop"] = around(checked, trainer.evaluation_loop)

    @contextlib.contextmanager
    def _closing_on(self, *errors: type[BaseException]) -> Iterator[None]:
        """No callback hears of an exception, so what raises one closes the checker itself."""
        try:
            yield
        except errors as error:
            with self._run:
                if self.checker is not None:
                    end_step(self.checker, error)
                if isinstance(error, CorruptionError):
                    self._log_finding()
            raise

    def _log_finding(self) -> None:
        """The Trainer will not come to its next log."""
        try:
            if self._log_counters is not None:
                self._log_counters()
        except Exception:
            LOG.exception("corechecker could not give the finding to the Trainer's loggers.")


def _log(
    checker: Checker, counters: Counters, log: Any, /, logs: Any, *args: Any, **kwargs: Any
) -> None:
    """Adds the counters to the logs. By ``on_log``, TensorBoard and W&B have had their turn."""
    if "loss" in logs or "train_loss" in logs:  # and not an evaluation's metrics
        logs.update(counters.of(checker.report()))
    log(logs, *args, **kwargs)


def _frame_of(method: str, frame: FrameType | None) -> FrameType | None:
    """The innermost call on this stack of this method of a Trainer. Callbacks are not told."""
    while frame is not None:
        if frame.f_code.co_name == method and isinstance(frame.f_locals.get("self"), Trainer):
            return frame
        frame = frame.f_back
    return None


def _has_left(trainer: Trainer | None) -> Callable[[], bool]:
    """A test of whether ``train`` is over. After an exception, ``on_train_end`` never comes."""
    if trainer is None:
        return lambda: False
    thread, mine = threading.get_ident(), weakref.ref(trainer)

    def has_left() -> bool:
        frame = _frame_of("train", sys._current_frames().get(thread))
        return frame is None or frame.f_locals["self"] is not mine()

    return has_left
