"""A source's name, turned into its numbered rows."""

import functools
import gzip
import re
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

from megarl.config.schema import DataConfig
from megarl.data.columns import count_known_columns
from megarl.data.formats.csv_rows import read_csv
from megarl.data.formats.json_rows import read_json, read_jsonl
from megarl.data.formats.rows import Rows, check_size
from megarl.data.generated import SPLITS, TASKS
from megarl.errors import InputError, suggest

_JSON_READERS = {".jsonl": read_jsonl, ".ndjson": read_jsonl, ".json": read_json}
_TEXT_SUFFIXES = (*_JSON_READERS, ".csv", ".tsv")
_GENERATED = [f"{task}:{split}" for task in TASKS for split in SPLITS]
_HUB = re.compile(r"hf:(?P<name>[^:]+)(:(?P<config>[^:\[]+))?:(?P<split>[^:\[]+(\[.*)?)")


class MissingFile(InputError):
    """A source that may yet be written."""


@dataclass(frozen=True)
class Source:
    name: str  # the default `data_source`
    unit: str  # what the rows' numbers count
    rows: Rows
    generated: bool = False


def needs_download(spec: str) -> bool:
    match = _HUB.fullmatch(spec)
    return match is not None and not Path(match["name"]).is_dir()


def open_rows(spec: str, config: DataConfig, key: str) -> Source:
    """Checks the name at once; nothing is read until the rows are. `key` is the setting that held it."""
    max_row_bytes = config.max_row_bytes
    if spec in _GENERATED:
        task, _, split = spec.partition(":")
        return Source(task, "row", enumerate(TASKS[task].rows(split), 1), generated=True)
    if spec.startswith("hf:"):
        if not (match := _HUB.fullmatch(spec)):
            raise InputError(f"{key}: {spec}: write a Hugging Face data set as hf:NAME[:CONFIG]:SPLIT")
        name = match["name"]
        rows = _read_hub(name, match["config"], match["split"], f"{key}: {spec}")
        return Source(Path(name).name if Path(name).is_dir() else name, "row", _sized(rows, max_row_bytes))

    path = Path(spec).expanduser()
    try:
        if path.is_dir():
            raise InputError(f"{key}: {spec} is a folder; list its files, or use hf:{spec}:SPLIT")
        if not path.exists():
            nearby = [str(other) for other in path.parent.glob("*") if other.stem[:1] == path.stem[:1]]
            raise MissingFile(f"{key}: {spec}: no such file{suggest(spec, _GENERATED + nearby)}")
    except OSError as error:
        raise InputError(f"{key}: {spec}: {error.strerror}") from None
    zipped = path.suffix.lower() == ".gz"
    inner = Path(path.stem) if zipped else path
    suffix = inner.suffix.lower()
    if suffix in _TEXT_SUFFIXES:
        known = functools.partial(count_known_columns, config)
        read = _JSON_READERS.get(suffix) or functools.partial(
            read_csv, name=spec, count_known=known, strict=config.strict
        )
        return Source(inner.stem, "line", _read_text(path, read, zipped, max_row_bytes))
    if suffix == ".parquet" and not zipped:
        return Source(inner.stem, "row", _sized(_read_parquet(path), max_row_bytes))
    raise InputError(
        f"{key}: {spec}: unknown format; the name must end in .parquet,"
        f" or in one of {', '.join(_TEXT_SUFFIXES)}, with or without .gz"
    )


def _read_text(path: Path, read: Callable[[TextIO, int], Rows], zipped: bool, limit: int) -> Rows:
    opener: Any = gzip.open if zipped else open
    try:
        # Bad bytes are escaped here and refused by `check_size`, which knows their line.
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as stream:
            yield from read(stream, limit)
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"{path}: cannot be read: {error}") from None


def _read_parquet(path: Path) -> Iterable[Any]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with pq.ParquetFile(path) as file:
            for batch in file.iter_batches(batch_size=1024, use_threads=False):
                for i, column in enumerate(batch.schema):
                    if column.type == pa.float32():  # by way of text, or 0.1 becomes 0.10000000149
                        batch = batch.set_column(i, column.name, batch[i].cast("string").cast("float64"))
                yield from batch.to_pylist(maps_as_pydicts="strict")
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise InputError(f"{path}: cannot be read as Parquet: {error}") from None


def _read_hub(name: str, config: str | None, split: str, label: str) -> Iterable[Any]:
    import datasets

    try:
        yield from datasets.load_dataset(name, config, split=split)
    except Exception as error:  # the library's failures share no base class
        raise InputError(f"{label}: cannot be loaded: {error.__cause__ or error}") from None


def _sized(rows: Iterable[Any], limit: int) -> Rows:
    for number, row in enumerate(rows, 1):
        check_size(repr(row), number, limit)
        yield number, row
