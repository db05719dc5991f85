"""What the commands share: their common arguments, where results go, and printing tables."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import psutil
import typer

from megarl.errors import InputError

Recipe = Annotated[
    str, typer.Argument(help="A YAML file, or the name of a built-in recipe such as cpu/demo.")
]
Overrides = Annotated[
    list[str] | None, typer.Argument(help="Settings to override, as key=value. For example: actor.lr=1e-6")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")]
Difficulty = Annotated[str, typer.Option(help="The column of the data that holds a prompt's difficulty.")]


def default_folder(recipe: str) -> str:
    return str(Path("runs", Path(recipe).name.removesuffix(".yaml")).absolute())


def check_outlives_container(key: str, path: str | Path) -> None:
    """Refuses a path on a container's own file system, which is deleted when the job ends.

    The launch files set MEGARL_CONTAINER when a job runs in such a container.
    """
    if not os.environ.get("MEGARL_CONTAINER"):
        return
    file_systems = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    target = Path(path).resolve()
    mount = next((folder for folder in (target, *target.parents) if folder in file_systems), Path("/"))
    if mount == Path("/") or file_systems[mount] == "tmpfs":
        raise InputError(
            f"{key}: {path} is inside the container, and would be lost when the job ends; "
            "choose a mounted folder, or mount this one (under Slurm, with MEGARL_MOUNTS)"
        )


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yields a table's lines, with the first column aligned left and the others right."""
    first, *widths = (max(map(len, column)) for column in zip(headings, *rows, strict=True))
    for name, *cells in (headings, *rows):
        yield name.ljust(first) + "".join(cell.rjust(w + 3) for cell, w in zip(cells, widths, strict=True))
