"""Rollout files: written as Parquet, read from Parquet or JSONL."""

import json
import math
import reprlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from megarl.batch.batch import FIELDS, Batch, PerName, PerRow, PerToken, Text
from megarl.batch.episodes import InconsistentEpisode, check_episodes
from megarl.batch.mask_reasons import named_reasons
from megarl.batch.ragged import Ragged
from megarl.batch.repetition import ends_in_a_loop
from megarl.errors import InputError, suggest
from megarl.utils.files import by_step

FORMAT_VERSION = 1
_REQUIRED = ("group", "prompt_ids", "response_ids", "reward")
# These depend on the settings, so a reader computes them afresh.
_RESULTS = (
    *("reasons", "masked_by_rule", "sample_mask", "votes"),
    *("advantage", "token_advantages", "returns", "loss_weight"),
)
_INPUTS = {name: field for name, field in FIELDS.items() if name not in _RESULTS}
_COLUMNS = {*_INPUTS, *_RESULTS, "step", "format_version"}
_DTYPES = {name: torch.empty(0, dtype=field.dtype).numpy().dtype for name, field in _INPUTS.items()}
_NOT_NEGATIVE = ("prompt_ids", "response_ids", "loss_multiplier", "step", "turns", "cut_turns")
# The Parquet metadata has this key if `ground_truth` holds JSON, as it does where some answer is not text.
_TYPED_ANSWERS = b"ground_truth_is_json"
# Keeps each Parquet column chunk far below the format's limit of 2**31 values.
_ROW_GROUP_VALUES = 2**24

type _Row = dict[str, Any]


@dataclass(frozen=True)
class RolloutStep:
    step: int
    batch: Batch
    rows: list[int]  # each row's place in the file, or in a run's files end to end


