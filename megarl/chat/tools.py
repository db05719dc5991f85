"""The schemas of the tools that a model may call, in the format of OpenAI's API and of chat templates."""

import re
import reprlib
from typing import Any

from megarl.chat.messages import Message, text_of
from megarl.utils.literals import parse_literal

type Tool = dict[str, Any]  # {"type": "function", "function": {"name": ..., "parameters": ...}}

IGNORED_TOOLS = (
    "the chat template ignores tools, so the model does not see them. Describe them in a system message, or "
    "give a template that shows them in data.chat_template_args.chat_template"
)


def as_tools(value: Any) -> list[Tool]:
    """Normalises a list of tools, or of bare function schemas. Raises ValueError for anything else."""
    if not isinstance(value, list | tuple):
        raise ValueError(f"tools must be a list of schemas, not {reprlib.repr(value)}")
    return [_as_tool(item) for item in value]


def tools_in_column(value: Any) -> list[Tool]:
    """Returns the tools in a row's `tools` column, or none if it holds something else, such as a count."""
    try:
        if isinstance(value, str) and value.lstrip().startswith("["):
            value = parse_literal(value)
        return as_tools(value)
    except ValueError:
        return []


def describes_tools(messages: list[Message], tools: list[Tool]) -> bool:
    """Returns whether the messages themselves tell the model of every tool, so that the template need not.

    A tool counts as described if a system message names it, or if a message holds its schema as text.
    """
    if not tools:
        return True
    texts = "\n".join(text_of(m) for m in messages if m["role"] != "assistant")
    instructions = "\n".join(text_of(m) for m in messages if m["role"].lower() in ("system", "developer"))
    names = [re.escape(tool["function"]["name"]) for tool in tools]
    return all(
        re.search(rf"(?<!\w){name}(?!\w)", instructions)
        or re.search(rf"""name["']: ?["']{name}["']""", texts)
        for name in names
    )


def example_tool(name: str, argument: str) -> Tool:
    """Builds a tool with one string argument, for finding out what a template or a parser does with tools."""
    properties = {argument: {"type": "string", "description": argument}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


def _as_tool(item: Any) -> Tool:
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
