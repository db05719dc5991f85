"""Finds images, audio and video in messages. A text model would get them as base64, or not at all."""

import base64
import re
from typing import Any

TEXT_ONLY_HINT = "megarl trains on text only, so leave it out or describe it in words"

_KINDS = ("image", "audio", "video")
# The `type` of a part in the formats of OpenAI, Anthropic, MCP and transformers.
_PART_TYPES = [form.format(kind) for kind in _KINDS for form in ("{}", "{}_url", "input_{}")]
_PART_KEYS = {*_PART_TYPES, "type", "url", "path", "data", "source", "base64", "file_id", "detail"}
_PART_KEYS |= {"mimeType", "mime_type", "annotations", "cache_control", "min_pixels", "max_pixels"}
_MESSAGE_KEYS = [*_KINDS, *(f"{kind}s" for kind in _KINDS)]
# How a data URL begins, and a PNG, JPEG, GIF or RIFF (WebP, WAV) file in base64.
_STARTS = (*(f"data:{kind}/" for kind in _KINDS), "iVBORw0KGgo", "/9j/4", "/9j/2", "R0lGOD", "UklGR")
# At the start of a text, or of a value in the JSON or the Python literal that the text spells out.
_ENCODED = re.compile(rf"""(^\s*|["']:\s*\[?b?\\*["'])({"|".join(_STARTS)})[\w+/;,.=-]{{20}}""")


def spells_out_media(text: str) -> bool:
    """A data URL within a longer text, such as a web page's icon, does not count."""
    return any(start in text for start in _STARTS) and bool(_ENCODED.search(text))  # `in` is far quicker


def has_media(message: dict[str, Any]) -> bool:
    """Whether it has a part or a key for media, or its content holds some."""
    attached = (message.get(key) for key in _MESSAGE_KEYS)
    is_attached = any(
        len(value) if isinstance(value, list | str) else value is not None for value in attached
    )
    return is_attached or _holds_media(message.get("content"))


def _holds_media(value: Any) -> bool:
    if isinstance(value, str):
        return spells_out_media(value)
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value[:12]).decode().startswith(_STARTS)
    if isinstance(value, list | tuple):
        return any(map(_holds_media, value))
    if isinstance(value, dict):
        return _is_media_part(value) or any(map(_holds_media, value.values()))
    return hasattr(value, "getpixel")  # one of Pillow's images


def _is_media_part(value: dict[Any, Any]) -> bool:
    """A search result or a file's entry may have such a type too, but has other keys, such as a title."""
    keys = {key for key, item in value.items() if item is not None}
    return isinstance(value.get("type"), str) and value["type"] in _PART_TYPES and keys <= _PART_KEYS
