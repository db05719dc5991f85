"""Where a response's thinking ends, and the tags that say so."""

import re

_THINKING = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<reasoning>", "</reasoning>"),
    ("<seed:think>", "</seed:think>"),
    ("[think]", "[/think]"),
    ("◁think▷", "◁/think▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<|start_thinking|>", "<|end_thinking|>"),
    ("<|channel|>analysis<|message|>", "<|channel|>final<|message|>"),
]
ANSWER_TAGS = [
    ("<answer>", "</answer>"),
    ("<final_answer>", "</final_answer>"),
    ("<solution>", "</solution>"),
    ("<|begin_of_solution|>", "<|end_of_solution|>"),
    ("<|begin_of_box|>", "<|end_of_box|>"),
]
_CLOSING = dict(_THINKING)
_TAG = re.compile("|".join(re.escape(tag) for pair in _THINKING for tag in pair), re.IGNORECASE | re.ASCII)
_TOKENS = {tag for pair in _THINKING + ANSWER_TAGS for tag in pair} | {"<|channel|>", "<|message|>"}


def after_thinking(text: str) -> str | None:
    """What follows the last thinking, whose opening tag may be in the prompt. None if it never ends."""
    start, awaited = 0, None
    for match in _TAG.finditer(text):
        tag = match[0].lower()
        if tag in _CLOSING:
            awaited = awaited or _CLOSING[tag]
        elif awaited in (None, tag):
            start, awaited = match.end(), None
    return None if awaited else text[start:]


def opened_thinking(prompt: str) -> str:
    """The tag with which the prompt's end opens the model's thinking; empty if it does not."""
    end = prompt.rstrip().lower()
    return next((tag for tag in _CLOSING if end.endswith(tag)), "")


def is_tag(token: str) -> bool:
    """Whether a special token marks thinking or an answer, so that the built-in rewards must see it."""
    return token.lower() in _TOKENS
