"""Records the micro-batches of a Trainer's step, so that a suspicious one can be run again.

The decision is made inside the step's last ``training_step``. The Trainer's clipping is moved there
too, so its norm is read where the Trainer is about to wait for the loss anyway.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch

from corechecker.checker import Checker, open_checker, record_passes, rerun_if_suspicious
from corechecker.intercept.patches import Patches
from corechecker.runtime.passes import Passes


class TrainerPasses:
    def __init__(self, trainer: Any, checker: Checker, patches: Patches) -> None:
        self._trainer, self._checker = trainer, checker
        self._passes: Passes | None = None
        self._norms: list[Any] = []  # the step's, until the Trainer has asked for it
        self._logged_loss: Any = None
        self._may_clip = False
        patches.around(trainer, "_clip_grad_norm", functools.partial(self._done_early, False))
        patches.around(trainer, "_get_grad_norm", functools.partial(self._done_early, True))

    def forget(self) -> None:
        """Between two steps."""
        self._passes, self._norms = None, []

    def run(
        self, step: Callable[..., Any], model: Any, inputs: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        """In place of ``training_step``."""
        trainer = self._trainer
        if (passes := self._passes or self._begin()) is None:
            return step(model, inputs, *args, **kwargs)
        is_last = trainer.accelerator.sync_gradients

        def one_pass(batch: Any) -> Any:
            loss = step(model, batch, *args, **kwargs)
            if is_last and self._may_clip and open_checker() is self._checker:
                passes.norm = self._clip(model)
            return loss

        def again(batch: Any) -> Any:
            with self._as_then(model, is_last), Patches().around(trainer, "log", _nothing):
                return one_pass(batch)

        loss = passes.add(functools.partial(one_pass, inputs), again, inputs)
        if is_last:
            self._passes = None
            if rerun_if_suspicious(self._checker, passes):
                *earlier, loss = passes.losses
                trainer._tr_loss.copy_(sum(filter(torch.isfinite, earlier), self._logged_loss))
        return loss

    def _begin(self) -> Passes | None:
        trainer, self._passes = self._trainer, (passes := record_passes(self._checker))
        if passes is None:
            return None
        passes.scaler, passes.others = trainer.accelerator.scaler, lambda: [trainer]
        self._may_clip = (
            _is_trainers_loop(inspect.currentframe()) and not trainer.is_deepspeed_enabled
        )
        if not self._may_clip:
            passes.obstacle = "this Trainer has a training loop of its own"
            return passes
        self._logged_loss = trainer._tr_loss.clone()
        if hasattr(trainer.args, "steps_per_generation") or hasattr(trainer, "generation_config"):
            passes.obstacle = "this Trainer generates its batches inside the step"
        return passes

    def _clip(self, model: Any) -> Any:
        trainer, self._norms = self._trainer, []
        norm = trainer._clip_grad_norm(model) if trainer.args.max_grad_norm > 0 else None
        self._norms = [trainer._get_grad_norm(model, grad_norm=norm)]
        return self._norms[0]

    def _done_early(self, is_final: bool, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not self._norms:
            return method(*args, **kwargs)
        return self._norms.pop() if is_final else self._norms[0]

    def _as_then(self, model: Any, is_last: bool) -> Any:
        """Only the last micro-batch reduces the gradients."""
        accelerator = self._trainer.accelerator
        accelerator.sync_gradients = is_last
        if is_last or accelerator.gradient_state.plugin_kwargs.get("sync_each_batch"):
            return contextlib.nullcontext()
        return accelerator.no_sync(model)


def _nothing(*args: Any, **kwargs: Any) -> None:
    """What a subclass logs in its ``compute_loss`` has been logged once."""


def _is_trainers_loop(frame: FrameType | None) -> bool:
    """Another loop would clip and unscale the gradients a second time."""
    while frame is not None and frame.f_code.co_name != "_run_epoch":
        frame = frame.f_back
    return frame is not None and "_get_grad_norm" in frame.f_code.co_names
