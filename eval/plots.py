"""The report's figures, as SVG."""

import io
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from eval.fault_models import FAULTS
from eval.summary import Group
from eval.trial import METHODS, RUNS, Trial

WIDTH = 9
BLUE, ORANGE, GREEN, PINK, GREY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#777777"
_METHOD_STYLES = dict(
    zip(METHODS, [(BLUE, "o"), (ORANGE, "s"), (GREEN, "^"), (PINK, "x")], strict=True)
)
_RUN_STYLES: dict[str, dict[str, Any]] = {
    "healthy": {"color": GREY, "linewidth": 5, "alpha": 0.35},
    "faulty": {"color": ORANGE, "marker": "."},
    "protected": {"color": BLUE, "linestyle": "--"},
}
_MAP_COLUMNS = 22


def svg(figure: Figure) -> bytes:
    """The same figure gives the same bytes."""
    file = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "corechecker"}):
        figure.savefig(file, format="svg", metadata={"Date": None, "Creator": None})
    return file.getvalue()


def _figure(height: float) -> Figure:
    return Figure(figsize=(WIDTH, height), layout="constrained")


def detection_by_size(groups: Sequence[Group]) -> Figure | None:
    sized = [group for group in groups if group.experiment == "element"]
    if not (changed := [group for group in sized if group.changed]):
        return None
    figure = _figure(3.8)
    axes = figure.subplots()
    sizes = [float(group.fault) for group in changed]
    for method in changed[0].detected:
        rates, (color, marker) = [g.detected[method] for g in changed], _METHOD_STYLES[method]
        axes.plot(
            sizes, [r.share for r in rates], color=color, marker=marker, label=METHODS[method]
        )
        lows, highs = [r.low for r in rates], [r.high for r in rates]
        axes.vlines(sizes, lows, highs, color=color, alpha=0.35)
    axes.plot(
        [float(group.fault) for group in sized],
        [group.changed / group.trials for group in sized],
        color=GREY,
        linestyle=":",
        label="Trials that changed a stored bit",
    )
    axes.set(xscale="log", xlabel="Error of one element, over its tile's RMS", ylabel="Detected")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def steps_to_detection(trials: Sequence[Trial]) -> Figure | None:
    stepped = [trial for trial in trials if trial.experiment == "steps" and trial.planted]
    if not (faults := [name for name in FAULTS if any(trial.fault == name for trial in stepped)]):
        return None
    series: dict[str, tuple[dict[str, Any], list[tuple[int | None, str]]]] = {
        "First finding": (
            {"color": BLUE, "s": 22},
            [(t.steps_to_detection, t.fault) for t in stepped],
        ),
        "SM convicted": (
            {"edgecolors": GREEN, "facecolors": "none", "s": 90},
            [(t.steps_to_conviction, t.fault) for t in stepped],
        ),
        "Missed, at its last step": (
            {"color": ORANGE, "marker": "x"},
            [(t.steps, t.fault) for t in stepped if t.changed and not t.found],
        ),
        "Changed no stored bit": (
            {"color": GREY, "marker": "|"},
            [(t.steps, t.fault) for t in stepped if not t.changed and not t.found],
        ),
    }
    figure = _figure(1.4 + 0.22 * len(faults))
    axes = figure.subplots()
    for label, (style, points) in series.items():
        known = [(step, faults.index(fault)) for step, fault in points if step is not None]
        axes.scatter([x for x, _ in known], [y for _, y in known], label=label, **style)
    axes.set_yticks(range(len(faults)), faults)
    last = max(5, *(trial.steps for trial in stepped))
    axes.set(xlabel="Checked steps", xlim=(0.5, last + 0.5), ylim=(len(faults) - 0.5, -0.5))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.grid(alpha=0.25)
    figure.legend(loc="outside right upper", frameon=False)
    return figure


def sm_map(trials: Sequence[Trial], sms: Sequence[int]) -> Figure:
    whole = [trial for trial in trials if trial.experiment != "element" and trial.changed]
    planted = Counter(sm for trial in whole for sm in trial.planted)
    named = Counter(sm for trial in whole for sm in trial.planted if sm in trial.named)
    wronged = {sm for trial in trials for sm in trial.wrongly_named}
    rows = max(sms) // _MAP_COLUMNS + 1
    figure = _figure(0.2 + 0.42 * rows)
    axes = figure.subplots()
    for sm in sms:
        y, x = divmod(sm, _MAP_COLUMNS)
        color = (
            "#eeeeee" if not planted[sm] else "#bfe0f2" if named[sm] == planted[sm] else "#fde3a7"
        )
        axes.add_patch(Rectangle((x, y), 0.94, 0.94, color="#f08a5d" if sm in wronged else color))
        axes.text(x + 0.06, y + 0.08, str(sm), fontsize=5.5, va="top", color="#555555")
        if planted[sm]:
            label = f"{named[sm]}/{planted[sm]}"
            axes.text(x + 0.47, y + 0.62, label, fontsize=6.5, ha="center", va="center")
    axes.set(xlim=(-0.05, _MAP_COLUMNS), ylim=(rows, -0.05))
    axes.set_axis_off()
    return figure


def losses(trials: Sequence[Trial]) -> Figure | None:
    if not (trained := [trial for trial in trials if trial.losses and trial.number == 0]):
        return None
    columns = min(len(trained), 2)
    rows = math.ceil(len(trained) / columns)
    figure = _figure(0.3 + 2.4 * rows)
    for place, trial in enumerate(trained, 1):
        axes = figure.add_subplot(rows, columns, place)
        for run in RUNS:
            values = [math.nan if loss is None else loss for loss in trial.losses[run]]
            axes.plot(values, label=run if place == 1 else None, **_RUN_STYLES[run])
        if axes.dataLim.y1 > 100 * axes.dataLim.y0 > 0:
            axes.set_yscale("log")
        title = trial.fault
        if None in trial.losses["faulty"]:
            title += f" (faulty: not finite from step {trial.losses['faulty'].index(None)})"
        axes.set(xlabel="Step", ylabel="Training loss")
        axes.set_title(title, fontsize=10)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=len(RUNS), frameon=False)
    return figure
