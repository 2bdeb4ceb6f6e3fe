"""Counts over a run's steps, in a bounded number of spans."""

from dataclasses import dataclass
from typing import NamedTuple

MOST_SPANS = 96


class Span(NamedTuple):
    first_step: int
    last_step: int
    checked: int
    failed: int
    """Steps that could not be checked."""

    findings: int


@dataclass(slots=True)
class _Counts:
    checked: int = 0
    failed: int = 0
    told: int = 0  # findings, as counted by the shared verdict
    logged: int = 0  # findings, as logged by the ranks that made them


class Timeline:
    """Spans are a power of two long and begin at a multiple of that, so any two timelines merge."""

    def __init__(self) -> None:
        self._shift = 0
        self._spans: dict[int, _Counts] = {}
        self.first: int | None = None
        self.last: int | None = None

    def at(self, step: int) -> _Counts:
        if self.first is None or step < self.first:
            self.first = step
        if self.last is None or step > self.last:
            self.last = step
        while (self.last >> self._shift) - (self.first >> self._shift) >= MOST_SPANS:
            self._coarsen()
        if (counts := self._spans.get(step >> self._shift)) is None:
            counts = self._spans[step >> self._shift] = _Counts()
        return counts

    def add_rank(self, other: "Timeline") -> None:
        """Merges another rank's view of the same steps, and may coarsen it."""
        if other.first is None or other.last is None:
            return
        self.at(other.first)
        self.at(other.last)
        while other._shift < self._shift:
            other._coarsen()
        for index, theirs in other._spans.items():
            mine = self._spans.setdefault(index, _Counts())
            mine.checked = max(mine.checked, theirs.checked)
            mine.failed = max(mine.failed, theirs.failed)
            mine.told = max(mine.told, theirs.told)
            mine.logged += theirs.logged

    def spans(self) -> list[Span]:
        if self.first is None or self.last is None:
            return []
        spans = []
        for index in range(self.first >> self._shift, (self.last >> self._shift) + 1):
            counts = self._spans.get(index, _Counts())
            first = max(self.first, index << self._shift)
            last = min(self.last, ((index + 1) << self._shift) - 1)
            findings = max(counts.told, counts.logged)
            spans.append(Span(first, last, counts.checked, counts.failed, findings))
        return spans

    def _coarsen(self) -> None:
        fine, self._spans = self._spans, {}
        self._shift += 1
        for index, part in fine.items():
            whole = self._spans.setdefault(index >> 1, _Counts())
            whole.checked += part.checked
            whole.failed += part.failed
            whole.told += part.told
            whole.logged += part.logged
