"""Renders messages as text with the model's chat template.

A template is a Jinja program, and templates differ widely. Where megarl has to know what one does, it renders
a message that holds `PLACEHOLDER` and looks for that in the result.
"""

import contextlib
import functools
import inspect
import json
import os
import re
import tempfile
from datetime import date
from pathlib import Path
from typing import Any

from megarl.chat.messages import ASSISTANT_ROLES, Message, function_of, images_of, parts_of, text_of
from megarl.chat.placeholders import Placeholders
from megarl.chat.tools import Tool, example_tool
from megarl.config.schema.data import DataConfig
from megarl.errors import InputError

PLACEHOLDER = "MEGARL0TURN0MARK"

_MARKER = re.compile(rf"{PLACEHOLDER}\d+X")
_STANDARD_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(ASSISTANT_ROLES, "assistant"),
    **dict.fromkeys(("tool", "function", "ipython", "observation"), "tool"),
}


class ChatTemplate:
    """A tokenizer's chat template, with the run's `data.chat_template_args`. Its errors name `key`."""

    def __init__(
        self,
        tokenizer: Any,
        config: DataConfig,
        run_folder: str | None = None,
        key: str = "data.chat_template",
        placeholders: Placeholders | None = None,
    ) -> None:
        """With `placeholders`, messages may have images, and the text has their `mark` for each."""
        self._placeholders = placeholders
        self._key = key
        self._tokenizer = tokenizer
        self._config = config
        self._date = functools.cache(lambda: _date_of_run(run_folder))  # read only if the template asks
        self._cached_role = functools.lru_cache(1024)(self._role_for_template)

    @functools.cached_property
    def source(self) -> str:
        """The Jinja text, or "" if templating is off. If a model has several, it is the one for tools."""
        if not self._config.chat_template:
            return ""
        return self._tokenizer.get_chat_template(self._config.chat_template_args.get("chat_template"), [])

    @functools.cached_property
    def shows_tools(self) -> bool:
        """Whether the template writes the tools' schemas into the prompt."""
        try:
            text = self.render([{"role": "user", "content": "?"}], "", [example_tool(PLACEHOLDER, "text")])
        except InputError:
            return False
        return PLACEHOLDER in text

    def reads_argument(self, name: str) -> bool:
        """Returns whether the template has a variable of that name, such as `enable_thinking`."""
        reserved = {"messages", *inspect.signature(self._tokenizer.apply_chat_template).parameters}
        return name in self.source and name not in reserved

    def render(
        self, messages: list[Message], description: str, tools: list[Tool] | None = None, /, **arguments: Any
    ) -> str:
        """Raises InputError if the template fails, or if it leaves out a system's or a tool's message.

        `description` names the messages in that error. `arguments` override `data.chat_template_args`.
        """
        text = self.render_unchecked(messages, description, tools, **arguments)
        # The user's and the assistant's messages are not checked, because templates cut those on purpose.
        markers = {
            index: f"{PLACEHOLDER}{index}X"
            for index, message in enumerate(messages)
            if self._cached_role(message["role"]) not in ("user", "assistant")
        }
        if not markers:
            return text
        marked = [m | {"content": markers[i]} if i in markers else m for i, m in enumerate(messages)]
        shown = set(_MARKER.findall(self.render_unchecked(marked, description, tools, **arguments)))
        for index, marker in markers.items():
            if marker not in shown:
                role = self._cached_role(messages[index]["role"])
                raise InputError(
                    f"{self._key}: cannot render {description}: the template leaves out its message "
                    f"with the role {role!r:.50}; use another role, or a template that knows this one"
                )
        return text

    def render_unchecked(
        self, messages: list[Message], description: str, tools: list[Tool] | None = None, /, **arguments: Any
    ) -> str:
        """Like `render`, but lets the template leave out messages. For text that the model will not see."""
        images = len(images_of(messages))
        if images and not (self._placeholders and self._config.chat_template):
            raise InputError(
                f"{description} has an image, which needs a model that takes images, and its template"
            )
        if not self._config.chat_template:
            return "\n\n".join(map(text_of, messages))
        messages = [message | {"role": self._cached_role(message["role"])} for message in messages]
        for message in messages:
            if not message.get("tool_calls"):
                message.pop("tool_calls", None)  # some templates take even an empty list for a call
        arguments = {"add_generation_prompt": True} | self._config.chat_template_args | arguments
        if tools:
            arguments["tools"] = tools
        try:
            if images:
                return self._apply_with_images(messages, arguments, images)
            return self._apply(messages, arguments)
        except Exception as error:  # a template may raise anything
            reason = f"{type(error).__name__}: {error}"
            with contextlib.suppress(AttributeError, TypeError):  # the calls may not even be objects
                if broken := [text for message in messages for text in broken_arguments(message)]:
                    reason += f"; a call's arguments are not a JSON object: {broken[0]!r:.100}"
            raise InputError(f"{self._key}: cannot render {description}: {reason}") from error

    def _apply_with_images(self, messages: list[Message], arguments: dict[str, Any], images: int) -> str:
        placeholders = self._placeholders
        assert placeholders
        swapped = {
            k: value if k == "chat_template" else placeholders.swapped(value)
            for k, value in arguments.items()
        }
        text = placeholders.swapped(self._apply(placeholders.swapped(messages), swapped))
        if (shown := text.count(placeholders.mark)) != images:
            raise ValueError(f"the template writes {placeholders.token} {shown} times for {images} images")
        return text

    @functools.cached_property
    def _reads_only_parts(self) -> bool:
        """Some vision models' templates loop over the content, and so would silently drop a string."""
        question: Message = {"role": "user", "content": PLACEHOLDER}

        def shows(message: Any) -> bool:
            arguments = self._config.chat_template_args | {"tokenize": False}
            with contextlib.suppress(Exception):  # a template may raise anything
                return PLACEHOLDER in self._tokenizer.apply_chat_template([message], **arguments)
            return False

        return not shows(question) and shows(_with_parts(question))

    def _apply(self, messages: list[Message], arguments: dict[str, Any]) -> str:
        messages = [_with_parts(m) if self._reads_only_parts or images_of([m]) else m for m in messages]
        arguments = {"strftime_now": self._strftime_now} | arguments | {"tokenize": False}
        if any(message.get("tool_calls") for message in messages):
            # Most templates want a call's arguments as a dict. A few want JSON text, and fail on a dict.
            with contextlib.suppress(TypeError):
                with_dicts = [_with_arguments_as(dict, message) for message in messages]
                return self._tokenizer.apply_chat_template(with_dicts, **arguments)
            messages = [_with_arguments_as(str, message) for message in messages]
        return self._tokenizer.apply_chat_template(messages, **arguments)

    def _strftime_now(self, form: str) -> str:
        return self._date().strftime(form)

    def _role_for_template(self, role: str) -> str:
        """Returns the role's standard name, unless the template mentions the name that was given."""
        standard = _STANDARD_ROLES.get(role.strip().lower(), role)
        if standard == "assistant":
            return standard  # Gemma's template mentions "model", but only to write it
        is_mentioned = f"'{role}'" in self.source or f'"{role}"' in self.source
        return role if is_mentioned else standard


