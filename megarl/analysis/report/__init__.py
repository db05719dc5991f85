"""Compares runs: on one self-contained page, in figures, or as numbers."""

from collections.abc import Sequence
from pathlib import Path

from megarl.analysis.report.arms import read_arms
from megarl.analysis.report.chart_data import Chart
from megarl.analysis.report.charts import make_charts
from megarl.analysis.report.numbers import as_csv
from megarl.analysis.samples import DIFFICULTY_KEY
from megarl.errors import InputError
from megarl.utils.files import write_atomically

__all__ = ["write_report"]

_SAMPLE_BYTES = 9_000_000  # for all runs together; Plotly takes 5 MB more
_KINDS = ("html", "pdf", "svg", "png", "csv")


def write_report(
    paths: Sequence[Path],
    out: Path,
    *,
    only: Sequence[str] = (),
    baseline: str | None = None,
    difficulty_key: str = DIFFICULTY_KEY,
) -> list[Chart]:
    """The end of `out` says in which form. `only` picks charts by name or pattern."""
    kind = out.suffix.lower().removeprefix(".")
    is_page = kind in ("html", "htm")
    if not is_page and kind not in _KINDS:  # so that a slip cannot overwrite a run's file
        raise InputError(f"--out: {out} must end in .{', .'.join(_KINDS[:-1])} or .{_KINDS[-1]}")
    arms = read_arms(paths, _SAMPLE_BYTES if is_page else 0, difficulty_key)
    charts = make_charts(arms, only, baseline)
    if is_page:
        from megarl.analysis.report.page import as_page

        content = as_page(arms, charts)
    elif not charts:
        raise InputError(f"{', '.join(map(str, paths))}: no step has ended yet")
    elif kind == "csv":
        content = as_csv(charts)
    else:
        from megarl.analysis.report.figures import as_figures

        content = as_figures([arm.name for arm in arms], charts, kind)
    out.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(out, content)
    return charts
