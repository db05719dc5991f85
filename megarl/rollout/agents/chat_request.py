"""Reads a request to `/v1/chat/completions`. Each of OpenAI's parameters is honoured, ignored or refused."""

import reprlib
from dataclasses import dataclass
from typing import Annotated, Any, Literal, NamedTuple

import orjson
from pydantic import BaseModel, BeforeValidator, Field, PositiveInt, ValidationError

from megarl.chat.media import TEXT_ONLY_HINT, has_media
from megarl.chat.messages import MAX_DEPTH, Message, MessageError, is_within_depth, normalize_message
from megarl.chat.tools import Tool, as_tools
from megarl.errors import suggest


class APIError(Exception):
    """An error that is sent to the agent, in the format of OpenAI's API."""

    def __init__(self, message: str, code: str, param: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclass(frozen=True)
class ChatRequest:
    model: str
    messages: list[Message]
    raw_messages: list[dict[str, Any]]  # as they were sent, for `check_for_media`
    tools: list[Tool]
    max_tool_calls: int | None  # in the turn that it asks for
    template_arguments: dict[str, Any]
    max_tokens: int | None
    stop: list[str]
    stream: bool
    stream_usage: bool
    ignored_sampling: dict[str, Any]  # the sampling settings that it asks for


class _Unsupported(NamedTuple):
    accepted: list[Any]  # the values that ask for nothing
    hint: str


# These are ignored with a warning: the run's own sampling applies, so that the log-probs stay right.
# Each has the value that asks for nothing.
_SAMPLING_DEFAULTS = {
    "temperature": None,
    "top_p": None,
    "top_k": -1,
    "min_p": 0,
    "seed": None,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
}
# These are ignored silently, because they do not change a reply.
_IGNORED = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
_IGNORED |= {"prompt_cache_key", "prompt_cache_retention"}
_NO_FORCING = "forcing tokens would train on what the model did not choose"
_UNSUPPORTED = {
    "n": _Unsupported([1], "send a request for each reply"),
    "tool_choice": _Unsupported(["auto", "none"], f"use auto or none, because {_NO_FORCING}"),
    "response_format": _Unsupported([{"type": "text"}], f"{_NO_FORCING}; ask for the format in the prompt"),
    "logit_bias": _Unsupported([{}], _NO_FORCING),
    "logprobs": _Unsupported([False], "read the log-probs from the rollout files"),
    "top_logprobs": _Unsupported([0], "only the sampled tokens' log-probs are kept, in the rollout files"),
    "modalities": _Unsupported([["text"]], "the model writes only text"),
    "functions": _Unsupported([[]], "use tools"),
    "function_call": _Unsupported([], "use tools"),
}


class _FunctionSchema(BaseModel):
    name: str
    arguments: str | dict[str, Any] = "{}"


class _ToolCallSchema(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _FunctionSchema


class _MessageSchema(BaseModel):
    """Other keys are dropped: clients add their own, such as `refusal`, to the turns that they send back."""

    role: str
    content: Any = ""  # `normalize_message` checks it
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[_ToolCallSchema] | None, BeforeValidator(lambda calls: calls or None)] = None
    tool_call_id: str | None = None


class _RequestSchema(BaseModel):
    model: str = ""
    messages: Annotated[list[_MessageSchema], Field(min_length=1, fail_fast=True)]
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


def read_request(body: bytes) -> ChatRequest:
    """Raises APIError for a request that is malformed, or asks for something that is not supported."""
    parameters = _parse_json(body)
    _check_supported(parameters)
    try:
        valid = _RequestSchema.model_validate(parameters)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, first["loc"]))
        raise APIError(f"{param}: {first['msg']}", "invalid_value", param) from None
    max_tool_calls = None if valid.parallel_tool_calls else 1
    if parameters.get("tool_choice") == "none":
        max_tool_calls = 0
    effort = {"reasoning_effort": valid.reasoning_effort} if valid.reasoning_effort else {}
    return ChatRequest(
        model=valid.model,
        messages=[_read_message(index, message) for index, message in enumerate(valid.messages)],
        raw_messages=parameters["messages"],
        tools=valid.tools,
        max_tool_calls=max_tool_calls,
        template_arguments=effort | valid.chat_template_kwargs,
        max_tokens=valid.max_completion_tokens or valid.max_tokens,
        stop=valid.stop,
        stream=valid.stream,
        stream_usage=bool(valid.stream_options.get("include_usage")),
        ignored_sampling={
            name: parameters[name]
            for name, default in _SAMPLING_DEFAULTS.items()
            if parameters.get(name, default) != default
        },
    )


def check_for_media(request: ChatRequest, start: int) -> None:
    """Raises APIError if a message from index `start` on holds media.

    The earlier ones were checked in an earlier request, and searching a long history again would be slow.
    """
    for index, message in enumerate(request.raw_messages[start:], start):
        # What the model wrote itself is text, whatever it looks like.
        if message["role"] != "assistant" and has_media(message):
            param = f"messages.{index}.content"
            raise APIError(
                f"{param}: holds an image, audio or video; {TEXT_ONLY_HINT}", "invalid_value", param
            )


def _parse_json(body: bytes) -> dict[str, Any]:
    """Returns the request's parameters, without those that are null."""
    try:
        parameters = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise APIError(f"the request is not JSON in UTF-8: {error}", "invalid_json") from None
    if not isinstance(parameters, dict):
        raise APIError("the request must be a JSON object", "invalid_json")
    if not is_within_depth(parameters):
        raise APIError(f"the request is nested over {MAX_DEPTH} deep", "invalid_value")
    return {name: value for name, value in parameters.items() if value is not None}


def _check_supported(parameters: dict[str, Any]) -> None:
    known = {*_RequestSchema.model_fields, *_SAMPLING_DEFAULTS, *_IGNORED, *_UNSUPPORTED}
    for name, value in parameters.items():
        if name not in known:
            name = name[:100]
            raise APIError(f"{name} is not supported{suggest(name, known)}", "unknown_parameter", name)
        if name in _UNSUPPORTED and value not in _UNSUPPORTED[name].accepted:
            message = f"{name}={reprlib.repr(value)} is not supported; {_UNSUPPORTED[name].hint}"
            raise APIError(message, "unsupported_value", name)


def _read_message(index: int, message: _MessageSchema) -> Message:
    if message.content is None:
        message.content = ""  # or the dump would leave it out
    try:
        return normalize_message(message.model_dump(exclude_none=True))
    except MessageError as error:
        param = f"messages.{index}.content"
        raise APIError(f"{param}: {error}", "invalid_value", param) from None
