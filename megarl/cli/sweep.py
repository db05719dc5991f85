"""`megarl sweep`."""

import contextlib
import signal
import sys
from json import dumps
from typing import Annotated, Any

import typer

from megarl.cli.common import AsJson, Overrides, Recipe, default_folder, table
from megarl.cli.container import check_outlives_container


def sweep(
    recipe: Recipe,
    overrides: Overrides = None,
    train: Annotated[bool, typer.Option(help="Without training, only the table so far is printed.")] = True,
    json: AsJson = False,
) -> None:
    """Run a recipe's `sweep:` section, or continue it, and print the mean and spread over its seeds."""
    from megarl.analysis.sweeps.grid import read_sweep
    from megarl.analysis.sweeps.running import resolve_cells, run_sweep, summarize_sweep
    from megarl.config.loading import read_tree

    section, cells = read_sweep(read_tree(recipe, overrides or []), default_folder(recipe))
    for first, *_ in cells.values():
        check_outlives_container("run.dir", str(first.run.dir))
    cells = resolve_cells(cells)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            if train and not run_sweep(section, cells):
                raise typer.Exit(128 + signal.SIGTERM)
    finally:  # what has finished is worth seeing, however the rest ended
        rows = summarize_sweep(section, cells)
        if json:
            print(dumps({"rows": rows}))
        elif not train or any(row["seeds"] for row in rows):
            names = [f"{kind} {metric}" for kind, metric in section.named_metrics]
            names = list(dict.fromkeys([*(name for row in rows for name in row["metrics"]), *names]))
            lines = [
                [row["name"], f"{len(row['seeds'])} of {len(section.seeds)}"]
                + [_cell(row["metrics"].get(name)) for name in names]
                for row in rows
            ]
            print("\n".join(table(["", "seeds", *names], lines)))


def _cell(result: dict[str, Any] | None) -> str:
    if result is None:
        return "-"
    return f"{result['mean']:.3f}" + ("" if result["std"] is None else f" +- {result['std']:.3f}")
