"""What the readers of all formats share: numbered rows, and their limits."""

from collections.abc import Iterator
from itertools import count
from typing import Any, TextIO

type Rows = Iterator[tuple[int, Any]]

TOO_DEEP = "the row is nested too deeply"
CODE_FENCE = "this line is a Markdown code fence; delete it"


class BadRow(Exception):
    """A fault at a line or row. Whoever opened the source adds its name."""

    def __init__(self, number: int, problem: str) -> None:
        super().__init__(problem)
        self.number = number


class Cell(str):
    """A CSV value: text that may stand for a number."""

    separator = ","  # of its file, which hints at how the numbers are written


def check_size(text: str, number: int, limit: int) -> None:
    """Refuses a row that is too large, or that holds bytes which the stream had to escape."""
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise BadRow(number, "not UTF-8 text; save the file as UTF-8") from None
    if size > limit:
        raise BadRow(number, f"the row is larger than data.max_row_bytes ({limit})")


def read_lines(stream: TextIO, limit: int) -> Iterator[str]:
    for number in count(1):
        line = stream.readline(limit + 1)  # bounded, so that a huge row is never held
        if not line:
            return
        check_size(line.removesuffix("\n"), number, limit)
        yield line
