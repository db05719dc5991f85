"""Reads sentences that state an answer, such as "The answer is 15" or "Sorry, I mean 15"."""

import re

from megarl.rewards.math.prose import RETRACTION, find_values, first_value, is_formula, last_value

_STATEMENT = re.compile(
    r"""
    (?P<final>final\s+)? answer\b
    (?: [^.\n:=\d]{0,40}? \b(?:is|are|be)\b | [ *"]*[:=] | [ *]*(?=\n) )
  | 答案[是为]?\N{FULLWIDTH COLON}?
  | (?P<restated> \b(?:I[ ]meant? | it\Ws | it[ ]is | should[ ]be | make[ ]that)\b )
    """,
    re.VERBOSE | re.IGNORECASE,
)
_SENTENCE = re.compile(
    r"""
    (?P<lead>[\s*:]*+) (?P<body>(?>\$\$.+?\$\$ | \\\[.+?\\\] | [^\n])*?)
    (?: (?P<line_end>[.。]?[ *\r]*(?:\n|$)) | \.[ *] | 。 )
    """,
    re.VERBOSE | re.DOTALL,
)
_CHOICE = re.compile(r"(?:option |choice )?(\([A-J]\)|[A-J]\)).*", re.IGNORECASE)
_NUMBER_AND_REMARK = re.compile(r"(-?[\d.,]*\d)(?:[!?}]+|\s+[(:].*)")
_DECORATION = ' *`"\r'
_MAX_UNIT_WORDS = 2


def stated_answer(text: str, *, truncated: bool, overruling: bool) -> list[str] | None:
    """The value of the last statement that has one.

    To be `overruling` a box before the text, it must call itself final, or follow a retraction.
    """
    found, since = None, 0
    for statement in _STATEMENT.finditer(text):
        sentence = _SENTENCE.match(text, statement.end())
        assert sentence
        if truncated and sentence.end("body") == len(text):
            break
        is_plain = is_just_a_value(sentence["body"])
        is_final = bool(statement["final"])
        follows_retraction = bool(RETRACTION.search(text, since, statement.end()))
        corrects = (overruling or found is not None) and is_plain and follows_retraction
        if statement["restated"]:
            counts = corrects
        elif overruling:
            counts = corrects or (is_final and is_plain)
        else:
            counts = True
        if counts and (parts := _value(sentence, is_final=is_final)):
            found, since = parts, sentence.end("body")
    return found


def is_just_a_value(sentence: str) -> bool:
    values = find_values(sentence)
    if not values or sentence[: values[0].start].strip(_DECORATION):
        return False
    return len(sentence[values[0].end :].split()) <= _MAX_UNIT_WORDS


def leading_value(sentence: str) -> list[str]:
    """The value that a sentence starts with, as in "15, since 3 * 5 = 15"; none if it starts with words."""
    sentence = sentence.strip(_DECORATION)
    if choice := _CHOICE.fullmatch(sentence):
        return [sentence if is_formula(sentence) else choice[1]]
    if number := _NUMBER_AND_REMARK.fullmatch(sentence):
        return [number[1]]
    if is_formula(sentence):
        return [sentence]
    values = find_values(sentence)
    return first_value(sentence) if values and values[0].start == 0 else []


def _value(sentence: re.Match[str], *, is_final: bool) -> list[str]:
    body, ends_line = sentence["body"], sentence["line_end"] is not None
    is_under_heading = "\n" in sentence["lead"]
    if is_under_heading and body == "1" and not ends_line:
        return []  # the first of numbered steps
    if parts := leading_value(body):
        return parts
    # "Answer:" may also open a worked solution, whose first sentence says nothing of its end.
    stands_alone = ends_line and not is_under_heading and len(find_values(body)) == 1
    return last_value(body) if is_final or stands_alone else []
