"""What the commands share: their common arguments, and tables."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Annotated

import typer

Recipe = Annotated[str, typer.Argument(help="A YAML file, or a shipped recipe's name such as cpu/demo.")]
Overrides = Annotated[list[str] | None, typer.Argument(help="Settings, as key=value.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the whole result as JSON.")]
Difficulty = Annotated[str, typer.Option(help="The column of the data that holds a prompt's difficulty.")]


def default_folder(recipe: str) -> str:
    return str(Path("runs", Path(recipe).name.removesuffix(".yaml")).absolute())


def table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Names on the left, and the other columns flush right."""
    first, *widths = (max(map(len, column)) for column in zip(headings, *rows, strict=True))
    for name, *cells in (headings, *rows):
        yield name.ljust(first) + "".join(cell.rjust(w + 3) for cell, w in zip(cells, widths, strict=True))
