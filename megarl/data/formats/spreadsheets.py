"""Finds the rows and answers of a CSV file that a spreadsheet has added or changed."""

# ruff: noqa: RUF001 - look-alike characters are what spreadsheets write

import re
from collections.abc import Iterator

from megarl.data.formats.rows import CsvCell, Location
from megarl.data.suspect_rows import RowProblem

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
# For each pattern: what such an answer probably is, and how to fix it.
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
    """Checks the answers of one file. Whether `1,2` is a number may depend on how the others are written."""

    def __init__(self, maths_grader: str | None) -> None:
        """Without a maths grader, an unusual number is only a warning: the reward function may expect it."""
        self._grader = maths_grader
        self._has_decimal_points = False
        self._ambiguous: list[tuple[Location, RowProblem]] = []

    def check(self, location: Location, question: str, cell: CsvCell) -> Iterator[RowProblem]:
        answer = cell.strip()
        if _ERROR.fullmatch(answer):
            yield RowProblem(answer, "is a spreadsheet's error", "give the answer, or delete the row")
        elif _TOTAL.fullmatch(question) and _NUMBER.fullmatch(answer):
            yield RowProblem(question, "looks like a row of totals, not a prompt", "delete it")
        elif _DECIMAL_COMMA.fullmatch(answer):
            fix = "write a decimal point, or a space after the comma if it is a list"
            problem = self._misread(answer, "a number with a decimal comma", fix)
            if cell.separator == "," and _TWO_NUMBERS.fullmatch(answer):
                self._ambiguous.append((location, problem))
            else:
                yield problem
        elif _THOUSANDS_OR_DECIMALS.fullmatch(answer):
            if cell.separator == ";":  # semicolons suggest a locale in which 1.234 means 1234
                fix = "write 1234 for a whole number, and 1.2340 for a decimal"
                self._ambiguous.append((location, self._misread(answer, "either thousands or decimals", fix)))
        elif _DECIMAL_POINT.fullmatch(answer) or "\\" in answer:
            self._has_decimal_points = True
        elif _is_rounded(answer):
            fix = "write all its digits, or a small e if it is exact"
            yield self._misread(answer, "a number that a spreadsheet rounded", fix)
        elif _ANY_CHANGED.fullmatch(answer) and not _PAIR.fullmatch(answer):
            kind, fix = next(value for pattern, value in _CHANGED.items() if re.fullmatch(pattern, answer))
            yield self._misread(answer, kind, fix)

    def ambiguous_answers(self) -> list[tuple[Location, RowProblem]]:
        """Returns the answers that are still ambiguous once the whole file has been read."""
        return [] if self._has_decimal_points else self._ambiguous

    def _misread(self, answer: str, kind: str, fix: str) -> RowProblem:
        grader = f"the {self._grader} grader would" if self._grader else "a reward may"
        return RowProblem(answer, f"looks like {kind}, which {grader} misread", fix, bool(self._grader))


def _is_rounded(answer: str) -> bool:
    """1.23E+15 has lost digits, and 1.5E+01 has not."""
    match = _E_NOTATION.fullmatch(answer)
    return match is not None and len(match["decimals"] or "") < int(match["exponent"])
