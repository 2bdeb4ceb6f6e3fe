"""From trials to rates, with 95% confidence intervals."""

import math
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from scipy import stats

from eval.fault_models import CATALOGUE, CONTROLS
from eval.op_faults import OP_EXPERIMENTS, OP_FAULTS
from eval.plan import ERROR_SIZES, INTERVALS, PAIRED
from eval.trial import METHODS, RUNS, Trial

CONFIDENCE = 0.95
EXPERIMENTS = (
    *("onset", "replay", "element", "interval", *PAIRED),
    *("onset-steps", "steps", "training", *OP_EXPERIMENTS),
)


@dataclass(frozen=True)
class Rate:
    """``low`` and ``high`` are Clopper and Pearson's exact interval."""

    count: int
    of: int
    low: float
    high: float

    @property
    def share(self) -> float:
        return self.count / self.of

    @property
    def percents(self) -> tuple[float, float]:
        """The interval, rounded outwards."""
        return math.floor(1000 * self.low) / 10, math.ceil(1000 * self.high) / 10

    def __str__(self) -> str:
        if not self.of:
            return "no trials"
        return "{:,} of {:,} ({:g}% to {:g}%)".format(self.count, self.of, *self.percents)


def rate(outcomes: Iterable[object]) -> Rate:
    truths = [bool(outcome) for outcome in outcomes]
    count, total, tail = sum(truths), len(truths), (1 - CONFIDENCE) / 2
    low = stats.beta.ppf(tail, count, total - count + 1) if count else 0
    high = stats.beta.isf(tail, count + 1, total - count) if count < total else 1
    return Rate(count, total, float(low), float(high))


def detections(trials: Sequence[Trial]) -> dict[str, Rate]:
    """By method, of the trials that all of them took."""
    methods = [name for name in METHODS if any(name in trial.detected for trial in trials)]
    common = [t for t in trials if all(n in t.detected and n not in t.declined for n in methods)]
    return {name: rate(trial.detected[name] for trial in common) for name in methods}


@dataclass(frozen=True)
class Mean:
    """``margin`` is half of Student's interval, which one value does not have."""

    value: float
    margin: float | None
    of: int


def mean(values: Iterable[float | None]) -> Mean | None:
    """Of the values that are not None."""
    known = [value for value in values if value is not None]
    if len(known) < 2:
        return Mean(known[0], None, 1) if known else None
    factor = stats.t.isf((1 - CONFIDENCE) / 2, len(known) - 1)
    margin = float(factor * statistics.stdev(known) / len(known) ** 0.5)
    return Mean(statistics.fmean(known), margin, len(known))


class Group:
    """The trials of one fault in one experiment.

    A fault's rates are over its trials that changed a stored bit, and a control's are over all.
    """

    def __init__(self, experiment: str, fault: str, trials: Sequence[Trial]) -> None:
        counted = [trial for trial in trials if trial.changed or fault in CONTROLS]
        planted = [trial for trial in counted if trial.planted]
        self.experiment, self.fault, self.trials = experiment, fault, len(trials)
        self.changed = sum(trial.changed for trial in trials)
        self.found = rate(trial.found for trial in counted)  # by corechecker
        self.detected = dict.fromkeys(trials[0].detected, rate(())) | detections(counted)
        self.detected_harmless = rate(t.found for t in trials if t.planted and not t.changed)
        self.right_sm = rate(trial.rightly_named for trial in planted)
        self.convicted = rate(trial.convicted == trial.planted for trial in planted)
        self.exact = rate(t.exact for t in counted if fault not in CONTROLS and t.exact is not None)
        self.healthy_sm_named = rate(trial.wrongly_named for trial in trials)
        self.suspected = rate(trial.suspected for trial in trials if trial.suspected is not None)
        self.tiles_repaired = sum(trial.repaired for trial in trials)
        self.repaired_per_trial = mean(trial.repaired for trial in counted)
        self.steps_to_detection = mean(trial.steps_to_detection for trial in trials)
        self.steps_to_conviction = mean(trial.steps_to_conviction for trial in trials)
        self.problems = sum(trial.problem is not None for trial in trials)


def grouped(trials: Sequence[Trial]) -> dict[tuple[str, str], list[Trial]]:
    """By experiment and fault, in the order of the report."""
    order = [*CATALOGUE, *ERROR_SIZES, *INTERVALS, *OP_FAULTS]
    members: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        members.setdefault((trial.experiment, trial.fault), []).append(trial)
    kinds = sorted(members, key=lambda kind: (EXPERIMENTS.index(kind[0]), order.index(kind[1])))
    return {kind: members[kind] for kind in kinds}


def groups(trials: Sequence[Trial]) -> list[Group]:
    return [Group(*kind, members) for kind, members in grouped(trials).items()]


def select(trials: Iterable[Trial], experiment: str, *faults: str) -> list[Trial]:
    """With no ``faults``, all of that experiment."""
    return [t for t in trials if t.experiment == experiment and (not faults or t.fault in faults)]


def among(groups: Iterable[Group], *experiments: str, controls: bool = False) -> list[Group]:
    """The faults of those experiments, or else their controls."""
    return [g for g in groups if g.experiment in experiments and (g.fault in CONTROLS) == controls]


@dataclass(frozen=True)
class HeldOut:
    """One run's held-out loss over the batches. Both means are None if any is not finite."""

    fault: str
    number: int
    run: str
    course: str  # what it did
    loss: Mean | None
    over_healthy: Mean | None  # batch by batch


def held_out(trials: Sequence[Trial]) -> list[HeldOut]:
    rows = []
    for trial in trials:
        for run in RUNS if trial.held_out else ():
            pairs = list(zip(trial.held_out[run], trial.held_out["healthy"], strict=True))
            gaps = [mine - its for mine, its in pairs if mine is not None and its is not None]
            loss = None if None in trial.held_out[run] else mean(trial.held_out[run])
            gap = mean(gaps) if len(gaps) == len(pairs) else None
            course = trial.courses.get(run, "not recorded")
            rows.append(HeldOut(trial.fault, trial.number, run, course, loss, gap))
    return rows
