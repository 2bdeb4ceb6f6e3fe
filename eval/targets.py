"""The few rates that sum up a campaign, and what the detector is held to."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from eval.fault_models import CATALOGUE, MIX
from eval.op_faults import OP_EXPERIMENTS, OP_FAULTS, RECURRING_STEPS
from eval.summary import Rate, detections, rate, select
from eval.trial import OURS, Trial

TRIALS = 5000
TILE_ROWS = 10**7
DEEPEST = 2048
AUDIT_STEPS = 20
ELEMENT_SIZE = "5e-3"
_BEGINS = {"onset": "beginning anywhere", "replay": "there as a step begins"}

Status = Literal["met", "missed", "too few trials", "no target"]


@dataclass(frozen=True)
class Target:
    text: str
    measured: str
    status: Status
    trials: int

    @property
    def is_held(self) -> bool:
        """Whether it is a target, on which the campaign has any trial."""
        return self.status != "no target" and self.trials > 0


def _over_limit(trials: Sequence[Trial], experiment: str) -> list[Trial]:
    """Those whose fault is persistent, and moved a stored value by more than the limit."""
    moved = (trial for trial in select(trials, experiment) if trial.gemms_over_limit)
    return [trial for trial in moved if CATALOGUE[trial.fault].persistent]


def headline(trials: Sequence[Trial]) -> dict[str, dict[str, Rate]]:
    """By method. Detection is counted where a stored bit changed."""

    def changed(experiment: str) -> list[Trial]:
        return [trial for trial in select(trials, experiment) if trial.changed and trial.planted]

    rows = {}
    for experiment, begins in _BEGINS.items():
        mixed = [trial for trial in changed(experiment) if trial.fault == MIX]
        others = [trial for trial in changed(experiment) if trial.fault != MIX]
        named = rate(trial.rightly_named for trial in _over_limit(trials, experiment))
        rows[f"Detected: the realistic mix, {begins}"] = detections(mixed)
        rows[f"Detected: the other faults, {begins}"] = detections(others)
        rows[f"Right SM: persistent faults over the limit, {begins}"] = {OURS: named}
    for size in ELEMENT_SIZE, "2e-3":
        elements = detections([trial for trial in changed("element") if trial.fault == size])
        rows[f"Detected: one element off by {float(size):.1%} of its tile's RMS"] = elements
    for experiment, where in (
        ("onset-steps", "in whole steps, beginning anywhere"),
        ("emulated", "on the compiled kernels, emulated"),
        ("simulated", "in the simulator, on the same trials"),
    ):
        rows[f"Detected: all faults {where}"] = detections(changed(experiment))
    rows["A healthy SM named, in all trials"] = {OURS: rate(t.wrongly_named for t in trials)}
    return {title: rates for title, rates in rows.items() if OURS in rates and rates[OURS].of}


def assess(trials: Sequence[Trial], *, tiny: bool) -> list[Target]:
    """A ``tiny`` model gives an SM a few tiles a step, so only the safety targets hold for it."""
    of = functools.partial(select, trials)

    def at_least(share: float | None, text: str, outcomes: Iterable[object]) -> Target:
        measured = rate(outcomes)
        status = "no target" if tiny or share is None else _status(measured, share)
        return Target(text, str(measured), status, measured.of)

    def flips(experiment: str) -> list[Trial]:
        return [t for t in of(experiment) if t.changed and OP_FAULTS[t.fault].deterministic]

    # Any trial can miss this target, but only those with a random onset count towards it.
    begun_anywhere = len(of("onset")) + len(of("onset-steps"))
    straying = rate(trial.stray_findings for trial in trials if trial.experiment in OP_EXPERIMENTS)
    accusing = rate(trial.wrongly_named for trial in trials)
    healthy = [trial for trial in trials if trial.fault == "no-fault"]
    rows, alarms = sum(t.tile_rows for t in healthy), sum(t.found for t in healthy)
    problems = sum(trial.problem is not None for trial in trials)
    planted = [trial for trial in of("replay") if trial.planted]
    elements = [
        trial
        for trial in of("element", ELEMENT_SIZE)
        if trial.precision == "bf16" and (trial.depth or 0) <= DEEPEST
    ]
    return [
        Target(
            f"No healthy SM is named in {TRIALS:,} trials with a random onset",
            f"named in {accusing}; {begun_anywhere:,} were onset trials",
            _never(accusing.count, enough=begun_anywhere >= TRIALS),
            len(trials),
        ),
        Target(
            f"No finding in {TILE_ROWS:,} healthy tile rows",
            f"{alarms} trials with findings, in {rows:,} rows",
            _never(alarms, enough=rows >= TILE_ROWS),
            len(healthy),
        ),
        Target(
            "Every trial gets a verdict",
            f"{problems} could not be checked",
            _never(problems, enough=bool(trials)),
            len(trials),
        ),
        at_least(
            0.99,
            "With a random onset, the right SM by the end of the next checked step, for 99% of "
            "persistent faults that move a stored value by more than the limit",
            (trial.rightly_named for trial in _over_limit(trials, "onset")),
        ),
        at_least(
            0.99,
            "With a random onset, 99% of the realistic mix is found where it changed a stored bit",
            (trial.found for trial in of("onset", MIX) if trial.changed),
        ),
        at_least(
            0.99,
            "From the start of a step, the right SM in 99% of trials where stored values of two or "
            "more GEMMs moved by more than the limit",
            (trial.rightly_named for trial in planted if trial.gemms_over_limit >= 2),
        ),
        at_least(
            None,
            "From the start of a step, the right SM where stored values of two or more GEMMs moved "
            "by more than the limit and one unit in the last place",
            (trial.rightly_named for trial in planted if trial.gemms_over_rounding >= 2),
        ),
        at_least(
            1,
            "The original's pattern is traced to its SM within one checked step",
            (trial.steps_to_naming == 1 for trial in of("steps", "original", "burst")),
        ),
        at_least(
            0.95,
            "One wrong element of 0.5% of the tile's RMS fails the checksum 95% of the time "
            f"(bf16, K up to {DEEPEST:,})",
            (trial.suspected for trial in elements),
        ),
        at_least(
            0.95,
            "Such an element is found and repaired 95% of the times that it changes a stored bit",
            (trial.found and trial.exact for trial in elements if trial.changed),
        ),
        at_least(
            1,
            "A persistent fault below the limit, or in the cast and store, is found within "
            f"{AUDIT_STEPS} steps",
            (
                trial.steps_to_detection is not None and trial.steps_to_detection <= AUDIT_STEPS
                for trial in of("steps", "below-limit", "store")
            ),
        ),
        at_least(
            1,
            "A one-off flip in a deterministic op, a vendor's GEMM or a saved activation is found "
            "in its step",
            (trial.found for trial in flips("one-off")),
        ),
        at_least(
            1,
            "A flip that recurs in one call of each step is found within "
            f"{RECURRING_STEPS} steps at the default",
            (trial.found for trial in flips("recurring")),
        ),
        at_least(
            None,
            "A flip that repeats exactly in every run of its call is found",
            (trial.found for trial in flips("repeating")),
        ),
        Target(
            "A flip in one op gives no finding in an op without a fault",
            f"some in {straying}",
            _never(straying.count, enough=bool(straying.of)),
            straying.of,
        ),
    ]


def _never(count: int, *, enough: bool) -> Status:
    return "missed" if count else "met" if enough else "too few trials"


def _status(measured: Rate, share: float) -> Status:
    if measured.of and measured.share >= share:
        return "met"
    return "missed" if measured.high < share else "too few trials"
