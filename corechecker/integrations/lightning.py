"""The Lightning callback."""

import contextlib
from typing import Any, Unpack

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim import Optimizer

from corechecker.checker import (
    Checker,
    add_wrapper,
    begin_step,
    end_step,
    evaluating,
    history,
    options_of,
)
from corechecker.errors import CheckError
from corechecker.integrations.lightning_passes import LightningPasses
from corechecker.intercept.patches import Patches
from corechecker.options import Keywords, Options, require_bools
from corechecker.reporting.counters import Counters

try:
    from lightning.pytorch import Callback, LightningModule, Trainer
except ImportError:
    from pytorch_lightning import Callback, LightningModule, Trainer  # type: ignore[assignment]

__all__ = ["CoreCheckerCallback"]


class CoreCheckerCallback(Callback):
    """Checks the steps of ``Trainer.fit``. It takes the options of ``corechecker.protect``.

    A step runs from its first micro-batch to ``on_before_optimizer_step``, so a finding raises
    before the gradients are clipped or applied. ``checker`` is None until training begins, and its
    report outlasts the run. With ``check_evaluation``, batches of validation during training are
    checked as often as steps.
    """

    def __init__(self, *, check_evaluation: bool = True, **options: Unpack[Keywords]) -> None:
        require_bools(check_evaluation=check_evaluation)
        self._check_evaluation, self._validating = check_evaluation, contextlib.ExitStack()
        self._options = Options.of(options)
        self.checker: Checker | None = None
        self._run = contextlib.ExitStack()
        self._waiting = contextlib.ExitStack()
        self._in_step = self._had_backward = self._is_last = False
        self._logged: tuple[int, int] | None = None  # the steps and the findings by then
        self._counters = Counters(None)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        checker = Checker(pl_module, self._options, first_step=trainer.global_step)
        self.checker, self._logged = self._run.enter_context(checker), None
        self._run.enter_context(self._waiting)
        if (wrapper := trainer.strategy.model) is not None:
            add_wrapper(checker, wrapper)
        self._counters = Counters(options_of(checker).run_dir)
        if pl_module.automatic_optimization:
            LightningPasses(trainer, checker, self, self._run.enter_context(Patches()))
        else:
            for optimizer in trainer.optimizers:
                self._hook_optimizer(optimizer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._is_last = _feeds_last_update(trainer, batch_idx)
        self._begin_step()

    def on_before_backward(
        self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor
    ) -> None:
        self._begin_step()
        self._had_backward = True

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        # A training_step that returns None skips its batch, perhaps with no GEMM to check.
        if self._had_backward or not pl_module.automatic_optimization:
            self._end_step()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._waiting.close()
        every: int = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if not self._in_step and every:
            self._log(trainer, every)

    def on_validation_batch_start(self, *args: Any, **kwargs: Any) -> None:
        if self.checker is not None and self._check_evaluation:
            self._waiting.close()
            # The ranks may have different numbers of batches.
            self._validating.enter_context(evaluating(self.checker, together=False))

    def on_validation_batch_end(self, *args: Any, **kwargs: Any) -> None:
        self._validating.close()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # What is still open fed no update, and the summary tells if it could not be checked.
        with self._run, contextlib.suppress(CheckError):
            self._end_step()
        self._log(trainer)

    def on_exception(
        self, trainer: Trainer, pl_module: LightningModule, exception: BaseException
    ) -> None:
        with self._run:
            self._in_step = False
            self._validating.__exit__(type(exception), exception, None)
            if self.checker is not None:
                end_step(self.checker, exception)
        self._log(trainer)

    def _begin_step(self, *hook_arguments: object) -> None:
        self._waiting.close()
        if self.checker is not None and not self._in_step:
            begin_step(self.checker, is_last=self._is_last)
            self._in_step, self._had_backward = True, False

    def _end_step(self, *hook_arguments: object) -> None:
        self._in_step = False
        if self.checker is None or not end_step(self.checker):
            return
        # L-BFGS calls its closure again, and a GAN goes on to its next optimizer, all within this
        # batch. Lightning has no hook for that, so the next forward pass begins a step.
        begin = torch.compiler.disable(self._begin_step)
        self._waiting.enter_context(register_module_forward_pre_hook(begin))

    def _hook_optimizer(self, optimizer: Optimizer) -> None:
        """Ends the step at an update, of which Lightning may not tell (``use_pl_optimizer``)."""

        def before(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not any(map(callable, (*args[1:], kwargs.get("closure")))):
                self._end_step()

        if isinstance(optimizer, Optimizer):
            self._run.enter_context(optimizer.register_step_pre_hook(before))
            self._run.enter_context(optimizer.register_step_post_hook(self._end_step))

    def _log(self, trainer: Trainer, every: int = 1) -> None:
        """Straight to the loggers: ``self.log`` would copy each counter to the GPU."""
        if self.checker is None:
            return
        past = history(self.checker)
        done = past.next_step
        if not past.steps or done % every:
            return
        if (now := (done, (report := self.checker.report()).findings_total)) != self._logged:
            self._logged = now
            for logger in trainer.loggers:
                logger.log_metrics(self._counters.of(report), step=done - 1)


def _feeds_last_update(trainer: Trainer, batch_idx: int) -> bool:
    """Only by what all ranks have in common, so not by the end of a loader that has no length."""
    if 0 <= trainer.max_steps <= trainer.global_step + max(1, len(trainer.optimizers)):
        return True
    in_last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    alone_at_end = trainer.is_last_batch and trainer.world_size == 1
    batches_left = trainer.num_training_batches - batch_idx
    return in_last_epoch and (batches_left <= trainer.accumulate_grad_batches or alone_at_end)
