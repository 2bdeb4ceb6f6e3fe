"""The report's figures."""

import io
import itertools
import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

import matplotlib
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator, PercentFormatter

from eval.fault_models import FAULTS
from eval.plan import INTERVALS
from eval.summary import Group, Rate
from eval.trial import RUNS, Trial

COLUMN, TEXT = 3.25, 6.75
"""The widths of one column and of two, in inches. At these, the type has its true size."""

TYPE = 7
_STYLE: Any = {"font.size": TYPE + 1, "xtick.labelsize": TYPE, "ytick.labelsize": TYPE}
_STYLE |= {"legend.fontsize": TYPE, "axes.titlesize": TYPE + 1}
_STYLE |= {"svg.hashsalt": "corechecker", "pdf.fonttype": 42}
styled = matplotlib.rc_context(_STYLE)
"""Decorates a function that draws and saves figures."""

BLUE, ORANGE, GREEN, PINK, GREY = "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#777777"
_COLORS, _MARKERS = (BLUE, ORANGE, GREEN, PINK, "#e69f00", "#56b4e9", "black"), "os^xDv"
_RUN_STYLES: dict[str, dict[str, Any]] = {
    "healthy": {"color": GREY, "linewidth": 5, "alpha": 0.35},
    "faulty": {"color": ORANGE, "marker": "."},
    "protected": {"color": BLUE, "linestyle": "--"},
}
_MAP_COLUMNS = 20

Series = Mapping[str, Mapping[str, Rate]]
"""For each entry of the legend, a rate for each fault or error size."""


def signed(figure: Figure, origin: str) -> Figure:
    """With a line at its foot that says how its numbers were obtained."""
    text = textwrap.fill(origin, int(17 * figure.get_figwidth()))
    foot = figure.supxlabel(text, x=0.01, ha="left", size=TYPE, color="#444444", parse_math=False)
    return _grown(figure, foot)


def _grown(figure: Figure, added: Artist) -> Figure:
    """By the height of what was added above or below its plot, which so keeps its own."""
    figure.set_figheight(figure.get_figheight() + added.get_window_extent().height / figure.dpi)
    return figure


def saved(figure: Figure, kind: Literal["svg", "pdf"]) -> bytes:
    """The same figure gives the same bytes. A PDF embeds TrueType fonts, as publishers ask."""
    file, date = io.BytesIO(), "Date" if kind == "svg" else "CreationDate"
    figure.savefig(file, format=kind, metadata={date: None, "Creator": None})
    return file.getvalue()


def _figure(width: float, height: float) -> Figure:
    return Figure(figsize=(width, height), layout="constrained")


def _dodged(labels: Sequence[str]) -> Iterator[tuple[str, float, dict[str, Any]]]:
    """A style for each, and a shift between -0.5 and 0.5 that keeps their error bars apart."""
    styles = zip(itertools.cycle(_COLORS), itertools.cycle(_MARKERS))
    for place, (label, (color, marker)) in enumerate(zip(labels, styles, strict=False)):
        style = {"color": color, "marker": marker, "markersize": 3, "elinewidth": 0.6}
        yield label, (place + 0.5) / len(labels) - 0.5, style | {"label": textwrap.fill(label, 20)}


def _measured(series: Series) -> Series:
    kept = {label: {k: r for k, r in rates.items() if r.of} for label, rates in series.items()}
    return {label: rates for label, rates in kept.items() if rates}


def _with_reach(rate: Rate) -> tuple[float, float, float]:
    """Its share, and how far its interval reaches down and up."""
    return rate.share, rate.share - rate.low, rate.high - rate.share


def _curves(points: Mapping[str, Sequence[Any]], apart: float, x: str, y: str) -> Figure:
    """A point is its x on a log scale, its y, and how far its error bar reaches down and up."""
    figure = _figure(COLUMN, 2.1)
    axes = figure.subplots()
    for label, shift, style in _dodged(list(points)):
        places, values, *reach = zip(*points[label], strict=True)
        axes.errorbar([at * apart**shift for at in places], values, reach, linewidth=1, **style)
    axes.set(xscale="log", xlabel=x, ylabel=y)
    axes.grid(alpha=0.25)
    legend = figure.legend(loc="outside upper center", ncols=2, frameon=False, columnspacing=1)
    for text in legend.get_texts():
        text.set_parse_math(False)  # it may hold the name of a user's folder
    return _grown(figure, legend)


def by_size(series: Series) -> Figure | None:
    points = {
        label: [(float(size), *_with_reach(rate)) for size, rate in rates.items()]
        for label, rates in _measured(series).items()
    }
    if not points:
        return None
    figure = _curves(points, 1.7, "Error of one element, over its tile's RMS", "Detected")
    figure.axes[0].yaxis.set_major_formatter(PercentFormatter(1))
    return figure


