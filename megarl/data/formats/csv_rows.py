"""Reads the rows of a CSV file, as spreadsheets and people save them.

The `csv` module does the parsing. This module finds the header, which may be below a title, and takes the
separator from it. `csv.Sniffer` would guess from the rows, whose prompts are full of commas and quotes.
"""

import csv
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TextIO

from megarl.data.formats.rows import CODE_FENCE, BadRow, CsvCell, Location, Rows, check_text, read_lines
from megarl.data.suspect_rows import refuse_if_strict

_HEADER_WITHIN_LINES = 30
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t]*\r?\n', re.IGNORECASE)  # Excel writes this first line

log = logging.getLogger(__name__)


def read_csv(
    stream: TextIO, max_bytes: int, *, name: str, header_score: Callable[[list[str]], int], strict: bool
) -> Rows:
    """`header_score` rates a line's cells as a header, from 0 to 2. `strict` is `data.strict`."""
    csv.field_size_limit(max(max_bytes, csv.field_size_limit()))
    lines = read_lines(stream, max_bytes)
    head = list(islice(lines, _HEADER_WITHIN_LINES))
    separator = None
    if head and (declared := _SEPARATOR_LINE.fullmatch(head[0])):
        separator = declared[1]
        head[0] = "\n"  # blanked, so that the lines keep their numbers
    if head and head[0].startswith("```"):
        raise BadRow(Location("line", 1), CODE_FENCE)
    start = _find_header(head, separator, header_score)
    dialect = _dialect("".join(head[start : start + 1]), separator)
    records = _records(chain(head[start:], lines), start, dialect)
    header_number, header = next(records, (0, []))
    header = _column_names(header, header_number)
    _check_title(
        name, [_non_empty_cells(line, dialect.delimiter) for line in head[:start]], header, strict=strict
    )

    class FileCell(CsvCell):
        separator = dialect.delimiter

    for number, cells in records:
        location = Location("line", number)
        as_names = [cell.strip().removeprefix("\ufeff") for cell in cells[: len(header)]]
        if len(header) > 1 and as_names == header:
            refuse_if_strict(f"{name}, {location}: this is the header again; delete it", strict=strict)
        check_text("".join(cells), location, max_bytes)
        if len(cells) < len(header) or any(cells[len(header) :]):
            hint = "is a quote or a cell missing?"
            if not header_score(header):
                hint = f"line {header_number} was read as the header; delete a title, or set data.prompt_key"
            raise BadRow(location, f"{len(cells)} cells, but the header has {len(header)}; {hint}")
        # An unnamed column is pandas' index.
        yield location, {key: FileCell(cell) or None for key, cell in zip(header, cells, strict=False) if key}


def _check_title(name: str, above: list[list[str]], header: list[str], *, strict: bool) -> None:
    """Warns of a title above the header, and refuses a full row there, as sorting a sheet can leave one.

    `above` has the non-empty cells of each line above the header.
    """
    where = f"the header is on line {len(above) + 1}"
    columns = max(2, len(list(filter(None, header))))
    for number, cells in enumerate(above, 1):
        if len(cells) >= columns and not cells[0].startswith("#"):
            problem = f"{name}, line {number}: this row would be ignored, since {where}"
            refuse_if_strict(f"{problem}; move it below the header, or delete it", strict=strict)
    if any(above):
        log.warning("%s: %s, and the lines above it are ignored", name, where)


def _find_header(head: list[str], separator: str | None, header_score: Callable[[list[str]], int]) -> int:
    """Returns the index of the header's line.

    That is the first line with text, unless a later one has known column names and those above it look like
    a title.
    """
    cells_by_line = {
        index: cells for index, line in enumerate(head) if (cells := _non_empty_cells(line, separator))
    }
    header = min(cells_by_line, default=0)
    best = 0
    widest_above = 0
    for index, cells in cells_by_line.items():
        score = header_score(cells)
        # A row of data can hold the word "text" too.
        is_candidate = len(cells) > widest_above or (score == 2 and not best)
        if is_candidate and score > best and (index == header or not any(map(str.isdigit, cells))):
            header, best = index, score
        if head[index].count('"') % 2:  # a quoted cell continues on the next line, so the data has begun
            break
        widest_above = max(widest_above, len(cells))
    return header


def _non_empty_cells(line: str, separator: str | None) -> list[str]:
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
    while names and not names[-1]:  # spreadsheets save empty columns on the right
        names.pop()
    for name in filter(None, names):
        if names.count(name) > 1:
            raise BadRow(Location("line", number), f"two columns are named {name!r}; rename one")
    return names


def _records(
    lines: Iterable[str], skipped: int, dialect: type[csv.Dialect]
) -> Iterator[tuple[int, list[str]]]:
    """Yields each record that is not blank, with the number of the line on which it starts."""
    reader = csv.reader(lines, dialect)
    number = skipped + 1
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield number, cells
            number = skipped + reader.line_num + 1
    except csv.Error as error:
        raise BadRow(Location("line", number), f"broken CSV ({error}); check the row's quotes") from None
