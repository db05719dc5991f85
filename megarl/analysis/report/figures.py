"""Draws the charts with matplotlib, as the panels of one figure for a paper."""

import io
import math
import textwrap

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from megarl.analysis.report.chart_data import Chart, Series, arm_colour

_PANEL_INCHES = (3.4, 2.5)  # a column of a two-column paper
_LEGEND_LINE_INCHES = 0.18
_COLUMNS = 3
_LEGEND_CHARACTERS_PER_INCH = 15
_TITLE_CHARACTERS_PER_LINE = 52
_MAX_MARKED_POINTS = 12  # a line with more points gets no markers
_DPI = 200
_MAX_HEIGHT_PIXELS = 30_000
_STYLE = {
    "font.size": 8,
    "axes.titlesize": 8,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "text.parse_math": False,  # otherwise a $ in a name would start a formula
    "pdf.fonttype": 42,  # journals refuse Type 3 fonts
    "svg.fonttype": "none",
    "svg.hashsalt": "megarl",
}
# Without a date, the same numbers give the same file.
_METADATA = {"pdf": {"CreationDate": None}, "svg": {"Date": None}, "png": {}}


def as_figure(arms: list[str], charts: list[Chart], file_format: str) -> bytes:
    colours = {arm: arm_colour(number) for number, arm in enumerate(arms)}
    drawn = [arm for arm in arms if any(series.arm == arm for chart in charts for series in chart.series)]
    columns = min(_COLUMNS, len(charts))
    rows = math.ceil(len(charts) / columns)
    panel_width, panel_height = _PANEL_INCHES
    width = columns * panel_width
    entry_characters = max(map(len, drawn)) + 8  # the name, and the line before it
    legend_columns = max(1, int(width * _LEGEND_CHARACTERS_PER_INCH // entry_characters))
    height = rows * panel_height + math.ceil(len(drawn) / legend_columns) * _LEGEND_LINE_INCHES
    with matplotlib.rc_context(_STYLE):  # type: ignore[arg-type]
        figure = Figure(figsize=(width, height), layout="constrained")
        for index, chart in enumerate(charts, 1):
            _draw_chart(figure.add_subplot(rows, columns, index), chart, colours)
        lines = [Line2D([], [], color=colours[arm]) for arm in drawn]
        figure.legend(lines, drawn, loc="outside upper center", ncols=legend_columns, frameon=False)
        content = io.BytesIO()
        dpi = min(_DPI, _MAX_HEIGHT_PIXELS / height)
        figure.savefig(content, format=file_format, dpi=dpi, metadata=_METADATA[file_format])
    return content.getvalue()


def _draw_chart(axes: Axes, chart: Chart, colours: dict[str, str]) -> None:
    texts = filter(None, (chart.name, chart.note))
    axes.set_title("\n".join(textwrap.fill(text, _TITLE_CHARACTERS_PER_LINE) for text in texts))
    axes.set_xlabel(chart.x_label)
    if chart.has_categories:
        _draw_categories(axes, chart, colours)
        return
    for series in chart.series:
        _draw_line(axes, series, colours[series.arm], is_stairs=chart.kind == "stairs")
    for line in chart.vertical_lines:
        axes.axvline(line.x, color=colours[line.arm], linewidth=0.7, linestyle="--")
    axes.xaxis.set_major_locator(MaxNLocator(nbins=6, integer=True))


def _draw_line(axes: Axes, series: Series, colour: str, *, is_stairs: bool) -> None:
    axes.plot(
        series.x,
        series.value,
        color=colour,
        linewidth=1.2,
        linestyle=":" if series.dotted else "-",
        drawstyle="steps-post" if is_stairs else "default",
        marker="." if len(series.x) <= _MAX_MARKED_POINTS and not is_stairs else "",
    )
    if series.std:
        value = np.array(series.value)
        std = np.array([spread or 0 for spread in series.std])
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
    names = chart.categories
    width = 0.8 / len(chart.series)  # the arms stand side by side, and fill 0.8 of each category
    for number, series in enumerate(chart.series):
        positions = [names.index(name) - 0.4 + width * (number + 0.5) for name in series.x]
        value = np.array(series.value)
        colour = colours[series.arm]
        if chart.kind == "bars":
            spread = np.array(series.std, dtype=float) if series.std else None
            axes.bar(positions, value, width, yerr=spread, color=colour, error_kw={"linewidth": 0.7})
        else:
            low, high = (np.array(edge, dtype=float) for edge in (series.low, series.high))
            axes.errorbar(positions, value, [value - low, high - value], fmt="o", color=colour, markersize=3)
    if chart.kind == "intervals":
        axes.axhline(0, color="#555555", linewidth=0.7)
    is_crowded = len(names) * max(map(len, names), default=0) > 40
    axes.set_xticks(
        range(len(names)), names, rotation=35 if is_crowded else 0, ha="right" if is_crowded else "center"
    )
    axes.set_xlim(-0.6, len(names) - 0.4)
