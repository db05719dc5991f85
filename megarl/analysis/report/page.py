"""Builds the report as one HTML file that works offline, with its data, scripts and Plotly inside."""

import re
from importlib.resources import files
from typing import Any

from plotly.offline import get_plotlyjs

from megarl.analysis.report.arms import Arm
from megarl.analysis.report.chart_data import COLOURS, FORMULA_PATTERN, POINT_COLUMNS, Chart, Series
from megarl.analysis.report.excerpts import json_for_html, sample_for_page
from megarl.analysis.report.run_summary import RunSummary

_SCRIPTS = ("page.js", "charts.js", "samples.js")


def as_page(arms: list[Arm], charts: list[Chart]) -> bytes:
    data = {
        "arms": [
            {"name": arm.name, "runs": len(arm.runs), "colour": COLOURS[index % len(COLOURS)]}
            for index, arm in enumerate(arms)
        ],
        "changes": [f"{arm.name}: {text}" for arm in arms for text in arm.setting_changes.values()],
        "charts": [_chart_json(chart) for chart in charts],
        "point_columns": POINT_COLUMNS,
        "formula_pattern": FORMULA_PATTERN,
        "runs": [_run_json(name, run) for arm in arms for name, run in arm.runs.items()],
    }
    folder = files(__package__)
    # page.html has a placeholder for each of these, such as @STYLE@.
    contents = {
        b"STYLE": (folder / "page.css").read_bytes(),
        b"PLOTLY": get_plotlyjs().encode(),
        b"DATA": json_for_html(data),
        b"SCRIPT": b"".join((folder / name).read_bytes() for name in _SCRIPTS),
    }
    return re.sub(rb"@([A-Z]+)@", lambda match: contents[match[1]], (folder / "page.html").read_bytes())


def _run_json(name: str, run: RunSummary) -> dict[str, Any]:
    by_split = {split: list(map(sample_for_page, samples)) for split, samples in run.shown_samples.items()}
    return {"name": name, "samples": by_split}


def _chart_json(chart: Chart) -> dict[str, Any]:
    return vars(chart) | {
        "series": [_series_json(series, is_stairs=chart.kind == "stairs") for series in chart.series],
        "vertical_lines": [vars(line) for line in chart.vertical_lines],
        "categories": chart.categories if chart.has_categories else [],
    }


def _series_json(series: Series, *, is_stairs: bool) -> dict[str, Any]:
    points = list(range(len(series.x)))
    if is_stairs:  # it has a point for every length, but only its ends and its steps are needed to draw it
        points = [i for i in points if i in (0, points[-1]) or series.value[i] != series.value[i - 1]]
    columns = {name: column for name in POINT_COLUMNS if (column := getattr(series, name))}
    return vars(series) | {name: [_round(column[i]) for i in points] for name, column in columns.items()}


def _round(value: Any) -> Any:
    return float(f"{value:.6g}") if isinstance(value, float) else value
