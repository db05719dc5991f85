"""Decides what a response's final answer is. Whether it is right is for `equivalence.py`."""

import re
from typing import NamedTuple

from megarl.chat.thinking import ANSWER_TAGS, after_thinking
from megarl.rewards.math.prose import Span, is_formula, last_value, listed_with_last
from megarl.rewards.math.statements import is_just_a_value, leading_value, stated_answer

_BOX = re.compile(r"(?:\\?boxed|\\fbox|\\framebox)\s*\{|\\boxed\s*(?P<bare>[^\s${][^\s$]*)")
_BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
_EMPTY = re.compile(r"\s*+(?:\.\.\.|…|\\[lc]?dots|\?|(?:\\text\{)?(?:your |final )*answer\}?)?\s*+", re.I)
_NEGATED = re.compile(r"\b(?:not|than|instead of)[\s$*]*(?:\\[(\[]\s*)?$", re.IGNORECASE)
# `#### 18` or `A: 18`, but not a Markdown heading such as `#### 1. Add them`.
_FINAL_LINE = re.compile(r"(?:####|^A:)[ \t]*(?!\d+[.)] +\S)(?=[-\\$(*]*\.?\d|\\[(a-z])(.+)", re.MULTILINE)
# A response that loops must not take long to grade.
_MAX_MARKS = 200
_MAX_PROSE_CHARACTERS = 4000


class _Tagged(NamedTuple):
    spans: list[Span]
    cut_off: bool  # the last has no closing tag


def answer_text(response: str) -> str:
    """The part of a response that can hold its answer: the last answer tags, or all after the thinking."""
    text = after_thinking(response) or ""
    spans = _tagged(text).spans
    return spans[-1].text if spans else text


def final_answer(response: str, *, truncated: bool = False) -> list[str]:
    """The answer as it is written: in several parts if the response lists them, in none if it has none."""
    text = after_thinking(response) or ""
    tagged = _tagged(text)
    if not tagged.spans:
        return _untagged_answer(text, truncated)
    cut_off = truncated and tagged.cut_off
    contents = listed_with_last(text, tagged.spans)
    return [
        part
        for content in contents
        for part in _untagged_answer(content, cut_off) or _whole(content, cut_off)
    ]


def marked_answer(text: str, *, truncated: bool = False) -> list[str] | None:
    """The answer in the last box, final line or statement; None if the text has none of these."""
    boxes = _boxes(text)
    if boxes is None:
        return []
    lines = _final_lines(text)
    if lines and (not boxes or lines[-1].start >= boxes[-1].end):
        if truncated and lines[-1].end == len(text):
            return []
        parts, end = leading_value(lines[-1].text), lines[-1].end
    elif boxes:
        parts, end = listed_with_last(text, boxes), boxes[-1].end
    else:
        parts, end = None, 0
    rest = text[end:][-_MAX_PROSE_CHARACTERS:]
    return stated_answer(rest, truncated=truncated, overruling=parts is not None) or parts


def _untagged_answer(text: str, truncated: bool) -> list[str]:
    if (marked := marked_answer(text, truncated=truncated)) is not None:
        return marked
    if truncated:
        return []  # its last number is only where the cap fell
    text = text.strip()[-_MAX_PROSE_CHARACTERS:]
    return [text] if is_formula(text) else last_value(text)


def _whole(content: str, cut_off: bool) -> list[str]:
    return [content.strip()] if content.strip() and not cut_off else []


def _tagged(text: str) -> _Tagged:
    """The contents of the preferred kind of answer tag. A stop string may have taken the last closing tag."""
    for opening, closing in ANSWER_TAGS:
        start, end = re.escape(opening), re.escape(closing)
        pattern = rf"{start}((?:(?!{start}).)*?)({end}|\Z)"
        matches = [
            match
            for match in re.finditer(pattern, text, re.DOTALL | re.IGNORECASE)
            if not _EMPTY.fullmatch(match[1])
        ]
        if matches:
            return _Tagged(
                [Span(*match.span(), match[1]) for match in matches[-_MAX_MARKS:]], not matches[-1][2]
            )
    return _Tagged([], False)


def _final_lines(text: str) -> list[Span]:
    lines = [Span(*line.span(), line[1]) for line in _FINAL_LINE.finditer(text)][-_MAX_MARKS:]
    short = [line for line in lines if len(line.text) <= _MAX_PROSE_CHARACTERS]
    return [line for line in short if is_formula(line.text) or is_just_a_value(line.text)]


def _boxes(text: str) -> list[Span] | None:
    """The boxes that offer an answer, in order. None if the last one is never closed."""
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
        if not (_EMPTY.fullmatch(box.text) or _BOX.search(box.text) or is_rejected):
            boxes.append(box)
    return boxes


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for match in _BRACE.finditer(text, start, start + _MAX_PROSE_CHARACTERS):
        depth += {"{": 1, "}": -1}.get(match[0], 0)
        if depth == 0:
            return match.start()
    return None
