"""Checks, before an SFT run, that the chat template writes every part of the turns that train."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any, cast

from megarl.chat.messages import Message, function_of, images_of, text_of
from megarl.chat.template import PLACEHOLDER, broken_arguments
from megarl.data.prompt import Prompt, trained_turns
from megarl.data.suspect_rows import refuse_if_strict
from megarl.errors import InputError
from megarl.rollout.sft_rows import END_OF_THINKING, SFTRowBuilder

_CLOSED_THINKING = re.compile(r"</think>\s*<think>\s*$")
_THINKING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_LEFT_OUT = "leaves out a turn's {}, so that would not train; {}"
_MOVE_THINKING = "move it to the field that the template reads"
# For each part of a turn: what the template does if that part would not train as written, and what to do.
_PROBLEMS = {
    "content": _LEFT_OUT.format("content", "give it a turn of its own"),
    "arguments": 'would rewrite arguments that are not a JSON object; mend the call, or give it "weight": 0',
    "think block": _LEFT_OUT.format("<think> block", "turn the template's thinking on"),
    "late think block": f"ends the thinking before a turn's <think> block; {_MOVE_THINKING}",
    **{name: _LEFT_OUT.format(name, f"{_MOVE_THINKING}, or into <think> tags") for name in _THINKING_FIELDS},
}


def check_sft_rows(builder: SFTRowBuilder, prompts: Iterable[Prompt]) -> None:
    """Raises InputError, before the run, if the template leaves out a part of a turn that trains.

    A conversation is rendered only if it has a kind of message, after a kind, that no earlier one had.
    """
    seen: set[object] = set()
    left_out: dict[str, Prompt] = {}  # by the part's name
    for prompt in prompts:
        kinds = set(itertools.pairwise([bool(prompt.tools), *map(_kind_of, prompt.messages)]))
        if prompt.loss_multiplier and not kinds <= seen:
            seen |= kinds
            left_out = dict.fromkeys(_parts_left_out(builder, prompt), prompt) | left_out
    arguments = builder.config.chat_template_args
    is_thinking_off = any("think" in key and value is False for key, value in arguments.items())
    for name, prompt in left_out.items():
        refuse_if_strict(
            f"{prompt.display_name}: the chat template {_PROBLEMS[name]}, or remove it, or give another "
            "template in data.chat_template_args",
            # A user who has turned thinking off expects it to be left out.
            strict=builder.config.strict and (name in ("content", "arguments") or not is_thinking_off),
        )


def _parts_left_out(builder: SFTRowBuilder, prompt: Prompt) -> Iterator[str]:
    """Yields keys of `_PROBLEMS`. For a call that is left out, it raises InputError instead."""
    if not builder.config.chat_template:
        builder.render(prompt)  # it refuses calls
        for index in trained_turns(prompt.messages):
            yield from _parts(prompt.messages[index]).keys() & _THINKING_FIELDS
        return
    for index in trained_turns(prompt.messages):
        turn = _marked(prompt.messages[index])
        context, turn_text = builder.templated_turn(prompt, index, turn)
        for call in turn.get("tool_calls") or ():
            name = function_of(call)["name"]
            if name not in turn_text:
                raise InputError(
                    "data.chat_template: the template leaves out the call of "
                    f"{name.partition(PLACEHOLDER)[0]!r:.50} in {prompt.display_name}; give each call a "
                    "turn of its own, or another template in data.chat_template_args.chat_template"
                )
        for name, part in _parts(turn).items():
            start = max(0, len(context) - len(part) + 1)  # the generation prompt may hold its start
            before, found, _ = (context[start:] + turn_text).partition(part)
            if not found:
                yield name
            elif name == "think block" and _CLOSED_THINKING.search(context[:start] + before):
                yield "late think block"


def _parts(message: Message) -> dict[str, str]:
    """Returns the texts that must train verbatim, by the names that errors use, without empty ones."""
    thinking, _, content = text_of(message).rpartition(END_OF_THINKING)
    parts = {"content": content, "think block": thinking.strip().removeprefix("<think>")}
    parts |= {field: str(message.get(field, "")) for field in _THINKING_FIELDS}
    parts["arguments"] = next(iter(broken_arguments(message)), "")
    return {name: text.strip() for name, text in parts.items() if text.strip()}


def _marked(turn: Message) -> Message:
    """Ends each of the turn's parts and calls' names with a marker, so that no other text passes for it."""
    parts = _parts(turn)
    thinking, tag, content = text_of(turn).rpartition(END_OF_THINKING)
    if "think block" in parts:
        thinking += f"{PLACEHOLDER}thinking"
    if "content" in parts:
        content += f"{PLACEHOLDER}content"
    marked: dict[str, Any] = {**turn, "content": thinking + tag + content}
    calls = []
    for number, call in enumerate(turn.get("tool_calls") or ()):
        function = function_of(call)
        function = function | {"name": f"{function.get('name')}{PLACEHOLDER}{number}X"}
        calls.append(call | {"function": function} if "function" in call else function)
    # One marker for all fields: data sets often repeat the thinking under several names.
    marked |= {field: f"{parts[field]}{PLACEHOLDER}field" for field in _THINKING_FIELDS if field in parts}
    return cast(Message, marked | {"tool_calls": calls})


def _kind_of(message: Message) -> tuple[object, ...]:
    """Returns all that templates tell messages apart by."""
    content = text_of(message)
    tags = content.count("<think>"), content.count(END_OF_THINKING), content.lstrip().startswith("<think>")
    calls = len(message.get("tool_calls") or ())
    return (
        message["role"],
        message.get("weight") == 0,
        calls,
        bool(images_of([message])),
        *tags,
        *_parts(message),
    )
