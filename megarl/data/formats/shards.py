"""Lists the files of a source that is a folder or a glob."""

import glob
import re
from pathlib import Path

from megarl.errors import InputError

SUFFIXES = (".parquet", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
# What differs between the names of shards: a number, and the UUID or hash that Spark and Hugging Face add.
_SHARD_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}|[0-9a-f]{8,}|\d+")
_NUMBERING = re.compile(r"(^|[-_])\d+([-_].*)?$")


def find_shards(path: Path, label: str) -> list[Path]:
    """Returns the files in their numbers' order, or none if `path` is one file or matches nothing."""
    if path.is_dir():
        shards = _shards_in_folder(path, label)
    elif path.exists():
        return []
    else:
        shards = [Path(name) for name in glob.iglob(str(path), recursive=True) if Path(name).is_file()]  # noqa: PTH207
    return sorted(shards, key=_natural_order)


def shard_source_name(path: Path, shard: Path) -> str:
    """Returns the default `data_source` of a file of the folder or glob `path`.

    Globs pick several benchmarks out of one folder, so `bench/aime-01.jsonl` is of `bench/aime`.
    """
    folder = shard.absolute().parent.name
    series = _NUMBERING.sub("", Path(shard.name.removesuffix(".gz")).stem)
    return f"{folder}/{series}" if series and not path.is_dir() else folder


def _shards_in_folder(folder: Path, label: str) -> list[Path]:
    """A data set's folder often holds its test split too, so only one series of numbered files is taken."""
    # Spark and others mark their bookkeeping with a leading dot or underscore.
    entries = [entry for entry in folder.iterdir() if not entry.name.startswith((".", "_"))]
    shards = [entry for entry in entries if entry.is_dir() or _is_data_file(entry)]
    series = {_SHARD_ID.sub("0", shard.name): shard for shard in sorted(shards)}
    if len(series) == 1 and not any(shard.is_dir() for shard in shards):
        if (total := re.search(r"\d-of-(\d+)", shards[0].name)) and int(total[1]) != len(shards):
            raise InputError(
                f"{label}: the folder has {len(shards)} files of a series of {int(total[1])}; "
                "to take just these, name them with a glob"
            )
        return shards
    names = ", ".join(shard.name for shard in list(series.values())[:4])
    found = f"holds more than the shards of one data set ({names})" if shards else "holds no data files"
    raise InputError(
        f"{label}: the folder {found}; choose files with a glob such as '{folder}/train*.parquet', "
        f"or use hf:{folder}:SPLIT"
    )


def _is_data_file(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(SUFFIXES)


def _natural_order(path: Path) -> list[str | int]:
    """Puts part-2 before part-10."""
    return [int(piece) if i % 2 else piece for i, piece in enumerate(re.split(r"(\d+)", str(path)))]
