"""An episode as the lab's tables and the page see it: its facts and texts, without its tokens."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from megarl.analysis.replay_comparison import row_advantages
from megarl.batch import Batch, Ragged
from megarl.batch.episodes import EpisodeIndex, join_episodes
from megarl.batch.mask_reasons import ends_in_a_loop, named_reasons
from megarl.batch.rollout_rows import check_version
from megarl.errors import InputError
from megarl.metrics.batch_metrics import grading_failed
from megarl.metrics.validation_metrics import correctness, score_failures_as_wrong

DIFFICULTY_KEY = "difficulty"
_LATER_ROWS = 7  # of an episode, whose texts are kept after its first
_ROWS_A_READ = 256
_FACTS = (
    *(
        "step",
        "group",
        "episode",
        "task",
        "data_source",
        "prompt_index",
        "extra_info",
        "reward",
        "loss_multiplier",
        "components",
    ),
    *("advantage", "truncated", "looping", "reasons", "response_ids", "response_mask"),
)
_TEXTS = ("prompt_text", "response_text", "error")

type Difficulty = float | str
type _Row = dict[str, Any]


@dataclass
class Sample:
    step: int
    group: int
    length: int  # with observations
    sampled_tokens: int
    reward: float = math.nan
    passed: float = math.nan  # 1 or 0, where there is a notion of right
    failed: bool = False  # its grading
    advantage: float | None = None  # a run stores none under a per-token estimator, nor in validation
    truncated: bool = False
    looping: bool = False
    reasons: list[str] = field(default_factory=list)
    task: str = ""
    data_source: str = ""
    prompt_index: int = -1
    difficulty: Difficulty | None = None
    prompt_text: str = ""
    response_text: str = ""
    error: str = ""
    rows: int = 1
    later: list[list[str]] = field(default_factory=list)  # the texts of further rows

    @property
    def prompt(self) -> tuple[str, str, int]:
        """The same in every run on the same data."""
        return self.task, self.data_source, self.prompt_index if self.prompt_index >= 0 else self.group


def batch_samples(batch: Batch, step: int, difficulty_key: str, *, texts: bool) -> list[Sample]:
    """Of a batch that has its masks and advantages. A row without text shows its ids."""

    def or_ids(texts: list[str], ids: Ragged) -> list[str]:
        return [text or " ".join(map(str, row.tolist())) for text, row in zip(texts, ids.rows(), strict=True)]

    episodes, joined = EpisodeIndex(batch), join_episodes(batch)
    columns = {
        name: getattr(batch, name).tolist() for name in ("group", "truncated", "looping", "prompt_index")
    }
    columns |= {name: getattr(batch, name) for name in ("task", "data_source", "extra_info", "error")}
    columns |= {
        "step": [step] * len(batch),
        "episode": episodes.of_row.tolist(),
        "reward": joined.reward[episodes.of_row].tolist(),
        "passed": correctness(joined)[episodes.of_row].tolist(),
        "failed": grading_failed(joined)[episodes.of_row].tolist(),
        "advantage": row_advantages(joined)[episodes.of_row].tolist(),
        "reasons": named_reasons(batch),
        "length": batch.response_ids.lengths.tolist(),
        "sampled_tokens": batch.response_mask.sum().tolist(),
    }
    if texts:
        columns["prompt_text"] = or_ids(batch.prompt_text, batch.prompt_ids)
        columns["response_text"] = or_ids(batch.response_text, batch.response_ids)
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    return _episodes(rows, difficulty_key)


def stored_samples(file: Path, difficulty_key: str, *, texts: bool) -> list[Sample]:
    """Of a file that a run wrote, with the reasons that it found: none of its plug-ins is needed."""
    try:
        with file.open("rb") as source, pq.ParquetFile(source) as parquet:
            schema = parquet.schema_arrow
            check_version((schema.metadata or {}).get(b"format_version", b"1").decode(), f"{file}: ")
            names = [name for name in (_FACTS + _TEXTS if texts else _FACTS) if name in schema.names]
            rows = [
                row for chunk in parquet.iter_batches(_ROWS_A_READ, columns=names) for row in _rows(chunk)
            ]
    except (pa.ArrowException, KeyError) as error:
        raise InputError(f"{file}: cannot be read: {error}") from None
    for row, passed in zip(rows, _passed(rows), strict=True):
        row.pop("components", None)
        row["passed"] = passed
        row["failed"] = row.pop("loss_multiplier", 1) > 0 and "reward" not in row
    return _episodes(rows, difficulty_key)


def with_failures_wrong(samples: list[Sample]) -> list[Sample]:
    """Scores failed gradings as wrong answers, by the rule of the run's own validation metrics."""
    no_tokens = Ragged(torch.empty(0, dtype=torch.int32), torch.zeros(len(samples), dtype=torch.int64))
    batch = Batch(
        group=[sample.group for sample in samples],
        prompt_ids=no_tokens,
        response_ids=no_tokens,
        reward=[sample.reward for sample in samples],
        components={"accuracy": [sample.passed for sample in samples]},
        loss_multiplier=[sample.failed for sample in samples],
        task=[sample.task for sample in samples],
        data_source=[sample.data_source for sample in samples],
    )
    batch = score_failures_as_wrong(batch)
    scores = zip(samples, batch.reward.tolist(), batch.components["accuracy"].tolist(), strict=True)
    return [replace(sample, reward=reward, passed=passed) for sample, reward, passed in scores]


