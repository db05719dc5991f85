"""Compares runs in charts, and writes them as a web page, a figure or a CSV file.

Runs that differ only in their seed form an *arm*, which is drawn as one line with a mean and a spread. A
report summarises each run (`run_summary.py`), groups the runs (`arms.py`), computes the charts' numbers
(`charts.py`) and the answers at the top (`overview.py`), and renders them (`page.py` with `web/`, or
`figures.py`).
"""

from collections.abc import Sequence
from pathlib import Path

from megarl.analysis.report.arms import find_baseline, read_arms
from megarl.analysis.report.chart_data import Chart, as_csv
from megarl.analysis.report.charts import make_sections, pick_charts
from megarl.analysis.report.overview import make_overview
from megarl.analysis.report.sections import Section, all_charts
from megarl.analysis.samples import DIFFICULTY_KEY
from megarl.errors import InputError
from megarl.utils.files import write_atomically

__all__ = ["write_report"]

_PAGE_SAMPLE_BYTES = 12_000_000  # for the samples of all runs together; Plotly takes 5 MB more


def write_report(
    paths: Sequence[Path],
    out: Path,
    *,
    only: Sequence[str] = (),
    baseline: str | None = None,
    difficulty_key: str = DIFFICULTY_KEY,
) -> list[Chart]:
    """The suffix of `out` chooses the format. `only` picks charts by name or pattern."""
    file_format = out.suffix.lower().removeprefix(".")
    is_page = file_format in ("html", "htm")
    # Any other suffix is refused, so that a mistyped command cannot overwrite one of a run's files.
    if not is_page and file_format not in ("pdf", "svg", "png", "csv"):
        raise InputError(f"--out: {out} must end in .html, .pdf, .svg, .png or .csv")
    arms = read_arms(paths, _PAGE_SAMPLE_BYTES if is_page else 0, difficulty_key)
    baseline = find_baseline(arms, baseline)
    sections = make_sections(arms, baseline)
    default_charts = all_charts(sections)
    charts = pick_charts(only, default_charts, arms) if only else default_charts
    if is_page:
        from megarl.analysis.report.page import as_page

        overview = make_overview(arms, default_charts, baseline)
        content = as_page(arms, overview, [Section("Charts", charts, [])] if only else sections)
    elif not charts:
        raise InputError(
            f"{', '.join(map(str, paths))}: no step has finished yet, so there is nothing to draw"
        )
    elif file_format == "csv":
        content = as_csv(charts)
    else:
        from megarl.analysis.report.figures import as_figure

        content = as_figure([arm.name for arm in arms], charts, file_format)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, content)
    return charts
