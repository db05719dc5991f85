"""Rollout files are written as Parquet, and read from Parquet or JSONL. docs/formats.md lists the columns."""

import json
import os
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from megarl.batch.batch import Batch
from megarl.batch.episodes import InconsistentEpisode, check_episodes
from megarl.batch.mask_reasons import named_reasons
from megarl.batch.ragged import Ragged
from megarl.batch.rollout_rows import (
    DERIVED_FIELDS,
    FORMAT_VERSION,
    INPUT_FIELDS,
    RolloutRow,
    check_version,
    clean_row,
    from_json,
    rows_to_batch,
)
from megarl.errors import InputError
from megarl.utils.files import by_step

# The Parquet metadata has this key if `ground_truth` holds JSON, as it does where some answer is not text.
_TYPED_ANSWERS = b"ground_truth_is_json"
# Keeps each Parquet column chunk far below the format's limit of 2**31 values.
_ROW_GROUP_VALUES = 2**24
# These are left out of a file in which no row has a value.
_OPTIONAL_TEXTS = ("task", "info", "ground_truth", "extra_info", "messages", "graded_turn")
_IMAGE_COLUMNS = {"images": pa.list_(pa.string()), "image_spans": pa.list_(pa.list_(pa.int64()))}
_OPTIONAL_NUMBERS = ("episode", "tool_calls", "broken_calls")  # -1 is written as null


@dataclass(frozen=True)
class RolloutStep:
    """The stored rollouts of one step."""

    step: int
    batch: Batch
    rows: list[int]  # each row's index in the file; for a run folder, the count goes on across its files


