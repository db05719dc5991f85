"""The tags with which reasoning models mark their thinking and their answer.

The built-in rewards use them to grade only what follows the thinking.
"""

import re

_THINKING_TAGS = [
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
    ("<|channel>thought", "<channel|>"),
]
ANSWER_TAGS = [
    ("<answer>", "</answer>"),
    ("<final_answer>", "</final_answer>"),
    ("<solution>", "</solution>"),
    ("<|begin_of_solution|>", "<|end_of_solution|>"),
    ("<|begin_of_box|>", "<|end_of_box|>"),
]
_CLOSING_TAG = dict(_THINKING_TAGS)  # by opening tag
_ANY_THINKING_TAG = re.compile(
    "|".join(re.escape(tag) for pair in _THINKING_TAGS for tag in pair), re.IGNORECASE | re.ASCII
)
_TAG_TOKENS = {tag for pair in _THINKING_TAGS + ANSWER_TAGS for tag in pair}
_TAG_TOKENS |= {"<|channel|>", "<|message|>", "<|channel>"}  # parts of longer tags


def after_thinking(text: str) -> str | None:
    """Returns the text after the last thinking block, or None if a block is never closed.

    A closing tag counts without its opening tag too, because the template may have put that in the prompt.
    """
    start = 0
    expected_closing = None
    for match in _ANY_THINKING_TAG.finditer(text):
        tag = match[0].lower()
        if tag in _CLOSING_TAG:
            expected_closing = expected_closing or _CLOSING_TAG[tag]
        elif expected_closing in (None, tag):
            start = match.end()
            expected_closing = None
    return None if expected_closing else text[start:]


def opened_thinking(prompt: str) -> str:
    """Returns the opening tag, such as "<think>", that the prompt ends with, or "" if it ends with none."""
    end = prompt.rstrip().lower()
    return next((tag for tag in _CLOSING_TAG if end.endswith(tag)), "")


def is_tag(token: str) -> bool:
    """Returns whether a special token marks thinking or an answer."""
    return token.lower() in _TAG_TOKENS
