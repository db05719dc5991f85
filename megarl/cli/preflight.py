"""`megarl preflight`."""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Annotated

import typer

from megarl.cli.common import Overrides, Recipe
from megarl.errors import InputError, RunError


def preflight(
    recipe: Recipe,
    overrides: Overrides = None,
    tokenizer: Annotated[
        Path | None,
        typer.Option(help="Use the tokenizer in this folder, if the model's cannot be downloaded."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Keep the tiny model and its run in this new folder.")
    ] = None,
) -> None:
    """Try a recipe end to end on this CPU, with a tiny random model of the same family."""
    start = time.monotonic()
    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out: {out} exists and is not an empty folder")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Hide flash-linear-attention, or transformers would call its Triton kernels even on a CPU.
    sys.modules.setdefault("fla", None)  # type: ignore[arg-type]
    # The plan runs in another process, because it may import Megatron, whose redirect of CUDA calls to the
    # CPU breaks transformers' models. This process does its slow imports meanwhile.
    with subprocess.Popen([sys.executable, "-m", "megarl", "plan", recipe, *(overrides or [])]) as plan:
        from megarl.checks.plan import planned_gpus_per_node
        from megarl.checks.preflight import trial_run
        from megarl.checks.preflight.real_model import read_real_model
        from megarl.checks.preflight.tiny_model import save_tiny_model
        from megarl.cluster.placement import place
        from megarl.config import load_config
    if plan.returncode:
        raise typer.Exit(plan.returncode)

    real = load_config(recipe, overrides or [])
    gpus = planned_gpus_per_node(real)
    real_model = read_real_model(real, gpus, tokenizer)
    placement = place(real, gpus)
    findings = list(real_model.findings)
    folder = out.absolute() if out else Path(tempfile.mkdtemp(prefix="megarl-preflight-"))
    try:
        model = save_tiny_model(real, real_model.config_json, real_model.tokenizer, folder / "model")
        family = real_model.config_json["model_type"]
        print(f"\ntraining a random {family} model of {model.parameters:,} parameters instead", flush=True)
        configs = trial_run.trial_configs(real, placement, model, folder)
        findings += trial_run.describe_layouts(real, placement, configs)
        with contextlib.redirect_stdout(sys.stderr):  # the steps' metrics say nothing about the real model
            findings += trial_run.run_and_check(configs, folder)
    except BaseException:
        if not out and not (folder / "run" / "logs").exists():
            shutil.rmtree(folder)
        raise

    print("", *findings, sep="\n")
    if failed := [finding.subject for finding in findings if finding.failed]:
        raise RunError(f"these checks failed: {', '.join(failed)}. The run is in {folder / 'run'}")
    if not out:
        shutil.rmtree(folder)
    minutes, seconds = divmod(int(time.monotonic() - start), 60)
    print(f"passed in {minutes}:{seconds:02}")
