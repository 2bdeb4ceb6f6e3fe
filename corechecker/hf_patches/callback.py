"""The Trainer callback."""

import contextlib
import functools
import inspect
import sys
import threading
import weakref
from collections.abc import Callable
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
from corechecker.intercept.patches import Patches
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
        self._has_passes = self._has_verdict = False  # in this step
        self._is_in_step = False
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
        trainer = _trainer_in(inspect.currentframe())
        if frame := _frame_of("train", inspect.currentframe()):
            self._checkpoints.begin(trainer, frame.f_locals.get("resume_from_checkpoint"))
            self._run.callback(self._checkpoints.stop)
        self.checker = self._run.enter_context(
            Checker(
                kwargs["model"],
                self._options,
                first_step=state.global_step,
                abandoned=_has_left(trainer),
            )
        )
        if trainer is not None:
            # No callback hears of an exception, so a step that raises closes the checker itself.
            patches = self._run.enter_context(Patches())
            self._passes = TrainerPasses(trainer, self.checker, patches)
            patches.wrap(trainer, "training_step", self._noting_passes)
            checker, counters = self.checker, Counters(options_of(self.checker).run_dir)
            self._log_counters = lambda: trainer.log(counters.of(checker.report()))
            self._run.callback(vars(self).update, _passes=None, _log_counters=None)
            patches.wrap(trainer, "log", functools.partial(_counting, checker, counters))
            patches.wrap(trainer, "_save_checkpoint", self._after_verdict)
            patches.wrap(trainer, "_load_best_model", self._checkpoints.choosing_best)
            if self._check_evaluation:
                wrapper = functools.partial(self._evaluated, trainer)
                patches.wrap(trainer, "prediction_step", wrapper)
            evaluation.trained_under[trainer] = self.checker
            self._follow_evaluations(trainer)  # if the callback was added later
            add_wrapper(self.checker, trainer.model_wrapped)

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
        if not self._has_verdict:
            self._closing_on_error(self._end_step)()
        self._has_passes = self._has_verdict = False

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        self._closing_on_error(self._checkpoints.saved)()

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        with self._run:
            if self.checker is not None:
                end_step(self.checker)  # if it stopped between two micro-batches
            self._checkpoints.prune(final=True)

    def _end_step(self) -> None:
        if self.checker is None or not end_step(self.checker):
            raise CheckError(
                "The Trainer came to an update without calling on_step_begin, so the step was not "
                "checked. Wrap it in `with checker.step():` yourself; see corechecker.protect."
            )

    def _noting_passes(self, training_step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(training_step)
        def noted(*args: Any, **kwargs: Any) -> Any:
            self._has_passes = True
            # A callback may call it for ends of its own, and a subclass with other arguments.
            if self._passes is None or not self._is_in_step or len(args) < 2:
                return training_step(*args, **kwargs)
            return self._passes.run(training_step, *args, **kwargs)

        return self._closing_on_error(noted)

    def _after_verdict(self, save: Callable[..., None]) -> Callable[..., None]:
        """On SIGTERM one rank may save just before its update, while others await its verdict."""
        noticed = self._checkpoints.noticing(save)

        @functools.wraps(save)
        def ordered(*args: Any, **kwargs: Any) -> None:
            if self._has_passes and self.checker is not None:
                self._has_passes = False
                self._has_verdict = self._closing_on_error(end_step)(self.checker)
            noticed(*args, **kwargs)

        return ordered

    def _follow_evaluations(self, trainer: Trainer) -> None:
        """No callback hears that ``evaluate`` or ``predict`` begins. Both call this loop."""
        if trainer in self._followed or not self._check_evaluation:
            return
        self._followed.add(trainer)
        loop = trainer.evaluation_loop

        @functools.wraps(loop)
        def checked(*args: Any, **kwargs: Any) -> Any:
            close_if_abandoned()
            is_training = self.checker is not None and self.checker is open_checker()
            if is_training or self not in trainer.callback_handler.callbacks:
                return loop(*args, **kwargs)
            with evaluation.outside_training(trainer, self._options) as self.evaluation_checker:
                return loop(*args, **kwargs)

        vars(trainer)["evaluation_loop"] = checked

    def _evaluated(self, trainer: Trainer, predict: Callable[..., Any]) -> Callable[..., Any]:
        assert self.checker is not None
        checked = evaluation.checking_batches(trainer, self.checker, predict)
        # The script may catch any other error, such as a lack of memory, and train on.
        return self._closing_on_error(checked, (CorruptionError, CheckError))

    def _closing_on_error(
        self,
        function: Callable[..., Any],
        errors: tuple[type[BaseException], ...] = (BaseException,),
    ) -> Callable[..., Any]:
        @functools.wraps(function)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            try:
                return function(*args, **kwargs)
            except errors as error:
                with self._run:
                    if self.checker is not None:
                        end_step(self.checker, error)
                    if isinstance(error, CorruptionError):
                        self._log_finding()
                raise

        return guarded

    def _log_finding(self) -> None:
        """The Trainer will not come to its next log."""
        try:
            if self._log_counters is not None:
                self._log_counters()
        except Exception:
            LOG.exception("corechecker could not give the finding to the Trainer's loggers.")


def _counting(
    checker: Checker, counters: Counters, log: Callable[..., None]
) -> Callable[..., None]:
    """Adds the counters to the logs. By ``on_log``, TensorBoard and W&B have had their turn."""

    @functools.wraps(log)
    def counting(logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs or "train_loss" in logs:  # and not an evaluation's metrics
            logs.update(counters.of(checker.report()))
        log(logs, *args, **kwargs)

    return counting


def _frame_of(method: str, frame: FrameType | None) -> FrameType | None:
    """The innermost call on this stack of this method of a Trainer. Callbacks are not told."""
    while frame is not None:
        if frame.f_code.co_name == method and isinstance(frame.f_locals.get("self"), Trainer):
            return frame
        frame = frame.f_back
    return None


def _trainer_in(frame: FrameType | None) -> Trainer | None:
    """The Trainer whose ``train`` is on this stack."""
    frame = _frame_of("train", frame)
    return frame.f_locals["self"] if frame else None


def _has_left(trainer: Trainer | None) -> Callable[[], bool]:
    """A test of whether ``train`` is over. After an exception, ``on_train_end`` never comes."""
    if trainer is None:
        return lambda: False
    thread, mine = threading.get_ident(), weakref.ref(trainer)

    def has_left() -> bool:
        running = _trainer_in(sys._current_frames().get(thread))
        return running is None or running is not mine()

    return has_left
