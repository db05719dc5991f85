"""`megarl sweep`: trains a recipe with several settings and seeds, and prints a table of the results."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from json import dumps
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megarl.cli.common import AsJson, Overrides, Recipe, check_outlives_container, default_folder, table

if TYPE_CHECKING:
    from megarl.analysis.sweeps.grid import SweepConfig


def sweep(
    recipe: Recipe,
    overrides: Overrides = None,
    train: Annotated[bool, typer.Option(help="--no-train only prints the results so far.")] = True,
    json: AsJson = False,
) -> None:
    """Run or continue a recipe's `sweep:` section, and print each result's mean and spread over seeds."""
    from megarl.analysis.sweeps.grid import read_sweep
    from megarl.analysis.sweeps.running import resolve_configs, run_sweep, summarize_sweep
    from megarl.config.loading import read_tree

    sweep_config, arms = read_sweep(read_tree(recipe, overrides or []), default_folder(recipe))
    for configs in arms.values():
        check_outlives_container("run.dir", str(configs[0].run.dir))
    arms = resolve_configs(arms)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            if train and not run_sweep(sweep_config, arms):
                raise typer.Exit(128 + signal.SIGTERM)
    finally:  # the finished runs are worth seeing, however the others ended
        rows = summarize_sweep(sweep_config, arms)
        if json:
            print(dumps({"rows": rows}))
        elif not train or any(row["seeds"] for row in rows):
            print("\n".join(_results_table(sweep_config, rows)))


def _results_table(sweep_config: "SweepConfig", rows: list[dict[str, Any]]) -> Iterator[str]:
    found = [column for row in rows for column in row["metrics"]]
    # A requested metric keeps its column even if no run has it, so that a misspelling shows.
    requested = [f"{statistic} {metric}" for statistic, metric in sweep_config.requested_columns]
    columns = list(dict.fromkeys(found + requested))
    lines = []
    for row in rows:
        seeds = f"{len(row['seeds'])} of {len(sweep_config.seeds)}"
        lines.append([row["name"], seeds, *(_mean_and_std(row["metrics"].get(name)) for name in columns)])
    return table(["", "seeds", *columns], lines)


def _mean_and_std(result: dict[str, Any] | None) -> str:
    if result is None:
        return "-"
    if result["std"] is None:
        return f"{result['mean']:.3f}"
    return f"{result['mean']:.3f} +- {result['std']:.3f}"
