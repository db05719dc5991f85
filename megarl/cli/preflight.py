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
from megarl.cli.plan import _ASSUMED_GPUS
from megarl.errors import InputError, RunError


def preflight(
    recipe: Recipe,
    overrides: Overrides = None,
    tokenizer: Annotated[
        Path | None,
        typer.Option(
            help="A folder whose tokenizer stands in for the model's, where the hub is out of reach."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="Keep the tiny model and its run in this new folder.")
    ] = None,
) -> None:
    """Try a recipe on this CPU, with a tiny model of the same family."""
    start = time.monotonic()
    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"--out: {out} exists and is not an empty folder")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Else transformers would call its Triton kernels, on a CPU too.
    sys.modules.setdefault("fla", None)  # type: ignore[arg-type]
    # In a process of its own: it may import Megatron, whose redirect to the CPU spoils transformers' models.
    with subprocess.Popen([sys.executable, "-m", "megarl", "plan", recipe, *(overrides or [])]) as plan:
        from megarl.checks.preflight import trial_run
        from megarl.checks.preflight.real_model import read_real_model
        from megarl.checks.preflight.tiny_model import save_tiny_model
        from megarl.cluster.placement import place
        from megarl.config import load_config
    if plan.returncode:
        raise typer.Exit(plan.returncode)

    real = load_config(recipe, overrides or [])
    gpus = _ASSUMED_GPUS if real.cluster.gpus_per_node is None else real.cluster.gpus_per_node
    source, placement = read_real_model(real, gpus, tokenizer), place(real, gpus)
    findings = list(source.findings)
    folder = out.absolute() if out else Path(tempfile.mkdtemp(prefix="megarl-preflight-"))
    try:
        model = save_tiny_model(real, source.stated, source.tokenizer, folder / "model")
        family = source.stated["model_type"]
        print(f"\na random {family} of {model.parameters:,} parameters stands in for the model", flush=True)
        configs = trial_run.stages(real, placement, model, folder)
        findings += trial_run.describe_layouts(real, placement, configs)
        with contextlib.redirect_stdout(sys.stderr):  # the steps' figures say nothing of the real model
            findings += trial_run.run_and_judge(configs, folder)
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
