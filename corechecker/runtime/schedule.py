"""Which steps are checked."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable

FIRST_INTERVAL = 4
"""Leaves two steps for the vendor's kernels to warm up before one is timed."""

GROWTH = 4
"""The most that an interval may grow at once, so that one slow step cannot end all checking."""

HEADROOM = 0.8
"""The share of the budget that is planned with. The rest covers noise and the timing's syncs."""

WATCHED_STEPS = 100
"""After a rerun has recovered a step, this many are all checked."""

SAMPLES = 5
BASELINE_AGE = 100
"""When every step is checked, one in this many is not, to keep the baseline current."""


class Schedule:
    """Steps 0, ``every``, 2 * ``every`` and so on."""

    def __init__(self, every: int) -> None:
        self.interval = every
        self._extra: int | None = None

    def is_due(self, step: int) -> bool:
        return step % self.interval == 0 or step == self._extra

    def add(self, step: int) -> None:
        """Makes the next step due, whatever its number."""
        self._extra = step

    def begin(self, step: int) -> None:
        """Called as each step starts."""

    def end(self, step: int) -> int:
        """Called as a step ends well. Returns the interval that this rank would like."""
        return self.interval

    def agree(self, step: int, interval: int) -> None:
        """Called after a checked step, with the longest interval that any rank would like."""


class BudgetSchedule(Schedule):
    """Spaces the checked steps so that they add at most ``budget`` to the run's wall-clock time.

    It times each checked step and the unchecked step before it, from idle GPU to idle GPU. No other
    step waits for the GPU.
    """

    def __init__(self, budget: float, first_step: int, wait: Callable[[], None]) -> None:
        super().__init__(FIRST_INTERVAL)
        self._budget, self._wait = budget, wait
        self._due = self._baseline_step = first_step
        self._started = 0.0
        self._last_check: tuple[int, float] | None = None  # the step, and when it ended
        self._checked: deque[float] = deque(maxlen=SAMPLES)
        self._unchecked: deque[float] = deque(maxlen=SAMPLES)
        self._paces: deque[float] = deque(maxlen=SAMPLES)

    def is_due(self, step: int) -> bool:
        return step >= self._due

    def add(self, step: int) -> None:
        self._due = min(self._due, step)

    def begin(self, step: int) -> None:
        if self.is_due(step + 1):
            self._started = self._now()

    def end(self, step: int) -> int:
        if self.is_due(step):
            return self._end_checked(step)
        if self.is_due(step + 1):
            self._unchecked.append(self._now() - self._started)
            self._baseline_step = step
        return self.interval

    def agree(self, step: int, interval: int) -> None:
        self.interval, self._due = interval, step + interval

    def _end_checked(self, step: int) -> int:
        now = self._now()
        last, self._last_check = self._last_check, (step, now)
        if last is None or not self._unchecked:  # the first one compiles the kernels
            return FIRST_INTERVAL
        baseline = statistics.median(self._unchecked)
        self._checked.append(now - self._started)
        # A whole unchecked step, with the optimizer and the data loader.
        self._paces.append((self._started - last[1] + baseline) / (step - last[0]))
        extra = statistics.median_low(self._checked) - baseline
        wanted = math.ceil(extra / (HEADROOM * self._budget * statistics.median_low(self._paces)))
        shortest = 2 if step - self._baseline_step >= BASELINE_AGE - 1 else 1
        return max(shortest, min(wanted, GROWTH * self.interval))

    def _now(self) -> float:
        self._wait()
        return time.perf_counter()