def broken_arguments(message: Message) -> list[str]:
    """Returns the arguments of those of the message's calls that do not hold a JSON object."""
    calls = message.get("tool_calls") or []
    parsed = _with_arguments_as(dict, message).get("tool_calls") or []
    return [
        str(function_of(call)["arguments"])
        for call, converted in zip(calls, parsed, strict=True)
        if not isinstance(function_of(converted)["arguments"], dict)
    ]


def _with_parts(message: Message) -> Any:
    """Returns the message with parts in transformers' form, in which an image holds nothing."""
    parts = [part if part["type"] == "text" else {"type": "image"} for part in parts_of(message)]
    return {**message, "content": parts}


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


def _date_of_run(run_folder: str | None) -> date:
    """Returns the date that templates write. A run has only one, or its prompts would change at midnight.

    The first worker to ask stores it in the run folder, for the other workers and for a resumed run.
    """
    if run_folder is None or not Path(run_folder).is_dir():
        return date.today()
    path = Path(run_folder) / "date.txt"
    with (
        contextlib.suppress(OSError),
        tempfile.NamedTemporaryFile("w", dir=run_folder, prefix=".date") as file,
    ):
        print(date.today().isoformat(), file=file, flush=True)
        os.link(file.name, path)  # atomic, and fails if another worker was first
    try:
        return date.fromisoformat(path.read_text().strip())
    except FileNotFoundError:  # the folder is read-only, or its file system has no hard links
        return date.today()
    except ValueError:
        raise InputError(f"{path} must hold a date such as 2026-01-31") from None
