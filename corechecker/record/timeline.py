"""Counts over a run's steps, in a bounded number of spans."""

from collections import Counter, defaultdict
from typing import NamedTuple

MOST_SPANS = 96


class Span(NamedTuple):
    first_step: int
    last_step: int
    checked: int
    failed: int
    """Steps that could not be checked."""

    findings: int


class Timeline:
    """Spans are a power of two long and begin at a multiple of that, so any two timelines merge.

    Each counts the steps ``checked`` and ``failed``, the findings that the shared verdict ``told``
    of, and those ``logged`` by the ranks that made them.
    """

    def __init__(self) -> None:
        self._shift = 0
        self._spans: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self.first: int | None = None
        self.last: int | None = None

    def at(self, step: int) -> Counter[str]:
        self.first = step if self.first is None else min(self.first, step)
        self.last = step if self.last is None else max(self.last, step)
        while (self.last >> self._shift) - (self.first >> self._shift) >= MOST_SPANS:
            self._coarsen()
        return self._spans[step >> self._shift]

    def add_rank(self, other: "Timeline") -> None:
        """Merges another rank's view of the same steps, and may coarsen it."""
        if other.first is None or other.last is None:
            return
        self.at(other.first)
        self.at(other.last)
        while other._shift < self._shift:
            other._coarsen()
        for index, theirs in other._spans.items():
            theirs["logged"] += self._spans[index]["logged"]
            self._spans[index] |= theirs

    def spans(self) -> list[Span]:
        if self.first is None or self.last is None:
            return []
        spans = []
        for index in range(self.first >> self._shift, (self.last >> self._shift) + 1):
            counts = self._spans[index]
            first = max(self.first, index << self._shift)
            last = min(self.last, ((index + 1) << self._shift) - 1)
            findings = max(counts["told"], counts["logged"])
            spans.append(Span(first, last, counts["checked"], counts["failed"], findings))
        return spans

    def _coarsen(self) -> None:
        fine, self._spans = self._spans, defaultdict(Counter)
        self._shift += 1
        for index, part in fine.items():
            self._spans[index >> 1].update(part)
