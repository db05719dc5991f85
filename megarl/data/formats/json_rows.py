"""Rows of JSONL and JSON text, each with the line on which it starts."""

import json
import re
from typing import Any, TextIO

from megarl.data.formats.rows import CODE_FENCE, TOO_DEEP, BadRow, Rows, check_size, read_lines

# The standard library's parser, because faster ones refuse Python's NaN and round long integers.
_DECODER = json.JSONDecoder()
_SPACE = re.compile(r"\s*")
_SPANS_LINES = re.compile(rb"(\xef\xbb\xbf)?\s*(\[|\{[ \t]*[\r\n])")
# What stands where the parser stopped, and what to say of it.
_CAUSES = {
    r"```": CODE_FENCE,
    r"//|/\*|#": "JSON has no comments",
    r"'|True|False|None": "this is Python's notation; write rows with json.dumps",
    r"[“”]": "JSON needs straight quotes",
    r"\\|u[^0-9]": "a backslash in JSON text must be doubled",
}


def read_jsonl(stream: Any, limit: int) -> Rows:
    """One row a line. An array, or indented objects, are read as a .json file is."""
    if _SPANS_LINES.match(stream.buffer.peek(1024)):
        yield from read_json(stream, limit)
        return
    for number, line in enumerate(read_lines(stream, limit), 1):
        text = line.removeprefix("\ufeff").rstrip()  # files that were joined keep their marks
        if not text:
            continue
        try:
            row = _DECODER.decode(text)
        except (ValueError, RecursionError) as error:
            raise BadRow(number, _json_problem(error, "; JSONL has one whole object a line")) from None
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
        raise BadRow(number, _json_problem(error)) from None


def _skip_space(text: str, at: int) -> int:
    match = _SPACE.match(text, at)
    return match.end() if match else at


def _json_problem(error: Exception, otherwise: str = "") -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return f"unreadable JSON: {error}"
    problem = f"broken JSON at column {error.colno} ({error.msg.removesuffix(' at')})"
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if rest == "," or (before.endswith(",") and rest.startswith(("}", "]"))):
        return f"{problem}; JSON allows no comma after the last item"
    for pattern, cause in _CAUSES.items():
        if re.match(pattern, rest):
            return f"{problem}; {cause}"
    return problem + otherwise
