"""Checks the rows of a rollout file, and turns them into a batch. Users may write such files by hand."""

import itertools
import json
import math
import reprlib
from decimal import Decimal
from typing import Any

import numpy as np
import torch

from megarl.batch.batch import Batch
from megarl.batch.fields import FIELDS, ListPerRow, NumbersByName, PerToken, TextPerRow
from megarl.batch.mask_reasons import ends_in_a_loop
from megarl.batch.ragged import Ragged
from megarl.errors import InputError, suggest

FORMAT_VERSION = 1
_REQUIRED = ("group", "prompt_ids", "response_ids", "reward")
# These depend on the settings, so a reader ignores them and computes them again.
DERIVED_FIELDS = (
    "episode_log_ratio",
    "reasons",
    "masked_by_rule",
    "sample_mask",
    "votes",
    "advantage",
    "token_advantages",
    "returns",
    "loss_weight",
)
INPUT_FIELDS = {name: field for name, field in FIELDS.items() if name not in DERIVED_FIELDS}
_COLUMNS = {*INPUT_FIELDS, *DERIVED_FIELDS, "step", "format_version"}
_DTYPES = {name: torch.empty(0, dtype=field.dtype).numpy().dtype for name, field in INPUT_FIELDS.items()}
_COUNTS = ("turns", "cut_turns", "tool_calls", "broken_calls")
_NOT_NEGATIVE = ("prompt_ids", "response_ids", "loss_multiplier", "step", *_COUNTS)
# The columns that hold JSON, and its type. A file may give them as values or as text.
_JSON_COLUMNS = {"extra_info": dict, "graded_turn": dict, "messages": list}

type RolloutRow = dict[str, Any]


def check_version(version: Any, where: str = "") -> None:
    if version is not None and str(version) != str(FORMAT_VERSION):
        raise InputError(f"{where}format_version {version} needs a newer megarl")


def clean_row(raw: Any) -> RolloutRow:
    """Returns the row's input fields with their declared types, leaving out nulls. A bad row raises."""
    if not isinstance(raw, dict):
        raise InputError("a row must be a JSON object")
    check_version(raw.get("format_version"))
    if unknown := sorted(raw.keys() - _COLUMNS):
        raise InputError(f"unknown column {', '.join(unknown)}{suggest(unknown[0], _COLUMNS)}")
    cleaned = {name: _clean_value(name, raw[name]) for name in raw if name in INPUT_FIELDS or name == "step"}
    row = {name: value for name, value in cleaned.items() if value is not None}
    for name in _REQUIRED:
        is_given = name in raw if name == "reward" else name in row  # a null reward is a failed grading
        if not is_given:
            raise InputError(f"{name} is missing")
    for name in _NOT_NEGATIVE:
        if name in row and np.min(row[name], initial=0) < 0:
            raise InputError(f"{name} must not be negative")
    if not math.isfinite(row.get("loss_multiplier", 1)):
        raise InputError("loss_multiplier must be finite")
    if not len(row["prompt_ids"]) and row.get("loss_multiplier") != 0:
        raise InputError("prompt_ids is empty")
    tokens = len(row["response_ids"])
    for name, value in row.items():
        if isinstance(FIELDS.get(name), PerToken) and len(value) != tokens:
            raise InputError(f"{name} has {len(value)} entries for {tokens} response tokens")
    if row.get("image_spans"):
        _check_spans(row["image_spans"], len(row.get("images", ())), len(row["prompt_ids"]) + tokens)
    if "looping" not in row and row.get("truncated"):
        row["looping"] = ends_in_a_loop(row["response_ids"].tolist())
    return row


def _clean_value(name: str, value: Any) -> Any:
    field = FIELDS.get(name)
    if isinstance(field, ListPerRow):
        return None if value is None else _numbers(name, value, _DTYPES[name], ndim=1)
    if name in ("images", "image_spans") and value is not None:
        return _image_paths(value) if name == "images" else _image_spans(value)
    if name == "ground_truth":  # not unwrapped, because an answer may be a list of one item
        return None if value is None else to_json(value)
    if name != "messages":
        value = _unwrap(value)
    if value is None:
        return None
    if name in _JSON_COLUMNS:
        return _json_text(name, value)
    if isinstance(field, NumbersByName):
        return _components(value)
    if name == "info" and isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(field, TextPerRow) or (name in ("group", "episode") and isinstance(value, str)):
        return str(value)
    return _numbers(name, value, _DTYPES.get(name, np.dtype("int64")), ndim=0).item()


def _image_paths(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list | np.ndarray) or not all(isinstance(path, str) for path in value):
        raise InputError(f"images must be a list of paths, not {reprlib.repr(value)}")
    return tuple(value)


def _image_spans(value: Any) -> tuple[tuple[int, ...], ...]:
    if isinstance(value, list | np.ndarray):
        spans = [_numbers("each of image_spans", span, np.dtype("int64"), ndim=1).tolist() for span in value]
        if all(len(span) == 2 for span in spans):
            return tuple(map(tuple, spans))
    raise InputError(f"image_spans must be a list of [start, stop] pairs, not {reprlib.repr(value)}")


