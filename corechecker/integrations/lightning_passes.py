"""Records the micro-batches of Lightning's automatic optimization, for a step's rerun.

The decision is made as the step's last closure ends: before unscaling, clipping and
``on_before_optimizer_step``.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from corechecker.checker import Checker, record_passes, rerun_if_suspicious
from corechecker.intercept.patches import Patches
from corechecker.runtime.passes import Passes

_INSIDE_A_PASS = "on_before_zero_grad", "on_before_backward", "on_after_backward"
"""These hooks may change the gradients, so they run again. Their callbacks are put back first."""


class LightningPasses:
    def __init__(self, trainer: Any, checker: Checker, ours: object, patches: Patches) -> None:
        self._trainer, self._checker, self._ours = trainer, checker, ours
        self._loop = trainer.fit_loop.epoch_loop.automatic_optimization
        self._passes: Passes | None = None
        patches.around(self._loop, "_make_closure", self._make_closure)

    def _make_closure(self, make: Callable[..., Any], *args: Any) -> Any:
        closure = make(*args)
        closure.closure = functools.partial(self._run, make, *args)
        return closure

    def _run(self, make: Callable[..., Any], kwargs: Any, optimizer: Any, batch_idx: int) -> Any:
        """In place of the closure's body. Returns its ``ClosureResult``."""
        trainer, results = self._trainer, []
        is_first = batch_idx % trainer.accumulate_grad_batches == 0
        is_last = not trainer.fit_loop._should_accumulate()

        def one_pass(arguments: Any) -> Any:
            results.append(make(arguments, optimizer, batch_idx).closure())
            return results[-1].loss

        def again(arguments: Any) -> Any:
            no_sync = None if is_last else getattr(trainer.strategy, "block_backward_sync", None)
            progress = self._loop.optim_progress.state_dict()
            with (no_sync or contextlib.nullcontext)():
                loss = one_pass(arguments)
            self._loop.optim_progress.load_state_dict(progress)
            return loss

        if is_first or self._passes is None:
            self._passes = self._begin(kwargs, optimizer, is_first)
        if (passes := self._passes) is None:
            one_pass(kwargs)
            return results.pop()
        passes.add(functools.partial(one_pass, kwargs), again, kwargs)
        if is_last:
            self._passes = None
            if any(loss is not None for loss in passes.losses):  # else the batches were skipped
                return results.pop(-1 if rerun_if_suspicious(self._checker, passes) else 0)
        return results.pop()

    def _begin(self, kwargs: Any, optimizer: Any, is_first: bool) -> Passes | None:
        if (passes := record_passes(self._checker)) is None:
            return None
        passes.others, passes.clear_gradients = self._others, False
        passes.scaler = getattr(self._trainer.precision_plugin, "scaler", None)
        passes.trained = [each for group in optimizer.param_groups for each in group["params"]]
        if "any" in kwargs:  # as Lightning calls a dataloader_iter
            passes.obstacle = "its training_step fetches its own batches"
        elif not is_first or self._trainer.strategy.handles_gradient_accumulation:
            passes.obstacle = "it did not begin by clearing the gradients"
        return passes

    def _others(self) -> list[object]:
        """What ``self.log`` has gathered, and the callbacks that take part in a pass."""
        logged = self._trainer.fit_loop.epoch_loop._results
        callbacks = [each for each in self._trainer.callbacks if each is not self._ours]
        return [logged, *logged.values(), *filter(_is_inside_a_pass, callbacks)]


def _is_inside_a_pass(callback: object) -> bool:
    """Whether it has such a hook of its own. Either of Lightning's packages may be missing."""
    idle = "lightning.pytorch.callbacks.callback", "pytorch_lightning.callbacks.callback"
    hooks = (getattr(callback, name) for name in _INSIDE_A_PASS)
    return any(getattr(hook, "__module__", None) not in idle for hook in hooks)
