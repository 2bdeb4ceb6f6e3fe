"""Finds the steps of a training loop that was not written for us.

A step opens at the first forward pass after an update, and ends just before the next update. The
forward hook is gone from the first pass with gradients on, so those modules never meet it.
"""

import atexit
import contextlib
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from corechecker import torch_private
from corechecker.checker import Checker, begin_step, drop_step, end_step, evaluating, open_checker
from corechecker.errors import CheckError, CorruptionError, NothingToCheckError
from corechecker.intercept.patches import Patches, around
from corechecker.options import Options
from corechecker.reporting.messages import LOG
from corechecker.supervisor import calls, company, inference, worker
from corechecker.supervisor.models import Models
from corechecker.supervisor.worker import PROGRESS


class _Loop:
    def __init__(self) -> None:
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._hooks: contextlib.ExitStack | None = None
        self._checker: Checker | None = None
        self._models: Models | None = None
        self._was_idle = self._updated_in_backward = self._is_in_step = False
        self._has_backward, self._calls = False, 0
        self._thread: int | None = None  # that of the latest optimizer or update
        self._traffic: int | None = None  # as the step's first pass with gradients began
        self._was_alone, self._own_verdict = False, contextlib.ExitStack()

    def add(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        self._thread = threading.get_ident()
        if self._hooks is not None or PROGRESS.in_trainer or PROGRESS.script_protects:
            return
        inference.WATCH.stop()
        self._hooks = hooks = contextlib.ExitStack()
        outside: Callable[..., Any] = torch.compiler.disable
        hooks.enter_context(register_optimizer_step_pre_hook(outside(self._before_update)))
        patches = hooks.enter_context(Patches())
        patches.around(torch.autograd, "backward", self._backward)
        patches.around(torch.amp.GradScaler, "step", self._scaled_update)
        company.count_messages(patches)
        self._wait(True)

    def stop(self) -> None:
        """A step that is open fed no update. What it found still counts."""
        hooks, checker = self._hooks, self._checker
        self._wait(False)
        self._hooks = self._checker = self._models = None
        if hooks is not None:
            hooks.close()
        if checker is not None:
            drop_step(checker)
            checker.close()
            with contextlib.suppress(CheckError, CorruptionError):  # closing has judged it
                self._own_verdict.close()

    def forget(self) -> None:
        """A forked process, such as a loader's worker, has no part in its parent's steps."""
        self._checker, self._was_alone = None, False
        self.stop()

    def _wait(self, waiting: bool) -> None:
        if self._hooks is not None:
            calls.listen(self._called if waiting else None)

    def _called(self, module: nn.Module | None) -> None:
        if not torch_private.in_backward() and self._may_feed_an_update():
            self._begin(module)
            self._wait(not torch.is_grad_enabled())

    def _may_feed_an_update(self) -> bool:
        """Work with no gradients may too, as a frozen backbone's does.

        On another thread it is an actor's, whose weights are synced between two steps.
        """
        if open_checker() not in (None, self._checker):  # that of a Trainer's evaluation
            return False
        return torch.is_grad_enabled() or threading.get_ident() == self._thread

    def _backward(
        self, backward: Callable[..., None], /, tensors: Any, *args: Any, **kwargs: Any
    ) -> None:
        # Two models may both run forward before the first of them is updated.
        if calls.listener and self._checker is not None and _reaches_a_matrix(tensors):
            self._begin()
        self._has_backward = True
        backward(tensors, *args, **kwargs)
        if self._updated_in_backward and not torch_private.in_backward():
            self._end()

    def _scaled_update(self, step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._end()  # if it skips the update, no optimizer tells us
        return step(*args, **kwargs)

    def _before_update(
        self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        if torch_private.in_backward():
            self._updated_in_backward = True
            return None
        if not any(map(callable, (*args[1:2], kwargs.get("closure")))):
            self._end()
            return None
        if self._has_backward:  # SAM updates with those gradients before it calls its closure
            self._end()
        if "closure" in kwargs:
            return args, kwargs | {"closure": around(self._closure, kwargs["closure"])}
        return (args[0], around(self._closure, args[1]), *args[2:]), kwargs

    def _closure(self, closure: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        self._end()
        return loss

    def _trained(self) -> set[int]:
        groups = (g for each in self._optimizers for g in getattr(each, "param_groups", ()))
        return {id(parameter) for group in groups for parameter in group["params"]}

    def _begin(self, module: nn.Module | None = None) -> None:
        self._wait(False)
        with worker.giving_up(self.stop):
            if self._checker is None or self._models is None:
                self._models, options = Models(self._trained()), Options.of(worker.keywords())
                self._checker = Checker(self._models, options, first_step=PROGRESS.resumed_step)
            if module is not None:
                self._models.add(module)
            self._has_backward, self._calls = False, self._calls + 1
            if self._calls % inference.MOST_CALLS == 0 and not torch.is_grad_enabled():
                drop_step(self._checker)
            begin_step(self._checker)
            if torch.is_grad_enabled() or module is None:
                self._traffic = company.traffic()
                if self._was_alone:  # such steps are not counted, so the schedule may never come
                    self._was_alone = False
                    self._own_verdict.enter_context(evaluating(self._checker, together=False))
            self._is_in_step = True

    def _end(self) -> None:
        self._updated_in_backward = self._has_backward = False
        self._thread, self._calls = threading.get_ident(), 0
        if self._checker is None:
            return
        was_in_step, self._is_in_step = self._is_in_step, False
        with worker.giving_up(self.stop):
            try:
                self._own_verdict.close()
                if was_in_step and company.is_alone(self._traffic):
                    self._was_alone = True
                    drop_step(self._checker, may_raise=True)
                end_step(self._checker)
            except NothingToCheckError as error:
                if worker.must_raise(error):
                    raise
                if not self._was_idle:
                    self._was_idle = True
                    LOG.warning("corechecker: %s The job goes on.", error)
            finally:
                self._wait(True)


def _reaches_a_matrix(tensors: Any) -> bool:
    """Whether the backward pass of these gives a gradient to a weight that is one."""
    outputs = tensors if isinstance(tensors, list | tuple) else [tensors]
    nodes = [getattr(output, "grad_fn", None) for output in outputs]
    seen = set(nodes)
    for node in filter(None, nodes):
        if getattr(getattr(node, "variable", None), "ndim", 0) > 1:
            return True
        following = {each for each, _ in node.next_functions} - seen
        seen |= following
        nodes += following
    return False


LOOP = _Loop()
worker.yielding.append(LOOP.stop)
atexit.register(LOOP.stop)
os.register_at_fork(after_in_child=LOOP.forget)


def make_optimizer(make: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    """A process that makes an optimizer is one that trains."""
    make(optimizer, *args, **kwargs)
    LOOP.add(optimizer)
