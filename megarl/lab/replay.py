"""Computes the masks and advantages of stored rollouts again, without a model."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megarl.algorithms import add_advantages, apply_mask, check_plugins
from megarl.batch import Batch, Ragged
from megarl.batch.batch import FIELDS, PerToken
from megarl.batch.episodes import EpisodeIndex
from megarl.batch.files import RolloutStep, read_rollouts
from megarl.batch.reasons import reason_names
from megarl.config import Config, load_config
from megarl.config.effects import changed_keys
from megarl.config.load import build_config, read_tree
from megarl.errors import InputError
from megarl.lab.comparison import Comparison
from megarl.metrics.batches import TotalsByTask, batch_totals, merge, summarize


@dataclass(frozen=True)
class Replay:
    steps: int
    rows: list[dict[str, Any]]  # in file order
    metrics: dict[str, float]
    comparison: dict[str, Any]  # with the run's own settings


def replay_rollouts(
    path: Path, overrides: Sequence[str] = (), keep_rows: bool = True, cut_reward: float = 0.0
) -> Replay:
    """Replays under the config of the run that `path` belongs to, if any, after the overrides."""
    own, config = own_config(path), load_config(_config_file(path), overrides)
    check_plugins(config)
    changed, asked = changed_keys(config, own), read_tree(None, overrides)
    rows: dict[int, dict[str, Any]] = {}
    totals: TotalsByTask = {}
    own_totals: TotalsByTask = {}
    comparison, steps = Comparison(), 0
    for step, baseline in scored_steps(path, own):
        batch = _cut(step.batch, _asked_caps(step.batch, config, asked), cut_reward)
        batch = _score(batch, config, path, step) if changed or batch is not step.batch else baseline
        comparison.add(baseline, batch)
        totals = merge(totals, batch_totals(batch, config))
        own_totals, steps = merge(own_totals, batch_totals(baseline, own)), steps + 1
        if keep_rows:
            rows.update(zip(step.rows, _describe_rows(batch), strict=True))
    summary: dict[str, Any] = comparison.summary() | {"changed": changed, "cut_reward": cut_reward}
    summary["baseline"]["metrics"] = summarize(own_totals)
    return Replay(steps, [rows[place] for place in range(len(rows))], summarize(totals), summary)


def own_config(path: Path) -> Config:
    """That of the run which the rollouts belong to; for a bare file, the defaults."""
    return build_config(read_tree(_config_file(path)))


def scored_steps(path: Path, config: Config) -> Iterator[tuple[RolloutStep, Batch]]:
    """Each step, with its batch after the mask and the estimator."""
    return ((step, _score(step.batch, config, path, step)) for step in read_rollouts(path))


def _score(batch: Batch, config: Config, path: Path, step: RolloutStep) -> Batch:
    try:
        return add_advantages(apply_mask(batch, config), config)
    except InputError as error:
        raise InputError(f"{path}{f', step {step.step}' if step.step else ''}: {error}") from None


def _asked_caps(batch: Batch, config: Config, overrides: dict[str, Any]) -> Tensor:
    """Each row's cap where the overrides set it. No other cuts: a bare file has no cap of its own."""

    def sets_cap(tree: Any) -> bool:
        return "max_new_tokens" in ((tree or {}).get("rollout") or {})

    def cap(task: str) -> int:
        has_own = task in config.tasks and "max_new_tokens" in config.tasks[task].own_keys("rollout")
        is_asked = sets_cap((overrides.get("tasks") or {}).get(task)) or (sets_cap(overrides) and not has_own)
        return config.for_task(task).rollout.max_new_tokens if is_asked else sys.maxsize

    caps = {task: cap(task) for task in set(batch.task)}
    return torch.tensor([caps[task] for task in batch.task])


def _cut(batch: Batch, caps: Tensor, reward: float) -> Batch:
    """The batch as shorter caps would have left it. What a grader would say of a cut episode is unknown."""
    episodes, lengths = EpisodeIndex(batch), batch.response_ids.lengths
    kept = (caps - episodes.sum_before(lengths)).clamp(min=0).minimum(lengths)
    shortened = kept < lengths
    if not shortened.any():
        return batch
    fields: dict[str, Any] = {
        name: Ragged.from_rows([row[:n] for row, n in zip(value.rows(), kept, strict=True)], value.dtype)
        for name, value in batch.fields.items()
        if name == "response_ids" or isinstance(FIELDS[name], PerToken)
    }
    if "values" in batch:
        known = batch.next_value if "next_value" in batch else torch.full((len(batch),), torch.nan)
        after_the_cut = (batch.values.offsets[:-1] + kept)[shortened]
        fields["next_value"] = known.masked_scatter(shortened, batch.values.values[after_the_cut])
    cut = episodes.any(shortened)[episodes.of_row]
    return batch.replace(
        **fields,
        truncated=batch.truncated | cut,
        reward=batch.reward.where(~cut, reward),
        components={name: c.where(~cut | c.isnan(), reward) for name, c in batch.components.items()},
    )


def _config_file(path: Path) -> Path | None:
    path = path.resolve()
    folder = path if path.is_dir() else path.parent
    runs = [path] + ([folder.parent] if folder.name == "rollouts" else [])
    return next((run / "config.yaml" for run in runs if (run / "config.yaml").is_file()), None)


def _describe_rows(batch: Batch) -> list[dict[str, Any]]:
    advantages = batch.advantage if "advantage" in batch else batch.token_advantages
    rows = zip(batch.sample_mask.tolist(), advantages.tolist(), reason_names(batch.reasons), strict=True)
    return [{"sample_mask": mask, "advantage": value, "reasons": reasons} for mask, value, reasons in rows]
