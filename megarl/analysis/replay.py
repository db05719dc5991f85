"""Computes the masks and advantages of stored rollouts again, without a model."""

import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megarl.algorithms import apply_mask, check_plugins, load_objective, warn_of_ignored_keys
from megarl.analysis.finding_runs import run_of, runs_in
from megarl.analysis.mask_statistics import Hidden, check_difficulty_key, group_levels, level_names
from megarl.analysis.regrading import Regrader
from megarl.analysis.replay_comparison import Comparison
from megarl.analysis.samples import DIFFICULTY_KEY, batch_samples
from megarl.batch import Batch, Ragged
from megarl.batch.episodes import EpisodeIndex
from megarl.batch.fields import FIELDS, PerToken
from megarl.batch.mask_reasons import ends_in_a_loop, named_reasons
from megarl.batch.rollout_files import RolloutStep, read_rollouts, rollout_files
from megarl.config import Config
from megarl.config.keys import changed_keys
from megarl.config.loading import read_tree
from megarl.config.unused_keys import warn_of_unused_keys
from megarl.errors import InputError
from megarl.metrics.batch_metrics import SumsByTask, add_sums, batch_sums, metrics_from_sums
from megarl.runs.history import read_history

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replay:
    steps: int
    rows: list[dict[str, Any]]  # in file order
    metrics: dict[str, float]
    comparison: dict[str, Any]  # with the run's own settings


def replay_rollouts(
    path: Path,
    overrides: Sequence[str] = (),
    keep_rows: bool = True,
    cut_reward: float = 0.0,
    difficulty_key: str = DIFFICULTY_KEY,
) -> Replay:
    """Replays under the settings that held at each step, after the overrides. An arm's seeds are pooled."""
    sources = runs_in(path)
    if sources != [path]:
        for empty in [run for run in sources if not rollout_files(run)]:
            log.warning("%s holds no rollouts, and is left out", empty)
            sources.remove(empty)
    with closing(Regrader()) as regrader:
        replayer = _Replayer(overrides, regrader, cut_reward, difficulty_key, keep_rows=keep_rows)
        for source in sources or [path]:
            replayer.add(source)
        regrader.check()
        return replayer.result()


def scored_steps(path: Path) -> Iterator[tuple[RolloutStep, Batch, Config]]:
    """Each step, its batch after the mask and the estimator, and the settings that held for it."""
    history = read_history(run_of(path))
    for step in read_rollouts(path):
        config = history.at(step.step)
        yield step, _score(step.batch, config, path, step), config


