"""Summarises samples for replays and reports: their scores and flags, without their tokens or texts."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from megarl.batch import Batch, Ragged
from megarl.batch.episodes import EpisodeIndex, join_episodes
from megarl.batch.mask_reasons import ends_in_a_loop, named_reasons
from megarl.batch.rollout_rows import check_version
from megarl.errors import InputError
from megarl.metrics.batch_metrics import grading_failed
from megarl.metrics.validation_metrics import correctness, score_failures_as_wrong

DIFFICULTY_KEY = "difficulty"  # the column of the prompt data that is read by default
_ROWS_PER_READ = 256
_STORED_COLUMNS = (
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
    "advantage",
    "truncated",
    "looping",
    "turns",
    "out_of_turns",
    "reasons",
    "response_mask",
)

type StatedDifficulty = float | str  # as the prompt data give it
type PromptId = tuple[str, str, int]
# One row's values for the fields of `SampleSummary`, and its `episode` and `extra_info`.
type _RowValues = dict[str, Any]


@dataclass
class SampleSummary:
    """One sample, which may be an episode of several rows."""

    step: int
    group: int
    length: int  # the tokens of the response, including observations
    sampled_tokens: int
    reward: float = math.nan
    correct: float = math.nan  # 1 if right, 0 if wrong, and NaN if the reward does not say
    grading_failed: bool = False
    # None if the objective has no advantages. Nor does a run store them for validation, or for each token.
    advantage: float | None = None
    truncated: bool = False
    looping: bool = False
    turns: int = 0  # 0 without an environment or agent
    out_of_turns: bool = False
    reasons: list[str] = field(default_factory=list)  # why it is masked
    task: str = ""
    data_source: str = ""
    prompt_index: int = -1
    difficulty: StatedDifficulty | None = None
    rows: list[int] = field(default_factory=list)  # their indices in the step's batch or file

    @property
    def prompt_id(self) -> PromptId:
        """Identifies the prompt, in every run on the same data."""
        return self.task, self.data_source, self.prompt_index if self.prompt_index >= 0 else self.group


def row_advantages(batch: Batch) -> Tensor | None:
    """Returns each row's advantage, or the mean of its tokens' advantages. Some objectives have neither."""
    if "advantage" in batch:
        return batch.advantage
    if "token_advantages" in batch:
        return batch.token_advantages.sum() / batch.response_mask.sum().clamp(min=1)
    return None


def summarize_batch(batch: Batch, step: int, difficulty_key: str) -> list[SampleSummary]:
    """Summarises a batch that has been masked."""
    episode_of_row = EpisodeIndex(batch).of_row
    episodes = join_episodes(batch)
    columns: dict[str, list[Any]] = {
        "step": [step] * len(batch),
        "group": batch.group.tolist(),
        "episode": episode_of_row.tolist(),
        "length": batch.response_ids.lengths.tolist(),
        "sampled_tokens": batch.response_mask.sum().tolist(),
        "reward": episodes.reward[episode_of_row].tolist(),
        "correct": correctness(episodes)[episode_of_row].tolist(),
        "grading_failed": grading_failed(episodes)[episode_of_row].tolist(),
        "truncated": batch.truncated.tolist(),
        "looping": batch.looping.tolist(),
        "turns": batch.turns.tolist(),
        "reasons": named_reasons(batch),
        "task": batch.task,
        "data_source": batch.data_source,
        "prompt_index": batch.prompt_index.tolist(),
        "extra_info": batch.extra_info,
    }
    if "out_of_turns" in batch:
        columns["out_of_turns"] = batch.out_of_turns.tolist()
    if (advantages := row_advantages(episodes)) is not None:
        columns["advantage"] = advantages[episode_of_row].tolist()
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    return _join_rows(rows, difficulty_key)


@contextmanager
def open_stored_file(file: Path) -> Iterator[pq.ParquetFile]:
    """Opens a rollout file that a run wrote. A fault in it, found now or while reading, names the file."""
    try:
        with file.open("rb") as source, pq.ParquetFile(source) as parquet:
            metadata = parquet.schema_arrow.metadata or {}
            check_version(metadata.get(b"format_version", b"1").decode(), f"{file}: ")
            yield parquet
    except (pa.ArrowException, KeyError) as error:
        raise InputError(f"{file}: cannot be read as a rollout file: {error}") from None


def summarize_stored_file(file: Path, difficulty_key: str) -> list[SampleSummary]:
    """Summarises a file that a run wrote. Its stored masks are used, so the run's plug-ins are not needed."""
    with open_stored_file(file) as parquet:
        names = parquet.schema_arrow.names
        columns = [name for name in _STORED_COLUMNS if name in names]
        if "looping" not in names:  # the first release did not store it
            columns.append("response_ids")
        chunks = parquet.iter_batches(_ROWS_PER_READ, columns=columns)
        rows = [row for chunk in chunks for row in _stored_rows(chunk)]
    components = [row.pop("components", {}) for row in rows]
    batch = _batch_without_tokens(
        group=[row["group"] for row in rows],
        task=[row.get("task", "") for row in rows],
        data_source=[row.get("data_source", "") for row in rows],
        reward=[row.get("reward", math.nan) for row in rows],
        loss_multiplier=[row.pop("loss_multiplier", 1) for row in rows],
        components={
            name: np.array([row_components.get(name) for row_components in components], dtype=float)
            for name in set().union(*components)
        },
    )
    for row, correct, failed in zip(
        rows, correctness(batch).tolist(), grading_failed(batch).tolist(), strict=True
    ):
        row["correct"] = correct
        row["grading_failed"] = failed
    return _join_rows(rows, difficulty_key)