def write_rollouts(path: str | Path, batch: Batch, step: int) -> None:
    """Writes one step's rollouts, fetching a row group at a time. The file appears whole or not at all."""
    path = Path(path)
    lists = [value for value in batch.fields.values() if isinstance(value, Ragged)]
    longest = max((length for ragged in lists for length in ragged.lengths.tolist()), default=0)
    row_groups = torch.arange(len(batch)).split(max(1, _ROW_GROUP_VALUES // max(1, longest)))

    def in_any_row(name: str, holds: Callable[[str], bool] = bool) -> bool:
        return any(holds(text) for rows in row_groups for text in getattr(batch.select(rows), name))

    optional = {name: in_any_row(name) for name in ("task", "info", "ground_truth", "extra_info")} | {
        "episode": bool((batch.episode >= 0).any()),
        "turns": bool(batch.turns.any()),
        "cut_turns": bool(batch.turns.any() or batch.cut_turns.any()),
        "routed_experts": "routed_experts" in batch and bool(batch.routed_experts.lengths.any()),
        "components": bool(batch.components),  # Parquet has no empty struct
    }
    unused = {name for name, is_used in optional.items() if not is_used}
    typed_answers = in_any_row("ground_truth", lambda text: text[:1] not in ("", '"'))
    schema = _to_table(batch.select([]), step, unused, typed_answers).schema

    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        with pq.ParquetWriter(partial, schema, compression="zstd", use_dictionary=False) as writer:
            for rows in row_groups:
                writer.write_table(_to_table(batch.select(rows), step, unused, typed_answers))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def read_rollouts(path: str | Path) -> Iterator[RolloutStep]:
    """The steps of a rollout file or a run folder, in order. One file is in memory at a time."""
    path, count = Path(path), 0
    for file in rollout_files(path):
        steps: dict[int, dict[int, _Row]] = defaultdict(dict)
        first = count
        for row in _read_file(file):
            steps[row.get("step", 0)][count] = row
            count += 1
        for step in sorted(steps):
            places = list(steps[step])
            batch = _to_batch(list(steps.pop(step).values()))
            try:
                check_episodes(batch)
            except InconsistentEpisode as error:
                raise InputError(f"{file}: row {places[error.row] - first + 1}: {error}") from None
            yield RolloutStep(step, batch, places)
    if not count:
        raise InputError(f"{path}: holds no rollouts")


def _to_table(batch: Batch, step: int, unused: set[str], typed_answers: bool) -> pa.Table:
    columns = {"step": pa.array([step] * len(batch), pa.int64())}
    for name in (*_INPUTS, "sample_mask", "advantage"):
        if name in batch and name not in unused:
            columns[name] = _to_arrow(getattr(batch, name))
    if "episode" in columns:
        columns["episode"] = pa.array(batch.episode.numpy(), mask=batch.episode.numpy() < 0)
    if "reasons" in batch:
        columns["reasons"] = pa.array(named_reasons(batch), pa.list_(pa.string()))
    if "ground_truth" in columns and not typed_answers:
        answers = [json.loads(text).encode(errors="replace") if text else None for text in batch.ground_truth]
        columns["ground_truth"] = pa.array(answers, pa.large_string())
    metadata = {b"format_version": str(FORMAT_VERSION)} | ({_TYPED_ANSWERS: "true"} if typed_answers else {})
    return pa.table(columns, metadata=metadata)


def _to_arrow(value: Any) -> pa.Array:
    if isinstance(value, Ragged):
        return pa.LargeListArray.from_arrays(value.offsets.numpy(), value.values.numpy())
    if isinstance(value, dict):
        return pa.StructArray.from_arrays([_to_arrow(column) for column in value.values()], list(value))
    if isinstance(value, list):
        return pa.array([text.encode(errors="replace") for text in value], pa.large_string())
    return pa.array(value.numpy(), from_pandas=True)  # NaN becomes null


def rollout_files(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    folder = path / "rollouts" if (path / "rollouts").is_dir() else path
    return list(by_step(folder, ".parquet").values())


def _read_file(path: Path) -> Iterator[_Row]:
    read_rows = _parquet_rows if path.suffix.lower() == ".parquet" else _jsonl_rows
    try:
        for where, row in read_rows(path):
            try:
                yield _clean_row(row)
            except InputError as error:
                raise InputError(f"{where}: {error}") from None
    except (OSError, pa.ArrowException) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from None


def _jsonl_rows(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                if text := line.decode("utf-8-sig").strip():
                    yield f"{path}:{number}", json.loads(text)
            except (ValueError, RecursionError) as error:
                problem = getattr(error, "msg", error)
                raise InputError(f"{path}:{number}: not a line of UTF-8 JSON: {problem}") from None


def _parquet_rows(path: Path) -> Iterator[tuple[str, Any]]:
    with path.open("rb") as source, pq.ParquetFile(source) as file:
        metadata = file.schema_arrow.metadata or {}
        check_version(metadata.get(b"format_version", b"1").decode(errors="replace"), f"{path}: ")
        names = [name for name in file.schema_arrow.names if name not in _RESULTS]
        # pandas stores its index as a column once rows have been filtered.
        names = [name for name in names if not name.startswith("__index_level_")]
        number = 0
        for chunk in file.iter_batches(batch_size=128, columns=names):
            for values in zip(*map(_from_arrow, chunk.columns), strict=True):
                number += 1
                where, row = f"{path}: row {number}", dict(zip(chunk.schema.names, values, strict=True))
                if _TYPED_ANSWERS in metadata:
                    row["ground_truth"] = _from_json(row.get("ground_truth"), f"{where}: ground_truth")
                yield where, row


def _from_json(text: str | None, name: str) -> Any:
    try:
        return json.loads(text) if text else None
    except (TypeError, ValueError, RecursionError):
        raise InputError(f"{name} must be JSON, not {reprlib.repr(text)}") from None


def to_json(value: Any) -> str:
    """A prompt's `ground_truth` or `extra_info`, as a batch holds it. What JSON lacks becomes text."""
    return json.dumps(value, ensure_ascii=False, default=_plain, skipkeys=True)


def _plain(value: Any) -> Any:
    if isinstance(value, Decimal) and value.is_finite():  # from Parquet; a regrading must find a number
        number = int(value) if value == int(value) else float(value)
        return number if Decimal(repr(number)) == value else str(value)
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _from_arrow(column: pa.Array) -> list[Any]:
    """A value a row. Lists become numpy views, so that no token is a Python object."""
    if not isinstance(column, pa.ListArray | pa.LargeListArray) or isinstance(column, pa.MapArray):
        return column.to_pylist(maps_as_pydicts="lossy")
    values, offsets = column.values.to_numpy(zero_copy_only=False), column.offsets.to_pylist()
    present = column.is_valid().to_pylist()
    return [values[offsets[i] : offsets[i + 1]] if present[i] else None for i in range(len(column))]


def check_version(version: Any, where: str = "") -> None:
    if version is not None and str(version) != str(FORMAT_VERSION):
        raise InputError(f"{where}format_version {version} needs a newer megarl")


def _clean_row(raw: Any) -> _Row:
    """The row's inputs in their declared forms, without the null ones."""
    if not isinstance(raw, dict):
        raise InputError("a row is a JSON object")
    check_version(raw.get("format_version"))
    if unknown := sorted(raw.keys() - _COLUMNS):
        raise InputError(f"unknown column {', '.join(unknown)}{suggest(unknown[0], _COLUMNS)}")
    cleaned = {name: _clean(name, raw[name]) for name in raw if name in _INPUTS or name == "step"}
    row = {name: value for name, value in cleaned.items() if value is not None}
    for name in _REQUIRED:
        if name not in (raw if name == "reward" else row):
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
    if "looping" not in row and row.get("truncated"):
        row["looping"] = ends_in_a_loop(row["response_ids"].tolist())
    return row


def _clean(name: str, value: Any) -> Any:
    field = FIELDS.get(name)
    if isinstance(field, PerRow):
        return None if value is None else _numbers(name, value, _DTYPES[name], ndim=1)
    if name == "ground_truth":  # a list of one is an answer too
        return None if value is None else to_json(value)
    if (value := _unwrap(value)) is None:
        return None
    if name == "extra_info":
        return _extra_info(value)
    if isinstance(field, PerName):
        return _components(value)
    if name == "info" and isinstance(value, dict):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(field, Text) or (name in ("group", "episode") and isinstance(value, str)):
        return str(value)
    return _numbers(name, value, _DTYPES.get(name, np.dtype("int64")), ndim=0).item()


def _unwrap(value: Any) -> Any:
    return value[0] if isinstance(value, list | np.ndarray) and len(value) == 1 else value


def _extra_info(value: Any) -> str:
    entries = _from_json(value, "extra_info") if isinstance(value, str) else value
    if not isinstance(entries, dict | None):
        raise InputError(f"extra_info must be a JSON object, not {reprlib.repr(value)}")
    return value if isinstance(value, str) else to_json(value)


def _components(value: Any) -> dict[str, float]:
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise InputError("components must map names to numbers")
    if reserved := sorted(value.keys() & {"score", "mean"}):
        raise InputError(f"components: {reserved[0]} is a reserved name")
    dtype = _DTYPES["components"]
    return {key: _numbers(f"components.{key}", _unwrap(value[key]), dtype, ndim=0).item() for key in value}


def _numbers(name: str, value: Any, dtype: np.dtype, ndim: int) -> np.ndarray:
    """The value as `dtype`, if that changes nothing but a float's precision."""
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
    raise InputError(f"{name} must be {f'a list of {many}' if ndim else one}, not {shown}")


def _to_batch(rows: list[_Row]) -> Batch:
    fields: dict[str, Any] = {}
    for name, field in _INPUTS.items():
        if name not in _REQUIRED and not any(name in row for row in rows):
            continue
        default = math.nan if field.default is None else field.default
        if isinstance(field, PerRow):
            sizes = [len(row["response_ids"]) if isinstance(field, PerToken) else 0 for row in rows]
            lists = [
                row[name] if name in row else np.full(size, default if size else 0, _DTYPES[name])
                for row, size in zip(rows, sizes, strict=True)
            ]
            fields[name] = Ragged(torch.from_numpy(np.concatenate(lists)), torch.tensor([*map(len, lists)]))
        elif isinstance(field, PerName):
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
    numbers: dict[int | str, int] = {}
    return [-1 if name is None else numbers.setdefault(name, len(numbers)) for name in names]
