"""Has all ranks decide whether a step is run again, and what its rerun has shown.

checks/rerun.py is another matter: it runs one checkpointed function again, on one rank.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from corechecker.distributed import NoAnswerError, Peers
from corechecker.errors import CheckError
from corechecker.intercept.patches import Patches
from corechecker.runtime.inventory import Inventory
from corechecker.runtime.passes import Passes
from corechecker.runtime.trigger import (
    Anomaly,
    Backoff,
    Readings,
    RecentRange,
    are_apart,
    new_ranges,
)

INVENTORY_EVERY = 100
"""In steps. The first step may still add state, so the second shows what changes."""

_NAMES = "a loss", "a gradient norm", "an activation"
_UNRECORDED = "that takes checker.run(work), a Trainer, or Lightning's automatic optimization"


@dataclass(kw_only=True)
class Suspicion:
    """What became of a step's readings. All ranks have the same but for the texts."""

    sign: str | None = None  # what made it suspicious
    obstacle: str | None = None  # why it could not be run again
    rerun: bool = False
    differed: bool = False  # the rerun gave something else
    recovered: bool = False
    non_finite: bool = False  # the update gets NaN or infinity, and no loss scaler skips it


class StepReruns:
    def __init__(self) -> None:
        self.suspicion = Suspicion()
        """Of the step that is open."""

        self.obstacle: str | None = None
        """Why no step can be run again by us."""

        self._is_watched = False  # the open step has had a trigger
        self._ranges = new_ranges()
        self._backoffs = {anomaly: Backoff() for anomaly in Anomaly}
        self._first = self._latest = Readings()
        self._anomaly = Anomaly.NONE
        self._inventory: Inventory | None = None
        self._recordings = 0
        self._patches = Patches()

    def record(self, model: nn.Module) -> Passes:
        if self._inventory is None or self._recordings == 1:
            self._inventory = Inventory(model)
        elif self._recordings % INVENTORY_EVERY == 2:
            self._inventory = Inventory(model, self._inventory)
        self._recordings += 1
        passes = Passes(model, self._inventory, self._patches)
        passes.obstacle = self.obstacle
        return passes

    def is_wanted(self, step: int, passes: Passes, peers: Peers, *, unresolved: bool) -> bool:
        """A healthy step sends one number."""
        self._first = self._latest = passes.measure()
        (worst,) = _vote(peers, [max(own := self._anomalies())])
        self._anomaly, self._is_watched = Anomaly(worst), True
        self.suspicion = found = Suspicion(non_finite=worst == Anomaly.NON_FINITE)
        if not (unresolved or (worst and self._backoffs[self._anomaly].allows(step))):
            return False
        signs = (
            f"{name} of {value:.3g}"
            for name, value, anomaly in zip(_NAMES, self._first, own, strict=True)
            if anomaly
        )
        elsewhere = "an anomaly on another rank" if worst else "an unresolved finding"
        found.sign, why = " and ".join(signs) or elsewhere, passes.why_not_again()
        if any(_vote(peers, [why is not None])):
            found.obstacle = why or "another rank cannot put its state back"
        found.rerun = found.obstacle is None
        return found.rerun

    def follow(self, sign: str) -> bool:
        """A trainer with reruns of its own has begun one."""
        self._ranges = new_ranges()  # each rerun may be about another value
        self._anomaly = Anomaly.OUTLIER
        self._is_watched, self.suspicion = True, Suspicion(sign=sign, rerun=True)
        return True

    def take(self, again: Readings, first: Readings | None = None) -> bool:
        """Takes the rerun's readings. Returns whether the anomaly seems gone to this rank."""
        self._first, self._latest = first or self._first, again
        return self._has_differed() and max(self._anomalies()) < self._anomaly

    def decide(self, step: int, peers: Peers, *, was_unresolved: bool, unresolved: bool) -> None:
        """To be gone, a value must have moved far. Rounding may take one just into its range."""
        differed, worst = _vote(peers, [self._has_differed(), max(self._anomalies())])
        found = self.suspicion
        found.differed, found.non_finite = (
            bool(differed or was_unresolved),
            worst == Anomaly.NON_FINITE,
        )
        found.recovered = not unresolved and (
            was_unresolved or bool(differed and worst < self._anomaly)
        )
        if not found.recovered:
            self._backoffs[self._anomaly].extend(step)

    def end_step(self) -> Suspicion:
        """The readings that feed the update join the recent range."""
        for recent, value in zip(self._ranges, self._latest, strict=True):
            recent.add(value)
        ended, self.suspicion, self._latest = self.suspicion, Suspicion(), Readings()
        if not self._is_watched:
            ended.obstacle = self.obstacle or _UNRECORDED
        self._is_watched = False
        return ended

    def close(self) -> None:
        """Lets go of the model."""
        self._inventory = None
        self._patches.remove()

    def _anomalies(self) -> list[Anomaly]:
        return list(map(RecentRange.judge, self._ranges, self._latest))

    def _has_differed(self) -> bool:
        return any(map(are_apart, self._first, self._latest))


def _vote(peers: Peers, values: Sequence[int]) -> list[int]:
    try:
        return peers.all_reduce_max(list(map(int, values)), failure=None, patient=True)
    except NoAnswerError as cause:
        raise CheckError(
            f"The ranks could not agree whether to run a step again: {cause}. Restart the job from "
            "a checkpoint."
        ) from cause
