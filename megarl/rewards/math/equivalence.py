"""Decides whether two written answers are equal.

Lists, multiple-choice letters, units and plain numbers are compared here. The rest goes to math-verify, at a
precision that fits the numbers. Its timeouts use SIGALRM, so this module works only on the main thread.
"""

import functools
import re
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any

import sympy
from latex2sympy2_extended.math_normalization import NormalizationConfig
from math_verify import LatexExtractionConfig, parse, verify
from math_verify.errors import TimeoutException
from math_verify.utils import timeout

from megarl.rewards.math.notation import (
    find_decimals,
    rename_clashing_capitals,
    split_list,
    standard_latex,
    with_exact_decimals,
    without_e_notation,
)
from megarl.rewards.math.units import split_unit

# math-verify's own removal of units is off, because it also strips the variables from `2t` and `n + d`.
_EXTRACTION_CONFIG = [
    LatexExtractionConfig(
        boxed_match_priority=0,
        normalization_config=NormalizationConfig(units=False, malformed_operators=True, nits=True),
    )
]
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)")
_TIME_OF_DAY = re.compile(r"\d{1,2}:\d\d")
# A multiple-choice letter, and the value after it if there is one: `(C)`, `(C) 12`, `C) 12` or `C. 12`.
_CHOICE = re.compile(r"\(([A-J])\)\s*(?![-+*/^=(,]\s)(.*)|([A-J])(?:[).:]\s+(.*)|\))")
_MAY_BE_A_LIST = re.compile(r"(\w *= *)?-?\d+(,[1-9]\d\d)+")  # `100,200` is one number, or two
_MAY_BE_EULERS = re.compile(r"\d+e[-+]\d")  # `2e-1` is 0.2, or twice Euler's number minus 1
# A quantity such as `2 hours 30 minutes`, which math-verify would read as a product.
_COMPOUND = re.compile(r"\d\s*(?:\\text\{[^{}]*\}|[a-z]{2,})\s*\d")
_MAX_CHARACTERS = 2000  # longer answers are equal only if their texts are
_MAX_DIGITS = 20_000  # longer numbers are equal only if they parse to the same expression
_TIMEOUT_SECONDS = 5
# A decimal with this many places and significant digits may be a rounded value, as 0.333333 is of 1/3.
_MIN_ROUNDED_PLACES = 6
_MIN_ROUNDED_DIGITS = 5


@dataclass(frozen=True)
class _Reading:
    """One way to understand a written answer."""

    items: tuple[str, ...]  # the values as LaTeX; several if the answer is a list
    units: frozenset[str] = frozenset()
    choice: str = ""  # the letter in `(C) 12`

    @property
    def latex(self) -> str:
        return ", ".join(self.items)


def same_answer(expected: list[str], given: list[str]) -> bool:
    """Compares two answers, each given as its parts in any order. Parts that are all equal count once."""
    if not expected or not given:
        return False
    if max(len("".join(parts)) for parts in (expected, given)) > _MAX_CHARACTERS:
        return expected == given
    return _same_text(_as_latex(expected), _as_latex(given))


def _as_latex(parts: list[str]) -> str:
    """Joins the parts into a list, unless they are all spellings of the same value."""
    first, *others = (standard_latex(part) for part in parts)
    return first if all(_same_text(first, other) for other in others) else ", ".join([first, *others])


def _same_text(gold: str, answer: str) -> bool:
    if _plain_text(gold) == _plain_text(answer):
        return bool(_plain_text(gold))
    return any(
        _same_reading(one, other) for one in _readings(gold, answer) for other in _readings(answer, gold)
    )


def _plain_text(latex: str) -> str:
    """Removes `\\text` and spaces, and lowercases words but not variables, for comparing as strings."""
    text = re.sub(r"\\text\{([^{}]*)\}", r"\1", latex)
    text = re.sub(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}", lambda word: word[0].lower(), text)
    return re.sub(r"(?<![\d,]) +| +(?!\d)", "", text)


def _readings(latex: str, other: str) -> list[_Reading]:
    """Returns the ways to understand `latex`, when it is compared with `other`."""
    choice = ""
    if match := _CHOICE.fullmatch(latex):
        choice = match[1] or match[3]
        latex = match[2] or match[4] or choice
    items = split_list(without_e_notation(latex))
    values, units = zip(*map(split_unit, items), strict=True)
    readings = [_Reading(values, frozenset().union(*units), choice)]
    if values != tuple(items) and "\\text" not in latex and not re.search(r"%|\\circ|_", latex):
        readings.append(_Reading(tuple(items)))  # `2 m` may be a product
    if _MAY_BE_EULERS.fullmatch(latex):
        readings.append(_Reading((latex,)))
    if len(items) == 1 and len(split_list(other)) > 1 and _MAY_BE_A_LIST.fullmatch(latex):
        readings.append(_Reading(tuple(latex.split(","))))
    return readings


