"""OpenAI's chat completions: `/v1/chat/completions`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field, PositiveInt

from megarl.chat.tools import as_tools
from megarl.rollout.agents.chat_reply import ChatReply, Choice
from megarl.rollout.agents.chat_request import ChatRequest, SentMessage
from megarl.rollout.agents.protocols.parameters import (
    NO_FORCING,
    NO_TOP_LOGPROBS,
    Parameters,
    StopStrings,
    Unsupported,
    function_tool,
    max_tool_calls,
    validated,
)
from megarl.rollout.agents.protocols.protocol import APIProtocol, Json, event, openai_logprobs


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCall(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    """It allows more than OpenAI's own types do: `reasoning_content`, any role, and calls without an id."""

    role: str
    content: Annotated[Any, BeforeValidator(lambda content: "" if content is None else content)] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[_ToolCall] | None, BeforeValidator(lambda calls: calls or None)] = None
    tool_call_id: str | None = None


class _Request(BaseModel):
    model: str = ""
    messages: Annotated[list[Json], Field(min_length=1, fail_fast=True)]
    tools: Annotated[list[Any], BeforeValidator(as_tools)] = []
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    n: PositiveInt = 1
    logprobs: bool = False
    stop: Annotated[StopStrings, BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)] = []
    stream: bool = False
    stream_options: Json = {}
    reasoning_effort: str | None = None
    chat_template_kwargs: Json = {}


PARAMETERS = Parameters(
    _Request,
    ignored={"user", "metadata", "store", "service_tier", "safety_identifier", "prediction", "verbosity"}
    | {"prompt_cache_key", "prompt_cache_retention"},
    unsupported={
        "tool_choice": Unsupported(["auto", "none"], NO_FORCING),
        "response_format": Unsupported([{"type": "text"}], NO_FORCING),
        "logit_bias": Unsupported([{}], NO_FORCING),
        "top_logprobs": Unsupported([0], NO_TOP_LOGPROBS),
        "modalities": Unsupported([["text"]], "the model writes only text"),
        "audio": Unsupported([], "the model writes only text"),
        "web_search_options": Unsupported([], "use tools"),
        "functions": Unsupported([[]], "use tools"),
        "function_call": Unsupported([], "use tools"),
    },
)


class ChatCompletions(APIProtocol):
    def _read(self, body: bytes) -> ChatRequest:
        sent, sampling = PARAMETERS.read(body)
        self._streams_usage = bool(sent.stream_options.get("include_usage"))
        sent_messages = []
        messages = []
        for index, fields in enumerate(sent.messages):
            param = f"messages.{index}.content"
            sent_messages.append(SentMessage(param, fields))
            # Other keys are dropped: clients add their own, such as `refusal`, to the turns that they send.
            known = validated(_Message, fields, "messages", index).model_dump(exclude_none=True)
            messages.append(self._normalized(SentMessage(param, known)))
        return ChatRequest(
            model=sent.model,
            messages=messages,
            sent_messages=sent_messages,
            tools=[function_tool(tool["function"]) for tool in sent.tools],
            max_tool_calls=max_tool_calls(sent.tool_choice, is_parallel=sent.parallel_tool_calls),
            max_tokens=sent.max_completion_tokens or sent.max_tokens,
            stream=sent.stream,
            ignored_sampling=sampling,
            stop=sent.stop,
            samples=sent.n,
            logprobs=sent.logprobs,
            template_arguments=sent.chat_template_kwargs,
            reasoning_effort=sent.reasoning_effort,
        )

    def reply_body(self, reply: ChatReply) -> Json:
        choices = [
            {"index": index, "message": choice.turn.openai_message()} | self._ending(choice)
            for index, choice in enumerate(reply.choices)
        ]
        return self._header(reply, "chat.completion") | {"choices": choices, "usage": _usage(reply)}

    def reply_events(self, reply: ChatReply) -> Iterator[str]:
        header = self._header(reply, "chat.completion.chunk")
        for index, choice in enumerate(reply.choices):
            for delta in _deltas(choice.turn.openai_message()):
                yield event(header | {"choices": [{"index": index, "delta": delta, "finish_reason": None}]})
            yield event(header | {"choices": [{"index": index, "delta": {}} | self._ending(choice)]})
        if self._streams_usage:
            yield event(header | {"choices": [], "usage": _usage(reply)})
        yield "data: [DONE]\n\n"

    def _header(self, reply: ChatReply, kind: str) -> Json:
        model = self.request.model
        return {"id": f"chatcmpl-{reply.id}", "object": kind, "created": reply.created, "model": model}

    def _ending(self, choice: Choice) -> Json:
        return {
            "finish_reason": "length" if choice.is_cut else "tool_calls" if choice.turn.calls else "stop",
            "logprobs": {"content": openai_logprobs(choice)} if self.request.logprobs else None,
        }


def _usage(reply: ChatReply) -> Json:
    return {
        "prompt_tokens": reply.input_tokens,
        "completion_tokens": reply.output_tokens,
        "total_tokens": reply.input_tokens + reply.output_tokens,
    }


def _deltas(message: Json) -> Iterator[Json]:
    yield {"role": "assistant"}
    for name in ("reasoning_content", "content"):
        if message.get(name) is not None:
            yield {name: message[name]}
    for index, call in enumerate(message.get("tool_calls", ())):
        yield {"tool_calls": [{"index": index} | call]}
