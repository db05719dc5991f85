"""Converts a column's value to the form that training uses, whichever file format held it.

A bad value raises ValueError.
"""

import json
import math
import re
import reprlib
from decimal import Decimal
from typing import Any

from megarl.chat.messages import Message, images_of, normalize_message, text_of
from megarl.data.formats.rows import TOO_DEEP, CsvCell
from megarl.data.prompt import scalar_text
from megarl.data.sharegpt import from_sharegpt
from megarl.utils.literals import parse_literal

_SAVED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|tool_calls|from|value)["']\s*:""")
_SAVED_OBJECT = re.compile(r"""\s*\{\s*["'}]""")
_SAVED_FLOAT = re.compile(r"-?(\d+\.0|\d(\.\d+)?e[-+]\d{2,3})")  # as Python writes them: 4.0, 1e-07
_SAVED_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")  # 007 stays text
_MAX_DEPTH = 200  # so that copying, sending or storing a row cannot overflow the stack


def without_nulls(value: Any, depth: int = 0) -> Any:
    """Drops keys whose value is null or NaN, which Parquet and pandas write where JSONL has no key."""
    if depth > _MAX_DEPTH:
        raise ValueError(TOO_DEEP)
    if isinstance(value, dict):
        return {str(k): without_nulls(v, depth + 1) for k, v in value.items() if v is not None and v == v}
    if isinstance(value, list):
        return [without_nulls(item, depth + 1) for item in value]
    return str(value) if isinstance(value, CsvCell) else value


def is_empty(value: Any) -> bool:
    """Nested nulls count as empty too: Parquet and CSV leave them where only other rows have a value."""
    if isinstance(value, list | dict):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, str) and value.strip() in ("", "[]", "{}"))


def as_object(value: Any) -> Any:
    """Parses a dict that was saved as text. Any other value is returned unchanged."""
    return parse_literal(value) if isinstance(value, str) and _SAVED_OBJECT.match(value) else value


def as_messages(value: Any, role: str = "user") -> list[Message]:
    """Reads a list of messages, which may be saved as text. Plain text becomes one message of `role`."""
    if isinstance(value, str):
        value = parse_literal(value) if _SAVED_MESSAGES.match(value) else [{"role": role, "content": value}]
    if isinstance(value, dict) and "0" in value:
        raise ValueError("the file holds columns, not rows; save it with pandas' orient='records'")
    if not isinstance(value, list):
        raise ValueError(f"a prompt is text or a list of messages, not {reprlib.repr(value)}")
    messages = [_message(item) for item in value]
    if not any(text_of(m).strip() or m.get("tool_calls") or images_of([m]) for m in messages):
        raise ValueError(f"the {'prompt' if role == 'user' else 'completion'} is empty")
    return messages


def as_completion(value: Any) -> list[Message]:
    if isinstance(value, dict):
        value = [value]
    return as_messages(
        value if isinstance(value, list) else as_ground_truth(value, as_text=True), "assistant"
    )


def as_history(value: Any) -> list[Message]:
    """Reads earlier turns: a list of [question, answer] pairs, as Alpaca's rows have, or of messages."""
    messages = []
    for item in parse_literal(value) if isinstance(value, str) else value:
        if isinstance(item, dict):
            messages.append(_message(item))
        elif isinstance(item, list | tuple) and len(item) == 2:
            messages.append(_message({"role": "user", "content": item[0]}))
            messages.append(_message({"role": "assistant", "content": item[1]}))
        else:
            raise ValueError(f"'history' must hold [question, answer] pairs, not {reprlib.repr(item)}")
    return messages


def as_ground_truth(value: Any, *, as_text: bool) -> Any:
    if isinstance(value, list | dict):
        return without_nulls(value)
    if not as_text:  # CSV stores no types, so a cell that spells a number is that number
        is_number = isinstance(value, CsvCell) and _SAVED_NUMBER.fullmatch(value)
        return json.loads(value) if is_number else without_nulls(value)
    if isinstance(value, CsvCell) and _SAVED_FLOAT.fullmatch(value):
        value = Decimal(value)
    return scalar_text(value)


def as_multiplier(value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < math.inf:
        hint = "; write a decimal point" if isinstance(value, str) and "," in value else ""
        raise ValueError(f"loss_multiplier must be a number, 0 or more, not {reprlib.repr(value)}{hint}")
    return number


def _message(item: Any) -> Message:
    """Undoes what the file format did to a message, and normalises it."""
    message = normalize_message(from_sharegpt(without_nulls(item)))
    calls: object = message.get("tool_calls")
    if isinstance(calls, str) and calls.lstrip().startswith("["):
        calls = message["tool_calls"] = parse_literal(calls)  # Parquet cannot hold arguments that differ
    if calls and not (isinstance(calls, list) and all(map(_is_call, calls))):
        raise ValueError(f"tool_calls must be a list of calls with names, not {reprlib.repr(calls)}")
    return message


def _is_call(call: Any) -> bool:
    function = call.get("function", call) if isinstance(call, dict) else None
    return isinstance(function, dict) and isinstance(function.get("name"), str)
