"""A chart as plain numbers, from which the page, the figure and the CSV file are all made."""

import colorsys
import csv
import io
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# Six of Okabe and Ito's colours, which colour-blind readers can tell apart, and two more.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555")
# The fields of `Series` that have a value for each point. They are also columns of the CSV file.
POINT_COLUMNS = ("x", "value", "std", "low", "high", "seeds", "prompts")
# Matches the text that a spreadsheet would run as a formula. The page's CSV downloads use this too.
FORMULA_PATTERN = r"^(?![-+]?[0-9.]+(e[-+]?[0-9]+)?$)\s*[-+=@\t\r]"


@dataclass(frozen=True)
class Series:
    """One arm's line, bars or intervals in a chart. Every list has an item for each `x`."""

    arm: str
    x: list[Any]
    value: list[float]
    seeds: list[int]  # how many seeds the value is the mean of
    std: list[float | None] | None = None  # the standard deviation over those seeds
    low: list[float | None] | None = None  # the ends of a confidence interval
    high: list[float | None] | None = None
    prompts: list[int | None] | None = None  # how many prompts the interval rests on
    part: str = ""  # a label, if the arm has several series in one chart
    dotted: bool = False


@dataclass(frozen=True)
class VerticalLine:
    """Marks a length cap or a change of settings, in an arm's colour."""

    arm: str
    x: float
    text: str


@dataclass(frozen=True)
class Chart:
    name: str  # the title, by which `--chart` also picks it
    kind: Literal["lines", "stairs", "bars", "intervals"]
    x_label: str
    series: list[Series]
    vertical_lines: list[VerticalLine] = field(default_factory=list)
    note: str = ""  # shown under the title
    order: Sequence[str] = ()  # of the categories, which otherwise come as the series have them

    @property
    def has_categories(self) -> bool:
        """Whether `x` holds names, such as those of tasks, and not numbers."""
        return self.kind in ("bars", "intervals")

    @property
    def categories(self) -> list[str]:
        """The names that any series has in its `x`."""
        names = dict.fromkeys(name for series in self.series for name in series.x)
        return [name for name in dict.fromkeys([*self.order, *names]) if name in names]


def arm_colour(index: int) -> str:
    """Beyond the chosen colours, hue and lightness both move on, so that no colour repeats."""
    if index < len(_COLOURS):
        return _COLOURS[index]
    extra = index - len(_COLOURS)
    channels = colorsys.hls_to_rgb((0.98 + 0.236 * extra) % 1, (0.34, 0.42, 0.6)[extra % 3], 0.7)
    return "#" + bytes(round(255 * channel) for channel in channels).hex()


def mean_over_seeds(arm: str, values_by_x: Mapping[Any, Sequence[float]]) -> Series:
    """Makes a series from each seed's value at each `x`. An `x` that has no values is left out."""
    points = {x: values for x, values in values_by_x.items() if values}
    std = [statistics.stdev(values) if len(values) > 1 else None for values in points.values()]
    return Series(
        arm,
        x=list(points),
        value=[statistics.fmean(values) for values in points.values()],
        seeds=[len(values) for values in points.values()],
        std=std if any(value is not None for value in std) else None,
    )


def as_csv(charts: list[Chart]) -> bytes:
    """Returns the charts as one table, with a row for each point."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["chart", "arm", "part", *POINT_COLUMNS, "note"])
    for chart in charts:
        for series in chart.series:
            columns = [getattr(series, name) or [None] * len(series.x) for name in POINT_COLUMNS]
            for point in zip(*columns, strict=True):
                writer.writerow(
                    map(_escape_formula, [chart.name, series.arm, series.part, *point, chart.note])
                )
    return text.getvalue().encode(errors="replace")


def _escape_formula(cell: object) -> object:
    """A leading apostrophe tells a spreadsheet that the cell is text."""
    return f"'{cell}" if isinstance(cell, str) and re.match(FORMULA_PATTERN, cell) else cell
