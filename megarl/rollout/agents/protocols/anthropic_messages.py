"""Anthropic's Messages API: `/v1/messages`. Thinking, calls and their results are blocks of content there."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from anthropic.types import (
    OutputConfigParam,
    ThinkingBlock,
    ThinkingConfigParam,
    ToolChoiceParam,
    ToolUseBlock,
)
from pydantic import BaseModel, Field, PositiveInt

from megarl.rollout.agents.api_error import APIError, ContextLengthError, invalid_value
from megarl.rollout.agents.chat_reply import ChatReply, Choice
from megarl.rollout.agents.chat_request import ChatRequest, SentMessage
from megarl.rollout.agents.protocols.parameters import (
    NO_FORCING,
    Parameters,
    StopStrings,
    Unsupported,
    function_tool,
    max_tool_calls,
    validated,
)
from megarl.rollout.agents.protocols.protocol import APIProtocol, Json, event

_ERROR_TYPES = {401: "authentication_error", 404: "not_found_error", 500: "api_error"}
_SIGNATURE = "megarl"  # clients drop thinking that has none; it is never checked


# Anthropic's own types for these three would check their lists only lazily, or reorder a tool's schema.
class _Message(BaseModel):
    role: Literal["user", "assistant", "system"]
    content: Any


class _ToolResultBlock(BaseModel):
    tool_use_id: str
    content: Any = ""


class _Tool(BaseModel):
    name: str
    description: str | None = None
    input_schema: Json


class _Request(BaseModel):
    model: str = ""
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    system: Any = None
    tools: Annotated[list[Json], Field(fail_fast=True)] = []
    tool_choice: Annotated[ToolChoiceParam, Field(discriminator="type")] = {"type": "auto"}
    max_tokens: PositiveInt | None = None
    stop_sequences: StopStrings = []
    thinking: Annotated[ThinkingConfigParam, Field(discriminator="type")] | None = None
    output_config: OutputConfigParam = {}
    stream: bool = False
    chat_template_kwargs: Json = {}


PARAMETERS = Parameters(
    _Request,
    ignored={"metadata", "cache_control", "service_tier", "speed", "inference_geo", "diagnostics"}
    | {"context_management"},  # no message is ever dropped
    unsupported={
        "tool_choice.type": Unsupported(["auto", "none"], NO_FORCING),
        "output_config.format": Unsupported([], NO_FORCING),
        "output_format": Unsupported([], NO_FORCING),
        "container": Unsupported([], "use tools that the agent runs"),
        "mcp_servers": Unsupported([[]], "use tools that the agent runs"),
    },
)


class AnthropicMessages(APIProtocol):
    keep_alive_event = event({"type": "ping"})

    def _read(self, body: bytes) -> ChatRequest:
        sent, sampling = PARAMETERS.read(body)
        messages = [SentMessage("system", {"role": "system", "content": sent.system})] if sent.system else []
        for index, message in enumerate(sent.messages):
            messages += _read_message(message, f"messages.{index}.content")
        is_parallel = not sent.tool_choice.get("disable_parallel_tool_use")
        return ChatRequest(
            model=sent.model,
            messages=[self._normalized(message) for message in messages],
            sent_messages=messages,
            tools=[function_tool(_read_tool(tool, index)) for index, tool in enumerate(sent.tools)],
            max_tool_calls=max_tool_calls(sent.tool_choice["type"], is_parallel=is_parallel),
            max_tokens=sent.max_tokens,
            stream=sent.stream,
            ignored_sampling=sampling,
            stop=sent.stop_sequences,
            template_arguments=sent.chat_template_kwargs,
            thinking=sent.thinking["type"] != "disabled" if sent.thinking else None,
            reasoning_effort=sent.output_config.get("effort"),
        )

    def reply_body(self, reply: ChatReply) -> Json:
        (choice,) = reply.choices
        stop_reason = _stop_reason(choice)
        return {
            "id": f"msg_{reply.id}",
            "type": "message",
            "role": "assistant",
            "model": self.request.model,
            "content": list(_blocks(choice)),
            "stop_reason": stop_reason,
            "stop_sequence": choice.stop_string if stop_reason == "stop_sequence" else None,
            "usage": {"input_tokens": reply.input_tokens, "output_tokens": reply.output_tokens},
        }

    def reply_events(self, reply: ChatReply) -> Iterator[str]:
        message = self.reply_body(reply)
        ending = {name: message[name] for name in ("stop_reason", "stop_sequence")}
        begun = {"content": [], "usage": message["usage"] | {"output_tokens": 0}} | dict.fromkeys(ending)
        yield event({"type": "message_start", "message": message | begun})
        for index, block in enumerate(message["content"]):
            empty, deltas = _split_block(block)
            yield event({"type": "content_block_start", "index": index, "content_block": block | empty})
            for delta in deltas:
                yield event({"type": "content_block_delta", "index": index, "delta": delta})
            yield event({"type": "content_block_stop", "index": index})
        yield event({"type": "message_delta", "delta": ending, "usage": message["usage"]})
        yield event({"type": "message_stop"})

    @classmethod
    def error_body(cls, error: APIError) -> Json:
        # Anthropic's errors have no code, so frameworks look for these words.
        message = f"prompt is too long. {error}" if isinstance(error, ContextLengthError) else str(error)
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": message}}


def _read_message(message: _Message, param: str) -> list[SentMessage]:
    """Each result of a tool becomes a message of its own, before the rest of the user's message."""
    fields: Json = dict(message)
    if not isinstance(message.content, list):
        return [SentMessage(param, fields)]
    results = []
    fields["content"] = []
    for index, block in enumerate(message.content):
        match message.role, block:
            case "assistant", {"type": "thinking"}:
                thinking = validated(ThinkingBlock, {"signature": ""} | block, param, index).thinking
                fields["reasoning_content"] = fields.get("reasoning_content", "") + thinking
            case "assistant", {"type": "redacted_thinking"}:
                pass  # only Anthropic can read it
            case "assistant", {"type": "tool_use"}:
                call = validated(ToolUseBlock, block, param, index)
                function = {"name": call.name, "arguments": json.dumps(call.input, ensure_ascii=False)}
                calls = fields.setdefault("tool_calls", [])
                calls.append({"id": call.id, "type": "function", "function": function})
            case "user", {"type": "tool_result"}:
                result = validated(_ToolResultBlock, block, param, index)
                as_message = {"role": "tool", "content": result.content, "tool_call_id": result.tool_use_id}
                results.append(SentMessage(f"{param}.{index}.content", as_message))
            case _:
                fields["content"].append(block)  # text, an image, or something that is refused later
    return results if results and not fields["content"] else [*results, SentMessage(param, fields)]


def _read_tool(tool: Json, index: int) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise invalid_value(f"tools.{index}.type", "only tools with an input_schema are supported")
    valid = validated(_Tool, tool, "tools", index)
    return {"name": valid.name, "description": valid.description, "parameters": valid.input_schema}


def _stop_reason(choice: Choice) -> str:
    if choice.is_cut:
        return "max_tokens"
    if choice.turn.calls:
        return "tool_use"
    return "stop_sequence" if choice.stop_string else "end_turn"


def _blocks(choice: Choice) -> Iterator[Json]:
    turn = choice.turn
    if turn.reasoning:
        yield {"type": "thinking", "thinking": turn.reasoning, "signature": _SIGNATURE}
    if turn.content or not turn.calls:
        yield {"type": "text", "text": turn.content}
    for call in turn.calls:
        yield {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}


def _split_block(block: Json) -> tuple[Json, list[Json]]:
    """Returns the fields that are empty when a streamed block starts, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    names = ("thinking", "signature") if block["type"] == "thinking" else ("text",)
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]
