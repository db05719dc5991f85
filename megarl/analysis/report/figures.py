"""The charts on one sheet, drawn by matplotlib."""

import io
import math
import textwrap

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from megarl.analysis.report.chart_data import COLOURS, Chart, Series

_PANEL_INCHES = (3.4, 2.5)  # a column of a two-column paper
_LEGEND_LINE_INCHES = 0.18
_COLUMNS = 3
_FEW_POINTS = 12  # up to so many, each gets a marker
_DPI, _MOST_PIXELS = 200, 30_000
_STYLE = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # a dollar in a name is a dollar
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "svg.fonttype": "none",
    "svg.hashsalt": "megarl",
}
# Without a date, the same numbers give the same file.
_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


def as_figures(arms: list[str], charts: list[Chart], kind: str) -> bytes:
    colours = {arm: COLOURS[number % len(COLOURS)] for number, arm in enumerate(arms)}
    drawn = [arm for arm in arms if any(series.arm == arm for chart in charts for series in chart.series)]
    columns = min(_COLUMNS, len(charts))
    rows, (width, height) = math.ceil(len(charts) / columns), _PANEL_INCHES
    legend_columns = max(1, int(columns * width * 15 // (max(map(len, drawn)) + 8)))
    sheet = (columns * width, rows * height + math.ceil(len(drawn) / legend_columns) * _LEGEND_LINE_INCHES)
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=sheet, layout="constrained")
        for place, chart in enumerate(charts, 1):
            _draw(figure.add_subplot(rows, columns, place), chart, colours)
        lines = [Line2D([], [], color=colours[arm]) for arm in drawn]
        figure.legend(lines, drawn, loc="outside upper center", ncols=legend_columns, frameon=False)
        content = io.BytesIO()
        figure.savefig(content, format=kind, dpi=min(_DPI, _MOST_PIXELS / sheet[1]), metadata=_METADATA[kind])
    return content.getvalue()


def _draw(axes: Axes, chart: Chart, colours: dict[str, str]) -> None:
    axes.set_title("\n".join(line for text in (chart.name, chart.note) for line in textwrap.wrap(text, 52)))
    axes.set_xlabel(chart.x_label)
    if chart.kind in ("bars", "intervals"):
        _draw_categories(axes, chart, colours)
        return
    for series in chart.series:
        _draw_line(axes, series, colours[series.arm], is_stairs=chart.kind == "stairs")
    for mark in chart.marks:
        axes.axvline(mark.x, color=colours[mark.arm], linewidth=0.7, linestyle="--")
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))


def _draw_line(axes: Axes, series: Series, colour: str, *, is_stairs: bool) -> None:
    axes.plot(
        series.x,
        series.value,
        color=colour,
        linewidth=1.2,
        linestyle=":" if series.dotted else "-",
        drawstyle="steps-post" if is_stairs else "default",
        marker="." if len(series.x) <= _FEW_POINTS and not is_stairs else "",
    )
    if series.std:
        value, std = np.array(series.value), np.array([own or 0 for own in series.std])
        axes.fill_between(
            series.x,
            value - std,
            value + std,
            step="post" if is_stairs else None,
            color=colour,
            alpha=0.15,
            linewidth=0,
        )


def _draw_categories(axes: Axes, chart: Chart, colours: dict[str, str]) -> None:
    names, width = chart.categories, 0.8 / len(chart.series)
    for number, series in enumerate(chart.series):
        places = [names.index(name) - 0.4 + width * (number + 0.5) for name in series.x]
        value, colour = np.array(series.value), colours[series.arm]
        if chart.kind == "bars":
            spread = np.array(series.std, dtype=float) if series.std else None
            axes.bar(places, value, width, yerr=spread, color=colour, error_kw={"linewidth": 0.7})
        else:
            low, high = (np.array(edge, dtype=float) for edge in (series.low, series.high))
            axes.errorbar(places, value, [value - low, high - value], fmt="o", color=colour, markersize=3)
    if chart.kind == "intervals":
        axes.axhline(0, color="#555555", linewidth=0.7)
    is_crowded = len(names) * max(map(len, names), default=0) > 40
    axes.set_xticks(
        range(len(names)), names, rotation=35 if is_crowded else 0, ha="right" if is_crowded else "center"
    )
    axes.set_xlim(-0.6, len(names) - 0.4)
