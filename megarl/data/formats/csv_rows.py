"""Rows of CSV text, each with the line on which it starts."""

import csv
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TextIO

from megarl.data.formats.rows import CODE_FENCE, BadRow, Cell, Rows, check_size, read_lines
from megarl.data.suspect_rows import refuse_if_strict

_HEADER_WITHIN_LINES = 30
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\r?\n', re.IGNORECASE)  # Excel's

log = logging.getLogger(__name__)


def read_csv(
    stream: TextIO, limit: int, *, name: str, count_known: Callable[[list[str]], int], strict: bool
) -> Rows:
    """`count_known` says how well some cells would do as the header. `strict` is `data.strict`."""
    csv.field_size_limit(max(limit, csv.field_size_limit()))
    lines = read_lines(stream, limit)
    head = list(islice(lines, _HEADER_WITHIN_LINES))
    separator = None
    if head and (declared := _SEPARATOR_LINE.fullmatch(head[0])):
        separator, head[0] = declared[1], "\n"
    if head and head[0].startswith("```"):
        raise BadRow(1, CODE_FENCE)
    start = _find_header(head, separator, count_known)
    dialect = _dialect("".join(head[start : start + 1]), separator)
    records = _records(chain(head[start:], lines), start, dialect)
    header_number, header = next(records, (0, []))
    header = _column_names(header, header_number)
    _check_title(name, [_filled(line, dialect.delimiter) for line in head[:start]], header, strict=strict)

    class FileCell(Cell):
        separator = dialect.delimiter

    for number, cells in records:
        if (
            len(header) > 1
            and [cell.strip().removeprefix("\ufeff") for cell in cells[: len(header)]] == header
        ):
            refuse_if_strict(f"{name}, line {number}: this is the header again; delete it", strict=strict)
        check_size("".join(cells), number, limit)
        if len(cells) < len(header) or any(cells[len(header) :]):
            cause = "is a quote or a cell missing?"
            if not count_known(header):
                cause = f"line {header_number} is taken for it; delete a title, or set data.prompt_key"
            raise BadRow(number, f"{len(cells)} cells, but the header has {len(header)}; {cause}")
        # An unnamed column is pandas' index.
        yield number, {key: FileCell(cell) or None for key, cell in zip(header, cells, strict=False) if key}


def _check_title(name: str, above: list[list[str]], header: list[str], *, strict: bool) -> None:
    """`above` has the filled cells of each line above the header. Sorting a sheet can put rows there."""
    where = f"the header is on line {len(above) + 1}"
    columns = max(2, len(list(filter(None, header))))
    for number, cells in enumerate(above, 1):
        if len(cells) >= columns and not cells[0].startswith("#"):
            problem = f"{name}, line {number}: this row would be ignored, since {where}"
            refuse_if_strict(f"{problem}; move it below the header, or delete it", strict=strict)
    if any(above):
        log.warning("%s: %s, and what stands above it is ignored", name, where)


def _find_header(head: list[str], separator: str | None, count_known: Callable[[list[str]], int]) -> int:
    """The first line with text, unless a later one names the columns and those above look like a title."""
    filled = {index: cells for index, line in enumerate(head) if (cells := _filled(line, separator))}
    header, best, widest_above = min(filled, default=0), 0, 0
    for index, cells in filled.items():
        known, wider = count_known(cells), len(cells) > widest_above
        # A row of data can hold the word "text" too.
        is_candidate = wider or (known == 2 and not best)
        if is_candidate and known > best and (index == header or not any(map(str.isdigit, cells))):
            header, best = index, known
        if head[index].count('"') % 2:  # a cell that goes on in the next line
            break
        widest_above = max(widest_above, len(cells))
    return header


def _filled(line: str, separator: str | None) -> list[str]:
    cells = next(csv.reader([line], _dialect(line, separator), strict=False), [])
    return [cell.strip() for cell in cells if cell.strip()]


def _dialect(header: str, separator: str | None) -> type[csv.Dialect]:
    chosen = separator or max(",\t;", key=header.count)
    if not separator and chosen not in header and "|" in header:
        chosen = "|"

    class Dialect(csv.excel):
        delimiter = chosen
        skipinitialspace = f"{chosen} " in header
        strict = True

    return Dialect


def _column_names(cells: list[str], number: int) -> list[str]:
    names = [cell.strip() for cell in cells]
    while names and not names[-1]:  # a spreadsheet's margin
        names.pop()
    for name in filter(None, names):
        if names.count(name) > 1:
            raise BadRow(number, f"two columns are named {name!r}")
    return names


def _records(
    lines: Iterable[str], skipped: int, dialect: type[csv.Dialect]
) -> Iterator[tuple[int, list[str]]]:
    """The records that are not blank."""
    reader = csv.reader(lines, dialect)
    number = skipped + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise BadRow(number, f"broken CSV ({error}); check the row's quotes") from None
