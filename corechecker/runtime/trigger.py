"""Tells a suspicious step by its loss, gradient norm and activations. It accuses nobody."""

import bisect
import enum
import math
from collections import deque
from typing import NamedTuple

WINDOW = 64
"""The steps that make the recent range."""

FAR_ABOVE = 4, 4, 16
"""For each of the Readings. One odd token can make an activation, but hardly a sum."""

FAR_BELOW = 1e6
"""A healthy loss may fall fast, so downwards only a collapse counts."""

APART = 2
"""Rounding, and the choices of experts that it flips, move no loss or norm by this factor."""

FIRST_PAUSE, LONGEST_PAUSE = 4, 1024


class Anomaly(enum.IntEnum):
    NONE = 0
    OUTLIER = 1
    NON_FINITE = 2


class Readings(NamedTuple):
    """Magnitudes, on one rank. None where the step has none."""

    loss: float | None = None
    norm: float | None = None
    activation: float | None = None


class RecentRange:
    def __init__(self, far_above: float) -> None:
        self._far_above = far_above
        self._values: deque[float] = deque()
        self._ordered: list[float] = []

    def judge(self, value: float | None) -> Anomaly:
        if value is not None and not math.isfinite(value):
            return Anomaly.NON_FINITE
        if value is None or not (ordered := self._ordered):
            return Anomaly.NONE
        top = ordered[-1 - len(ordered) // 8]  # so that one spike does not hide the next
        is_usual = ordered[0] / FAR_BELOW <= value <= top * self._far_above
        return Anomaly.NONE if is_usual else Anomaly.OUTLIER

    def add(self, value: float | None) -> None:
        if value is not None and math.isfinite(value):
            self._values.append(value)
            bisect.insort(self._ordered, value)
            if len(self._values) > WINDOW:
                del self._ordered[bisect.bisect_left(self._ordered, self._values.popleft())]


def new_ranges() -> list[RecentRange]:
    return list(map(RecentRange, FAR_ABOVE))


def are_apart(one: float | None, other: float | None) -> bool:
    """Whether two runs of a step differ by more than rounding can explain."""
    if one is None or other is None:
        return one is not other
    if not (math.isfinite(one) and math.isfinite(other)):
        return math.isfinite(one) or math.isfinite(other)
    return max(one, other) > APART * min(one, other)


class Backoff:
    """Each time that an anomaly is the job's own, the next ones are left alone for longer."""

    def __init__(self) -> None:
        self._pause, self._until = 0, -1

    def allows(self, step: int) -> bool:
        return step > self._until

    def extend(self, step: int) -> None:
        is_recent = step <= self._until + LONGEST_PAUSE
        self._pause = min(max(4 * self._pause * is_recent, FIRST_PAUSE), LONGEST_PAUSE)
        self._until = step + self._pause
