"""Finds the rows and answers of a CSV file that a spreadsheet has added or changed."""

# ruff: noqa: RUF001 - look-alike characters are what spreadsheets write

import re
from collections.abc import Iterator

from megarl.data.formats.rows import Cell
from megarl.data.suspect_rows import Doubt

_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_ERROR = re.compile(r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!|SPILL!|ERROR!|#{4,})")
_TOTAL = re.compile(r"\s*((grand|sub) ?)?(totals?|sum):?\s*", re.IGNORECASE)
_NUMBER = re.compile(r"[-+−]?[$€£]?\d[\d., ]*")
_DECIMAL_COMMA = re.compile(
    r"[-−]?(?:(?:\d+|\d{1,3}(?:[. \xa0\u202f]\d{3})+),(?:\d{1,2}|\d{4,})"
    r"|(?:0|\d{4,}|\d{1,3}(?:[. \xa0\u202f]\d{3})+),\d{3})(?:E[-+]\d+|\s?[%€])?"
)
_TWO_NUMBERS = re.compile(r"-?\d+,(0|[1-9]\d*)")
_THOUSANDS_OR_DECIMALS = re.compile(r"[-−]?[1-9]\d{0,2}[.,]\d{3}")
_DECIMAL_POINT = re.compile(r"-?\d*\.\d+")
_E_NOTATION = re.compile(r"-?\d(?:\.(?P<decimals>\d+))?E\+(?P<exponent>\d\d)")
# What the answer looks like, and how to mend it.
_CHANGED = {
    r"(?i:nan|n/a|null)|NA": ("a missing value", "give the answer, or delete the row"),
    r"\([$€£]?\d[\d.,]*\)|\d[\d.,]*-": (
        "a negative number as accountants write it",
        "write -7 for (7) or 7-, and 7 if it is positive",
    ),
    r"[-−]?\d{1,3}(\.\d{3}){2,}": ("a number with points between its thousands", "leave them out"),
    rf"\d\d?[-. ]+{_MONTH}|{_MONTH}-\d\d|\d\d?/\d\d?/\d{{4}}|\d\d?\.\d\d?\.\d{{4}}": (
        "a fraction that a spreadsheet made a date",
        "format the column as text, and enter it again",
    ),
}
_ANY_CHANGED = re.compile("|".join(f"(?:{pattern})" for pattern in _CHANGED))
_PAIR = re.compile(r"\(\d+(\.\d+)?(,\d+(\.\d+)?)+\)")  # a point, or an interval


class SpreadsheetCheck:
    """For one file. Whether `1,2` is a number may depend on how its other answers are written."""

    def __init__(self, maths_grader: str | None) -> None:
        """Under any other reward, a number that is written unusually may be just what it expects."""
        self._grader = maths_grader
        self._writes_points = False
        self._ambiguous: list[tuple[int, Doubt]] = []

    def doubts(self, number: int, question: str, cell: Cell) -> Iterator[Doubt]:
        answer = cell.strip()
        if _ERROR.fullmatch(answer):
            yield Doubt(answer, "is a spreadsheet's error", "give the answer, or delete the row")
        elif _TOTAL.fullmatch(question) and _NUMBER.fullmatch(answer):
            yield Doubt(question, "looks like a row of totals, not a prompt", "delete it")
        elif _DECIMAL_COMMA.fullmatch(answer):
            cure = "write a decimal point, or a space after the comma if it is a list"
            doubt = self._doubt(answer, "a number with a decimal comma", cure)
            if cell.separator == "," and _TWO_NUMBERS.fullmatch(answer):
                self._ambiguous.append((number, doubt))
            else:
                yield doubt
        elif _THOUSANDS_OR_DECIMALS.fullmatch(answer):
            if cell.separator == ";":  # as in the countries where 1.234 is a thousand and more
                cure = "write 1234 for a whole number, and 1.2340 for a decimal"
                self._ambiguous.append((number, self._doubt(answer, "either thousands or decimals", cure)))
        elif _DECIMAL_POINT.fullmatch(answer) or "\\" in answer:
            self._writes_points = True
        elif _is_rounded(answer):
            cure = "write all its digits, or a small e if it is exact"
            yield self._doubt(answer, "a number that a spreadsheet rounded", cure)
        elif _ANY_CHANGED.fullmatch(answer) and not _PAIR.fullmatch(answer):
            kind, cure = next(value for pattern, value in _CHANGED.items() if re.fullmatch(pattern, answer))
            yield self._doubt(answer, kind, cure)

    def doubts_at_end(self) -> list[tuple[int, Doubt]]:
        """With their rows' numbers."""
        return [] if self._writes_points else self._ambiguous

    def _doubt(self, answer: str, kind: str, cure: str) -> Doubt:
        grader = f"the {self._grader} grader would" if self._grader else "a reward may"
        return Doubt(answer, f"looks like {kind}, which {grader} misread", cure, bool(self._grader))


def _is_rounded(answer: str) -> bool:
    """1.23E+15 has lost digits, and 1.5E+01 has not."""
    match = _E_NOTATION.fullmatch(answer)
    return match is not None and len(match["decimals"] or "") < int(match["exponent"])
