"""The charts as one table, with a row for each point."""

import csv
import io
import re

from megarl.analysis.report.chart_data import Chart

POINT_COLUMNS = ("x", "value", "std", "low", "high", "seeds", "prompts")
# A spreadsheet runs text that starts so as a formula, unless it is a plain number. The page uses this too.
FORMULA = r"^(?![-+]?[0-9.]+(e[-+]?[0-9]+)?$)\s*[-+=@\t\r]"


def as_csv(charts: list[Chart]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["chart", "arm", "part", *POINT_COLUMNS])
    for chart in charts:
        for series in chart.series:
            columns = [getattr(series, name) or [None] * len(series.x) for name in POINT_COLUMNS]
            for point in zip(*columns, strict=True):
                writer.writerow(map(_as_text, [chart.name, series.arm, series.part, *point]))
    return text.getvalue().encode(errors="replace")


def _as_text(cell: object) -> object:
    """A leading apostrophe tells a spreadsheet that the cell is text."""
    return f"'{cell}" if isinstance(cell, str) and re.match(FORMULA, cell) else cell
