"""`megarl train` and `megarl eval`."""

import contextlib
import signal
import sys
from json import dumps
from pathlib import Path
from typing import Annotated

import typer

from megarl.cli.common import AsJson, Overrides, Recipe, check_outlives_container, default_folder


def train(recipe: Recipe, overrides: Overrides = None) -> None:
    """Train a model, or resume from the newest checkpoint in run.dir."""
    from megarl.config import load_config

    config = load_config(recipe, overrides or [])
    folder = config.run.dir or default_folder(recipe)
    check_outlives_container("run.dir", folder)
    from megarl.controller import runs

    inputs = runs.check(config.updated({"run.dir": folder}))
    if runs.train_checked(inputs) < inputs.config.run.steps:
        raise typer.Exit(128 + signal.SIGTERM)


def evaluate(
    recipe: Recipe,
    overrides: Overrides = None,
    json: AsJson = False,
    out: Annotated[Path | None, typer.Option(help="Write the graded samples to this .parquet file.")] = None,
) -> None:
    """Score model.path on data.validation, without training."""
    from megarl.config import load_config

    config = load_config(recipe, overrides or [])
    if out:
        check_outlives_container("--out", out)
    from megarl.controller import runs

    with contextlib.redirect_stdout(sys.stderr):  # a user's reward file may print
        metrics = runs.evaluate(config, out)
    lines = (f"{name:<40}{value:.4g}" for name, value in metrics.items())
    print(dumps({"metrics": metrics}) if json else "\n".join(lines))
