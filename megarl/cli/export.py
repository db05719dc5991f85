"""`megarl export`."""

from pathlib import Path
from typing import Annotated

import typer


def export(
    run: Annotated[Path, typer.Argument(help="The run folder (run.dir).")],
    out: Annotated[Path, typer.Argument(help="The folder to create.")],
    step: Annotated[
        int | None, typer.Option(help="The step of the checkpoint. By default, the newest.")
    ] = None,
    shard_gb: Annotated[float, typer.Option(min=0, help="The size of each safetensors file, in GB.")] = 5,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write only a LoRA run's adapters, in PEFT's format.")
    ] = False,
    base: Annotated[
        str | None,
        typer.Option(help="With --adapter: the base model. By default, the run's model.path."),
    ] = None,
) -> None:
    """Write a checkpoint as a Hugging Face model."""
    from megarl.controller import runs

    checkpoint = runs.export(run, out, step, int(shard_gb * 10**9), adapter=adapter, base=base)
    print(f"exported {checkpoint} to {out}")
