"""Reads sentences that state an answer, such as "The answer is 15" or "Sorry, I mean 15"."""

import re

from megarl.rewards.math.prose import RETRACTION, find_values, first_value, is_formula, last_value

# The words that introduce an answer. `restated` ones, such as "I mean", count only as a correction.
_STATEMENT = re.compile(
    r"""
    (?P<final>final\s+)? answer\b
    (?: [^.\n:=\d]{0,40}? \b(?:is|are|be)\b | [ *"]*[:=] | [ *]*(?=\n) )
  | 答案[是为]?\N{FULLWIDTH COLON}?
  | (?P<restated> \b(?:I[ ]meant? | it\Ws | it[ ]is | should[ ]be | make[ ]that)\b )
    """,
    re.VERBOSE | re.IGNORECASE,
)
# The rest of the sentence after those words. A displayed formula in it may span lines.
_SENTENCE = re.compile(
    r"""
    (?P<lead>[\s*:]*+) (?P<body>(?>\$\$.+?\$\$ | \\\[.+?\\\] | [^\n])*?)
    (?: (?P<line_end>[.。]?[ *\r]*(?:\n|$)) | \.[ *] | 。 )
    """,
    re.VERBOSE | re.DOTALL,
)
_CHOICE = re.compile(r"(?:option |choice )?(\([A-J]\)|[A-J]\)).*", re.IGNORECASE)
# Such as "15!" or "15 (3 + 12)".
_NUMBER_AND_REMARK = re.compile(r"(-?[\d.,]*\d)(?:[!?}]+|\s+[(:].*)")
_DECORATION = ' *`"\r'
_MAX_UNIT_WORDS = 2


def stated_answer(text: str, *, truncated: bool, after_mark: bool) -> list[str] | None:
    """Returns the answer of the last statement that gives one, or None.

    With `after_mark`, the text follows a box or a final line. A statement replaces that answer only if it
    gives a bare value, and either calls itself final or follows a retraction such as "sorry".
    """
    answer = None
    answer_end = 0
    for statement in _STATEMENT.finditer(text):
        sentence = _SENTENCE.match(text, statement.end())
        assert sentence
        if truncated and sentence.end("body") == len(text):
            break  # the length limit may have cut the value short
        is_bare = is_just_a_value(sentence["body"])
        is_final = bool(statement["final"])
        follows_retraction = bool(RETRACTION.search(text, answer_end, statement.end()))
        corrects = (after_mark or answer is not None) and is_bare and follows_retraction
        if statement["restated"]:
            counts = corrects
        elif after_mark:
            counts = corrects or (is_final and is_bare)
        else:
            counts = True
        if counts and (parts := _sentence_value(sentence, is_final=is_final)):
            answer = parts
            answer_end = sentence.end("body")
    return answer


def is_just_a_value(sentence: str) -> bool:
    """Says whether the sentence is a value with at most a short unit, such as "15 square metres"."""
    values = find_values(sentence)
    if not values or sentence[: values[0].start].strip(_DECORATION):
        return False
    return len(sentence[values[0].end :].split()) <= _MAX_UNIT_WORDS


def leading_value(sentence: str) -> list[str]:
    """Returns the value that starts a sentence such as "15, since 3 * 5 = 15", or [] if words come first."""
    sentence = sentence.strip(_DECORATION)
    if choice := _CHOICE.fullmatch(sentence):
        return [sentence if is_formula(sentence) else choice[1]]
    if number := _NUMBER_AND_REMARK.fullmatch(sentence):
        return [number[1]]
    if is_formula(sentence):
        return [sentence]
    values = find_values(sentence)
    return first_value(sentence) if values and values[0].start == 0 else []


def _sentence_value(sentence: re.Match[str], *, is_final: bool) -> list[str]:
    body = sentence["body"]
    ends_line = sentence["line_end"] is not None
    is_under_heading = "\n" in sentence["lead"]
    if is_under_heading and body == "1" and not ends_line:
        return []  # this "1." opens a numbered list
    if parts := leading_value(body):
        return parts
    # "Answer:" may also open a worked solution, whose first sentence does not hold the result.
    stands_alone = ends_line and not is_under_heading and len(find_values(body)) == 1
    return last_value(body) if is_final or stands_alone else []
