"""The type of a chat message, and the one function that turns outside input into it.

Messages enter megarl in three places: prompt files, environments and agents' requests. Each calls
`normalize_message`, and the code behind it relies on the type. A `Message` is a plain dict in the format of
OpenAI's chat API, because chat templates, users' code and the data's fingerprint all take it as it is.
"""

import json
import re
import reprlib
from typing import Any, Literal, NotRequired, TypedDict, cast

from megarl.chat.media import TEXT_ONLY_HINT, has_media

MAX_DEPTH = 64  # of nested lists and objects; far deeper ones overflow the stack of whatever copies them
ASSISTANT_ROLES = ("assistant", "ai", "bot", "gpt", "model")  # what data sets call the assistant

_MEDIA_TYPE = re.compile("image|video|audio")


class TextPart(TypedDict):
    """One item of content that is given as a list of parts."""

    type: Literal["text"]
    text: str


class FunctionCall(TypedDict):
    name: str
    arguments: NotRequired[str | dict[str, Any]]  # OpenAI's API holds JSON text; data sets often hold a dict


class MessageToolCall(TypedDict):
    """A tool call in OpenAI's format."""

    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: FunctionCall


class Message(TypedDict):
    """A message from a file or an environment keeps any other keys too, for templates that read them."""

    role: str  # as it was given; `ChatTemplate` maps other names, such as "human", to the standard ones
    content: str
    name: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[MessageToolCall]]
    tool_call_id: NotRequired[str]
    weight: NotRequired[float]  # under SFT, an assistant's message with a weight of 0 does not train


class MessageError(ValueError):
    """Raised for input that cannot become a `Message`. The caller adds where the input came from."""


def normalize_message(value: Any, *, allow_any_content: bool = False) -> Message:
    """Returns the message with its content as one string: text parts are joined, and None becomes empty.

    Other content is refused, unless `allow_any_content` is set, which writes it as JSON. That is for
    environments, whose tools return numbers, lists and dicts. The result may be `value` itself.
    """
    has_role = isinstance(value, dict) and isinstance(value.get("role"), str)
    if not has_role or ("content" not in value and "tool_calls" not in value):
        raise MessageError(f"a message needs a role and content, not {reprlib.repr(value)}")
    if allow_any_content and has_media(value):
        raise MessageError(f"a message holds an image, audio or video; {TEXT_ONLY_HINT}")
    content = value.get("content")
    if not isinstance(content, str):
        content = _content_as_text(content, allow_any_content)
        value = value | {"content": content}
    if not content.isascii():
        _encode_utf8(content)  # a tokenizer would otherwise fail on it, in the middle of a run
    return value


def normalize_environment_messages(value: Any, description: str, max_bytes: int) -> list[Message]:
    """Normalises what an environment returned, and copies it into plain JSON values.

    The copy can be sent to another process. It is an empty list if it would take more than `max_bytes`.
    `description` names the value in an error.
    """
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        raise MessageError(f"{description} must be a list of messages, not {reprlib.repr(value)}")
    _check_depth(value)
    messages = [normalize_message(item, allow_any_content=True) for item in value]
    encoded = _encode_utf8(_to_json(messages))
    return json.loads(encoded) if len(encoded) <= max_bytes else []


def as_plain_json(value: Any) -> Any:
    """Returns a copy that consists only of JSON's types."""
    _check_depth(value)
    return json.loads(_encode_utf8(_to_json(value)))


def function_of(call: MessageToolCall) -> FunctionCall:
    """Returns a call's name and arguments. Some data sets store them without the `function` around them."""
    return call["function"] if "function" in call else cast(FunctionCall, call)


def is_within_depth(value: Any, depth: int = MAX_DEPTH) -> bool:
    """Returns whether lists and dicts are nested at most `depth` deep."""
    if not isinstance(value, dict | list | tuple):
        return True
    items = value.values() if isinstance(value, dict) else value
    return depth > 0 and all(is_within_depth(item, depth - 1) for item in items)


def _content_as_text(content: Any, allow_any_content: bool) -> str:
    if content is None:
        return ""
    if allow_any_content and not _is_list_of_text_parts(content):
        return _to_json(content)
    if not isinstance(content, list):
        raise MessageError(f"a message's content must be text, not {reprlib.repr(content)}")
    return "".join(_read_part(part)["text"] for part in content)


def _is_list_of_text_parts(content: Any) -> bool:
    """Tells content parts from a tool's result that happens to be a list."""
    if not isinstance(content, list) or not content:
        return False
    return all(isinstance(part, dict) and part.get("type") == "text" for part in content)


def _read_part(part: Any) -> TextPart:
    # The type is looked at first: Parquet gives every part every field, so an image may have a `text` too.
    if isinstance(part, dict) and (media := _MEDIA_TYPE.search(str(part.get("type")))):
        raise MessageError(f"a message's content must be text: megarl cannot train on its {media[0]} part")
    if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
        raise MessageError(f"a message's content must be text, but it has the part {reprlib.repr(part)}")
    return {"type": "text", "text": part["text"]}


def _check_depth(value: Any) -> None:
    if not is_within_depth(value):
        raise MessageError(f"lists or objects are nested over {MAX_DEPTH} deep")


def _to_json(value: Any) -> str:
    def convert(unknown: Any) -> Any:
        return unknown.tolist() if hasattr(unknown, "tolist") else str(unknown)  # arrays and tensors

    return json.dumps(value, ensure_ascii=False, default=convert)


def _encode_utf8(text: str) -> bytes:
    """Refuses a lone surrogate, such as the JSON escape `\\ud83d` gives."""
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        raise MessageError(f"the text holds half of a character, {text[error.start]!r}") from None
