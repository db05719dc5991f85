"""What a grader returns besides numbers, as JSON of a bounded size."""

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
    """The entries as JSON values. The largest lose their middles, until `info_text` is small enough."""
    kept = {
        _shortened(str(name), _MAX_NAME_BYTES): _as_json(value)
        for name, value in itertools.islice(entries.items(), _MAX_ENTRIES)
    }
    if len(entries) > _MAX_ENTRIES:
        kept["..."] = f"{len(entries) - _MAX_ENTRIES} more"
    room = MAX_INFO_BYTES - _size(dict.fromkeys(kept, 0))
    for place, name in enumerate(sorted(kept, key=lambda name: _size(kept[name]))):
        share = room // (len(kept) - place)
        if _size(value := kept[name]) > share:
            kept[name] = _shortened(value if isinstance(value, str) else _dumps(value), share)
        room -= _size(kept[name])
    return kept


def info_text(info: dict[str, Any]) -> str:
    return _dumps(info) if info else ""


def _dumps(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain)
    return text.encode(errors="replace").decode()  # a lone surrogate cannot be stored


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _as_json(value: Any) -> Any:
    try:
        return json.loads(_dumps(value))
    except (TypeError, ValueError, RecursionError):
        return reprlib.repr(value)


def _size(value: Any) -> int:
    return len(_dumps(value).encode())


def _shortened(text: str, size: int) -> str:
    short, half = text, size // 2
    while _size(short) > size:
        half = min(half, len(text) // 2) * 9 // 10
        short = text[:half] + _CUT + text[len(text) - half :]
    return short
