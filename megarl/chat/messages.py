"""The type of a chat message, and the one function that turns outside input into it.

Messages enter megarl in three places: prompt files, environments and agents' requests. Each calls
`normalize_message`, and the code behind it relies on the type. A `Message` is a plain dict in the format of
OpenAI's chat API, because chat templates, users' code and the data's fingerprint all take it as it is.

Its content is one string, unless it has images. Then it is a list of parts, and `with_images` has each image
replaced by the path of its file in the run's `ImageStore`.
"""

import itertools
import json
import re
import reprlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, cast

from megarl.chat.images import ImageStore
from megarl.chat.media import (
    SIZE_KEYS,
    STRAY_MEDIA,
    has_stray_media,
    image_source,
    is_image_part,
    is_list_of_parts,
)

MAX_DEPTH = 64  # of nested lists and objects; far deeper ones overflow the stack of whatever copies them
ASSISTANT_ROLES = ("assistant", "ai", "bot", "gpt", "model")  # what data sets call the assistant

_OTHER_MEDIA = re.compile("video|audio")


class TextPart(TypedDict):
    """One item of content that is given as a list of parts."""

    type: Literal["text"]
    text: str


class ImageURL(TypedDict):
    url: Any  # the stored file's path; before that, what was given, or None if the part only marks a place


class ImagePart(TypedDict):
    type: Literal["image_url"]
    image_url: ImageURL


type Part = TextPart | ImagePart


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
    content: str | list[Part]
    name: NotRequired[str]
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[MessageToolCall]]
    tool_call_id: NotRequired[str]
    weight: NotRequired[float]  # under SFT, an assistant's message with a weight of 0 does not train


class MessageError(ValueError):
    """Raised for input that cannot become a `Message`. The caller adds where the input came from."""


def normalize_message(value: Any, *, allow_any_content: bool = False) -> Message:
    """Returns the message with adjacent text parts joined, and each image as an `ImagePart`.

    None becomes empty text. Other content is refused, unless `allow_any_content` is set, which writes it as
    JSON. That is for environments, whose tools return numbers, lists and dicts. The result may be `value`.
    """
    has_role = isinstance(value, dict) and isinstance(value.get("role"), str)
    if not has_role or ("content" not in value and "tool_calls" not in value):
        raise MessageError(f"a message needs a role and content, not {reprlib.repr(value)}")
    message = value
    if not isinstance(value.get("content"), str):
        message = value | {"content": _read_content(value.get("content"), allow_any_content)}
    if allow_any_content and has_stray_media(value):
        raise MessageError(f"a message {STRAY_MEDIA}")
    if not isinstance(message["content"], str) and is_from_assistant(message):
        raise MessageError("the assistant's message has an image, but the model writes only text")
    if not (text := text_of(message)).isascii():
        _encode_utf8(text)  # a tokenizer would otherwise fail on it, in the middle of a run
    return message


def normalize_environment_messages(
    value: Any, description: str, max_bytes: int, images: ImageStore
) -> list[Message]:
    """Normalises what an environment returned, stores its images, and copies it into plain JSON values.

    The copy can be sent to another process. It is an empty list if it would take more than `max_bytes`.
    `description` names the value in an error.
    """
    if not (isinstance(value, list) and value and all(isinstance(item, dict) for item in value)):
        raise MessageError(f"{description} must be a list of messages, not {reprlib.repr(value)}")
    _check_depth(value)
    messages = [normalize_message(item, allow_any_content=True) for item in value]
    # The environment's own code made these parts, so they may name files. Text is never searched for one.
    messages = with_images(messages, lambda source: images.add(source, base=Path()))
    encoded = _encode_utf8(_to_json(messages))
    return json.loads(encoded) if len(encoded) <= max_bytes else []


def is_from_assistant(message: Message) -> bool:
    return message["role"].strip().lower() in ASSISTANT_ROLES


def image_part(image: Any) -> ImagePart:
    """`image` may be wrapped, as in another API's part, or in a data set's column."""
    if isinstance(image, dict) and (sizes := [key for key in SIZE_KEYS if image.get(key) is not None]):
        raise MessageError(f"an image sets its own {sizes[0]}; remove that, and size all in model.processor")
    return {"type": "image_url", "image_url": {"url": image_source(image)}}


def parts_of(message: Message) -> list[Part]:
    content = message["content"]
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def as_content(parts: Iterable[Part]) -> str | list[Part]:
    """Joins adjacent text parts and drops empty ones. Without an image, the result is a string."""
    joined: list[Part] = []
    for is_text, run in itertools.groupby(parts, key=lambda part: part["type"] == "text"):
        if not is_text:
            joined += run
        elif text := _text_in(run):
            joined.append({"type": "text", "text": text})
    return joined if any(map(is_image_part, joined)) else _text_in(joined)


def text_of(message: Message) -> str:
    """Returns the content without its images."""
    content = message["content"]
    return content if isinstance(content, str) else _text_in(content)


def images_of(messages: Iterable[Message]) -> list[Any]:
    """Returns the `url` of each image, in order."""
    contents = (message.get("content") for message in messages)  # a turn with calls may have none
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return [part["image_url"]["url"] for part in parts if part["type"] == "image_url"]


def with_images(messages: Iterable[Message], convert: Callable[[Any], Any]) -> list[Message]:
    """Returns the messages with `convert` applied to each image's `url`, in order."""

    def converted(part: Part) -> Part:
        if part["type"] != "image_url":
            return part
        return {"type": "image_url", "image_url": {"url": convert(part["image_url"]["url"])}}

    return [m | {"content": [*map(converted, parts_of(m))]} if images_of([m]) else m for m in messages]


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


def _read_content(content: Any, allow_any_content: bool) -> str | list[Part]:
    if content is None:
        return ""
    if allow_any_content and not is_list_of_parts(content):
        return _to_json(content)
    if not isinstance(content, list):
        raise MessageError(f"a message's content must be text or parts, not {reprlib.repr(content)}")
    return as_content(map(_read_part, content))


def _read_part(part: Any) -> Part:
    # The type is looked at first: Parquet gives every part every field, so an image may have a `text` too.
    if is_image_part(part):
        return image_part(part)
    if isinstance(part, dict) and (media := _OTHER_MEDIA.search(str(part.get("type")))):
        raise MessageError(f"a part must be text or an image: megarl cannot train on {media[0]}")
    if not (isinstance(part, dict) and isinstance(part.get("text"), str)):
        raise MessageError(f"a part must be text or an image, not {reprlib.repr(part)}")
    return {"type": "text", "text": part["text"]}


def _text_in(parts: Iterable[Part]) -> str:
    return "".join(part["text"] for part in parts if part["type"] == "text")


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