def _same_reading(gold: _Reading, answer: _Reading) -> bool:
    for one, other in ((gold, answer), (answer, gold)):
        if one.choice and re.fullmatch("[A-Ja-j]", _plain_text(other.latex)):
            return one.choice == _plain_text(other.latex).upper()
    # A unit may be left out, or given in part, as "dollars" for "dollars a day".
    if not (gold.units <= answer.units or answer.units <= gold.units):
        return False
    if _same_value(gold.latex, answer.latex):
        return True
    if ("%" in gold.units) != ("%" in answer.units):
        return _same_value(_percent_as_fraction(gold).latex, _percent_as_fraction(answer).latex)
    return False


def _percent_as_fraction(answer: _Reading) -> _Reading:
    if "%" not in answer.units:
        return answer
    values = [item.rpartition("=")[2] for item in answer.items]
    return replace(answer, items=tuple(rf"\frac{{{value}}}{{100}}" for value in values))


def _same_value(gold: str, answer: str) -> bool:
    if _plain_text(gold) == _plain_text(answer):
        return True
    if _COMPOUND.search(gold):
        return False
    if _TIME_OF_DAY.fullmatch(gold) and _TIME_OF_DAY.fullmatch(answer):
        return gold.lstrip("0") == answer.lstrip("0")  # math-verify would take 4:30 for the ratio 2:15
    if _NUMBER.fullmatch(gold) and _NUMBER.fullmatch(answer):
        is_exact = Decimal(gold) == Decimal(answer)
    else:
        is_exact = _math_verify(with_exact_decimals(gold), with_exact_decimals(answer))
    places = _rounded_places(find_decimals(gold) + find_decimals(answer))
    return is_exact or (places is not None and _math_verify(gold, answer, float_rounding=places))


def _rounded_places(numbers: list[Decimal]) -> int | None:
    """Returns how many places to compare, or None if no decimal is long enough to be a rounded value."""
    places = []
    for number in numbers:
        _, digits, exponent = number.as_tuple()
        if -int(exponent) >= _MIN_ROUNDED_PLACES and len(digits) >= _MIN_ROUNDED_DIGITS:
            is_printed_float = len(digits) in (16, 17)  # whose last digits are noise
            places.append(-int(exponent) - (len(digits) - 14 if is_printed_float else 0))
    return min(places, default=None)


def _math_verify(gold: str, answer: str, float_rounding: int = 6) -> bool:
    expected, given = map(_parse, rename_clashing_capitals(gold, answer))
    try:
        digits = _max_magnitude(expected + given)
    except TimeoutException:
        return False
    if digits > _MAX_DIGITS:
        return expected[:1] == given[:1]
    # math-verify treats any difference below its precision as 0, even between two tiny values.
    precision = 30 + 2 * digits
    return verify(expected, given, float_rounding, precision, allow_set_relation_comp=True)


@functools.lru_cache(maxsize=256)
def _parse(latex: str) -> list[Any]:
    # Only the first match: after a failure, math-verify would settle for some part of the text.
    return parse(
        f"\\[\\boxed{{{latex}}}\\]",
        _EXTRACTION_CONFIG,
        extraction_mode="first_match",
        parsing_timeout=_TIMEOUT_SECONDS,
    )


@timeout(_TIMEOUT_SECONDS)
def _max_magnitude(expressions: list[Any]) -> int:
    """Returns the largest |log10| among the numbers in the expressions: 30 for both 1e30 and 1e-30."""
    digits = 0
    for expression in expressions:
        entries = list(expression) if isinstance(expression, sympy.MatrixBase) else [expression]
        # Going from the leaves up stops at a tower of powers before its whole value is computed.
        for node in (node for entry in entries for node in sympy.postorder_traversal(entry)):
            if isinstance(node, sympy.Pow | sympy.Rational | sympy.Function) and node.is_number:
                digits = max(digits, _magnitude(node))
                if digits > _MAX_DIGITS:
                    return digits
    return digits


def _magnitude(number: sympy.Expr) -> int:
    try:
        return int(abs(sympy.log(abs(number.evalf(5)), 10).evalf(5)))
    except (TypeError, ValueError, ArithmeticError):  # 0, or no finite value
        return 0


# The first call builds the LaTeX parser. Doing that on import keeps it out of the first sample's timeout.
same_answer(["\\frac{1}{2}"], ["0.5"])
