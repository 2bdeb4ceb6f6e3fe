"""Follows Megatron's rerun state machine, which has the trigger, rewinds, and decides what is next.

We check its rerun with a twin for every op, and record what that has shown.
"""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from corechecker.checker import Checker, begin_rerun, end_rerun, leave_reruns_to
from corechecker.intercept.patches import Patches
from corechecker.record.findings import Report
from corechecker.runtime.trigger import Readings
from corechecker.runtime.verdict import Listener

_MODULE = "megatron.core.rerun_state_machine"


class RerunMachineFollower(Listener):
    """Until the checker closes."""

    def __init__(self, checker: Checker) -> None:
        self._checker, self._patches = checker, Patches()
        self._is_rerunning = False
        self._first = self._again = Readings()  # only the rank that has rejected a result has any
        leave_reruns_to(checker, self, "that is for Megatron's --rerun-mode validate_results")
        if (module := sys.modules.get(_MODULE)) is not None:
            self._patches.around(module.RerunStateMachine, "should_run_forward_backward", self._ask)
            self._patches.around(module.RerunErrorInjector, "maybe_miscompare", self._compare)

    def closed(self, report: Report) -> None:
        self._patches.remove()

    def _ask(self, ask: Callable[..., bool], machine: Any, /, *args: Any, **kwargs: Any) -> bool:
        if self._is_rerunning:
            self._is_rerunning = False
            end_rerun(self._checker, self._again, self._first)
        should_run = ask(machine, *args, **kwargs)
        # In its other mode it repeats every step, to gather statistics.
        is_validating = machine.get_mode().name == "VALIDATE_RESULTS"
        if should_run and is_validating and machine.state.name == "RERUNNING_IN_PLACE":
            self._first = self._again = Readings()
            self._is_rerunning = begin_rerun(self._checker, "a result that Megatron rejected")
        return should_run

    def _compare(
        self, compare: Any, injector: Any, function: Any, first: Any, again: Any, *args: Any
    ) -> Any:
        """Its own tolerance is so tight that a kernel which adds in any order may exceed it."""
        with contextlib.suppress(TypeError, ValueError, RuntimeError):  # it may be no number
            self._first, self._again = (Readings(abs(float(x))) for x in (first, again))
        return compare(injector, function, first, again, *args)
