"""The few rates that sum up a campaign."""

from collections.abc import Sequence

from eval.fault_models import CATALOGUE, MIX
from eval.summary import Rate, detections, rate, select
from eval.trial import OURS, Trial

ELEMENT_SIZE = "5e-3"

_BEGINS = {"onset": "beginning anywhere", "replay": "there as a step begins"}


def over_limit(trials: Sequence[Trial], experiment: str) -> list[Trial]:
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
        named = rate(trial.rightly_named for trial in over_limit(trials, experiment))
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
