"""Passes a checker's verdicts on. A listener that fails changes no verdict."""

import contextlib
import weakref
from collections.abc import Iterator

from corechecker.distributed import this_rank
from corechecker.options import Options
from corechecker.record.findings import Report
from corechecker.reporting.announcer import Announcer
from corechecker.reporting.cautions import Cautions, PastFindings
from corechecker.reporting.event_log import EventLog
from corechecker.reporting.keep_out import KeepOut
from corechecker.reporting.messages import LOG
from corechecker.runtime.observations import Observations
from corechecker.runtime.verdict import Listener, Verdict

LISTENING_TO_ALL: "weakref.WeakSet[Listener]" = weakref.WeakSet()


class Listeners:
    def __init__(self, options: Options) -> None:
        self._on_finding, self._cautions = options.on_finding, Cautions(options)
        self._all: list[Listener] = [PastFindings(options.run_dir)]
        if options.run_dir is not None:
            self._all.append(EventLog(options.run_dir, options))
        self._all.append(KeepOut(options.run_dir))
        if this_rank() == 0:
            self._all.append(Announcer(options))
        self._all += LISTENING_TO_ALL
        self.is_telling = self._is_closed = False

    def add(self, listener: Listener) -> None:
        if listener not in self._all:
            self._all.append(listener)

    def tell(self, verdict: Verdict, own: Observations | None = None) -> None:
        self.is_telling = True
        try:
            if own is not None:
                with _contained(self._cautions):
                    self._cautions.warn(verdict, own)
            for listener in self._all:
                with _contained(listener):
                    listener.step_ended(verdict)
        finally:
            self.is_telling = False
        failed = False
        for finding in verdict.findings:
            try:
                if self._on_finding is not None:
                    self._on_finding(finding)
            except Exception:
                if not failed:
                    LOG.exception("on_finding raised. The step's verdict stands.")
                failed = True

    def close(self, report: Report) -> None:
        if not self._is_closed:
            self._is_closed = True
            for listener in self._all:
                with _contained(listener):
                    listener.closed(report)


@contextlib.contextmanager
def _contained(listener: object) -> Iterator[None]:
    """Logs and does not warn, because a warning can be made an exception."""
    try:
        yield
    except Exception:
        LOG.exception("corechecker's %s failed. The verdict stands.", type(listener).__name__)
