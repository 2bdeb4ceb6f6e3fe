"""The tables of one campaign's report."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from eval import summary, tables
from eval.errors import explained
from eval.fault_models import CONTROLS
from eval.op_faults import OP_EXPERIMENTS
from eval.plan import INTERVALS, PAIRED
from eval.results import Results
from eval.sheet import Cell, Sheet
from eval.summary import Group, mean, rate
from eval.targets import headline
from eval.trial import METHODS, OURS, Trial

_COUNTS = ("Trials", "Changed a bit")
_OUTCOMES = ("Detected", "Right SM", "Ended with healthy bits")


def sheets(results: Results) -> dict[str, Sheet]:
    """By file name."""
    trials, targets = results.trials, results.targets
    ran = [method for method in METHODS if any(method in trial.detected for trial in trials)]
    methods = [METHODS[method] for method in ran]
    of = functools.partial(summary.among, summary.groups(trials))
    detectors = ("Fault", *_COUNTS, *methods, "Detected with no bit changed")
    stepped = ("Fault", *_COUNTS, *_OUTCOMES, "Healthy SM named", "Steps to detection")
    stepped_to = (*stepped, "Steps to conviction", "Tiles repaired a trial")
    paths = Counter((trial.experiment, path) for trial in trials for path in trial.paths)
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
        "paths": Sheet(("Device", "Path", "GEMMs"), [(*kind, n) for kind, n in paths.items()]),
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


def _cells(group: Group) -> dict[str, Cell]:
    """By the title of their column."""
    return {
        **dict.fromkeys(("Fault", "Control", "Error over RMS"), group.fault),
        **{METHODS[method]: detected for method, detected in group.detected.items()},
        "Experiment": group.experiment,
        "Trials": group.trials,
        "Changed a bit": group.changed,
        "Failed the checksum": group.suspected,
        "Detected": group.found,
        "Right SM": group.right_sm,
        "Healthy SM named": group.healthy_sm_named,
        "Ended with healthy bits": group.exact,
        "Detected with no bit changed": group.detected_harmless,
        "Steps to detection": group.steps_to_detection,
        "Steps to conviction": group.steps_to_conviction,
        "Tiles repaired a trial": group.repaired_per_trial,
    }


def _by_group(groups: Sequence[Group], columns: Sequence[str]) -> Sheet:
    return Sheet(columns, [list(map(_cells(group).get, columns)) for group in groups])


def beside(first: str, sides: Mapping[str, Sequence[Group]], columns: Sequence[str]) -> Sheet:
    """A row for each fault, and each of ``columns`` once for each side that has any group."""
    rows: dict[str, dict[str, Cell]] = {}
    for side, groups in sides.items():
        for group in groups:
            row = rows.setdefault(group.fault, {first: group.fault})
            row |= {f"{column}, {side}": cell for column, cell in _cells(group).items()}
    titles = first, *(f"{column}, {side}" for column in columns for side in sides if sides[side])
    return Sheet(titles, [list(map(row.get, titles)) for row in rows.values()])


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
            with explained(f"{tables.FOLDER / tables.OVERHEAD.name} is damaged"):
                share = float(row["overhead"])
            found[row["mode"]] = f"{share:.1%} on {row['gpu']}, commit {row['commit']}"
    for mode, each in timed["modes"].items():
        found[mode] = f"{each['overhead']['median']:.1%} on {settings['hardware']}"
    return found


def _intervals(trials: Sequence[Trial], overhead: Mapping[str, str]) -> Sheet:
    rows: list[Sequence[Cell]] = []
    for (_, name), members in summary.grouped(summary.select(trials, "interval")).items():
        (every, strikes), steps = INTERVALS[name], [trial.steps_to_detection for trial in members]
        within = sorted(steps, key=lambda n: n or math.inf)[math.ceil(0.95 * len(steps)) - 1]
        found, passed = rate(t.found for t in members), mean(t.strikes_passed for t in members)
        cost = overhead.get(f"every={every}", "not measured")
        rows.append((every, str(strikes), found, mean(steps), within, passed, cost))
    steps_columns = "Steps to detection", "95% within", "Strikes that passed"
    return Sheet(("every", "Strikes a step", "Detected", *steps_columns, "Overhead"), rows)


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
