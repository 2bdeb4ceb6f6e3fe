"""Finds the steps of a training loop that was not written for us.

A step opens at the first forward pass after an update, and ends just before the next update. The
forward hook is there only between the two, so a step's own modules never meet it.
"""

import atexit
import contextlib
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from corechecker import torch_private
from corechecker.checker import Checker, begin_step, drop_step, end_step
from corechecker.errors import CheckError
from corechecker.intercept.patches import Patches
from corechecker.options import Options
from corechecker.reporting.announcer import LOG
from corechecker.supervisor import compiled, worker
from corechecker.supervisor.models import Models

_IDLE = "no GEMM was checked"


class _Loop:
    def __init__(self) -> None:
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._hooks: contextlib.ExitStack | None = None
        self._checker: Checker | None = None
        self._models: Models | None = None
        self._waiting = self._was_idle = self._updated_in_backward = False
        self._has_backward = False
        self._thread: int | None = None  # that of the latest update
        self.in_trainer = False

    def add(self, optimizer: Optimizer) -> None:
        self._optimizers.add(optimizer)
        if self._hooks is not None or self.in_trainer or worker.script_protects:
            return
        self._hooks = hooks = contextlib.ExitStack()
        outside: Callable[..., Any] = torch.compiler.disable
        hooks.enter_context(register_optimizer_step_pre_hook(outside(self._before_update)))
        patches = hooks.enter_context(Patches())
        patches.wrap(torch.autograd, "backward", self._around_backward)
        patches.wrap(torch.amp.GradScaler, "step", self._around_scaler)
        # It warns of global hooks, and ours is gone before any compiled code runs.
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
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

    def forget(self) -> None:
        """A forked process, such as a loader's worker, has no part in its parent's steps."""
        self._checker = None
        self.stop()

    def _wait(self, waiting: bool) -> None:
        waiting &= self._hooks is not None
        if waiting != self._waiting:
            self._waiting = waiting
            torch_private.set_global_pre_hook(self._before_forward if waiting else None)

    def _before_forward(self, module: nn.Module, args: object) -> None:
        if torch.compiler.is_compiling() or torch_private.in_backward():
            return
        # Another thread's frozen model is an actor's, whose weights are synced between two steps.
        models = self._models if threading.get_ident() == self._thread else None
        if torch.is_grad_enabled() or (models is not None and models.is_frozen(module)):
            self._begin(module)

    def before_compiled(self) -> Callable[[], None]:
        if not self._waiting:
            return lambda: None
        if torch.is_grad_enabled():
            self._begin()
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
        if self._checker is None or self._models is None:
            self._models, options = Models(self._trained()), Options.of(worker.keywords())
            self._checker = Checker(self._models, options, first_step=worker.resumed_step)
        if module is not None and not self._models.knows(module):
            self._models.add(module, self._trained())
        self._has_backward = False
        begin_step(self._checker)

    def _end(self) -> None:
        self._updated_in_backward = self._has_backward = False
        self._thread = threading.get_ident()
        if self._checker is None:
            return
        try:
            end_step(self._checker)
        except CheckError as error:
            # The script did not ask for a checker, so having nothing to check must not stop it.
            if _IDLE not in str(error) or worker.keywords().get("min_coverage") is not None:
                raise
            if not self._was_idle:
                self._was_idle = True
                LOG.warning("corechecker: %s.", str(error).partition(_IDLE)[0] + _IDLE)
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
    before, _LOOP.in_trainer = _LOOP.in_trainer, True
    worker.yielding.append(make_way)
    try:
        yield
    finally:
        worker.yielding.remove(make_way)
        _LOOP.in_trainer = before
