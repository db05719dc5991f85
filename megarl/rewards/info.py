"""Bounds a score's `info`: the extras that are not numbers, which the rollout file stores as JSON."""

import itertools
import json
import reprlib
from collections.abc import Mapping
from typing import Any

MAX_INFO_BYTES = 4096
_MAX_ENTRIES = 32
_MAX_NAME_BYTES = 64
_CUT = " [...] "


def fit_info(entries: Mapping[Any, Any]) -> dict[str, Any]:
    """Converts the entries to JSON values, and cuts the middle out of the longest until all fit."""
    kept = {
        _shortened(str(name), _MAX_NAME_BYTES): _as_json(value)
        for name, value in itertools.islice(entries.items(), _MAX_ENTRIES)
    }
    if len(entries) > _MAX_ENTRIES:
        kept["..."] = f"{len(entries) - _MAX_ENTRIES} more"
    room = MAX_INFO_BYTES - _json_bytes(dict.fromkeys(kept, 0))
    # Smallest first, so that the room which one leaves of its share goes to the larger ones.
    for position, name in enumerate(sorted(kept, key=lambda name: _json_bytes(kept[name]))):
        share = room // (len(kept) - position)
        if _json_bytes(value := kept[name]) > share:
            kept[name] = _shortened(value if isinstance(value, str) else _dumps(value), share)
        room -= _json_bytes(kept[name])
    return kept


def info_text(info: dict[str, Any]) -> str:
    """Returns the text for the rollout file's `info` column."""
    return _dumps(info) if info else ""


def _dumps(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_convert_for_json)
    return text.encode(errors="replace").decode()  # a lone surrogate cannot be stored


def _convert_for_json(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _as_json(value: Any) -> Any:
    try:
        return json.loads(_dumps(value))
    except (TypeError, ValueError, RecursionError):
        return reprlib.repr(value)


def _json_bytes(value: Any) -> int:
    return len(_dumps(value).encode())


def _shortened(text: str, size: int) -> str:
    short = text
    half = size // 2
    while _json_bytes(short) > size:
        half = min(half, len(text) // 2) * 9 // 10
        short = text[:half] + _CUT + text[len(text) - half :]
    return short
