"""Tools' schemas, in the form that OpenAI's API and chat templates share."""

import re
import reprlib
from typing import Any

from megarl.chat.messages import Message
from megarl.utils.literals import parse_literal

type Tool = dict[str, Any]

IGNORED_TOOLS = (
    "the chat template ignores tools, so the model does not see them. Describe them in a system message, or "
    "give a template that shows them in data.chat_template_args.chat_template"
)


def as_tools(value: Any) -> list[Tool]:
    """Takes a function's bare schema too. Raises ValueError for anything else."""
    if not isinstance(value, list | tuple):
        raise ValueError(f"tools must be a list of schemas, not {reprlib.repr(value)}")
    return [_tool(item) for item in value]


def tools_in_column(value: Any) -> list[Tool]:
    """Nothing if the column means something else, as a count or a list of names does."""
    try:
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = parse_literal(value)
        return as_tools(value)
    except ValueError:
        return []


def _tool(item: Any) -> Tool:
    if isinstance(item, dict) and item.get("type", "function") == "function":
        function = item.get("function") or {key: value for key, value in item.items() if key != "type"}
        if isinstance(function, dict) and isinstance(function.get("name"), str):
            if isinstance(function.get("parameters"), str):  # Parquet cannot hold schemas that differ
                function = function | {"parameters": parse_literal(function["parameters"])}
            if isinstance(function.get("parameters") or {}, dict):
                return {"type": "function", "function": function}
    raise ValueError(
        f"a tool must be a function with a name, and a JSON schema as parameters, not {reprlib.repr(item)}"
    )


def describes_tools(messages: list[Message], tools: list[Tool]) -> bool:
    """Whether a system message names each, or a schema in the text does. True if there are none."""
    names = [re.escape(tool["function"]["name"]) for tool in tools]
    if not names:
        return True
    texts = [m["content"] for m in messages if m["role"] != "assistant"]
    instructions = [m["content"] for m in messages if m["role"].lower() in ("system", "developer")]
    return all(
        re.search(rf"(?<!\w){name}(?!\w)", "\n".join(instructions))
        or re.search(rf"""name["']: ?["']{name}["']""", "\n".join(texts))
        for name in names
    )
