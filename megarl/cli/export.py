"""`megarl export`."""

from pathlib import Path
from typing import Annotated

import typer


def export(
    run: Annotated[Path, typer.Argument(help="A run folder.")],
    out: Annotated[Path, typer.Argument(help="The folder to create.")],
    step: Annotated[int | None, typer.Option(help="The checkpoint's step; the newest if unset.")] = None,
    shard_gb: Annotated[float, typer.Option(min=0, help="The size of a safetensors file, in GB.")] = 5,
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write a LoRA run's adapters alone, for PEFT, and not merged.")
    ] = False,
    base: Annotated[
        str | None,
        typer.Option(help="With --adapter: the model to load them on; the run's model.path if unset."),
    ] = None,
) -> None:
    """Write a checkpoint as a Hugging Face folder."""
    from megarl.controller import runs

    checkpoint = runs.export(run, out, step, int(shard_gb * 10**9), adapter=adapter, base=base)
    print(f"exported {checkpoint} to {out}")