def with_failures_wrong(samples: list[SampleSummary]) -> list[SampleSummary]:
    """Scores failed gradings as wrong answers, by the rule of the run's own validation metrics."""
    batch = _batch_without_tokens(
        group=[sample.group for sample in samples],
        task=[sample.task for sample in samples],
        data_source=[sample.data_source for sample in samples],
        reward=[sample.reward for sample in samples],
        components={"accuracy": [sample.correct for sample in samples]},
        # A missing reward counts as a failure only where this is above 0.
        loss_multiplier=[sample.grading_failed for sample in samples],
    )
    batch = score_failures_as_wrong(batch)
    scores = zip(samples, batch.reward.tolist(), batch.components["accuracy"].tolist(), strict=True)
    return [replace(sample, reward=reward, correct=correct) for sample, reward, correct in scores]


def _batch_without_tokens(group: list[int], **fields: Any) -> Batch:
    empty = Ragged(torch.empty(0, dtype=torch.int32), torch.zeros(len(group), dtype=torch.int64))
    return Batch(group=group, prompt_ids=empty, response_ids=empty, **fields)


def _stored_rows(chunk: pa.RecordBatch) -> Iterator[_RowValues]:
    rows = chunk.select([name for name in chunk.schema.names if not name.startswith("response_")]).to_pylist()
    for index, (row, mask) in enumerate(zip(rows, chunk["response_mask"], strict=True)):
        if "looping" not in row:
            row["looping"] = row["truncated"] and ends_in_a_loop(chunk["response_ids"][index].as_py())
        known = {name: value for name, value in row.items() if value is not None}
        yield known | {"length": len(mask), "sampled_tokens": mask.values.true_count}


def _join_rows(rows: list[_RowValues], difficulty_key: str) -> list[SampleSummary]:
    """Returns a summary for each episode: its first row, with the tokens and flags of its other rows."""
    samples: dict[Any, SampleSummary] = {}
    # A large `extra_info` is stored on only one row of its group.
    difficulty_of_group: dict[int, StatedDifficulty | None] = {}
    for index, row in enumerate(rows):
        episode = row.pop("episode", None)
        extra_info = row.pop("extra_info", "")
        if extra_info and row["group"] not in difficulty_of_group:
            difficulty_of_group[row["group"]] = _stated_difficulty(extra_info, difficulty_key)
        key = index if episode is None else (row["group"], episode)
        if key in samples:
            _add_row(samples[key], SampleSummary(**row, rows=[index]))
        else:
            samples[key] = SampleSummary(**row, rows=[index])
    for sample in samples.values():
        sample.difficulty = difficulty_of_group.get(sample.group)
    return list(samples.values())


def _add_row(episode: SampleSummary, row: SampleSummary) -> None:
    episode.rows += row.rows
    episode.length += row.length
    episode.sampled_tokens += row.sampled_tokens
    episode.truncated |= row.truncated
    episode.looping |= row.looping
    episode.out_of_turns |= row.out_of_turns


def _stated_difficulty(extra_info: str, key: str) -> StatedDifficulty | None:
    value = (json.loads(extra_info) or {}).get(key)
    if value is None or isinstance(value, dict | list):
        return None
    try:
        number = float(str(value))  # a CSV file gives its numbers as text
    except ValueError:
        return str(value)
    return number if math.isfinite(number) else None
