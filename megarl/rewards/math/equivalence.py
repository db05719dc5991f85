"""Whether two written answers are the same. math-verify decides, with a precision that fits them.

It sets alarms, so all this needs a process's main thread.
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
    decimals,
    split_list,
    standard_latex,
    with_cases_apart,
    with_exact_decimals,
    without_e_notation,
)
from megarl.rewards.math.units import split_unit

# Its own removal of units also takes the variables off `2t` and `n + d`.
_LATEX = [
    LatexExtractionConfig(
        boxed_match_priority=0,
        normalization_config=NormalizationConfig(units=False, malformed_operators=True, nits=True),
    )
]
_NUMBER = re.compile(r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)")
_CLOCK = re.compile(r"\d{1,2}:\d\d")
_CHOICE = re.compile(r"\(([A-J])\)\s*(?![-+*/^=(,]\s)(.*)|([A-J])(?:[).:]\s+(.*)|\))")
_MAY_BE_EULERS = re.compile(r"\d+e[-+]\d")
_COMPOUND = re.compile(r"\d\s*(?:\\text\{[^{}]*\}|[a-z]{2,})\s*\d")  # `2 hours 30 minutes` is no product
_MAX_CHARACTERS = 2000
_MAX_DIGITS = 20_000  # beyond them, numbers are equal only if they are built alike
_SECONDS = 5
_MIN_ROUNDED_PLACES, _MIN_ROUNDED_DIGITS = 6, 5


@dataclass(frozen=True)
class _Answer:
    items: tuple[str, ...]  # LaTeX
    units: frozenset[str] = frozenset()
    choice: str = ""  # the letter in `(C) 12`

    @property
    def latex(self) -> str:
        return ", ".join(self.items)


def same_answer(expected: list[str], given: list[str]) -> bool:
    """Each side is the parts of one answer, in any order. Parts that are equal count once."""
    if not expected or not given:
        return False
    if max(len("".join(parts)) for parts in (expected, given)) > _MAX_CHARACTERS:
        return expected == given
    gold, answer = _distinct(expected), _distinct(given)
    return _same_text(", ".join(gold), ", ".join(answer))


def _distinct(parts: list[str]) -> list[str]:
    """Compares with the first alone, which is enough to tell spellings of one value from a list."""
    first, *others = (standard_latex(part) for part in parts)
    return [first] if all(_same_text(first, other) for other in others) else [first, *others]


def _same_text(gold: str, answer: str) -> bool:
    if _plain(gold) == _plain(answer):
        return bool(_plain(gold))
    return any(_same(one, other) for one in _readings(gold, answer) for other in _readings(answer, gold))


def _plain(latex: str) -> str:
    """For comparing letter by letter. Only words lose their case."""
    text = re.sub(r"\\text\{([^{}]*)\}", r"\1", latex)
    text = re.sub(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}", lambda word: word[0].lower(), text)
    return re.sub(r"(?<![\d,]) +| +(?!\d)", "", text)


def _readings(latex: str, other: str) -> list[_Answer]:
    choice = ""
    if match := _CHOICE.fullmatch(latex):
        choice = match[1] or match[3]
        latex = match[2] or match[4] or choice
    items = split_list(without_e_notation(latex))
    values, units = zip(*map(split_unit, items), strict=True)
    readings = [_Answer(values, frozenset().union(*units), choice)]
    if values != tuple(items) and "\\text" not in latex and not re.search(r"%|\\circ|_", latex):
        readings.append(_Answer(tuple(items)))  # `2 m` may be a product
    if _MAY_BE_EULERS.fullmatch(latex):
        readings.append(_Answer((latex,)))
    if (
        len(items) == 1
        and len(split_list(other)) > 1
        and re.fullmatch(r"(\w *= *)?-?\d+(,[1-9]\d\d)+", latex)
    ):
        readings.append(_Answer(tuple(latex.split(","))))  # `100,200` may be two numbers
    return readings


def _same(gold: _Answer, answer: _Answer) -> bool:
    for one, other in ((gold, answer), (answer, gold)):
        if one.choice and re.fullmatch("[A-Ja-j]", _plain(other.latex)):
            return one.choice == _plain(other.latex).upper()
    # A unit may be left out, or said in part, as "dollars" for "dollars a day".
    if not (gold.units <= answer.units or answer.units <= gold.units):
        return False
    if _same_value(gold.latex, answer.latex):
        return True
    if ("%" in gold.units) != ("%" in answer.units):
        return _same_value(_as_fraction(gold).latex, _as_fraction(answer).latex)
    return False


def _as_fraction(answer: _Answer) -> _Answer:
    if "%" not in answer.units:
        return answer
    return replace(
        answer, items=tuple(rf"\frac{{{item.rpartition('=')[2]}}}{{100}}" for item in answer.items)
    )


def _same_value(gold: str, answer: str) -> bool:
    if _plain(gold) == _plain(answer):
        return True
    if _COMPOUND.search(gold):
        return False
    if _CLOCK.fullmatch(gold) and _CLOCK.fullmatch(answer):
        return gold.lstrip("0") == answer.lstrip("0")  # not ratios
    if _NUMBER.fullmatch(gold) and _NUMBER.fullmatch(answer):
        is_exact = Decimal(gold) == Decimal(answer)
    else:
        is_exact = _verify(with_exact_decimals(gold), with_exact_decimals(answer))
    places = _rounded_places(decimals(gold) + decimals(answer))
    return is_exact or (places is not None and _verify(gold, answer, float_rounding=places))


def _rounded_places(numbers: list[Decimal]) -> int | None:
    """The places to compare at, if a decimal is long enough to stand for what it rounds, as 0.333333 does."""
    places = []
    for number in numbers:
        _, digits, exponent = number.as_tuple()
        if -int(exponent) >= _MIN_ROUNDED_PLACES and len(digits) >= _MIN_ROUNDED_DIGITS:
            is_printed_float = len(digits) in (16, 17)  # whose last digits are noise
            places.append(-int(exponent) - (len(digits) - 14 if is_printed_float else 0))
    return min(places, default=None)


def _verify(gold: str, answer: str, float_rounding: int = 6) -> bool:
    expected, given = map(_parse, with_cases_apart(gold, answer))
    try:
        digits = _digits_spanned(expected + given)
    except TimeoutException:
        return False
    if digits > _MAX_DIGITS:
        return expected[:1] == given[:1]
    # It takes a difference for 0 when that is below its precision, however small the values are.
    precision = 30 + 2 * digits
    return verify(expected, given, float_rounding, precision, allow_set_relation_comp=True)


@functools.lru_cache(maxsize=256)
def _parse(latex: str) -> list[Any]:
    # Only the first match: after a failure, math-verify would settle for some part of the text.
    return parse(f"\\[\\boxed{{{latex}}}\\]", _LATEX, extraction_mode="first_match", parsing_timeout=_SECONDS)


@timeout(_SECONDS)
def _digits_spanned(expressions: list[Any]) -> int:
    """How many digits from 1 the largest or smallest number in them is, at most."""
    digits = 0
    for expression in expressions:
        entries = list(expression) if isinstance(expression, sympy.MatrixBase) else [expression]
        # From the leaves up, so that a tower of powers is given up before its top is evaluated.
        for node in (node for entry in entries for node in sympy.postorder_traversal(entry)):
            if isinstance(node, sympy.Pow | sympy.Rational | sympy.Function) and node.is_number:
                digits = max(digits, _digits_from_one(node))
                if digits > _MAX_DIGITS:
                    return digits
    return digits


def _digits_from_one(number: sympy.Expr) -> int:
    try:
        return int(abs(sympy.log(abs(number.evalf(5)), 10).evalf(5)))
    except (TypeError, ValueError, ArithmeticError):  # 0, or no finite value
        return 0


# The first call builds the LaTeX parser: that belongs to start-up, not to a sample's time-out.
same_answer(["\\frac{1}{2}"], ["0.5"])
