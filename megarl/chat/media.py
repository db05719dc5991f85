"""Finds the image in a part of a message, and media anywhere else.

The model would get those others as base64, or not at all, so they are refused.
"""

import base64
import re
from typing import Any

STRAY_MEDIA = (
    "holds audio, video, or an image that is not a part of its content; megarl trains on text and on parts "
    'such as {"type": "image_url", "image_url": {"url": ...}}'
)

SIZE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")  # of Qwen's image parts

_KINDS = ("image", "audio", "video")
# The keys under which a message may carry media beside its content.
_MESSAGE_KEYS = [*_KINDS, *(f"{kind}s" for kind in _KINDS)]
# The `type` of a content part, and the keys that it may have, for OpenAI, Anthropic, MCP and transformers.
_PART_TYPES = [form.format(kind) for kind in _KINDS for form in ("{}", "{}_url", "input_{}")]
_PART_KEYS = {*_PART_TYPES, "type", "url", "path", "data", "source", "base64", "file_id", "detail"}
_PART_KEYS |= {"mimeType", "mime_type", "annotations", "cache_control", "bytes", "source_type", *SIZE_KEYS}
# The keys under which a part or a column holds an image, in order of preference.
_BASE64_KEYS = ("bytes", "base64", "data")
_SOURCE_KEYS = (*_BASE64_KEYS, "source", "image_url", "image", "url", "path")
_IMAGE_TYPES = ("image", "image_url", "input_image")
# How a data URL begins, and how a PNG, JPEG, GIF or RIFF (WebP, WAV) file begins in base64.
_ENCODED_PREFIXES = (
    *(f"data:{kind}/" for kind in _KINDS),
    "iVBORw0KGgo",
    "/9j/4",
    "/9j/2",
    "R0lGOD",
    "UklGR",
)
# Such a prefix at the start of the text, or at the start of a value in JSON or in a Python literal.
_ENCODED_MEDIA = re.compile(
    rf"""(^\s*|["']:\s*\[?b?\\*["'])({"|".join(_ENCODED_PREFIXES)})[\w+/;,.=-]{{20}}"""
)


def is_image_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _IMAGE_TYPES


def image_source(value: Any) -> Any:
    """Unwraps an image for `ImageStore.add`, whichever API or data set wrapped it. None if there is none."""
    if isinstance(value, dict):
        key = next((key for key in _SOURCE_KEYS if value.get(key) is not None), None)
        value = value.get(key)
        if not (key in _BASE64_KEYS and isinstance(value, str)):
            return image_source(value)
    elif not (isinstance(value, str) and value.startswith(_ENCODED_PREFIXES)):
        return value
    return value if value.startswith("data:") else f"data:;base64,{value}"


def has_stray_media(message: dict[str, Any]) -> bool:
    """Returns whether a message has media other than the image parts of its content."""
    for key in _MESSAGE_KEYS:
        attached = message.get(key)
        is_empty = attached is None or (isinstance(attached, list | str) and len(attached) == 0)
        if not is_empty:
            return True
    content = message.get("content")
    if is_list_of_parts(content):
        content = [part for part in message["content"] if not is_image_part(part)]
    return _contains_media(content)


def is_list_of_parts(content: Any) -> bool:
    """Tells content parts from a tool's result that happens to be a list."""
    if not (isinstance(content, list) and content and all(isinstance(part, dict) for part in content)):
        return False
    others = [part for part in content if not _is_media_part(part)]
    text_types = ("text",) if len(others) == len(content) else ("text", "input_text")
    return all(part.get("type") in text_types for part in others)


def has_encoded_media(text: str) -> bool:
    """Returns whether the text is a data URL or a media file in base64, or is JSON with such a value.

    A data URL within other text, such as a web page's icon, does not count.
    """
    may_match = any(prefix in text for prefix in _ENCODED_PREFIXES)  # far quicker than the regex
    return may_match and bool(_ENCODED_MEDIA.search(text))


def _contains_media(value: Any) -> bool:
    if isinstance(value, str):
        return has_encoded_media(value)
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value[:12]).decode().startswith(_ENCODED_PREFIXES)
    if isinstance(value, list | tuple):
        return any(map(_contains_media, value))
    if isinstance(value, dict):
        return _is_media_part(value) or any(map(_contains_media, value.values()))
    return hasattr(value, "getpixel")  # one of Pillow's images


def _is_media_part(value: dict[Any, Any]) -> bool:
    # A search result may have the type "video" too, but it has other keys, such as a title.
    keys = {key for key, item in value.items() if item is not None and key != "text"}
    return isinstance(value.get("type"), str) and value["type"] in _PART_TYPES and keys <= _PART_KEYS
