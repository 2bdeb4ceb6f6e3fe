"""Checks a process that runs a model and has no loop that trains, as one long inference.

The verdict comes before ``generate`` returns, after every ``MOST_CALLS`` calls of modules, and as
the process exits. The checks are loaded only once a model is called.
"""

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import threading
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from corechecker import identity
from corechecker.reporting.launchers import GPUS
from corechecker.supervisor import calls, settings, worker

if TYPE_CHECKING:
    from corechecker.checker import Checker
    from corechecker.supervisor.models import Models

MOST_CALLS = 100_000
"""Of modules, between two verdicts. A loop that trains counts those with no gradients."""


class _Watch:
    def __init__(self) -> None:
        self._is_simulated = identity.SIMULATED_DEVICES in os.environ or os.getenv(GPUS) == "0"
        self._open: tuple[Checker, Models, object] | None = None
        self._inherited: list[object] = []
        self.forget()

    def forget(self) -> None:
        """A forked process has no part in its parent's checker."""
        self._lock = threading.RLock()
        self._inherited.append(self._open)  # collecting it would give its verdict here too
        self._open, self._is_opening, self._calls = None, False, 0

    def resume(self) -> None:
        if settings.given().check_evaluation and not worker.PROGRESS.script_protects:
            calls.listen(self._called)

    def stop(self) -> None:
        calls.listen(None)
        self.close()

    def close(self) -> bool:
        """Until a model is called again. Returns whether that has brought a finding to light."""
        with self._lock:
            opened, self._open = self._open, None
        if opened is None:
            return False
        known = opened[0].report().findings_total
        opened[0].close()
        return opened[0].report().findings_total > known

    def at_exit(self) -> None:
        """Python ignores an error here, and the next command of a script must not go ahead."""
        if self.close() and settings.given().options.get("on_fault") != "continue":
            for stream in sys.stdout, sys.stderr:
                with contextlib.suppress(OSError, ValueError):
                    stream.flush()
            os._exit(1)

    def judge(self) -> None:
        """Gives the verdict on all that has run so far."""
        if (opened := self._open) is not None:
            self._calls = 0
            with worker.giving_up(self.stop), opened[0].inference():
                pass

    def _called(self, module: nn.Module | None) -> None:
        if self._open is None and self._is_on_a_device(module):
            with self._lock, worker.giving_up(self.stop):
                self._open_checker()
        if self._open is not None and module is not None:
            self._open[1].add(module)
        self._calls += 1
        is_capturing = torch.cuda.is_current_stream_capturing
        if self._calls >= MOST_CALLS and not (torch.cuda.is_initialized() and is_capturing()):
            self.judge()

    def _is_on_a_device(self, module: nn.Module | None) -> bool:
        """A loader's worker, or a helper on the CPU, is left alone."""
        if torch.utils.data.get_worker_info() is not None:
            return False
        if module is None:
            return self._is_simulated or bool(torch.cuda.is_initialized())
        weight = next(nn.Module.parameters(module), None)
        return weight is not None and (weight.is_cuda or (weight.is_cpu and self._is_simulated))

    def _open_checker(self) -> None:
        if self._is_opening or calls.listener != self._called:  # it may have stopped meanwhile
            return
        self._is_opening = True
        try:
            from corechecker.checker import Checker, open_checker
            from corechecker.options import Options
            from corechecker.supervisor.models import Models

            if open_checker() is None:  # or else another thread was quicker
                checker = Checker(models := Models(()), Options.of(worker.keywords()))
                (block := checker.inference()).__enter__()  # closing the checker ends it
                self._open = checker, models, block
                # A forked process of multiprocessing's runs these as it ends, and not atexit's.
                if multiprocessing.parent_process() is not None:
                    multiprocessing.util.Finalize(None, self.at_exit, exitpriority=0)
        finally:
            self._is_opening = False


WATCH = _Watch()


def start() -> None:
    worker.yielding.append(WATCH.stop)
    os.register_at_fork(after_in_child=WATCH.forget)
    atexit.register(WATCH.at_exit)  # early, so that it runs after the script's own
    # It warns of global hooks, and ours is gone before any compiled code runs.
    warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
    WATCH.resume()


def generate(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    output = original(model, *args, **kwargs)
    if not torch.compiler.is_compiling():
        WATCH.judge()
    return output


def export(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """A strict one fails while there is any global hook."""
    WATCH.close()
    with calls.unheard():
        return original(*args, **kwargs)
