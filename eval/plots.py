"""The report's figures."""

import io
import itertools
import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from eval.fault_models import FAULTS
from eval.plan import INTERVALS
from eval.summary import Group, Rate
from eval.trial import RUNS, Trial

WIDTH = 9
BLUE, ORANGE, GREEN, PINK, GREY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#777777"
_COLORS, _MARKERS = (BLUE, ORANGE, GREEN, PINK, "#e69f00", "#56b4e9", "black"), "os^xDv"
_RUN_STYLES: dict[str, dict[str, Any]] = {
    "healthy": {"color": GREY, "linewidth": 5, "alpha": 0.35},
    "faulty": {"color": ORANGE, "marker": "."},
    "protected": {"color": BLUE, "linestyle": "--"},
}
_MAP_COLUMNS = 22

Series = Mapping[str, Mapping[str, Rate]]
"""For each entry of the legend, a rate for each fault or error size."""


def saved(figure: Figure, kind: Literal["svg", "pdf"]) -> bytes:
    """The same figure gives the same bytes. A PDF embeds TrueType fonts, as publishers ask."""
    file, date = io.BytesIO(), "Date" if kind == "svg" else "CreationDate"
    with matplotlib.rc_context({"svg.hashsalt": "corechecker", "pdf.fonttype": 42}):
        figure.savefig(file, format=kind, metadata={date: None, "Creator": None})
    return file.getvalue()


def _figure(height: float) -> Figure:
    return Figure(figsize=(WIDTH, height), layout="constrained")


def _legend(figure: Figure) -> Figure:
    for text in figure.legend(loc="outside right upper", frameon=False).get_texts():
        text.set_parse_math(False)  # it may hold the name of a user's folder
    return figure


def _dodged(labels: Sequence[str]) -> Iterator[tuple[str, float, dict[str, Any]]]:
    """A style for each, and a shift between -0.5 and 0.5 that keeps their error bars apart."""
    styles = zip(itertools.cycle(_COLORS), itertools.cycle(_MARKERS))
    for place, (label, (color, marker)) in enumerate(zip(labels, styles, strict=False)):
        style = {"color": color, "marker": marker, "markersize": 4, "elinewidth": 1}
        yield label, (place + 0.5) / len(labels) - 0.5, style | {"label": textwrap.fill(label, 30)}


def _measured(series: Series) -> Series:
    kept = {label: {k: r for k, r in rates.items() if r.of} for label, rates in series.items()}
    return {label: rates for label, rates in kept.items() if rates}


def _shares(rates: Mapping[str, Rate]) -> tuple[list[float], list[list[float]]]:
    """And how far their intervals reach down and up."""
    each = rates.values()
    reach = [[r.share - r.low for r in each], [r.high - r.share for r in each]]
    return [r.share for r in each], reach


def by_size(series: Series) -> Figure | None:
    if not (series := _measured(series)):
        return None
    figure = _figure(3.8)
    axes = figure.subplots()
    for label, shift, style in _dodged(list(series)):
        sizes = [float(size) * 1.7**shift for size in series[label]]
        axes.errorbar(sizes, *_shares(series[label]), linewidth=1, **style)
    axes.set(xscale="log", xlabel="Error of one element, over its tile's RMS", ylabel="Detected")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(alpha=0.25)
    return _legend(figure)


def by_fault(series: Series) -> Figure | None:
    if not (series := _measured(series)):
        return None
    faults = [name for name in FAULTS if any(name in rates for rates in series.values())]
    figure = _figure(0.8 + len(faults) * max(0.2, 0.075 * len(series)))
    axes = figure.subplots()
    for label, shift, style in _dodged(list(series)):
        shares, reach = _shares(series[label])
        places = [faults.index(fault) + 0.85 * shift for fault in series[label]]
        axes.errorbar(shares, places, xerr=reach, linestyle="none", **style)
    for place in range(0, len(faults), 2):
        axes.axhspan(place - 0.5, place + 0.5, color="#f1f1f1", linewidth=0, zorder=0)
    axes.set_yticks(range(len(faults)), faults)
    axes.set(xlabel="Detected", xlim=(-0.02, 1.02), ylim=(len(faults) - 0.5, -0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.grid(axis="x", alpha=0.25)
    return _legend(figure)


def intervals(groups: Sequence[Group]) -> Figure | None:
    lines: dict[str, list[tuple[int, float, float]]] = {}
    for group in groups:
        if group.experiment == "interval" and (steps := group.steps_to_detection):
            every, strikes = INTERVALS[group.fault]
            point = every, steps.value, steps.margin or 0
            lines.setdefault(f"Strikes a step: {strikes}", []).append(point)
    if not lines:
        return None
    figure = _figure(3.8)
    axes = figure.subplots()
    for label, shift, style in _dodged(list(lines)):
        everies, means, margins = zip(*lines[label], strict=True)
        axes.errorbar([x * 1.15**shift for x in everies], means, margins, linewidth=1, **style)
    axes.set(xscale="log", yscale="log", xlabel="every", ylabel="Mean steps to detection")
    ticks = sorted({every for every, _ in INTERVALS.values()})
    axes.set_xticks(ticks, map(str, ticks))
    axes.set_ylim(bottom=0.8)
    axes.grid(alpha=0.25)
    return _legend(figure)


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
    return _legend(figure)


def sm_map(trials: Sequence[Trial], sms: Sequence[int]) -> Figure:
    whole = [t for t in trials if t.changed and t.fault in FAULTS and FAULTS[t.fault].persistent]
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
