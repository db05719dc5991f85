"""Messages to text, by the model's chat template."""

import contextlib
import functools
import inspect
import json
import re
from typing import Any

from megarl.chat.messages import ASSISTANT_ROLES, Message, function_of
from megarl.chat.today import date_of_run
from megarl.chat.tools import Tool
from megarl.config.schema import DataConfig
from megarl.errors import InputError

PLACEHOLDER = "MEGARL0TURN0MARK"
_USUAL_ROLES = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(ASSISTANT_ROLES, "assistant"),
    "function": "tool",
    "ipython": "tool",
    "observation": "tool",
} | {role: role for role in ("system", "user", "assistant", "tool")}


def function_tool(name: str, argument: str) -> Tool:
    """The schema of a function that takes one text, to try a template with."""
    properties = {argument: {"type": "string", "description": argument}}
    parameters = {"type": "object", "properties": properties, "required": [argument]}
    return {"type": "function", "function": {"name": name, "description": name, "parameters": parameters}}


class ChatTemplate:
    """A template is a program, and may raise anything: that becomes an InputError."""

    def __init__(self, tokenizer: Any, config: DataConfig, run_folder: str | None = None) -> None:
        self._tokenizer, self._config = tokenizer, config
        self._today = functools.cache(lambda: date_of_run(run_folder))  # only if the template asks
        self._role = functools.lru_cache(1024)(self._find_role)

    @functools.cached_property
    def source(self) -> str:
        """Empty without a template. Of a model that has several, the one for tools."""
        if not self._config.chat_template:
            return ""
        return self._tokenizer.get_chat_template(self._config.chat_template_args.get("chat_template"), [])

    @functools.cached_property
    def shows_tools(self) -> bool:
        with contextlib.suppress(InputError):
            return PLACEHOLDER in self.render(
                [{"role": "user", "content": "?"}], "", [function_tool(PLACEHOLDER, "text")]
            )
        return False

    def reads(self, argument: str) -> bool:
        """Whether that is a variable of the template's own."""
        reserved = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        return argument in self.source and argument not in reserved

    def render(
        self, messages: list[Message], name: str, tools: list[Tool] | None = None, **arguments: Any
    ) -> str:
        """`name` says what is rendered, in an error. `arguments` go over `data.chat_template_args`."""
        if not self._config.chat_template:
            return "\n\n".join(message["content"] for message in messages)
        messages = [message | {"role": self._role(message["role"])} for message in messages]
        arguments = {"add_generation_prompt": True} | self._config.chat_template_args | arguments
        if tools:
            arguments["tools"] = tools
        try:
            text, lost = self._apply(messages, arguments), self._lost_role(messages, arguments)
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
            raise InputError(f"data.chat_template: cannot render {name}: {reason}") from error
        if lost is not None:
            raise InputError(
                f"data.chat_template: cannot render {name}: the template leaves out its message with the "
                f"role {lost!r:.50}; use another role, or a template that knows this one"
            )
        return text

    def _apply(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        arguments = (
            {"strftime_now": lambda form: self._today().strftime(form)} | arguments | {"tokenize": False}
        )
        if any(message.get("tool_calls") for message in messages):
            # Most templates want a call's arguments as a dict; a few, as the text that OpenAI's API holds.
            with contextlib.suppress(TypeError):
                return self._tokenizer.apply_chat_template(
                    [_with_arguments_as(dict, m) for m in messages], **arguments
                )
            messages = [_with_arguments_as(str, m) for m in messages]
        return self._tokenizer.apply_chat_template(messages, **arguments)

    def _find_role(self, role: str) -> str:
        """Its usual name, unless the template has a branch for this one."""
        usual = _USUAL_ROLES.get(role.strip().lower(), role)
        is_named = f"'{role}'" in self.source or f'"{role}"' in self.source
        return role if is_named and usual != "assistant" else usual  # Gemma's only writes "model"

    def _lost_role(self, messages: list[Message], arguments: dict[str, Any]) -> str | None:
        """The role of a message that the template passes over. It may cut the user's and the assistant's."""
        doubted = {i: m["role"] for i, m in enumerate(messages) if m["role"] not in ("user", "assistant")}
        if not doubted:
            return None
        marked = [message | {"content": f"{PLACEHOLDER}{i}X"} for i, message in enumerate(messages)]
        shown = set(map(int, re.findall(rf"{PLACEHOLDER}(\d+)X", self._apply(marked, arguments))))
        return next((role for i, role in doubted.items() if i not in shown), None)


def _with_arguments_as(kind: type[dict[str, Any]] | type[str], message: Message) -> Message:
    """Returns the message with each tool call's arguments as a dict, or as JSON text."""
    if not message.get("tool_calls"):
        return message
    calls: list[Any] = []
    for call in message["tool_calls"]:
        function = function_of(call)
        arguments = function.get("arguments") or {}
        if kind is str and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        if kind is dict and isinstance(arguments, str):
            with contextlib.suppress(ValueError):
                arguments = json.loads(arguments)
        converted = function | {"arguments": arguments}
        calls.append(call | {"function": converted} if "function" in call else converted)
    return message | {"tool_calls": calls}
