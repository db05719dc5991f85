"""Converts a message in ShareGPT's form, with `from` and `value`, to OpenAI's."""

import reprlib
from typing import Any

from megarl.chat.messages import ASSISTANT_ROLES
from megarl.utils.literals import parse_literal

_ROLES = {
    "human": "user",
    **dict.fromkeys((*ASSISTANT_ROLES, "chatgpt", "bard", "bing"), "assistant"),
    **dict.fromkeys(("observation", "function_response"), "tool"),
}


def from_sharegpt(message: Any) -> Any:
    """Anything else is returned unchanged. A message keeps its other keys, such as `weight`."""
    if not (isinstance(message, dict) and isinstance(message.get("from"), str)) or "role" in message:
        return message
    rest = dict(message)
    speaker = rest.pop("from").strip().lower().replace("-", "_")
    if "value" in rest:
        rest["content"] = rest.pop("value")
    if speaker == "function_call":
        return rest | _calling_turn(rest.get("content"))
    return rest | {"role": _ROLES.get(speaker, speaker)}


def _calling_turn(value: Any) -> dict[str, Any]:
    """The value holds a call or a list of calls, usually as JSON text, which thinking may precede."""
    thinking = ""
    calls = value
    if isinstance(value, str):
        if value.lstrip().startswith("<think>"):
            before, tag, value = value.partition("</think>")
            thinking = before + tag
        calls = parse_literal(value) if value.lstrip().startswith(("{", "[")) else None
    calls = calls if calls and isinstance(calls, list) else [calls]
    if not all(isinstance(call, dict) and isinstance(call.get("name"), str) for call in calls):
        raise ValueError(f"a function_call must hold a name and arguments, not {reprlib.repr(value)}")
    tool_calls = [{"type": "function", "function": call} for call in calls]
    return {"role": "assistant", "content": thinking, "tool_calls": tool_calls}
