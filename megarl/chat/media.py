"""Finds images, audio and video in messages. A text model would get them as base64, or not at all."""

import base64
import re
from typing import Any

TEXT_ONLY_HINT = "megarl trains on text only, so leave it out or describe it in words"

_KINDS = ("image", "audio", "video")
# The keys under which a message may carry media beside its content.
_MESSAGE_KEYS = [*_KINDS, *(f"{kind}s" for kind in _KINDS)]
# The `type` of a content part, and the keys that it may have, for OpenAI, Anthropic, MCP and transformers.
_PART_TYPES = [form.format(kind) for kind in _KINDS for form in ("{}", "{}_url", "input_{}")]
_PART_KEYS = {*_PART_TYPES, "type", "url", "path", "data", "source", "base64", "file_id", "detail"}
_PART_KEYS |= {"mimeType", "mime_type", "annotations", "cache_control", "min_pixels", "max_pixels"}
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


def has_media(message: dict[str, Any]) -> bool:
    """Returns whether a message that is not yet normalised has media, in its content or beside it."""
    for key in _MESSAGE_KEYS:
        attached = message.get(key)
        is_empty = attached is None or (isinstance(attached, list | str) and len(attached) == 0)
        if not is_empty:
            return True
    return _contains_media(message.get("content"))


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
    keys = {key for key, item in value.items() if item is not None}
    return isinstance(value.get("type"), str) and value["type"] in _PART_TYPES and keys <= _PART_KEYS
