"""Which op sites get a twin in which checked step.

A site is an op and the ordinal of its call in a step. Every op has a turn in each cycle of
1/``twins`` checked steps, and so has every site, unless that would cost more than ``twins`` of the
time: then the sites are spread over several cycles.

Intercepting an op costs host time even when nothing is done with it, so only a cycle's first step,
the profiling step, sees all ops. The others see an op only in its turn, and only in a window around
the sites that are due. The step's GEMMs, which are seen anyway, tell when that opens and closes.
"""

import bisect
import functools
import itertools
import math
import random
import zlib
from collections import deque
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

BYTES_PER_SECOND, FLOPS_PER_SECOND = 2.5e12, 5e14
LAUNCH_SECONDS, SYNC_SECONDS = 5e-6, 3e-5
"""Roughly an H100's. Costs are estimated and not timed, so that a run's turns always repeat."""

MOST_CYCLES = 10


def size_of(tensors: Iterable[torch.Tensor]) -> int:
    """In bytes. A broadcast dimension takes none."""
    size = 0
    for x in tensors:
        if x.is_contiguous():
            size += x.nbytes
        else:
            size += x.itemsize * math.prod(itertools.compress(x.shape, x.stride()))
    return size


def run_seconds(read: int, written: int, flops: int) -> float:
    return max((read + written) / BYTES_PER_SECOND, flops / FLOPS_PER_SECOND, LAUNCH_SECONDS)


def twin_seconds(run: float, read: int, written: int) -> float:
    """A copy of the arguments, a second run, a fingerprint of each result, and the wait."""
    return run + 2 * (read + written) / BYTES_PER_SECOND + SYNC_SECONDS


class Window(NamedTuple):
    """Where an op's due sites lie, in counts of the GEMMs that the step has checked by then."""

    opens: int
    closes: int
    ordinal: int  # of the op's first call in the window


class TwinSchedule:
    def __init__(self, share: float) -> None:
        self.cycle = math.ceil(1 / share - 1e-9) if share > 1e-9 else 0
        self.cycles = 1
        """How many it takes until every site has had its turn."""

        self._steps = self._turn = self._round = 0
        self._everything = False
        self._turns: dict[str, list[int]] = {}
        self._spans: dict[int, dict[str, tuple[int, int]]] = {}  # a turn's first and last sites
        self._gemms_before: Mapping[str, Sequence[int]] = {}
        self._gemms = 0
        self._latest_gemms: deque[int] = deque(maxlen=2)

    def advance(self, *, everything: bool = False) -> None:
        """Moves on to the next checked step. One that twins ``everything`` takes no turn."""
        self._everything = everything
        if self.cycle and not everything:
            self._round, self._turn = divmod(self._steps, self.cycle)
            self._steps += 1

    def restart(self) -> None:
        """Makes the next checked step the first of a cycle."""
        self._steps += -self._steps % max(self.cycle, 1)

    @property
    def is_profiling(self) -> bool:
        return bool(self.cycle) and (self._everything or self._turn == 0)

    def ops_due(self) -> Collection[str]:
        """Outside a profiling step."""
        return self._spans.get(self._turn, {}).keys()

    def windows(self) -> dict[str, Window]:
        """Of the ops that are due. None unless the last two steps had the profiled GEMM count."""
        if self.is_profiling or self._latest_gemms.count(self._gemms) < 2:
            return {}
        windows = {}
        for op, (first, last) in self._spans.get(self._turn, {}).items():
            gemms = self._gemms_before[op]
            ordinal = bisect.bisect_left(gemms, gemms[first])
            windows[op] = Window(gemms[first], gemms[last] + 1, ordinal)
        return windows

    def note_gemms(self, gemms: int, gemms_before: Mapping[str, Sequence[int]]) -> None:
        """Takes each checked step's count, and in a profiling step the count at each site."""
        if self.is_profiling:
            self._gemms, self._gemms_before = gemms, gemms_before
        self._latest_gemms.append(gemms)

    def is_due(self, op: str, ordinal: int) -> bool:
        if not self.cycle or self._everything:
            return bool(self.cycle)
        if ordinal and (ordinal - self._round) % self.cycles:
            return False
        if (ordinal + _hash(op)) % self.cycle == 0:  # the profiling step's own sites
            return self._turn == 0
        turns = self._turns.get(op)
        # A step may have more calls than the profiling step had.
        return turns is not None and turns[ordinal % len(turns)] == self._turn

    def learn(self, costs: Mapping[str, Sequence[float]], step: float = math.inf) -> None:
        """Divides a profiling step's sites into turns, unless it has divided the same ones.

        ``costs`` are the seconds of each site's twin, and ``step`` those of the step itself.
        """
        counts = {op: len(turns) for op, turns in self._turns.items()}
        if self.cycle < 2 or counts == {op: len(sites) for op, sites in costs.items()}:
            return
        order = random.Random(0).sample(range(1, self.cycle), min(self.cycle - 1, 100_000))
        total, spent = sum(map(sum, costs.values())), 0.0
        firsts = sum(sites[0] for sites in costs.values())
        fitting = (n for n in range(1, MOST_CYCLES) if firsts + (total - firsts) / n <= step)
        self.cycles = next(fitting, MOST_CYCLES)
        self._turns, self._spans = {}, {}
        for op in sorted(costs, key=_hash):
            turns = self._turns[op] = []
            for site, cost in enumerate(costs[op]):
                turns.append(order[int((spent + cost / 2) / total * len(order))])
                spans = self._spans.setdefault(turns[-1], {})
                spans[op] = spans.get(op, (site,))[0], site
                spent += cost


@functools.cache
def _hash(op: str) -> int:
    return zlib.crc32(op.encode())
