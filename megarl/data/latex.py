r"""Finds LaTeX that has lost a backslash. JSON and Python read "\frac" as a form feed and "rac"."""

import re
from collections.abc import Iterator
from typing import Any

from megarl.chat.messages import text_of
from megarl.data.prompt import Prompt
from megarl.data.suspect_rows import RowProblem

_LETTER_OF = {"\a": "a", "\b": "b", "\f": "f", "\n": "n", "\r": "r", "\t": "t", "\v": "v"}
# A control character followed by one of these can only be a damaged LaTeX command.
_CERTAIN = re.compile(
    r"""(?: \a (?:lpha|ngle|pprox|rc(?:sin|cos|tan))
      | \x08 (?:ar|egin|eta|igg?(?:[lr]|cup|cap)?|inom|mod|old(?:symbol)?|ot|oxed|ullet|ecause|ackslash)
      | \f (?:rac|orall|box)
      | \n (?:abla|otin)
      | \r (?:ho|ight|ightarrow|angle|floor|ceil|m)
      | \t (?:imes|heta|riangle|herefore|ilde|ext(?:bf|it|rm|sf|tt)?(?=\{)|frac(?=[{\d]))
      | \v (?:ec|ert|dots|ar(?:epsilon|phi|theta|nothing))
    )(?![a-zA-Z])""",
    re.VERBOSE,
)
# These could also be an ordinary word after a newline or a tab, so they count only inside a formula.
_POSSIBLE = r"(?:\n(?:eq|eg|ot|mid|leq|geq|(?:e|u)(?! ?=))|\t(?:anh?|au|op?))(?![a-zA-Z.):])"
_IN_FORMULA = re.compile(rf"(?<![\w$])\$(?! )[^$\n\t]*({_POSSIBLE})[^$\n]*(?<! )\$(?!\w)")
_NO_PROSE = r"(?!.*[a-zA-Z]{2} [a-zA-Z]{2})"
_WHOLE_FORMULA = re.compile(rf"{_NO_PROSE}[^\n\t]*({_POSSIBLE})(?:[^\n\t]|{_POSSIBLE})*")


def lost_backslashes(prompt: Prompt, *, answer_is_formula: bool) -> Iterator[RowProblem]:
    """With `answer_is_formula`, the whole answer counts as a formula, even without dollar signs."""
    answers = list(_texts(prompt.ground_truth))
    for text in [*map(text_of, prompt.messages), *answers]:
        if text.isprintable():  # a quick way to tell that it has no control character
            continue
        if match := _CERTAIN.search(text):
            yield _problem(match[0])
        elif "$" in text and (match := _IN_FORMULA.search(text)):
            yield _problem(match[1])
    if answer_is_formula:
        for text in answers:
            if match := _WHOLE_FORMULA.fullmatch(text):
                yield _problem(match[1])


def _texts(answer: Any) -> Iterator[str]:
    if isinstance(answer, str):
        yield answer
    elif isinstance(answer, list | dict):
        for part in answer.values() if isinstance(answer, dict) else answer:
            yield from _texts(part)


def _problem(damaged: str) -> RowProblem:
    letter = _LETTER_OF[damaged[0]]
    command = f"\\{letter}{damaged[1:]}"
    return RowProblem(
        damaged,
        "is LaTeX whose backslash was not doubled",
        f"JSON and Python read \\{letter} as a control character, so write \\{command} for {command}",
    )
