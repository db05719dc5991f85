"""A chart as plain numbers, from which the page, the figure and the CSV file are all made."""

import csv
import io
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

# Six of Okabe and Ito's colours, which colour-blind readers can tell apart, and two more.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#6a3d9a", "#555555")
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

    @property
    def has_categories(self) -> bool:
        """Whether `x` holds names, such as those of tasks, and not numbers."""
        return self.kind in ("bars", "intervals")

    @property
    def categories(self) -> list[str]:
        """The `x` of all series, merged. The series agree on the order, but each may lack some."""
        merged: list[str] = []
        for series in self.series:
            position = 0
            for name in series.x:
                if name not in merged:
                    merged.insert(position, name)
                position = merged.index(name) + 1
        return merged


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
    writer.writerow(["chart", "arm", "part", *POINT_COLUMNS])
    for chart in charts:
        for series in chart.series:
            columns = [getattr(series, name) or [None] * len(series.x) for name in POINT_COLUMNS]
            for point in zip(*columns, strict=True):
                writer.writerow(map(_escape_formula, [chart.name, series.arm, series.part, *point]))
    return text.getvalue().encode(errors="replace")


def _escape_formula(cell: object) -> object:
    """A leading apostrophe tells a spreadsheet that the cell is text."""
    return f"'{cell}" if isinstance(cell, str) and re.match(FORMULA_PATTERN, cell) else cell
