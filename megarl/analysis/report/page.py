"""The report as one page that works offline."""

import re
from importlib.resources import files
from typing import Any

from plotly.offline import get_plotlyjs

from megarl.analysis.report.arms import Arm
from megarl.analysis.report.chart_data import COLOURS, Chart, Series
from megarl.analysis.report.excerpts import as_shown, embed
from megarl.analysis.report.numbers import FORMULA, POINT_COLUMNS


def as_page(arms: list[Arm], charts: list[Chart]) -> bytes:
    data = {
        "arms": [
            {"name": arm.name, "runs": len(arm.runs), "colour": COLOURS[number % len(COLOURS)]}
            for number, arm in enumerate(arms)
        ],
        "changes": [f"{arm.name}: {text}" for arm in arms for text in arm.changes.values()],
        "charts": [_chart(chart) for chart in charts],
        "columns": POINT_COLUMNS,
        "formula": FORMULA,
        "runs": [
            {"name": name, "samples": {split: list(map(as_shown, own)) for split, own in run.shown.items()}}
            for arm in arms
            for name, run in arm.runs.items()
        ],
    }
    own = files(__package__)
    parts = {
        b"STYLE": (own / "page.css").read_bytes(),
        b"PLOTLY": get_plotlyjs().encode(),
        b"DATA": embed(data),
        b"SCRIPT": b"".join((own / name).read_bytes() for name in ("page.js", "charts.js", "samples.js")),
    }
    return re.sub(rb"@([A-Z]+)@", lambda mark: parts[mark[1]], (own / "page.html").read_bytes())


def _chart(chart: Chart) -> dict[str, Any]:
    return vars(chart) | {
        "series": [_series(series, is_stairs=chart.kind == "stairs") for series in chart.series],
        "marks": [vars(mark) for mark in chart.marks],
        "categories": chart.categories if chart.kind in ("bars", "intervals") else [],
    }


def _series(series: Series, *, is_stairs: bool) -> dict[str, Any]:
    """Of stairs, only the points at which they rise, and their ends."""
    value, last = series.value, len(series.x) - 1
    kept = [i for i in range(last + 1) if not is_stairs or i in (0, last) or value[i] != value[i - 1]]
    columns = {name: column for name in POINT_COLUMNS if (column := getattr(series, name))}
    return vars(series) | {name: [_round(column[i]) for i in kept] for name, column in columns.items()}


def _round(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value