def by_fault(series: Series) -> Figure | None:
    """A panel for each of the series."""
    if not (series := _measured(series)):
        return None
    faults = [name for name in FAULTS if any(name in rates for rates in series.values())]
    titles = {label: textwrap.wrap(label, 80 // len(series)) for label in series}
    figure = _figure(TEXT, 0.7 + 0.125 * (len(faults) + max(map(len, titles.values()))))
    panels = figure.subplots(1, len(series), sharey=True, squeeze=False)[0]
    for axes, (label, _, style) in zip(panels, _dodged(list(series)), strict=True):
        shares, *reach = zip(*map(_with_reach, series[label].values()), strict=True)
        places = list(map(faults.index, series[label]))
        axes.errorbar(shares, places, xerr=reach, linestyle="none", **style)
        for place in range(0, len(faults), 2):
            axes.axhspan(place - 0.5, place + 0.5, color="#f1f1f1", linewidth=0, zorder=0)
        axes.set_title("\n".join(titles[label]), fontsize=TYPE, parse_math=False)
        axes.set(xlabel="Detected, %", xlim=(-0.08, 1.08), ylim=(len(faults) - 0.5, -0.5))
        axes.set_xticks((0, 0.5, 1), ("0", "50", "100"))
        axes.set_yticks(range(len(faults)), faults)
        axes.grid(axis="x", alpha=0.25)
    return figure


def intervals(groups: Sequence[Group]) -> Figure | None:
    points: dict[str, list[tuple[float, ...]]] = {}
    for group in groups:
        if group.experiment == "interval" and (steps := group.steps_to_detection):
            (every, strikes), reach = INTERVALS[group.fault], [steps.margin or 0] * 2
            points.setdefault(f"Strikes a step: {strikes}", []).append((every, steps.value, *reach))
    if not points:
        return None
    figure = _curves(points, 1.15, "every", "Mean steps to detection")
    ticks = sorted({every for every, _ in INTERVALS.values()})
    figure.axes[0].set_xticks(ticks, map(str, ticks))
    figure.axes[0].set(yscale="log", ylim=(0.8, None))
    return figure


def sm_map(trials: Sequence[Trial], sms: Sequence[int]) -> Figure:
    whole = [t for t in trials if t.changed and t.fault in FAULTS and FAULTS[t.fault].persistent]
    planted = Counter(sm for trial in whole for sm in trial.planted)
    named = Counter(sm for trial in whole for sm in trial.planted if sm in trial.named)
    wronged = {sm for trial in trials for sm in trial.wrongly_named}
    rows = max(sms) // _MAP_COLUMNS + 1
    figure = _figure(TEXT, 0.4 + 0.3 * rows)
    axes = figure.subplots()
    for sm in sms:
        y, x = divmod(sm, _MAP_COLUMNS)
        color = (
            "#eeeeee" if not planted[sm] else "#bfe0f2" if named[sm] == planted[sm] else "#fde3a7"
        )
        axes.add_patch(Rectangle((x, y), 0.94, 0.94, color="#f08a5d" if sm in wronged else color))
        axes.text(x + 0.06, y + 0.08, str(sm), fontsize=TYPE - 1, va="top", color="#555555")
        if planted[sm]:
            label = f"{named[sm]}/{planted[sm]}"
            axes.text(x + 0.47, y + 0.68, label, fontsize=TYPE - 1, ha="center", va="center")
    axes.set(xlim=(-0.05, _MAP_COLUMNS), ylim=(rows, -0.05))
    axes.set_axis_off()
    axes.set_title(
        "Each SM's times named, over the times that a persistent fault on it changed a bit"
    )
    return figure


def losses(trials: Sequence[Trial]) -> Figure | None:
    if not (trained := [trial for trial in trials if trial.losses and trial.number == 0]):
        return None
    columns = min(len(trained), 4)
    rows = math.ceil(len(trained) / columns)
    figure = _figure(COLUMN if columns == 1 else TEXT, 0.3 + 1.7 * rows)
    for place, trial in enumerate(trained, 1):
        axes = figure.add_subplot(rows, columns, place)
        for run in RUNS:
            values = [math.nan if loss is None else loss for loss in trial.losses[run]]
            axes.plot(values, label=run if place == 1 else None, **_RUN_STYLES[run])
        if axes.dataLim.y1 > 100 * axes.dataLim.y0 > 0:
            axes.set_yscale("log")
        title = trial.fault
        if None in trial.losses["faulty"]:
            title += f"\n(faulty: not finite from {trial.losses['faulty'].index(None)})"
        axes.set(xlabel="Step", ylabel="Training loss" * (place % 4 == 1))
        axes.set_title(title, fontsize=TYPE)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    figure.legend(loc="outside upper center", ncols=len(RUNS), frameon=False)
    return figure
