"""Checks what runs outside training steps, in blocks that several threads may be in at once.

All blocks share one checked span, since a GEMM does not say whose it is. Whenever a block ends, the
span is concluded while the other threads wait, and they go on in a new one.
"""

import contextlib
import threading
from collections.abc import Callable, Collection, Hashable, Iterator

from corechecker.runtime.router import ROUTER
from corechecker.runtime.step import CheckedStep
from corechecker.runtime.verdict import Verdict

Conclude = Callable[[CheckedStep, BaseException | None], Verdict]


class InferenceBlocks:
    def __init__(self, begin: Callable[[], CheckedStep]) -> None:
        self._begin = begin
        self._lock = threading.RLock()
        self._span: CheckedStep | None = None
        self._open: dict[object, dict[Hashable, Verdict]] = {}

    @property
    def are_open(self) -> bool:
        return bool(self._open)

    @contextlib.contextmanager
    def block(self, conclude: Conclude) -> Iterator[Collection[Verdict]]:
        """Gives the verdicts of the spans that it overlaps, which are complete once it has ended.

        A block may last as long as a server does, so it keeps only the first verdict of each sort.
        """
        token, error = object(), None
        with self._lock:
            if self._span is None:
                self._switch_to(self._begin())
            verdicts = self._open[token] = {}
        try:
            yield verdicts.values()
        except BaseException as raised:
            error = raised
            raise
        finally:
            self._end(conclude, error, [token])

    def close(self, conclude: Conclude) -> None:
        """Ends all blocks. What they do from now on is not checked."""
        self._end(conclude, GeneratorExit(), None)

    def _end(
        self, conclude: Conclude, error: BaseException | None, ended: list[object] | None
    ) -> None:
        with self._lock:
            if (span := self._span) is None:
                return
            try:
                span.close()
                verdict = conclude(span, error)
                outcomes = frozenset(name for counts in verdict.totals.values() for name in counts)
                for verdicts in self._open.values():
                    verdicts.setdefault((outcomes, bool(verdict.problems)), verdict)
            finally:
                for token in ended or list(self._open):
                    self._open.pop(token, None)
                self._switch_to(self._begin() if self._open else None)

    def _switch_to(self, span: CheckedStep | None) -> None:
        if span is not None:
            span.successor = self._current
        self._span = span
        ROUTER.switch_to(span)

    def _current(self) -> CheckedStep | None:
        with self._lock:
            return self._span
