"""Moves a row's images from their column into its messages.

verl, slime and LLaVA mark each image's place with `<image>` in the text, and TRL with a part that holds no
image. A row without marks has its images at the start of the user's first message.
"""

import re
from collections.abc import Iterator
from typing import Any

from megarl.chat.media import has_encoded_media, image_source
from megarl.chat.messages import (
    ImagePart,
    Message,
    Part,
    as_content,
    image_part,
    images_of,
    is_from_assistant,
    parts_of,
    with_images,
)
from megarl.data.values import as_object, is_empty
from megarl.utils.literals import parse_literal

IMAGE_MARK = "<image>"

_MEDIA_TEXT = re.compile(
    r"""\bdata:(image|video|audio)/|\.(png|jpe?g|gif|webp|bmp|tiff?|mp4|mov|webm|wav|mp3|flac)(['"?]|$)"""
    r"""|['"]bytes['"]: b['"]""",
    re.IGNORECASE,
)
_SAVED_LIST = re.compile(r"""\s*\[\s*(b?["']|\{)""")


def holds_media(value: Any) -> bool:
    """Tells real media from other values of such a column, like the name of a Docker image."""
    if isinstance(value, list | dict):
        return any(map(holds_media, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return has_encoded_media(value) or bool(_MEDIA_TEXT.search(value))
    return isinstance(value, bytes)


def holds_images(value: Any, messages: list[Message]) -> bool:
    """Returns whether the value of a column that `data.image_key` names is meant for these messages."""
    if value != value or is_empty(value):  # pandas writes NaN for a gap
        return False
    return holds_media(value) or count_marks(messages) > 0 or None in images_of(messages)


def count_marks(messages: list[Message]) -> int:
    parts = (part for message in messages if not is_from_assistant(message) for part in parts_of(message))
    return sum(part["text"].count(IMAGE_MARK) for part in parts if part["type"] == "text")


def place_images(messages: list[Message], column: str, value: Any) -> list[Message]:
    """Raises ValueError unless the marks are as many as the images, or there are none."""
    if isinstance(value, str) and _SAVED_LIST.match(value):
        value = parse_literal(value)
    items = value if isinstance(value, list) else [as_object(value)]
    images = [image_part(item) for item in items]
    empty_parts = images_of(messages).count(None)
    marks = empty_parts or count_marks(messages)
    if not marks:
        return _before_the_question(messages, column, images)
    if marks != len(images):
        kind = "image parts to fill" if empty_parts else f"{IMAGE_MARK} marks"
        raise ValueError(
            f"the number of {kind} is {marks}, but that of images in {column!r} is {len(images)}"
        )
    if empty_parts:
        sources = map(image_source, items)
        return with_images(messages, lambda source: next(sources) if source is None else source)
    remaining = iter(images)
    return [
        m if is_from_assistant(m) else m | {"content": as_content(_fill_marks(parts_of(m), remaining))}
        for m in messages
    ]


def _before_the_question(messages: list[Message], column: str, images: list[ImagePart]) -> list[Message]:
    if images_of(messages):
        raise ValueError(f"the messages have images of their own, and no mark for those in {column!r}")
    for index, message in enumerate(messages):
        if message["role"].strip().lower() in ("user", "human"):
            question = message | {"content": as_content([*images, *parts_of(message)])}
            return [*messages[:index], question, *messages[index + 1 :]]
    raise ValueError(f"the prompt has no user message for the images in {column!r}")


def _fill_marks(parts: list[Part], images: Iterator[ImagePart]) -> Iterator[Part]:
    for part in parts:
        if part["type"] != "text":
            yield part
            continue
        for number, text in enumerate(part["text"].split(IMAGE_MARK)):
            if number:
                yield next(images)
            yield {"type": "text", "text": text}
