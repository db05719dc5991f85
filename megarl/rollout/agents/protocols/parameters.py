"""Reads the parts of a request that all protocols have. Each parameter is honoured, ignored or refused."""

import reprlib
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import orjson
from pydantic import BaseModel, Field, ValidationError

from megarl.chat.messages import MAX_DEPTH, is_within_depth
from megarl.chat.tools import Tool
from megarl.errors import suggest
from megarl.rollout.agents.api_error import APIError, invalid_value

NO_FORCING = (
    "constrained sampling would train on tokens that the model did not choose; "
    "ask in the prompt, or begin the turn with a prefill"
)
NO_TOP_LOGPROBS = "only the sampled tokens' log-probs are known"

type StopStrings = Annotated[list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)]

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


class Unsupported(NamedTuple):
    accepted: list[Any]  # the values that ask for nothing
    hint: str


@dataclass(frozen=True)
class Parameters[Schema: BaseModel]:
    """All the parameters that a protocol knows. Any other is refused."""

    honoured: type[Schema]
    ignored: set[str]  # silently, because they do not change a reply
    unsupported: dict[str, Unsupported]  # a dotted name is a key within a parameter

    @property
    def names(self) -> set[str]:
        unsupported = (name.partition(".")[0] for name in self.unsupported)
        return {*self.honoured.model_fields, *_SAMPLING_DEFAULTS, *self.ignored, *unsupported}

    def read(self, body: bytes) -> tuple[Schema, dict[str, Any]]:
        """Returns the honoured parameters, and the sampling settings that the request asks for."""
        sent = _parse_json(body)
        known = self.names
        for name in sent.keys() - known:
            name = name[:100]
            raise APIError(f"{name} is not supported{suggest(name, known)}", "unknown_parameter", name)
        for name, (accepted, hint) in self.unsupported.items():
            value: Any = sent
            for key in name.split("."):
                value = value.get(key) if isinstance(value, dict) else None
            if value is not None and value not in accepted:
                message = f"{name}={reprlib.repr(value)} is not supported; {hint}"
                raise APIError(message, "unsupported_value", name)
        sampling = {
            name: sent[name]
            for name, default in _SAMPLING_DEFAULTS.items()
            if sent.get(name, default) != default
        }
        return validated(self.honoured, sent), sampling


def validated[Schema: BaseModel](schema: type[Schema], value: Any, *location: str | int) -> Schema:
    """`location` is where the value is in the request, for the error."""
    try:
        return schema.model_validate(value)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        param = ".".join(map(str, (*location, *first["loc"])))
        raise invalid_value(param[:100], first["msg"][:500]) from None


def max_tool_calls(tool_choice: str, *, is_parallel: bool) -> int | None:
    """Returns how many calls a turn may make, or None for any number."""
    if tool_choice == "none":
        return 0
    return None if is_parallel else 1


def function_tool(function: dict[str, Any]) -> Tool:
    """Spells a tool in one way for all protocols, since a template writes its keys into the prompt.

    `strict` is left out, because it is meant for the server.
    """
    ordered = dict.fromkeys(("name", "description", "parameters")) | function | {"strict": None}
    return {"type": "function", "function": {k: value for k, value in ordered.items() if value is not None}}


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