def _check_spans(spans: tuple[tuple[int, int], ...], images: int, tokens: int) -> None:
    if len(spans) != images:
        raise InputError(f"image_spans has {len(spans)} entries for {images} images")
    bounds = [0, *itertools.chain(*spans), tokens]
    if bounds != sorted(bounds) or any(start == stop for start, stop in spans):
        raise InputError(f"image_spans must follow one another within the row's {tokens} tokens")


def _unwrap(value: Any) -> Any:
    """Reads `[x]` as `x`, since a `[B, 1]` tensor is saved that way."""
    return value[0] if isinstance(value, list | np.ndarray) and len(value) == 1 else value


def _json_text(name: str, value: Any) -> str:
    value = value.tolist() if isinstance(value, np.ndarray) else value  # from a list column of Parquet
    entries = from_json(value, name) if isinstance(value, str) else value
    if entries is not None and not isinstance(entries, _JSON_COLUMNS[name]):
        expected = "object" if _JSON_COLUMNS[name] is dict else "list"
        raise InputError(f"{name} must be a JSON {expected}, not {reprlib.repr(value)}")
    return value if isinstance(value, str) else to_json(value)


def _components(value: Any) -> dict[str, float]:
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise InputError("components must map names to numbers")
    if reserved := sorted(value.keys() & {"score", "mean"}):
        raise InputError(f"components: {reserved[0]} is a reserved name; rename that component")
    dtype = _DTYPES["components"]
    return {key: _numbers(f"components.{key}", _unwrap(value[key]), dtype, ndim=0).item() for key in value}


def _numbers(name: str, value: Any, dtype: np.dtype, ndim: int) -> np.ndarray:
    """Casts the value to `dtype`, and raises if that would change anything but a float's precision."""
    try:
        array = np.asarray(value)
        if array.dtype == object:  # has nulls
            array = np.asarray(np.where(np.equal(array, np.array(None)), np.nan, array).tolist())
        if array.ndim == ndim and array.dtype.kind in "biuf":
            with np.errstate(invalid="ignore", over="ignore"):
                cast = array.astype(dtype, copy=False)
            if cast is array or dtype.kind == "f" or np.array_equal(cast, array):
                return cast
    except ValueError:  # unevenly nested
        pass
    one, many = {
        "b": ("true or false", "booleans, or of 0 and 1"),
        "i": ("an integer", f"{dtype.itemsize * 8}-bit integers"),
        "f": ("a number", "numbers"),
    }[dtype.kind]
    shown = reprlib.repr(value.tolist() if isinstance(value, np.ndarray) else value)
    expected = f"a list of {many}" if ndim else one
    raise InputError(f"{name} must be {expected}, not {shown}")


def rows_to_batch(rows: list[RolloutRow]) -> Batch:
    fields: dict[str, Any] = {}
    for name, field in INPUT_FIELDS.items():
        if name not in _REQUIRED and not any(name in row for row in rows):
            continue
        default = field.default
        if default is None:
            default = False if field.dtype == torch.bool else math.nan
        if isinstance(field, ListPerRow):
            sizes = [len(row["response_ids"]) if isinstance(field, PerToken) else 0 for row in rows]
            lists = [
                row[name] if name in row else np.full(size, default if size else 0, _DTYPES[name])
                for row, size in zip(rows, sizes, strict=True)
            ]
            fields[name] = Ragged(torch.from_numpy(np.concatenate(lists)), torch.tensor([*map(len, lists)]))
        elif isinstance(field, NumbersByName):
            keys = {key for row in rows for key in row.get(name, ())}
            fields[name] = {key: [row.get(name, {}).get(key, math.nan) for row in rows] for key in keys}
        else:
            fields[name] = [row.get(name, default) for row in rows]
    if any(isinstance(group, str) for group in fields["group"]):
        fields["group"] = _numbered(fields["group"])
    episodes = [row.get("episode") for row in rows]
    if any(isinstance(episode, str) or (episode or 0) < 0 for episode in episodes):
        fields["episode"] = _numbered(episodes)
    return Batch(**fields)


def _numbered(names: list[int | str | None]) -> list[int]:
    """Numbers the names of groups or episodes in order of appearance. A missing name becomes -1."""
    numbers: dict[int | str, int] = {}
    return [-1 if name is None else numbers.setdefault(name, len(numbers)) for name in names]


def from_json(text: str | None, name: str) -> Any:
    try:
        return json.loads(text) if text else None
    except (TypeError, ValueError, RecursionError):
        raise InputError(f"{name} must be JSON, not {reprlib.repr(text)}") from None


def to_json(value: Any) -> str:
    """Encodes a prompt's `ground_truth` or `extra_info` for a batch. Types that JSON lacks become text."""
    return json.dumps(value, ensure_ascii=False, default=_as_json_type, skipkeys=True)


def _as_json_type(value: Any) -> Any:
    if isinstance(value, Decimal) and value.is_finite():  # from Parquet; it must stay a number for regrading
        number = int(value) if value == int(value) else float(value)
        return number if Decimal(repr(number)) == value else str(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)
