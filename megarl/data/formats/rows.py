"""What the readers of all formats share: a row's location, errors that carry it, and the limit on size."""

from collections.abc import Iterator
from itertools import count
from typing import Any, Literal, NamedTuple, TextIO

TOO_DEEP = "the row is nested too deeply"
CODE_FENCE = "this line is a Markdown code fence; delete it"


class Location(NamedTuple):
    """Where a row is in its source, such as "line 7" of a JSONL file or "row 7" of a table or an array."""

    unit: Literal["line", "row"]
    number: int  # counted from 1

    def __str__(self) -> str:
        return f"{self.unit} {self.number}"


type Rows = Iterator[tuple[Location, Any]]


class BadRow(Exception):
    """A row that cannot be read. `load_prompts` adds the name of its source to the message."""

    def __init__(self, location: Location | None, problem: str) -> None:
        super().__init__(problem)
        self.location = location


class CsvCell(str):
    """A value from a CSV file. CSV has no types, so this text may stand for a number."""

    separator = ","  # the file's separator, which hints at whether it has decimal commas


def check_text(text: str, location: Location, max_bytes: int) -> None:
    """Refuses text that is too large, or that holds bytes which were not UTF-8."""
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise BadRow(location, "not UTF-8 text; save the file as UTF-8") from None
    check_size(size, location, max_bytes)


def check_size(size: int, location: Location, max_bytes: int) -> None:
    if size > max_bytes:
        raise BadRow(location, f"the row is larger than data.max_row_bytes ({max_bytes})")


def read_lines(stream: TextIO, max_bytes: int) -> Iterator[str]:
    for number in count(1):
        line = stream.readline(max_bytes + 1)  # bounded, so that a huge line is never held in memory
        if not line:
            return
        check_text(line.removesuffix("\n"), Location("line", number), max_bytes)
        yield line