def write_rollouts(path: str | Path, batch: Batch, step: int) -> None:
    """Writes one step's rollouts atomically. Remote fields are fetched one Parquet row group at a time."""
    path = Path(path)
    folder = path.parent.resolve()
    batch = batch.replace(images=[[_relative(image, folder) for image in row] for row in batch.images])
    lists = [value for value in batch.fields.values() if isinstance(value, Ragged)]
    longest = max((length for ragged in lists for length in ragged.lengths.tolist()), default=0)
    row_groups = torch.arange(len(batch)).split(max(1, _ROW_GROUP_VALUES // max(1, longest)))

    def in_any_row(name: str, holds: Callable[[str], bool] = bool) -> bool:
        return any(holds(text) for rows in row_groups for text in getattr(batch.select(rows), name))

    optional = {name: in_any_row(name) for name in _OPTIONAL_TEXTS}
    optional |= {name: bool((batch.fields[name] >= 0).any()) for name in _OPTIONAL_NUMBERS}
    optional |= {name: any(batch.fields[name]) for name in _IMAGE_COLUMNS}
    optional |= {
        "turns": bool(batch.turns.any()),
        "cut_turns": bool(batch.turns.any() or batch.cut_turns.any()),
        "routed_experts": "routed_experts" in batch and bool(batch.routed_experts.lengths.any()),
        "components": bool(batch.components),  # Parquet has no empty struct
    }
    unused = {name for name, is_used in optional.items() if not is_used}
    # Answers are held as JSON, in which text begins with a quote.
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


def move_rollouts(source: Path, target: Path) -> None:
    """Moves a Parquet rollout file to another folder, from which it still finds its images."""
    with suppress(pa.ArrowInvalid), pq.ParquetFile(source) as file:  # a damaged file is moved as it is
        if "images" in file.schema_arrow.names:
            _copy_with_new_image_paths(file, source.parent.resolve(), target)
            source.unlink()
            return
    source.rename(target)


def _copy_with_new_image_paths(file: pq.ParquetFile, old_folder: Path, target: Path) -> None:
    schema, new_folder = file.schema_arrow, target.parent.resolve()
    with pq.ParquetWriter(target, schema, compression="zstd", use_dictionary=False) as writer:
        for table in map(file.read_row_group, range(file.num_row_groups)):
            rows = table["images"].to_pylist()
            paths = [[_relative(str(old_folder / image), new_folder) for image in row] for row in rows]
            column = pa.array(paths, _IMAGE_COLUMNS["images"])
            writer.write_table(table.set_column(schema.get_field_index("images"), "images", column))


def read_rollouts(path: str | Path) -> Iterator[RolloutStep]:
    """Yields the steps of a rollout file or a run folder, in order. One file is in memory at a time."""
    path = Path(path)
    count = 0
    for file in rollout_files(path):
        steps: dict[int, dict[int, RolloutRow]] = defaultdict(dict)
        first = count
        has_out_of_turns = False
        for row in _read_file(file):
            steps[row.get("step", 0)][count] = row
            count += 1
            has_out_of_turns |= "out_of_turns" in row
        for step in sorted(steps):
            indices = list(steps[step])
            batch = rows_to_batch(list(steps.pop(step).values()))
            if has_out_of_turns and "out_of_turns" not in batch:  # a file may mark only the rows that are
                batch = batch.replace(out_of_turns=[False] * len(batch))
            try:
                check_episodes(batch)
            except InconsistentEpisode as error:
                raise InputError(f"{file}: row {indices[error.row] - first + 1}: {error}") from None
            yield RolloutStep(step, batch, indices)
    if not count:
        raise InputError(f"{path}: holds no rollouts")


def _relative(image: str, folder: Path) -> str:
    """Links are resolved, since the system would follow them before it reads a `..` in the path."""
    return os.path.relpath(Path(image).parent.resolve() / Path(image).name, folder)


def _with_absolute_images(row: RolloutRow, folder: Path) -> RolloutRow:
    if "images" not in row:
        return row
    return row | {"images": tuple(os.path.normpath(folder / image) for image in row["images"])}


def _to_table(batch: Batch, step: int, unused: set[str], typed_answers: bool) -> pa.Table:
    columns = {"step": pa.array([step] * len(batch), pa.int64())}
    for name in (*INPUT_FIELDS, "sample_mask", "advantage"):
        if name in batch and name not in unused:
            value = getattr(batch, name)
            columns[name] = (
                pa.array(value, _IMAGE_COLUMNS[name]) if name in _IMAGE_COLUMNS else _to_arrow(value)
            )
    for name in columns.keys() & _OPTIONAL_NUMBERS:
        columns[name] = pa.array(batch.fields[name].numpy(), mask=batch.fields[name].numpy() < 0)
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
    """Returns the file itself, or the step files of a run folder or of a folder of rollouts."""
    if not path.is_dir():
        return [path]
    folder = path / "rollouts" if (path / "rollouts").is_dir() else path
    return list(by_step(folder, ".parquet").values())


def _read_file(path: Path) -> Iterator[RolloutRow]:
    read_rows = _parquet_rows if path.suffix.lower() == ".parquet" else _jsonl_rows
    folder = path.resolve().parent
    try:
        for where, row in read_rows(path):
            try:
                yield _with_absolute_images(clean_row(row), folder)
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
        names = [name for name in file.schema_arrow.names if name not in DERIVED_FIELDS]
        # pandas stores its index as a column once rows have been filtered.
        names = [name for name in names if not name.startswith("__index_level_")]
        number = 0
        for chunk in file.iter_batches(batch_size=128, columns=names):
            for values in zip(*map(_from_arrow, chunk.columns), strict=True):
                number += 1
                where = f"{path}: row {number}"
                row = dict(zip(chunk.schema.names, values, strict=True))
                if _TYPED_ANSWERS in metadata:
                    row["ground_truth"] = from_json(row.get("ground_truth"), f"{where}: ground_truth")
                yield where, row


def _from_arrow(column: pa.Array) -> list[Any]:
    """Returns one value for each row. Lists become NumPy views, so that no token is a Python object."""
    if not isinstance(column, pa.ListArray | pa.LargeListArray) or isinstance(column, pa.MapArray):
        return column.to_pylist(maps_as_pydicts="lossy")
    values, offsets = column.values.to_numpy(zero_copy_only=False), column.offsets.to_pylist()
    present = column.is_valid().to_pylist()
    return [values[offsets[i] : offsets[i + 1]] if present[i] else None for i in range(len(column))]
