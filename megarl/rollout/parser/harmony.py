"""Reads gpt-oss's format, Harmony, in which a turn is a series of messages that each have a header.

SGLang's parser knows few of the legal headers, and not the one that the model's own template writes.
OpenAI's library knows them all, but has to download its vocabulary.
"""

import json
import re

from megarl.rollout.parser.turn_parts import Call, TurnParts

_BOUNDARY = re.compile(r"<\|(?:end|call|return)\|>|(?=<\|start\|>)")
_MESSAGE = re.compile(
    r"""
    \s*(?:<\|start\|>\s*assistant)?  # the first message's role is in the prompt
    \s*(?:to=(?P<early_recipient>[^\s<]++))?
    \s*(?:<\|channel\|>\s*(?P<channel>analysis|commentary|final))?
    \s*(?:to=(?P<late_recipient>[^\s<]++))?
    \s*(?:<\|constrain\|>)?\s*(?:json|code|text)?
    \s*<\|message\|>(?P<body>.*)
    """,
    re.VERBOSE | re.DOTALL,
)


def read_harmony(text: str, parts: TurnParts) -> None:
    """Adds a turn's messages to `parts`. One whose header cannot be read stays whole, as text."""
    thoughts = []
    for markup in filter(str.strip, _BOUNDARY.split(text)):
        message = _MESSAGE.fullmatch(markup)
        recipient = message and (message["early_recipient"] or message["late_recipient"])
        if message and not recipient and message["channel"] == "analysis":
            thoughts.append(message["body"])
            continue
        if parts.content:
            parts.add_text("\n")
        if message and not recipient:
            parts.add_text(message["body"])
        elif message and recipient and parts.tools:
            parts.add_calls(_read_call(recipient, message["body"]), markup)
        elif parts.tools and " to=" in markup.partition("<|message|>")[0]:
            parts.add_calls([], markup)
        else:
            parts.add_text(markup)
    parts.reasoning = "\n".join(thoughts)


def _read_call(recipient: str, body: str) -> list[Call]:
    try:
        return [Call(recipient.removeprefix("functions."), json.loads(body.strip() or "{}"))]
    except (ValueError, RecursionError):
        return []
