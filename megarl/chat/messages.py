"""An environment's messages as plain values, which any template and tokenizer can take."""

import json
import reprlib
from typing import Any

from megarl.chat.media import NO_MEDIA, has_media
from megarl.data.prompt import Message
from megarl.rewards.score import GradingError

MAX_DEPTH = 64  # of nested lists and objects. Far deeper ones overflow the stack of whatever copies them


def is_shallow(value: Any, depth: int = MAX_DEPTH) -> bool:
    if not isinstance(value, dict | list | tuple):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(is_shallow(item, depth - 1) for item in items)


def most_bytes(tokens: int) -> int:
    """More than messages of so many tokens take as JSON, so that a flood is known without tokenising it."""
    return max(2**20, 32 * tokens)


def plain_messages(value: Any, what: str, limit: int) -> list[Message]:
    """Their content is text. Empty if they are more than `limit` bytes."""
    if not (isinstance(value, list) and value and all(map(_is_message, value))):
        raise GradingError(
            f"{what} must be a list of messages with a role and a content, not {reprlib.repr(value)}"
        )
    _check_depth(value)
    if any(map(has_media, value)):
        raise GradingError(f"the environment gave an image, audio or video; {NO_MEDIA}")
    text = _dumps([message | {"content": _text(message.get("content"))} for message in value])
    return json.loads(text) if len(text) <= limit else []


def plain_json(value: Any) -> Any:
    _check_depth(value)
    return json.loads(_dumps(value))


def _check_depth(value: Any) -> None:
    if not is_shallow(value):
        raise GradingError(f"the environment gave lists or objects that are nested over {MAX_DEPTH} deep")


def _is_message(item: Any) -> bool:
    has_role = isinstance(item, dict) and isinstance(item.get("role"), str)
    return has_role and ("content" in item or "tool_calls" in item)


def _text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    is_parts = isinstance(content, list) and all(
        isinstance(p, dict) and p.get("type") == "text" for p in content
    )
    return "".join(part["text"] for part in content) if content and is_parts else _dumps(content).decode()


def _dumps(value: Any) -> bytes:
    text = json.dumps(
        value, ensure_ascii=False, default=lambda v: v.tolist() if hasattr(v, "tolist") else str(v)
    )
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise GradingError(
            f"the environment's text holds half of a character, {text[error.start]!r}"
        ) from None
