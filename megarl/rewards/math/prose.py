"""Finds the *values* in ordinary text: its numbers and formulas.

It also decides whether neighbouring values form one list ("1, 2 or 3"), or whether the later one replaces the
earlier ("12, sorry, 15").
"""

# ruff: noqa: RUF001 - look-alike characters are what models and spreadsheets write

import re
from typing import NamedTuple

# A formula between LaTeX's delimiters.
_DELIMITED_FORMULA = re.compile(
    r"""
    \$\$(?P<display>.+?)\$\$ | \\\[(?P<bracket>.+?)\\\] | \\\((?P<parenthesis>.+?)\\\)
  | (?<![\\\d])\$(?P<dollar>(?:\\\$|[^$\n])+)\$(?![ ]?\d)  # before a digit, the second sign is money
    """,
    re.VERBOSE | re.DOTALL,
)

# A bare formula has no delimiters. It is a run of pieces that touch, or have an operator between them.
# A piece is a number, a LaTeX command, a {group}, a symbol, a function, a single letter or a bracket.
_FUNCTIONS = r"sqrt|pi|(?:arc)?(?:sin|cos|tan)|log|ln|exp"
_GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
_NUMBER = r"(?:\d{1,3}(?:(?:,|\{,\}|,\\!|\\,|[ \u202f])\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
_SCALE = r"hundred|thousand|million|billion|trillion|percent"
_PIECE = rf"""(?>
    (?:{_NUMBER}) (?:[eE][-+]?\d+|[ ]\d+/\d+)? (?:[ ](?:{_SCALE})\b)?
  | \\[a-zA-Z]+ | {_GROUP} | \\?% | [π√∞°⁰¹²³⁴-⁹⁻]
  | (?<![a-zA-Z]) (?: (?:{_FUNCTIONS})(?=[(\d_{{]) | (?:pi|[a-zA-Z])(?![a-zA-Z'’]) )
  | [(\[] (?:[^a-zA-Z()\[\]\n]|\\[a-zA-Z]+|\b[a-zA-Z]\b)+ [)\]]
)"""
_OPERATOR = r"[ ]*(?:\*\*|[-+−*/^_×·÷=≈<>≤≥]|\\(?:times|cdot|div|pm|approx)\b)[ ]*|[ ]x[ ](?=\d)|:(?=\d)"
_SIGN = r"[-−]?(?:\\?[$€£¥₹])?"
_BARE_FORMULA = re.compile(
    rf"(?<![a-zA-Z\d#]){_SIGN}{_PIECE}(?:(?:(?:{_OPERATOR}){_SIGN})?{_PIECE})*", re.VERBOSE
)
_GLUED_UNIT = re.compile(r"^([-\d.,]+)([mgsh])$")  # in a sentence, `15m` is 15 metres
_IGNORED = re.compile(
    r"""
    (?<![\w)])\*\* | \*\*(?![\w(]) | \xa0  # bold, but not a power
  | <<[^<>\n]*>>  # GSM8K's calculator notes
  | (?<=\w[ ])\((?:[a-z]+[ ])+\$?\d[^()\n]*\)  # an aside, such as "(out of 20)"
    """,
    re.VERBOSE,
)

# LaTeX commands and functions' names look like words, so they are removed before looking for any.
_NOT_PROSE = re.compile(
    rf"\\(?:text\w*|math\w+|mbox|begin|end|operatorname)\s*{_GROUP}|\\[a-zA-Z]+"
    rf"|(?<![a-z])(?:{_FUNCTIONS})(?![a-z])"
)
_WORD = re.compile(
    r"""
    (?<![\da-z])[a-z]{3,}  # right after a digit, letters are a product
  | \b(?:a[mnst]|b[ey]|[dgnst]o|[hmw]e|i[fnst]|my|o[fnr]|up)\b  # other pairs are products
  | [\u0400-\u04ff\u3040-\ud7af]  # Cyrillic, Chinese, Japanese, Korean
    """,
    re.VERBOSE | re.IGNORECASE,
)
_ONE_WORD_ANSWER = re.compile(r"[A-Z][a-z]+|yes|no|true|false")

# The rest classify the text between two values. A retraction, implication or conclusion makes the second a
# new answer. A hedge or a conjunction makes the two a list.
RETRACTION = re.compile(
    r"""\b(?:
    sorry | wait | oops | hmm+ | no | actually | rather | instead | again | recheck | scratch | I[ ]meant?
  | mis(?:take|read|calc|count|comput|under|spok)\w* | wrong | incorrect | error | correct(?:ion|ed|ing)
    )\b""",
    re.VERBOSE | re.IGNORECASE,
)
_HEDGE = re.compile(
    r"\b(?:or|maybe|perhaps|possib\w+|alternativ\w+|could|might|guess|candidate|option)\b|或", re.IGNORECASE
)
_CONCLUSION = re.compile(
    r"\b(?:so|thus|therefore|hence|then|final(?:ly)?|answer|result|total|sum|product|gives?|get|it is)\b",
    re.IGNORECASE,
)
_CONJUNCTION = re.compile(r"\b(?:and|also)\b|和", re.IGNORECASE)
_IMPLICATION = re.compile(r"\\(?:implies|Rightarrow|Longrightarrow|rightarrow|to|therefore|approx)\b|[⇒→≈]")
# The number of a list item, or a subscript. Neither is a calculation.
_ITEM_NUMBER = re.compile(r"\n\s*\d+[.)]\s|_\{?\d+\}?")
_LIST_WORDS = {",", "and", "or", "maybe", "perhaps", "possibly"}
_MAX_LIST_GAP = 70  # characters between two items