def _rows(chunk: pa.RecordBatch) -> Iterator[_Row]:
    facts = chunk.drop_columns(["response_ids", "response_mask"]).to_pylist()
    for row, ids, mask in zip(facts, chunk["response_ids"], chunk["response_mask"], strict=True):
        if "looping" not in row:
            row["looping"] = row["truncated"] and ends_in_a_loop(ids.as_py())
        known = {name: value for name, value in row.items() if value is not None}
        yield known | {"length": len(ids), "sampled_tokens": mask.values.true_count}


def _passed(rows: list[_Row]) -> list[float]:
    no_tokens = Ragged(torch.empty(0, dtype=torch.int32), torch.zeros(len(rows), dtype=torch.int64))
    components = [row.get("components", {}) for row in rows]
    batch = Batch(
        group=[row["group"] for row in rows],
        prompt_ids=no_tokens,
        response_ids=no_tokens,
        reward=[row.get("reward", math.nan) for row in rows],
        components={
            name: np.array([own.get(name) for own in components], dtype=float)
            for name in set().union(*components)
        },
        task=[row.get("task", "") for row in rows],
        data_source=[row.get("data_source", "") for row in rows],
    )
    return correctness(batch).tolist()


def _episodes(rows: list[_Row], difficulty_key: str) -> list[Sample]:
    """Each is its first row, with the tokens and the flags of all its rows."""
    episodes: dict[Any, Sample] = {}
    difficulties: dict[int, Difficulty | None] = {}  # by group: a large `extra_info` is stored only once
    for place, row in enumerate(rows):
        episode, extra_info = row.pop("episode", None), row.pop("extra_info", "")
        if extra_info and row["group"] not in difficulties:
            difficulties[row["group"]] = _difficulty(extra_info, difficulty_key)
        sample = Sample(**row)
        first = episodes.setdefault(place if episode is None else (sample.group, episode), sample)
        if first is not sample:
            _extend(first, sample)
    for sample in episodes.values():
        sample.difficulty = difficulties.get(sample.group)
    return list(episodes.values())


def _extend(episode: Sample, row: Sample) -> None:
    episode.rows += 1
    episode.length += row.length
    episode.sampled_tokens += row.sampled_tokens
    episode.truncated |= row.truncated
    episode.looping |= row.looping
    episode.error = episode.error or row.error
    if len(episode.later) < _LATER_ROWS:
        episode.later.append([row.prompt_text, row.response_text])


def _difficulty(extra_info: str, key: str) -> Difficulty | None:
    value = (json.loads(extra_info) or {}).get(key)
    if value is None or isinstance(value, dict | list):
        return None
    try:
        number = float(str(value))  # a CSV file gives its numbers as text
    except ValueError:
        return str(value)
    return number if math.isfinite(number) else None
