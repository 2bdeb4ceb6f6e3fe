"""The tables of one campaign's report."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from eval import summary, tables
from eval.errors import UsageError
from eval.fault_models import CONTROLS
from eval.headline import headline
from eval.op_faults import OP_EXPERIMENTS
from eval.plan import INTERVALS, PAIRED
from eval.results import Results
from eval.sheet import Cell, Sheet
from eval.summary import Group, Rate, mean, rate
from eval.targets import Target
from eval.trial import METHODS, OURS, Trial

NOT_MEASURED = "not measured"

_COLUMNS: dict[str, Callable[[Group], Cell]] = {
    "Fault": lambda g: g.fault,
    "Control": lambda g: g.fault,
    "Error over RMS": lambda g: g.fault,
    "Experiment": lambda g: g.experiment,
    "Trials": lambda g: g.trials,
    "Changed a bit": lambda g: g.changed,
    "Failed the checksum": lambda g: g.suspected,
    "Detected": lambda g: g.found,
    "Right SM": lambda g: g.right_sm,
    "Healthy SM named": lambda g: g.healthy_sm_named,
    "Ended with healthy bits": lambda g: g.exact,
    "Detected with no bit changed": lambda g: g.detected_harmless,
    "Steps to detection": lambda g: g.steps_to_detection,
    "Steps to conviction": lambda g: g.steps_to_conviction,
    "Tiles repaired a trial": lambda g: g.repaired_per_trial,
}
_COUNTS = ("Trials", "Changed a bit")
_OUTCOMES = ("Detected", "Right SM", "Ended with healthy bits")


def sheets(
    results: Results, groups: Sequence[Group], targets: Sequence[Target]
) -> dict[str, Sheet]:
    """By file name."""
    trials = results.trials
    ran = [method for method in METHODS if any(method in trial.detected for trial in trials)]
    methods = [METHODS[method] for method in ran]
    of = functools.partial(summary.among, groups)
    detectors = ("Fault", *_COUNTS, *methods, "Detected with no bit changed")
    stepped = ("Fault", *_COUNTS, *_OUTCOMES, "Healthy SM named", "Steps to detection")
    stepped_to = (*stepped, "Steps to conviction", "Tiles repaired a trial")
    return {
        "headline": Sheet(
            ("Measure", *methods),
            [(title, *map(rates.get, ran)) for title, rates in headline(trials).items()],
        ),
        "targets": Sheet(
            ("Target", "Result", "Status"),
            [(t.text, t.measured, t.status) for t in targets if t.is_held],
        ),
        "other-rates": Sheet(
            ("Rate", "Result"),
            [(t.text, t.measured) for t in targets if t.status == "no target" and t.trials],
        ),
        **_misses(trials),
        "declined": _declined(trials),
        "onset": beside(
            "Fault", {"anywhere": of("onset"), "at the start": of("replay")}, _OUTCOMES
        ),
        "detectors": _by_group(of("onset"), detectors),
        "detectors-at-start": _by_group(of("replay"), detectors),
        "controls": _by_group(
            of("onset", "replay", *PAIRED, "steps", controls=True),
            ("Control", "Experiment", *methods, "Healthy SM named"),
        ),
        "elements": _by_group(
            of("element"), ("Error over RMS", *_COUNTS, "Failed the checksum", *methods)
        ),
        "sensitivity": _sensitivity(trials),
        "intervals": _intervals(trials, overheads(results)),
        "emulated": beside(
            "Fault", {name: of(name) for name in PAIRED}, ("Changed a bit", *_OUTCOMES)
        ),
        **_paired(trials),
        "onset-steps": _by_group(of("onset-steps"), stepped_to),
        "steps": _by_group(of("steps"), stepped_to),
        **{
            name: _by_group(of(name), [column for column in stepped if column != "Right SM"])
            for name in OP_EXPERIMENTS
        },
        "training": _by_group(
            of("training"), ("Fault", *_COUNTS, METHODS[OURS], METHODS["watch"], *_OUTCOMES[1:])
        ),
        "held-out": _held_out(trials),
        **_overhead(results),
    }


def _cell(group: Group | None, column: str) -> Cell:
    if group is None:
        return None
    if column in _COLUMNS:
        return _COLUMNS[column](group)
    (method,) = (method for method, title in METHODS.items() if title == column)
    return group.detected.get(method)


def _by_group(groups: Sequence[Group], columns: Sequence[str]) -> Sheet:
    return Sheet(columns, [[_cell(group, column) for column in columns] for group in groups])


def beside(first: str, sides: Mapping[str, Sequence[Group]], columns: Sequence[str]) -> Sheet:
    """A row for each fault, and each of ``columns`` once for each side that has any group."""
    by_fault = {side: {g.fault: g for g in groups} for side, groups in sides.items() if groups}
    cells = [(column, side) for column in columns for side in by_fault]
    faults = dict.fromkeys(fault for groups in by_fault.values() for fault in groups)
    return Sheet(
        (first, *(f"{column}, {side}" for column, side in cells)),
        [
            (fault, *(_cell(by_fault[side].get(fault), column) for column, side in cells))
            for fault in faults
        ],
    )


def _declined(trials: Sequence[Trial]) -> Sheet:
    rows: list[Sequence[Cell]] = []
    for (experiment, fault), members in summary.grouped(trials).items():
        if declined := [t for t in members if not t.detected.keys().isdisjoint(t.declined)]:
            by = "; ".join(METHODS[name] for name in declined[0].declined)
            rows.append((fault, experiment, by, len(declined), rate(t.found for t in declined)))
    return Sheet(("Fault", "Experiment", "Declined by", "Trials", METHODS[OURS]), rows)


def _sensitivity(trials: Sequence[Trial]) -> Sheet:
    fused = summary.grouped([t for t in trials if t.suspected_by_rows is not None])
    rows: list[Sequence[Cell]] = [
        (size, rate(t.suspected for t in each), rate(t.suspected_by_rows for t in each))
        for (experiment, size), each in fused.items()
        if experiment == "element"
    ]
    return Sheet(("Error over RMS", "Failed the fused check", "Failed the row check"), rows)


def _misses(trials: Sequence[Trial]) -> dict[str, Sheet]:
    kinds: dict[str, Callable[[Trial], object]] = {
        "Not detected": lambda t: not t.found,
        "SM not named": lambda t: t.planted and not t.rightly_named,
        # Strikes between checked steps have a table of their own.
        "Not wholly repaired": lambda t: (
            t.exact is False and t.fault not in CONTROLS and t.fault not in INTERVALS
        ),
    }
    counts: list[Sequence[Cell]] = []
    listed: list[Sequence[Cell]] = []
    for (experiment, fault), members in summary.grouped(trials).items():
        changed = [trial for trial in members if trial.changed]
        missed = [trial for trial in changed if any(test(trial) for test in kinds.values())]
        if missed:
            totals = (sum(bool(test(trial)) for trial in missed) for test in kinds.values())
            counts.append((fault, experiment, len(changed), *totals))
        for trial in sorted(missed, key=lambda trial: trial.number):
            what = ", ".join(kind for kind, test in kinds.items() if test(trial))
            listed.append((experiment, fault, trial.number, what, trial.drawn or trial.site))
    return {
        "missed": Sheet(("Fault", "Experiment", "Changed a bit", *kinds), counts),
        "missed-trials": Sheet(("Experiment", "Fault", "Trial", "Miss", "Drawn"), listed),
    }


def overheads(results: Results) -> dict[str, str]:
    """By mode, what a GPU has measured for this model: in this campaign, or else on record."""
    settings, timed, found = results.settings, results.overhead or {"modes": {}}, {}
    is_as_on_record = settings["weights"] != "tiny" and "ranks" not in settings
    for row in tables.OVERHEAD.rows() if is_as_on_record else ():
        if row["model"] == settings["model"]:
            try:
                share = float(row["overhead"])
            except ValueError as error:
                raise UsageError(f"{tables.FOLDER / tables.OVERHEAD.name}: {error}.") from error
            found[row["mode"]] = f"{share:.1%} on {row['gpu']}, commit {row['commit']}"
    for mode, each in timed["modes"].items():
        found[mode] = f"{each['overhead']['median']:.1%} on {settings['hardware']}"
    return found


def _intervals(trials: Sequence[Trial], overhead: Mapping[str, str]) -> Sheet:
    rows: list[Sequence[Cell]] = []
    for (experiment, name), members in summary.grouped(trials).items():
        if experiment == "interval":
            every, strikes = INTERVALS[name]
            steps = sorted(trial.steps_to_detection or math.inf for trial in members)
            most = steps[math.ceil(0.95 * len(steps)) - 1]
            rows.append(
                (
                    every,
                    str(strikes),
                    rate(trial.found for trial in members),
                    mean(trial.steps_to_detection for trial in members),
                    int(most) if most < math.inf else None,
                    mean(trial.strikes_passed for trial in members),
                    overhead.get(f"every={every}", NOT_MEASURED),
                )
            )
    steps_columns = "Steps to detection", "95% within", "Strikes that passed"
    return Sheet(("every", "Strikes a step", "Detected", *steps_columns, "Overhead"), rows)


def _paired(trials: Sequence[Trial]) -> dict[str, Sheet]:
    emulated, simulated = ({t.key[1:]: t for t in trials if t.experiment == e} for e in PAIRED)

    def verdict(trial: Trial) -> str:
        return "right SM" if trial.rightly_named else "detected" if trial.found else "no finding"

    def found(of: Mapping[tuple[str, int], Trial], path: str | None) -> Rate:
        faint = (t for t in of.values() if t.fault == "once-faint" and t.changed)
        return rate(trial.found for trial in faint if path in (None, trial.first_path))

    by_path: list[Sequence[Cell]] = [
        *(
            (
                f"Kernels, {path}",
                sum(t.paths.count(path) for t in emulated.values()),
                found(emulated, path),
            )
            for path in dict.fromkeys(path for t in emulated.values() for path in t.paths)
        ),
        ("Simulator", sum(len(t.paths) for t in simulated.values()), found(simulated, None)),
    ]
    differing = [
        (*key, ours.drawn, verdict(ours), verdict(other))
        for key, ours in sorted(emulated.items())
        if (other := simulated.get(key)) and ours.changed and other.changed
        if verdict(ours) != verdict(other)
    ]
    return {
        "paths": Sheet(("Path", "GEMMs", "once-faint detected"), by_path if emulated else []),
        "differences": Sheet(("Fault", "Trial", "Drawn", "Emulated", "Simulated"), differing),
    }


def _held_out(trials: Sequence[Trial]) -> Sheet:
    runs: dict[tuple[str, str], list[summary.HeldOut]] = {}
    for each in summary.held_out(trials):
        if each.run != "healthy":
            runs.setdefault((each.fault, each.run), []).append(each)
    rows = [
        (
            *kind,
            "; ".join(f"{did} ({n})" for did, n in Counter(e.course for e in members).items()),
            rate(each.loss is None for each in members),
            mean(each.loss.value for each in members if each.loss),
            mean(each.over_healthy.value for each in members if each.over_healthy),
        )
        for kind, members in runs.items()
    ]
    columns = "Fault", "Run", "What it did", "Not finite", "Loss", "Less the healthy run's"
    return Sheet(columns, rows, 4)


def _overhead(results: Results) -> dict[str, Sheet]:
    if not (timed := results.overhead):
        return {}
    modes: list[Sequence[Cell]] = [
        (
            mode,
            *(100.0 * each["overhead"][figure] for figure in ("median", "lowest", "highest")),
            each["overhead"]["blocks"],
            round(each["extra_peak_bytes"] / 2**20),
            None,
        )
        for mode, each in timed["modes"].items()
    ]
    modes += [(mode, *[None] * 5, reason) for mode, reason in timed["skipped"].items()]
    plain, checked = (timed["split_s"][mode] for mode in ("unprotected", "every=1"))
    parts = [
        (part, 1e3 * plain[part], 1e3 * checked[part], 1e3 * (checked[part] - plain[part]))
        for part in plain
    ]
    columns = "Mode", "Median, %", "Lowest, %", "Highest, %", "Blocks", "Extra MiB", "Skipped"
    return {
        "overhead": Sheet(columns, modes, 2),
        "overhead-split": Sheet(("Part", "Unprotected, ms", "every=1, ms", "Added, ms"), parts),
    }
