"""Runs commands under the reaper, one at a time, and passes our signals on to them."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import IO

from corechecker.supervisor import reaper


class Runner:
    """It takes over this process's signals."""

    def __init__(self) -> None:
        self.interrupted: signal.Signals | None = None
        """A signal that asked us to end."""

        self._orders: int | None = None
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, every status reads 0
        for number in (*reaper.ENDING, signal.SIGUSR1, signal.SIGUSR2):
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._pass_on)

    def run(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        must_stop: Callable[[], bool],
        output: IO[bytes] | None = None,
    ) -> int:
        """The command's exit status, as a shell gives it, once all of its processes are gone."""
        theirs, self._orders = os.pipe()
        os.set_inheritable(theirs, True)
        try:
            if self.interrupted:
                return 128 + self.interrupted
            process = subprocess.Popen(
                [sys.executable, "-P", reaper.__file__, str(theirs), *command],
                env={**os.environ, **environment},
                stdout=output,
                stderr=output and subprocess.DEVNULL,
                close_fds=False,
            )
            stopping = False
            while True:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status = process.wait(0.2)
                    return status if status >= 0 else 128 - status
                if not stopping and (stopping := must_stop()):
                    self._order(reaper.STOP)
        finally:
            ours, self._orders = self._orders, None
            os.close(ours)
            os.close(theirs)

    def _pass_on(self, number: int, frame: object) -> None:
        if number in reaper.ENDING:
            self.interrupted = signal.Signals(number)
        self._order(number)

    def _order(self, order: int) -> None:
        if self._orders is not None:
            os.write(self._orders, bytes([order]))
