"""Rows of JSONL, JSON and CSV text, each with the line on which it starts."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, count
from typing import Any, TextIO

type Rows = Iterator[tuple[int, Any]]

# The standard library's parser, because faster ones refuse Python's NaN and round long integers.
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")


class BadRow(Exception):
    """A fault at a line or row. Whoever opened the source adds its name."""

    def __init__(self, number: int, problem: str) -> None:
        super().__init__(problem)
        self.number = number


class Cell(str):
    """A CSV value: text that may stand for a number."""


def check_size(text: str, number: int, limit: int) -> None:
    """Refuses a row that is too large, or that holds bytes which the stream had to escape."""
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise BadRow(number, "not UTF-8 text; save the file as UTF-8") from None
    if size > limit:
        raise BadRow(number, f"the row is larger than data.max_row_bytes ({limit})")


def read_jsonl(stream: TextIO, limit: int) -> Rows:
    for number, line in enumerate(_lines(stream, limit), 1):
        if line.isspace():
            continue
        try:
            row = _DECODER.decode(line.rstrip())
        except json.JSONDecodeError as error:
            raise BadRow(number, _json_problem(error) + "; JSONL has one whole object a line") from None
        except (ValueError, RecursionError) as error:
            raise BadRow(number, f"unreadable JSON: {error}") from None
        yield number, row


def read_json(stream: TextIO, limit: int) -> Rows:
    """An array of rows, or one row after another: `datasets` writes JSONL under this suffix."""
    text = stream.read()
    at = _skip_space(text, 0)
    in_array = text.startswith("[", at)
    if in_array:
        at = _skip_space(text, at + 1)
    number, counted = 1, 0
    try:
        while not (text.startswith("]", at) if in_array else at == len(text)):
            number += text.count("\n", counted, at)
            counted = at
            row, end = _DECODER.raw_decode(text, at)
            check_size(text[at:end], number, limit)
            yield number, row
            at = _skip_space(text, end)
            if in_array and not text.startswith("]", at):
                if not text.startswith(",", at):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
                at = _skip_space(text, at + 1)
        if in_array and (at := _skip_space(text, at + 1)) < len(text):
            raise json.JSONDecodeError("Extra data", text, at)
    except json.JSONDecodeError as error:
        check_size(text[error.pos : error.pos + 1], error.lineno, limit)
        raise BadRow(error.lineno, _json_problem(error)) from None
    except (ValueError, RecursionError) as error:
        raise BadRow(number, f"unreadable JSON: {error}") from None


def read_csv(stream: TextIO, limit: int) -> Rows:
    records = _records(_lines(stream, limit), limit)
    number, header = next(records, (0, []))
    header = [name.strip() for name in header]
    while header and not header[-1]:  # a spreadsheet's margin
        header.pop()
    for name in filter(None, header):
        if header.count(name) > 1:
            raise BadRow(number, f"two columns are named {name!r}")
    for number, cells in records:
        check_size("".join(cells), number, limit)
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise BadRow(
                number, f"{len(cells)} cells, but the header has {len(header)}; is a quote or a cell missing?"
            )
        # An unnamed column is pandas' index.
        yield number, {name: Cell(cell) or None for name, cell in zip(header, cells, strict=False) if name}


def _records(lines: Iterator[str], limit: int) -> Iterator[tuple[int, list[str]]]:
    """The records that are not blank, split on the separator that the header uses."""
    head = []
    for line in lines:
        head.append(line)
        if not line.isspace():
            break
    csv.field_size_limit(max(limit, csv.field_size_limit()))
    header = "".join(head[-1:])
    separator = max(",\t;", key=header.count)
    spaced = f"{separator} " in header
    reader = csv.reader(chain(head, lines), delimiter=separator, skipinitialspace=spaced, strict=True)
    number = 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise BadRow(number, f"broken CSV ({error}); check the row's quotes") from None


def _lines(stream: TextIO, limit: int) -> Iterator[str]:
    for number in count(1):
        line = stream.readline(limit + 1)  # bounded, so that a huge row is never held
        if not line:
            return
        check_size(line.removesuffix("\n"), number, limit)
        yield line


def _skip_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def _json_problem(error: json.JSONDecodeError) -> str:
    return f"broken JSON at column {error.colno} ({error.msg.removesuffix(' at')})"
