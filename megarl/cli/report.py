"""`megarl report`: writes charts that compare runs, and prints the differences between them."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich import filesize

from megarl.cli.common import Difficulty, table

if TYPE_CHECKING:
    from megarl.analysis.report.chart_data import Chart, Series


def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, sweep folders or rollout files.")],
    out: Annotated[Path, typer.Option(help="The file to write: .html, .pdf, .svg, .png or .csv.")],
    chart: Annotated[
        list[str] | None,
        typer.Option(help="Draw only this chart or metric. It may be a pattern, and may be repeated."),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            help="The arm that the others are compared with; by default the first. An arm is a set of runs "
            "that differ only in their seed."
        ),
    ] = None,
    difficulty: Difficulty = "difficulty",
) -> None:
    """Compare runs in charts: as a web page that works offline, as a figure, or as a CSV file."""
    from megarl.analysis.report import write_report

    for written in write_report(runs, out, only=chart or [], baseline=baseline, difficulty_key=difficulty):
        if written.kind == "intervals":
            print(*_intervals_table(written), "", sep="\n")
    print(f"wrote {out} ({filesize.decimal(out.stat().st_size)})")


def _intervals_table(chart: "Chart") -> Iterator[str]:
    yield chart.note
    lines = [[name, *(_interval_cell(series, name) for series in chart.series)] for name in chart.categories]
    yield from table([chart.x_label, *(series.arm for series in chart.series)], lines)


def _interval_cell(series: "Series", category: str) -> str:
    if category not in series.x:
        return "-"
    index = series.x.index(category)
    assert series.low and series.high
    value, low, high = series.value[index], series.low[index], series.high[index]
    return f"{value:+.3f}" if low is None else f"{value:+.3f} [{low:+.3f}, {high:+.3f}]"
