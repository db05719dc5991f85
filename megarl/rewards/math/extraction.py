"""Finds a response's final answer.

In order of preference, that is the content of answer tags, a *marked* answer (a box, a `#### 18` line or a
statement such as "the answer is 18"), or the last value in the text.
"""

import re
from typing import NamedTuple

from megarl.chat.thinking import ANSWER_TAGS, after_thinking
from megarl.rewards.math.prose import Span, is_formula, last_mark_with_its_list, last_value
from megarl.rewards.math.statements import is_just_a_value, leading_value, stated_answer

# The opening of `\boxed{18}` or its like, or all of `\boxed 18`.
_BOX = re.compile(r"(?:\\?boxed|\\fbox|\\framebox)\s*\{|\\boxed\s*(?P<bare>[^\s${][^\s$]*)")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
# What a model writes when it only repeats the instructions, as in `\boxed{...}` or `\boxed{your answer}`.
_PLACEHOLDER = re.compile(
    r"\s*+(?:\.\.\.|…|\\[lc]?dots|\?|(?:\\text\{)?(?:your |final )*answer\}?)?\s*+", re.I
)
# Words that reject the box after them, as in "not \boxed{12}".
_NEGATED = re.compile(r"\b(?:not|than|instead of)[\s$*]*(?:\\[(\[]\s*)?$", re.IGNORECASE)
# `#### 18` or `A: 18`, but not a Markdown heading such as `#### 1. Add them`.
_FINAL_LINE = re.compile(r"(?:####|^A:)[ \t]*(?!\d+[.)] +\S)(?=[-\\$(*]*\.?\d|\\[(a-z])(.+)", re.MULTILINE)
# These limits keep a response that repeats itself quick to grade. Marks are boxes, tags and final lines.
_MAX_MARKS = 200
_MAX_PROSE_CHARACTERS = 4000


class _AnswerTags(NamedTuple):
    spans: list[Span]
    cut_off: bool  # the last span has no closing tag


def answer_text(response: str) -> str:
    """Returns the content of the last answer tags or, without any, all the text after the thinking."""
    text = after_thinking(response) or ""
    spans = _find_answer_tags(text).spans
    return spans[-1].text if spans else text


def final_answer(response: str, *, truncated: bool = False) -> list[str]:
    """Returns the parts of the response's final answer as they are written, or [] if it gives none."""
    text = after_thinking(response) or ""
    tagged = _find_answer_tags(text)
    if not tagged.spans:
        return _untagged_answer(text, truncated)
    cut_off = truncated and tagged.cut_off
    parts = []
    for content in last_mark_with_its_list(text, tagged.spans):
        if found := _untagged_answer(content, cut_off):
            parts += found
        elif content.strip() and not cut_off:  # an answer in words, such as "the east side"
            parts.append(content.strip())
    return parts


def marked_answer(text: str, *, truncated: bool = False) -> list[str] | None:
    """Returns the answer in the last box, final line or statement, or None if the text has none of these.

    It returns [] if the text ends in the middle of its last box or final line.
    """
    boxes = _find_boxes(text)
    if boxes is None:
        return []
    lines = _find_final_lines(text)
    if lines and (not boxes or lines[-1].start >= boxes[-1].end):
        if truncated and lines[-1].end == len(text):
            return []
        parts = leading_value(lines[-1].text)
        end = lines[-1].end
    elif boxes:
        parts = last_mark_with_its_list(text, boxes)
        end = boxes[-1].end
    else:
        parts = None
        end = 0
    # A later statement may still correct the mark, as in "\boxed{41}. Sorry, I mean 43".
    rest = text[end:][-_MAX_PROSE_CHARACTERS:]
    return stated_answer(rest, truncated=truncated, after_mark=parts is not None) or parts


def _untagged_answer(text: str, truncated: bool) -> list[str]:
    if (marked := marked_answer(text, truncated=truncated)) is not None:
        return marked
    if truncated:
        return []  # its last number is merely where the length limit cut it
    text = text.strip()[-_MAX_PROSE_CHARACTERS:]
    return [text] if is_formula(text) else last_value(text)


def _find_answer_tags(text: str) -> _AnswerTags:
    """Finds the first kind of answer tag that the text uses. A stop string may have cut off the last."""
    for opening, closing in ANSWER_TAGS:
        start = re.escape(opening)
        end = re.escape(closing)
        pattern = rf"{start}((?:(?!{start}).)*?)({end}|\Z)"
        matches = [
            match
            for match in re.finditer(pattern, text, re.DOTALL | re.IGNORECASE)
            if not _PLACEHOLDER.fullmatch(match[1])
        ]
        if matches:
            spans = [Span(*match.span(), match[1]) for match in matches[-_MAX_MARKS:]]
            return _AnswerTags(spans, cut_off=not matches[-1][2])
    return _AnswerTags([], cut_off=False)


def _find_final_lines(text: str) -> list[Span]:
    lines = [Span(*line.span(), line[1]) for line in _FINAL_LINE.finditer(text)][-_MAX_MARKS:]
    short = [line for line in lines if len(line.text) <= _MAX_PROSE_CHARACTERS]
    return [line for line in short if is_formula(line.text) or is_just_a_value(line.text)]


def _find_boxes(text: str) -> list[Span] | None:
    """Returns the boxes that offer an answer, in order, or None if the last box is never closed."""
    openings = list(_BOX.finditer(text))[-_MAX_MARKS:]
    boxes: list[Span] = []
    for opening in openings:
        if opening["bare"]:
            box = Span(*opening.span(), opening["bare"].removesuffix("\\)").rstrip(".,"))
        elif (end := _closing_brace(text, opening.end())) is not None:
            box = Span(opening.start(), end + 1, text[opening.end() : end])
        elif opening is openings[-1]:
            return None
        else:
            continue
        is_rejected = _NEGATED.search(text, max(0, box.start - 20), box.start) and boxes
        has_inner_box = _BOX.search(box.text)  # which is then taken instead
        if not (_PLACEHOLDER.fullmatch(box.text) or has_inner_box or is_rejected):
            boxes.append(box)
    return boxes


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for match in _BRACE.finditer(text, start, start + _MAX_PROSE_CHARACTERS):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return match.start()
    return None
