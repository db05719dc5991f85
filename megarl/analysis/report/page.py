"""Builds the report as one HTML file that works offline, with its data, scripts and Plotly inside."""

import re
from dataclasses import asdict
from importlib.resources import files
from typing import Any

from plotly.offline import get_plotlyjs

from megarl.analysis.report.arms import Arm, short_names
from megarl.analysis.report.chart_data import FORMULA_PATTERN, POINT_COLUMNS, Chart, Series, arm_colour
from megarl.analysis.report.overview import Overview
from megarl.analysis.report.run_summary import RunSummary
from megarl.analysis.report.sample_selection import json_for_html
from megarl.analysis.report.sections import Section

_SCRIPTS = ("page.js", "plots.js", "charts.js", "sample_cards.js", "samples.js", "overview.js")


def as_page(arms: list[Arm], overview: Overview, sections: list[Section]) -> bytes:
    labels = short_names([arm.name for arm in arms])
    data = {
        "arms": [
            {"name": arm.name, "label": labels[index], "runs": list(arm.runs), "colour": arm_colour(index)}
            for index, arm in enumerate(arms)
        ],
        "overview": asdict(overview),
        "changes": [f"{arm.name}: {text}" for arm in arms for text in arm.setting_changes.values()],
        "sections": [_section_json(section) for section in sections],
        "point_columns": POINT_COLUMNS,
        "formula_pattern": FORMULA_PATTERN,
        "runs": [_run_json(name, run) for arm in arms for name, run in arm.runs.items()],
    }
    folder = files(__package__) / "web"
    # page.html has a placeholder for each of these, such as @STYLE@.
    contents = {
        b"STYLE": (folder / "page.css").read_bytes(),
        b"PLOTLY": get_plotlyjs().encode(),
        b"DATA": json_for_html(data),
        b"SCRIPT": b"".join((folder / name).read_bytes() for name in _SCRIPTS),
    }
    return re.sub(rb"@([A-Z]+)@", lambda match: contents[match[1]], (folder / "page.html").read_bytes())


def _run_json(name: str, run: RunSummary) -> dict[str, Any]:
    return {
        "name": name,
        "splits": {split: run.selections[split].for_page() for split in sorted(run.selections)},
    }


def _section_json(section: Section) -> dict[str, Any]:
    return {
        "title": section.title,
        "open": [_chart_json(chart) for chart in section.open],
        "more": [_chart_json(chart) for chart in section.more],
    }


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