class Span(NamedTuple):
    """Where a value, box or tag stands in a text, and its content without the delimiters."""

    start: int
    end: int
    text: str


def is_formula(text: str) -> bool:
    """Says whether the text is one line of mathematics, or a lone word such as `yes`."""
    if not text or "\n" in text:
        return False
    return not _has_words(text) or bool(_ONE_WORD_ANSWER.fullmatch(text.strip("*.")))


def find_values(text: str) -> list[Span]:
    """Returns all delimited formulas, and the bare ones that hold a number, except those after "not"."""
    text = _IGNORED.sub(lambda match: " " * len(match[0]), text)
    formulas = _find_delimited_formulas(text)
    values = list(formulas)
    gap_starts = [0, *(span.end for span in formulas)]
    gap_ends = [*(span.start for span in formulas), len(text)]
    for start, end in zip(gap_starts, gap_ends, strict=True):
        for bare in _BARE_FORMULA.finditer(text, start, end):
            if re.search(r"[\dπ∞]|\\pi|\\infty", bare[0]):
                values.append(Span(*bare.span(), _calculation_result(bare[0])))
    return [value for value in sorted(values) if not text.endswith("not ", 0, value.start)]


def first_value(text: str) -> list[str]:
    """Returns the first value, and any that form a list with it."""
    values = find_values(text)
    last = 0
    while last + 1 < len(values) and _only_list_words(text[values[last].end : values[last + 1].start]):
        last += 1
    return [value.text for value in values[: last + 1]]


def last_value(text: str) -> list[str]:
    """Returns the last value, and any that form a list with it. A bold value in the same sentence wins."""
    values = find_values(text)
    # A lone variable, as in "where $x$ is the price", counts only if there is nothing else.
    values = [value for value in values if not re.fullmatch("[a-z]", value.text.strip())] or values
    bold = [i for i, value in enumerate(values) if re.search(r"(?:^|\s)\*\*$", text[: value.start][-3:])]
    if bold and not re.search(r"\.\s|[\n:]", text[values[bold[-1]].end : values[-1].start]):
        values = values[: bold[-1] + 1]
    first = len(values) - 1
    while first > 0 and _only_list_words(text[values[first - 1].end : values[first].start]):
        first -= 1
    listed = values[max(first, 0) :]
    if len(listed) == 2 and text[listed[0].end : listed[1].start].strip() == ",":
        listed = listed[1:]  # as in "after week 3, 42 remain"
    return [value.text for value in listed]


def last_mark_with_its_list(text: str, marks: list[Span]) -> list[str]:
    """Returns the content of the last box or tag, after that of the earlier ones that form a list with it."""
    first = len(marks) - 1
    while first > 0 and _joins_a_list(text[marks[first - 1].end : marks[first].start]):
        first -= 1
    return list(dict.fromkeys(mark.text.strip() for mark in marks[first:]))


def _find_delimited_formulas(text: str) -> list[Span]:
    formulas = []
    position = 0
    while match := _DELIMITED_FORMULA.search(text, position):
        content = match[match.lastgroup or 0]
        is_money = match["dollar"] and re.match(r" ?\d", content) and _has_words(content)
        if is_money:  # as in "$12 and then $x$", where the second sign may open a formula
            position = match.start() + 1
        else:
            formulas.append(Span(*match.span(), content))
            position = match.end()
    return formulas


def _calculation_result(formula: str) -> str:
    """Reduces a calculation such as `6 x 7 = 42` to its result. An equation with variables stays whole."""
    left, _, right = formula.rpartition("=")
    if not re.search("[a-zA-Z]", left.replace(" x ", "")):
        formula = right.strip()
    return _GLUED_UNIT.sub(r"\1 \2", formula)


def _has_words(text: str) -> bool:
    return bool(_WORD.search(_NOT_PROSE.sub(" ", text)))


def _joins_a_list(gap: str) -> bool:
    """Says whether the text between two boxes makes them one list, rather than the second a new answer."""
    if len(gap.strip()) > _MAX_LIST_GAP or RETRACTION.search(gap) or _IMPLICATION.search(gap):
        return False
    if _HEDGE.search(gap):
        return True
    if _CONCLUSION.search(gap):
        return False
    is_calculation = re.search(r"\d", _ITEM_NUMBER.sub("", gap.strip(" ")[-_MAX_LIST_GAP:]))
    return bool(_CONJUNCTION.search(gap)) or not (_has_words(gap) or is_calculation)


def _only_list_words(gap: str) -> bool:
    words = set(gap.replace(",", " , ").replace("**", "").lower().split())
    return "\n" not in gap and bool(words) and words <= _LIST_WORDS
