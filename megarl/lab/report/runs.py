"""Reads what the page shows of one run folder or rollout file."""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from megarl.batch.episodes import EpisodeIndex, join_episodes
from megarl.batch.files import check_version, rollout_files
from megarl.batch.reasons import reason_names
from megarl.config import Config
from megarl.errors import InputError
from megarl.lab.comparison import row_advantages
from megarl.lab.replay import own_config, scored_steps
from megarl.metrics.batches import batch_metrics
from megarl.metrics.gap import gap_metrics
from megarl.metrics.loggers import read_metrics

_TEXT_CHARACTERS = 1500
_LATER_ROWS = 7  # of an episode, that are shown after its first
_STEP_BYTES = 10_000  # the least that is worth showing of a step; a long run shows fewer steps instead
_COLUMNS = (
    "step",
    "group",
    "episode",
    "task",
    "reward",
    "advantage",
    "truncated",
    "reasons",
    "prompt_text",
    "response_text",
    "error",
)

type Sample = dict[str, Any]  # an episode


@dataclass
class Run:
    path: Path
    config: Config | None  # None for a rollout file
    metrics: list[dict[str, float]] = field(default_factory=list)
    lengths: list[Counter[int]] = field(default_factory=list)  # of the responses, for each step that was read
    samples: list[Sample] = field(default_factory=list)


def embed(value: Any) -> bytes:
    """JSON that cannot end the element which holds it, whatever its text."""
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    return text.replace("<", "\\u003c").encode(errors="replace")


def read_run(path: Path, sample_bytes: int) -> Run:
    most = max(2, sample_bytes // _STEP_BYTES)
    if path.is_dir() and ((path / "logs").is_dir() or (path / "metrics.jsonl").exists()):
        run, files = Run(path, own_config(path), read_metrics(path)), _spaced(rollout_files(path), most)
        for file in files:
            with suppress(FileNotFoundError):  # a run in progress prunes its rollouts
                samples = _stored_samples(file)
                run.lengths.append(_count_lengths(samples))
                run.samples += _choose(samples, sample_bytes // len(files))
        return run
    run, steps = Run(path, None), []
    for metrics, samples in _replayed_steps(path):
        run.metrics.append(metrics)
        run.lengths.append(_count_lengths(samples))
        steps.append(_choose(samples, max(_STEP_BYTES, sample_bytes // len(run.metrics))))  # more may follow
    shown = _spaced(steps, most)
    run.samples = [sample for step in shown for sample in _choose(step, sample_bytes // len(shown))]
    return run


def _spaced[T](items: list[T], most: int) -> list[T]:
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(most, len(items)))]


def _count_lengths(samples: list[Sample]) -> Counter[int]:
    return Counter(sample["length"] for sample in samples if sample["length"])


def _choose(samples: list[Sample], budget: int) -> list[Sample]:
    """As many as fit, from each set of reasons in turn, so that rare ones are shown too."""
    by_reasons = defaultdict(list)
    for sample in samples:
        by_reasons[tuple(sample["reasons"])].append(sample)
    chosen: list[Sample] = []
    for sample in filter(None, chain(*zip_longest(*by_reasons.values()))):
        shown = {name: _shorten(value) for name, value in sample.items()}
        if (budget := budget - len(embed(shown))) < 0 and chosen:
            break
        chosen.append(shown)
    return sorted(chosen, key=lambda sample: sample["group"])


def _shorten(value: Any) -> Any:
    if isinstance(value, list):
        return [_shorten(item) for item in value]
    if isinstance(value, float):
        return round(value, 4) if math.isfinite(value) else None
    if isinstance(value, str) and len(value) > _TEXT_CHARACTERS + 50:
        half = _TEXT_CHARACTERS // 2
        return f"{value[:half]}\n[... {len(value) - 2 * half} characters ...]\n{value[-half:]}"
    return value


def _stored_samples(file: Path) -> list[Sample]:
    """With the reasons that the run itself found, so that none of its plug-ins is needed."""
    try:
        with file.open("rb") as source, pq.ParquetFile(source) as parquet:
            check_version(
                (parquet.schema_arrow.metadata or {}).get(b"format_version", b"1").decode(), f"{file}: "
            )
            table = parquet.read(
                [name for name in (*_COLUMNS, "response_ids") if name in parquet.schema_arrow.names]
            )
        lengths = pc.list_value_length(table["response_ids"])
    except (pa.ArrowException, KeyError) as error:
        raise InputError(f"{file}: cannot be read: {error}") from None
    rows = table.append_column("length", lengths).drop_columns("response_ids").to_pylist()
    return _episodes([{"reasons": []} | row for row in rows])


def _episodes(rows: list[Sample]) -> list[Sample]:
    """Each is its first row, with the length of all its rows, and the texts of the `later` ones."""
    episodes: dict[Any, Sample] = {}
    for place, row in enumerate(rows):
        episode = row.pop("episode", None)
        first = episodes.setdefault(place if episode is None else (row["group"], episode), row)
        if first is row:
            continue
        first["rows"] = first.get("rows", 1) + 1
        first["length"] += row["length"]
        first["truncated"] |= row["truncated"]
        first["error"] = first["error"] or row["error"]
        if len(first.setdefault("later", [])) < _LATER_ROWS:
            first["later"].append([row["prompt_text"], row["response_text"]])
    return list(episodes.values())


def _replayed_steps(path: Path) -> Iterator[tuple[dict[str, float], list[Sample]]]:
    def texts(texts: list[str], ids: Any) -> list[str]:
        return [text or " ".join(map(str, row.tolist())) for text, row in zip(texts, ids.rows(), strict=True)]

    config = own_config(path)
    for step, batch in scored_steps(path, config):
        episodes, joined = EpisodeIndex(batch), join_episodes(batch)
        columns = {
            "step": [step.step] * len(batch),
            "group": batch.group.tolist(),
            "episode": episodes.of_row.tolist(),
            "task": batch.task,
            "reward": joined.reward[episodes.of_row].tolist(),
            "advantage": row_advantages(joined)[episodes.of_row].tolist(),
            "truncated": batch.truncated.tolist(),
            "reasons": reason_names(batch.reasons),
            "length": batch.response_ids.lengths.tolist(),
            "prompt_text": texts(batch.prompt_text, batch.prompt_ids),
            "response_text": texts(batch.response_text, batch.response_ids),
            "error": batch.error,
        }
        samples = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
        yield {"step": step.step} | batch_metrics(batch, config) | gap_metrics(batch), _episodes(samples)
