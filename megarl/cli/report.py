"""`megarl report`."""

from pathlib import Path
from typing import Annotated

import typer


def report(
    runs: Annotated[list[Path], typer.Argument(help="Run folders, sweep folders or rollout files.")],
    out: Annotated[Path, typer.Option(help="The HTML file to write.")],
) -> None:
    """Compare runs on one page that works offline."""
    from megarl.lab.report import write_report

    write_report(runs, out)
    print(f"wrote {out} ({out.stat().st_size / 1e6:.1f} MB)")