class _Replayer:
    def __init__(
        self,
        overrides: Sequence[str],
        regrader: Regrader,
        cut_reward: float,
        difficulty_key: str,
        *,
        keep_rows: bool,
    ) -> None:
        self._overrides, self._asked, self._regrader = overrides, read_tree(None, overrides), regrader
        self._cut_reward, self._difficulty_key, self._keep_rows = cut_reward, difficulty_key, keep_rows
        self._comparison, self._steps = Comparison(), 0
        self._totals: dict[str, SumsByTask] = {"baseline": {}, "replayed": {}}
        self._hidden = {"baseline": Hidden(), "replayed": Hidden()}
        self._rows: list[dict[str, Any]] = []
        self._changed: list[str] = []
        self._history: list[str] = []

    def add(self, path: Path) -> None:
        run = run_of(path)
        what_if = read_history(run, self._overrides)
        if not self._steps:
            warn_of_unused_keys(what_if.latest)
            warn_of_ignored_keys(what_if.latest)
        for config in what_if.configs:
            check_plugins(config)
        for first, changes in read_history(run).changes.items():
            self._history += [f"from step {first}, {change}" for change in changes]
        rows: dict[int, dict[str, Any]] = {}
        for step, baseline, own in scored_steps(path):
            config = what_if.at(step.step)
            self._changed += [key for key in changed_keys(config, own) if key not in self._changed]
            _refuse_other_text(config, own)
            batch = _cut(self._regraded(step.batch, config), self._caps(step.batch, config), self._cut_reward)
            is_same = batch is step.batch and config == own
            batch = baseline if is_same else _score(batch, config, path, step)
            self._count(step.step, {"baseline": (baseline, own), "replayed": (batch, config)})
            if self._keep_rows:
                rows.update(zip(step.rows, _describe_rows(batch), strict=True))
        self._rows += [rows[place] for place in range(len(rows))]

    def result(self) -> Replay:
        levels = self._hidden["baseline"].by_level
        check_difficulty_key(self._difficulty_key, levels)
        summary: dict[str, Any] = self._comparison.summary() | {
            "changed": self._changed,
            "cut_reward": self._cut_reward,
            "regraded": self._regrader.graded,
            "history": list(dict.fromkeys(self._history)),
        }
        for side, hidden in self._hidden.items():
            summary[side]["hidden"] = hidden.summary(level_names(levels))
        summary["baseline"]["metrics"] = metrics_from_sums(self._totals["baseline"])
        return Replay(self._steps, self._rows, metrics_from_sums(self._totals["replayed"]), summary)

    def _count(self, step: int, sides: dict[str, tuple[Batch, Config]]) -> None:
        self._steps += 1
        self._comparison.add(sides["baseline"][0], sides["replayed"][0])
        samples = {
            side: batch_samples(batch, step, self._difficulty_key, texts=False)
            for side, (batch, _) in sides.items()
        }
        levels = group_levels(samples["baseline"])  # so that a prompt stands in the same row on both sides
        for side, (batch, config) in sides.items():
            self._totals[side] = add_sums(self._totals[side], batch_sums(batch, config))
            self._hidden[side].add(samples[side], levels)

    def _regraded(self, batch: Batch, config: Config) -> Batch:
        """Also under the function that the run had, if it is named: its file may have changed."""
        asked = {
            task: config.for_task(task)
            for task in set(batch.task)
            if any(self._is_asked(config, task, "reward", key) for key in ("function", "kwargs"))
        }
        return self._regrader.regrade(batch, asked) if asked else batch

    def _caps(self, batch: Batch, config: Config) -> Tensor:
        """Each row's cap where the overrides set it. No other cuts: a bare file has no cap of its own."""
        caps = dict.fromkeys(batch.task, sys.maxsize)
        for task in caps:
            if self._is_asked(config, task, "rollout", "max_new_tokens"):
                caps[task] = config.for_task(task).rollout.max_new_tokens
        return torch.tensor([caps[task] for task in batch.task])

    def _is_asked(self, config: Config, task: str, section: str, key: str) -> bool:
        """Whether the overrides set the key for that task."""

        def is_set(tree: Any) -> bool:
            return key in ((tree or {}).get(section) or {})

        has_own = task in config.tasks and key in config.tasks[task].own_keys(section)
        return is_set((self._asked.get("tasks") or {}).get(task)) or (is_set(self._asked) and not has_own)


def _refuse_other_text(config: Config, stored: Config) -> None:
    for key in changed_keys(config, stored):
        if key.endswith("reward.special_tokens"):
            raise InputError(
                f"{key}: a replay has no tokenizer, and can grade only the text that the run stored"
            )


def _score(batch: Batch, config: Config, path: Path, step: RolloutStep) -> Batch:
    try:
        objective = load_objective(config)
        return objective.for_report(objective.add_targets(apply_mask(batch, config)))
    except InputError as error:
        raise InputError(f"{path}{f', step {step.step}' if step.step else ''}: {error}") from None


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
    ends = zip(fields["response_ids"].rows(), cut.tolist(), strict=True)
    loops = episodes.any(torch.tensor([is_cut and ends_in_a_loop(ids.tolist()) for ids, is_cut in ends]))
    return batch.replace(
        **fields,
        truncated=batch.truncated | cut,
        looping=batch.looping.where(~cut, loops[episodes.of_row]),
        turns=batch.turns.where(~cut, 0),  # which of them would have fitted is not stored
        cut_turns=batch.cut_turns.where(~cut, 0),
        reward=batch.reward.where(~cut, reward),
        components={name: c.where(~cut | c.isnan(), reward) for name, c in batch.components.items()},
    )


def _describe_rows(batch: Batch) -> list[dict[str, Any]]:
    advantages = batch.advantage if "advantage" in batch else batch.token_advantages
    rows = zip(batch.sample_mask.tolist(), advantages.tolist(), named_reasons(batch), strict=True)
    return [{"sample_mask": mask, "advantage": value, "reasons": reasons} for mask, value, reasons in rows]
