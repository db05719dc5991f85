"""A request to `/v1/chat/completions`: what is honoured, what is passed over and what is refused."""

import reprlib
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError

from megarl.chat.media import TEXT_ONLY_HINT, has_media
from megarl.chat.messages import MAX_DEPTH, Message, MessageError, is_within_depth, normalize_message
from megarl.chat.tools import Tool, as_tools
from megarl.errors import suggest

# The run's own apply, so that log-probs stay right. By name, the value that asks for nothing.
SAMPLING = {
    "temperature": None,
    "top_p": None,
    "top_k": -1,
    "min_p": 0,
    "seed": None,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
}
_WITHOUT_EFFECT = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_WITHOUT_EFFECT |= {"prompt_cache_key", "prompt_cache_retention"}
_FORCED = "forcing tokens would train on what the model did not choose"
# By name, the values that ask for nothing, and why any other is refused.
_REFUSED: dict[str, tuple[list[Any], str]] = {
    "n": ([1], "send a request for each reply"),
    "tool_choice": (["auto", "none"], f"only auto and none can be: {_FORCED}"),
    "response_format": ([{"type": "text"}], f"{_FORCED}; ask for the format in the prompt"),
    "logit_bias": ([{}], _FORCED),
    "logprobs": ([False], "they are in the rollout files"),
    "top_logprobs": ([0], "only the sampled tokens' are kept, in the rollout files"),
    "modalities": ([["text"]], "the model writes only text"),
    "functions": ([[]], "use tools"),
    "function_call": ([], "use tools"),
}


class APIError(Exception):
    """An answer in the shape of OpenAI's errors."""

    def __init__(self, message: str, code: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Function(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _Call(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    role: str
    content: Any = ""  # `normalize_message` checks it
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[_Call] | None, BeforeValidator(lambda calls: calls or None)] = None
    tool_call_id: str | None = None


class _Body(BaseModel):
    model: str = ""
    messages: Annotated[list[_Message], Field(min_length=1, fail_fast=True)]
    tools: Annotated[list[Any], BeforeValidator(as_tools)] = []
    parallel_tool_calls: bool = True
    max_tokens: PositiveInt | None = None
    max_completion_tokens: PositiveInt | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]],
        Field(max_length=16),
        BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
    ] = []
    stream: bool = False
    stream_options: dict[str, Any] = {}
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] = {}


@dataclass(frozen=True)
class ChatRequest:
    model: str
    messages: list[Message]
    raw_messages: list[dict[str, Any]]  # as they were sent
    tools: list[Tool]
    max_calls: int | None  # of the tools, in one turn
    template_arguments: dict[str, Any]
    max_tokens: int | None
    stop: list[str]
    stream: bool
    stream_usage: bool
    sampling: dict[str, Any]  # as it asked


def read_request(content: bytes) -> ChatRequest:
    try:
        given = orjson.loads(content)
    except orjson.JSONDecodeError as error:
        raise APIError(f"the request is not JSON in UTF-8: {error}", "invalid_json") from None
    if not isinstance(given, dict):
        raise APIError("the request must be a JSON object", "invalid_json")
    if not is_within_depth(given):
        raise APIError(f"the request is nested over {MAX_DEPTH} deep", "invalid_value")
    given = {name: value for name, value in given.items() if value is not None}
    _check_parameters(given)
    try:
        body = _Body.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        place = ".".join(map(str, first["loc"]))
        raise APIError(f"{place}: {first['msg']}", "invalid_value", place) from None
    effort = {"reasoning_effort": body.reasoning_effort} if body.reasoning_effort else {}
    max_calls = None if body.parallel_tool_calls else 1
    return ChatRequest(
        model=body.model,
        messages=[_read_message(index, message) for index, message in enumerate(body.messages)],
        raw_messages=given["messages"],
        tools=body.tools,
        max_calls=0 if given.get("tool_choice") == "none" else max_calls,
        template_arguments=effort | body.chat_template_kwargs,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=body.stop,
        stream=body.stream,
        stream_usage=bool(body.stream_options.get("include_usage")),
        sampling={name: given[name] for name, idle in SAMPLING.items() if given.get(name, idle) != idle},
    )


def check_for_media(request: ChatRequest, start: int) -> None:
    """Looks at the messages from `start` on: those before it have been in an earlier request."""
    for place, message in enumerate(request.raw_messages[start:], start):
        # What the model wrote itself is text, whatever it looks like.
        if message["role"] != "assistant" and has_media(message):
            param = f"messages.{place}.content"
            raise APIError(
                f"{param}: holds an image, audio or video; {TEXT_ONLY_HINT}", "invalid_value", param
            )


def _read_message(index: int, message: _Message) -> Message:
    if message.content is None:
        message.content = ""  # or the dump would leave it out
    try:
        return normalize_message(message.model_dump(exclude_none=True))
    except MessageError as error:
        param = f"messages.{index}.content"
        raise APIError(f"{param}: {error}", "invalid_value", param) from None


def _check_parameters(given: dict[str, Any]) -> None:
    known = {*_Body.model_fields, *SAMPLING, *_WITHOUT_EFFECT, *_REFUSED}
    for name, value in given.items():
        if name not in known:
            name = name[:100]
            raise APIError(f"{name} is not supported{suggest(name, known)}", "unknown_parameter", name)
        if name in _REFUSED and value not in _REFUSED[name][0]:
            message = f"{name}={reprlib.repr(value)} cannot be honoured; {_REFUSED[name][1]}"
            raise APIError(message, "unsupported_value", name)
