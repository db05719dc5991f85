"""`megarl report`."""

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
        list[str] | None, typer.Option(help="Only this chart or metric; may be a pattern, and be repeated.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option(help="The arm that the others are compared with; the first if unset.")
    ] = None,
    difficulty: Difficulty = "difficulty",
) -> None:
    """Compare runs: on one page that works offline, in figures, or as numbers."""
    from megarl.analysis.report import write_report

    for each in write_report(runs, out, only=chart or [], baseline=baseline, difficulty_key=difficulty):
        if each.kind == "intervals":
            print(*_describe(each), "", sep="\n")
    print(f"wrote {out} ({filesize.decimal(out.stat().st_size)})")


def _describe(chart: "Chart") -> Iterator[str]:
    yield f"{chart.name}: {chart.note}"
    rows = [[name, *(_cell(series, name) for series in chart.series)] for name in chart.categories]
    yield from table([chart.x_label, *(series.arm for series in chart.series)], rows)


def _cell(series: "Series", name: str) -> str:
    if name not in series.x:
        return "-"
    place = series.x.index(name)
    assert series.low and series.high
    value, low, high = series.value[place], series.low[place], series.high[place]
    return f"{value:+.3f}" + ("" if low is None else f" [{low:+.3f}, {high:+.3f}]")
