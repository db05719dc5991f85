"""Values that can be read, but that a spreadsheet or a slip has probably changed. They draw a warning."""

import logging
import re
import reprlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

from megarl.data.prompt import Prompt
from megarl.data.rows import Cell

# By what it looks like, the pattern of a whole answer in a CSV cell.
_ANSWER_CELLS = {
    "a spreadsheet's error": r"#(DIV/0!|N/A|NAME\?|NULL!|NUM!|REF!|VALUE!)",
    "a missing value": r"(?i:nan|n/a|null)",
    "a number with a decimal comma": r"-?(\d+|\d{1,3}([. \xa0\u202f]\d{3})+),(\d{1,2}|\d{4,})|-?0,\d+",
    "a negative number as accountants write it": r"\([\d.]+\)|[\d.]+-",
    "a number that a spreadsheet rounded": r"-?\d(\.\d+)?E[-+]\d\d",
    "a fraction that a spreadsheet made a date": r"\d\d?-(Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)",
    "a list that was saved as text": r"\[\s*['\"].*['\"]\s*\]",
}
_ANY_ANSWER_CELL = re.compile("|".join(f"(?:{pattern})" for pattern in _ANSWER_CELLS.values()))
# JSON reads \boxed, \frac, \text and \times as a control character and the rest of the word.
_LOST_BACKSLASH = re.compile(r"\x08(?:oxed|egin|inom|eta)|\x0crac|\t(?:ext\{|imes\b|heta\b)")
_TOTAL = re.compile(r"((grand|sub) ?)?(totals?|sum):?", re.IGNORECASE)

log = logging.getLogger(__name__)


class Doubts:
    """Collects them over one source, and gives one warning for each kind."""

    def __init__(self, source: str, unit: str, suffix: str) -> None:
        self._source, self._unit, self._suffix = source, unit, suffix
        self._counts: Counter[str] = Counter()
        self._first: dict[str, tuple[int, str]] = {}

    def look_at(self, number: int, prompt: Prompt, stored_answer: Any) -> None:
        question = prompt.messages[-1]["content"].removesuffix(self._suffix)
        for text, doubt in [*_doubts(question, stored_answer), *_doubts_of_tools(prompt)]:
            self._counts[doubt] += 1
            self._first.setdefault(doubt, (number, reprlib.repr(text)))

    def warn(self) -> None:
        for doubt, (number, text) in self._first.items():
            place = f"{self._source}, {self._unit} {number}"
            log.warning(
                "%s: %s %s; it is used as it stands (%d in all)", place, text, doubt, self._counts[doubt]
            )


def _doubts_of_tools(prompt: Prompt) -> Iterator[tuple[str, str]]:
    tools = prompt.extra_info.get("tools")
    if isinstance(tools, list | dict | str) and "{" in str(tools) and not prompt.tools:
        yield str(tools), "is not a list of functions' schemas, so the model gets no tools"


def _doubts(question: str, answer: Any) -> Iterator[tuple[str, str]]:
    for text in (question, answer):
        if isinstance(text, str) and (lost := _LOST_BACKSLASH.search(text)):
            yield lost[0], "looks like LaTeX whose backslash was not doubled"
    if not isinstance(answer, Cell):
        return
    if _TOTAL.fullmatch(question):
        yield question, "looks like a row of totals, not a prompt"
    if _ANY_ANSWER_CELL.fullmatch(answer):
        for kind, pattern in _ANSWER_CELLS.items():
            if re.fullmatch(pattern, answer):
                yield str(answer), f"looks like {kind}"
