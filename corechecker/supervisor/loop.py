"""Finds the steps of a training loop that was not written for us.

A step opens at the first forward pass after an update, and ends just before the next update. The
forward hook is gone from the first pass with gradients on, so those modules never meet it.
"""

import atexit
import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from corechecker import torch_private
from corechecker.checker import Checker, begin_step, drop_step, end_step, evaluating, open_checker
from corechecker.errors import CheckError, CorruptionError, NothingToCheckError
from corechecker.intercept.patches import Patches
from corechecker.options import Options
from corechecker.reporting.messages import LOG
from corechecker.supervisor import company, compiled, inference, worker
from corechecker.supervisor.models import Models

MOST_CALLS = 100_000
"""After this many calls of modules with no gradients, they are judged as inference."""


class _Loop:
    def __init__(self) -> None:
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._hooks: contextlib.ExitStack | None = None
        self._checker: Checker | None = None
        self._models: Models | None = None
        self._waiting = self._was_idle = self._updated_in_backward = self._is_in_step = False
        self._has_backward, self._calls = False, 0
        self._thread: int | None = None  # that of the latest optimizer or update
        self._traffic: int | None = None  # as the step's first pass with gradients began
        self._was_alone, self._own_verdict = False, contextlib.ExitStack()
        self.in_trainer = False

    def add(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        self._thread = threading.get_ident()
        if self._hooks is not None or self.in_trainer or worker.script_protects:
            return
        inference.WATCH.switch(False)
        self._hooks = hooks = contextlib.ExitStack()
        outside: Callable[..., Any] = torch.compiler.disable
        hooks.enter_context(register_optimizer_step_pre_hook(outside(self._before_update)))
        patches = hooks.enter_context(Patches())
        patches.wrap(torch.autograd, "backward", self._around_backward)
        patches.wrap(torch.amp.GradScaler, "step", self._around_scaler)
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
        waiting &= self._hooks is not None
        if waiting != self._waiting:
            self._waiting = waiting
            torch_private.set_global_pre_hook(self._before_forward if waiting else None)

    def _before_forward(self, module: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling() or torch_private.in_backward():
            return
        if self._may_feed_an_update():
            self._begin(module)
            self._wait(not torch.is_grad_enabled())

    def _may_feed_an_update(self) -> bool:
        """Work with no gradients may too, as a frozen backbone's does.

        On another thread it is an actor's, whose weights are synced between two steps.
        """
        if open_checker() not in (None, self._checker):  # that of a Trainer's evaluation
            return False
        return torch.is_grad_enabled() or threading.get_ident() == self._thread

    def before_compiled(self, is_export: bool) -> Callable[[], None]:
        if not self._waiting:
            return lambda: None
        if self._may_feed_an_update() and not is_export:
            self._begin()
            if torch.is_grad_enabled():
                return lambda: None
        self._wait(False)
        return functools.partial(self._wait, True)

    def _around_backward(self, backward: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(backward)
        def checked(tensors: Any, *args: Any, **kwargs: Any) -> None:
            # Two models may both run forward before the first of them is updated.
            if self._waiting and self._checker is not None and _reaches_a_matrix(tensors):
                self._begin()
            self._has_backward = True
            backward(tensors, *args, **kwargs)
            if self._updated_in_backward and not torch_private.in_backward():
                self._end()

        return checked

    def _around_scaler(self, step: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(step)
        def checked(*args: Any, **kwargs: Any) -> Any:
            self._end()  # if it skips the update, no optimizer tells us
            return step(*args, **kwargs)

        return checked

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
            return args, kwargs | {"closure": self._around_closure(kwargs["closure"])}
        return (args[0], self._around_closure(args[1]), *args[2:]), kwargs

    def _around_closure(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(closure)
        def checked(*args: Any, **kwargs: Any) -> Any:
            loss = closure(*args, **kwargs)
            self._end()
            return loss

        return checked

    def _trained(self) -> set[int]:
        groups = (g for each in self._optimizers for g in getattr(each, "param_groups", ()))
        return {id(parameter) for group in groups for parameter in group["params"]}

    def _begin(self, module: nn.Module | None = None) -> None:
        self._wait(False)
        try:
            if self._checker is None or self._models is None:
                self._models, options = Models(self._trained()), Options.of(worker.keywords())
                self._checker = Checker(self._models, options, first_step=worker.resumed_step)
            if module is not None:
                self._models.add(module)
            self._has_backward, self._calls = False, self._calls + 1
            if self._calls % MOST_CALLS == 0 and not torch.is_grad_enabled():
                drop_step(self._checker)
            begin_step(self._checker)
            if torch.is_grad_enabled() or module is None:
                self._traffic = company.traffic()
                if self._was_alone:  # such steps are not counted, so the schedule may never come
                    self._was_alone = False
                    self._own_verdict.enter_context(evaluating(self._checker, together=False))
            self._is_in_step = True
        except Exception as error:
            worker.give_up(error)
            self.stop()

    def _end(self) -> None:
        self._updated_in_backward = self._has_backward = False
        self._thread, self._calls = threading.get_ident(), 0
        if self._checker is None:
            return
        was_in_step, self._is_in_step = self._is_in_step, False
        try:
            self._own_verdict.close()
            if was_in_step and company.is_alone(self._traffic):
                self._was_alone = True
                drop_step(self._checker, may_raise=True)
            end_step(self._checker)
        except Exception as error:
            if worker.must_raise(error):
                raise
            if not isinstance(error, NothingToCheckError):
                worker.give_up(error)
                self.stop()
            elif not self._was_idle:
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


_LOOP = _Loop()
worker.yielding.append(_LOOP.stop)
compiled.listeners.append(_LOOP.before_compiled)
atexit.register(_LOOP.stop)
os.register_at_fork(after_in_child=_LOOP.forget)


def make_optimizer(make: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    """A process that makes an optimizer is one that trains."""
    make(optimizer, *args, **kwargs)
    _LOOP.add(optimizer)


@contextlib.contextmanager
def standing_aside(make_way: Callable[[], None]) -> Iterator[None]:
    """While a trainer runs. ``make_way`` takes our callback off it, for the script's checker."""
    _LOOP.stop()
    inference.WATCH.switch(False)
    before, _LOOP.in_trainer = _LOOP.in_trainer, True
    worker.yielding.append(make_way)
    try:
        yield
    finally:
        worker.yielding.remove(make_way)
        _LOOP.in_trainer = before
        if not (before or worker.script_protects):
            inference.resume()


def is_in_trainer() -> bool:
    return _LOOP.in_trainer
