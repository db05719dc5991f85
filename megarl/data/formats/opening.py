"""Opens a source of prompts by its name: a file, shards, a Hugging Face data set or a generated task."""

import functools
import gzip
import re
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TextIO

from megarl.config.schema.data import DataConfig
from megarl.data.columns import header_score
from megarl.data.formats.csv_rows import read_csv
from megarl.data.formats.json_rows import read_json, read_jsonl
from megarl.data.formats.rows import Location, Rows, check_size
from megarl.data.formats.shards import find_shards, shard_source_name
from megarl.data.generated import GENERATED_TASKS, SPLITS
from megarl.errors import InputError, suggest

_JSON_READERS = {".jsonl": read_jsonl, ".ndjson": read_jsonl, ".json": read_json}
_TEXT_SUFFIXES = (*_JSON_READERS, ".csv", ".tsv")
_GENERATED_SPECS = [f"{task}:{split}" for task in GENERATED_TASKS for split in SPLITS]
_HUB = re.compile(r"hf:(?P<name>[^:]+)(:(?P<config>[^:\[]+))?:(?P<split>[^:\[]+(\[.*)?)")


class MissingFile(InputError):
    """A prompt file does not exist. `megarl plan` only mentions this, as the file may be written later."""


@dataclass(frozen=True)
class RowSource:
    name: str  # the default `data_source`
    rows: Rows
    generated: bool = False
    folder: Path = Path()  # where the relative paths of its images start


def needs_download(spec: str) -> bool:
    match = _HUB.fullmatch(spec)
    return match is not None and not Path(match["name"]).is_dir()


def open_shards(spec: str, config: DataConfig, key: str) -> dict[str, RowSource]:
    """Checks `spec`, a value of the config key `key`. Nothing is read until the rows are iterated.

    A folder or a glob gives each of its files, by path, and any other source gives itself.
    """
    path = Path(spec).expanduser()
    try:
        shards = find_shards(path, f"{key}: {spec}")
    except OSError as error:
        raise InputError(f"{key}: {spec}: {error.strerror}") from None
    if not shards:
        return {spec: _open_rows(spec, config, key)}
    return {
        str(shard): replace(_open_rows(str(shard), config, key), name=shard_source_name(path, shard))
        for shard in shards
    }


def _open_rows(spec: str, config: DataConfig, key: str) -> RowSource:
    max_row_bytes = config.max_row_bytes
    if spec in _GENERATED_SPECS:
        task, _, split = spec.partition(":")
        rows: Rows = (
            (Location("row", number), row) for number, row in enumerate(GENERATED_TASKS[task].rows(split), 1)
        )
        return RowSource(task, rows, generated=True)
    if spec.startswith("hf:"):
        match = _HUB.fullmatch(spec)
        if not match:
            raise InputError(f"{key}: {spec}: write a Hugging Face data set as hf:NAME[:CONFIG]:SPLIT")
        name = match["name"]
        rows = _numbered(_read_hub(name, match["config"], match["split"], f"{key}: {spec}"), max_row_bytes)
        return (
            RowSource(Path(name).name, rows, folder=Path(name))
            if Path(name).is_dir()
            else RowSource(name, rows)
        )

    path = Path(spec).expanduser()
    if not path.exists():
        nearby = [str(other) for other in path.parent.glob("*") if other.stem[:1] == path.stem[:1]]
        raise MissingFile(f"{key}: {spec}: no such file{suggest(spec, _GENERATED_SPECS + nearby)}")
    zipped = path.suffix.lower() == ".gz"
    inner = Path(path.stem) if zipped else path
    suffix = inner.suffix.lower()
    if suffix in _TEXT_SUFFIXES:
        score = functools.partial(header_score, config)
        read = _JSON_READERS.get(suffix) or functools.partial(
            read_csv, name=spec, header_score=score, strict=config.strict
        )
        return RowSource(inner.stem, _read_text(path, read, zipped, max_row_bytes), folder=path.parent)
    if suffix == ".parquet" and not zipped:
        return RowSource(inner.stem, _numbered(_read_parquet(path), max_row_bytes), folder=path.parent)
    raise InputError(
        f"{key}: {spec}: unknown format; the name must end in .parquet,"
        f" or in one of {', '.join(_TEXT_SUFFIXES)}, with or without .gz"
    )


def _read_text(path: Path, read: Callable[[TextIO, int], Rows], zipped: bool, max_bytes: int) -> Rows:
    opener: Any = gzip.open if zipped else open
    try:
        # Bad bytes are escaped here and refused by `check_text`, which knows their line.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as stream:
            yield from read(stream, max_bytes)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {error}") from None


def _read_parquet(path: Path) -> Iterable[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        # Read in small pieces, because a row group may hold gigabytes of images.
        with pq.ParquetFile(path, pre_buffer=False, buffer_size=2**20) as file:
            for batch in file.iter_batches(batch_size=64, use_threads=False):
                for i, column in enumerate(batch.schema):
                    if column.type == pa.float32():  # cast through text, or 0.1 would become 0.10000000149
                        batch = batch.set_column(i, column.name, batch[i].cast("string").cast("float64"))
                yield from batch.to_pylist(maps_as_pydicts="strict")
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise InputError(f"{path}: cannot be read as Parquet: {error}") from None


def _read_hub(name: str, config: str | None, split: str, label: str) -> Iterable[Any]:
    import datasets

    try:
        dataset = datasets.load_dataset(name, config, split=split)
        _leave_images_encoded(dataset.info.features)
        yield from dataset
    except Exception as error:  # the library's failures share no base class
        raise InputError(f"{label}: cannot be loaded: {error.__cause__ or error}") from None


def _leave_images_encoded(feature: Any) -> None:
    """`datasets` would decode them without a limit on pixels, and its errors would name no row."""
    import datasets

    if isinstance(feature, datasets.Image):
        feature.decode = False
    elif isinstance(feature, dict):
        for inner in feature.values():
            _leave_images_encoded(inner)
    elif isinstance(feature, datasets.List | datasets.LargeList):
        _leave_images_encoded(feature.feature)


def _numbered(rows: Iterable[Any], max_bytes: int) -> Rows:
    for number, row in enumerate(rows, 1):
        location = Location("row", number)
        check_size(_size_of(row), location, max_bytes)
        yield location, row


def _size_of(value: Any) -> int:
    """Counts bytes as they are, and all else as the text that spells it."""
    if isinstance(value, dict):
        return sum(len(str(key)) + _size_of(item) for key, item in value.items())
    if isinstance(value, list) and value and isinstance(value[0], bytes | dict):
        return sum(map(_size_of, value))
    return len(value if isinstance(value, bytes) else repr(value).encode())
