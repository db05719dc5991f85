"""Reads the rows of JSONL and JSON files. Either suffix may hold either form.

It uses the standard library's parser, because faster ones refuse Python's NaN and round long integers.
"""

import json
import re
import sys
from typing import Any, TextIO

from megarl.data.formats.rows import (
    CODE_FENCE,
    TOO_DEEP,
    BadRow,
    Location,
    Rows,
    check_size,
    check_text,
    read_lines,
)

_DECODER = json.JSONDecoder()
_STARTS_ARRAY_OR_INDENTED_OBJECT = re.compile(rb"(\xef\xbb\xbf)?\s*(\[|\{[ \t]*[\r\n])")
# Arrays that were pasted or edited by hand have non-breaking spaces, or a comma after the last row. The
# first alternative matches strings, so that they are left as they are.
_STRING_OR_STRAY = re.compile(r"""("(?:[^"\\]++|\\.)*+"?)|[^\S \n]|,(?=\s*\]\s*\Z)""")
_NOT_SPACE = re.compile(r"\S")
# The text at which the parser stopped, and the likely cause.
_CAUSES = {
    r"```": CODE_FENCE,
    r"//|/\*|#": "JSON has no comments",
    r"'|True|False|None": "this is Python's notation; write rows with json.dumps",
    r"[“”]": "JSON needs straight quotes",
    r"\\|u[^0-9]": "a backslash in JSON text must be doubled",
}


def read_jsonl(stream: Any, max_bytes: int) -> Rows:
    """Streams one row from each line. An array, or indented objects, are read as a .json file is."""
    if _STARTS_ARRAY_OR_INDENTED_OBJECT.match(stream.buffer.peek(1024)):
        yield from read_json(stream, max_bytes)
        return
    for number, line in enumerate(read_lines(stream, max_bytes), 1):
        location = Location("line", number)
        text = line.removeprefix("\ufeff").rstrip()  # concatenated files each keep their byte-order mark
        if not text:
            continue
        try:
            row = _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            raise BadRow(location, _describe(error, "; JSONL needs one whole object on each line")) from None
        yield location, row


def read_json(stream: TextIO, max_bytes: int) -> Rows:
    """Reads an array of rows, or one object after another, as `datasets` and `jq` write them."""
    text = stream.read()
    for number, text_line in enumerate(text.split("\n"), 1):
        check_text(text_line, Location("line", number), sys.maxsize)  # only UTF-8: a line may hold many rows
    location = None
    try:
        if text.lstrip().startswith("["):
            rows = json.loads(_STRING_OR_STRAY.sub(lambda match: match[1] or " ", text))
            for number, row in enumerate(rows, 1):
                location = Location("row", number)
                compact = json.dumps(row, ensure_ascii=False, separators=(",", ":"))
                check_size(len(compact.encode(errors="replace")), location, max_bytes)
                yield location, row
        else:
            line = 1
            start = end = 0
            while next_row := _NOT_SPACE.search(text, end):
                line += text.count("\n", start, next_row.start())
                location = Location("line", line)
                start = next_row.start()
                row, end = _DECODER.raw_decode(text, start)
                check_text(text[start:end], location, max_bytes)
                yield location, row
    except json.JSONDecodeError as error:
        raise BadRow(Location("line", error.lineno), _describe(error)) from None
    except (ValueError, RecursionError) as error:
        raise BadRow(location, _describe(error)) from None


def _describe(error: Exception, default_hint: str = "") -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return f"unreadable JSON: {error}"
    problem = f"broken JSON at column {error.colno} ({error.msg.removesuffix(' at')})"
    before = error.doc[: error.pos].rstrip()
    rest = error.doc[error.pos :]
    if rest == "," or (before.endswith(",") and rest.startswith(("}", "]"))):
        return f"{problem}; JSON allows no comma after the last item"
    for pattern, cause in _CAUSES.items():
        if re.match(pattern, rest):
            return f"{problem}; {cause}"
    return problem + default_hint
