"""The experiments on captured GEMMs: which ones a trial runs, and where its fault begins."""

import random
from collections.abc import Sequence

from corechecker.runtime.schedule import Schedule
from eval.capture import Captured
from eval.plan import INTERVALS, Plan
from eval.replay import Replayer, Step
from eval.trial import OURS, Trial

OPENING = 4
"""The GEMMs with which a step begins, where its opening audits fall."""

MOST_STRIKES = 20
"""In checked steps. After these an ``interval`` trial counts as a miss."""


class ReplayTrials:
    def __init__(self, replayer: Replayer, steps: Sequence[Sequence[Captured]], plan: Plan) -> None:
        self._replayer, self._steps, self._gemms = replayer, steps, plan.replay_gemms

    def replay(self, trial: Trial, chance: random.Random) -> None:
        """One short step, with the fault there as it begins."""
        drawn = chance.choices(chance.choice(self._steps), k=self._gemms)
        self._replayer.run(trial, chance, [Step(drawn)])

    def onset(self, trial: Trial, chance: random.Random) -> None:
        """Some of the rest of a step from a GEMM drawn at random, and some of the next step.

        The first step gets no audit at all, so that those which open a step cannot flatter it.
        """
        number, half = chance.randrange(len(self._steps)), self._gemms // 2
        first, second = self._steps[number], self._steps[(number + 1) % len(self._steps)]
        trial.onset = chance.random()
        rest = _abridged(first[int(trial.onset * len(first)) :], 1, half, chance)
        following = _abridged(second, OPENING, self._gemms - half, chance)
        self._replayer.run(trial, chance, [Step(rest, audited=False), Step(following)])

    def element(self, trial: Trial, chance: random.Random) -> None:
        """One wrong accumulator element in one GEMM."""
        size = float(trial.fault) * chance.choice((-1, 1))
        self._replayer.strike(trial, chance, self._any(chance), kind="offset", size=size)

    def interval(self, trial: Trial, chance: random.Random) -> None:
        """Single flips at random times, until one is found. Only those in checked steps are run."""
        every, strikes = INTERVALS[trial.fault]
        schedule, now = Schedule(every), chance.uniform(0, every)
        first, checked, trial.strikes_passed = int(now), 0, 0
        while checked < MOST_STRIKES:
            now += chance.expovariate(strikes)
            if schedule.is_due(int(now)):
                checked += 1
                self._replayer.strike(
                    trial, chance, self._any(chance), bit=chance.randrange(16, 32)
                )
                if trial.found:
                    break
            trial.strikes_passed += 1
        trial.steps = int(now) - first + 1
        trial.steps_to_detection = trial.steps if trial.found else None
        trial.detected, trial.exact = {OURS: trial.found}, not trial.strikes_passed

    def _any(self, chance: random.Random) -> Captured:
        return chance.choice(chance.choice(self._steps))


def _abridged(
    gemms: Sequence[Captured], opening: int, most: int, chance: random.Random
) -> list[Captured]:
    """The ``opening`` first, and others drawn at random, in their order."""
    others = range(opening, len(gemms))
    drawn = chance.sample(others, min(max(most - opening, 0), len(others)))
    return [*gemms[:opening], *(gemms[index] for index in sorted(drawn))]
