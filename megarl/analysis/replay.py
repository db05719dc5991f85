"""Computes the masks and advantages of stored rollouts again, without a model.

Each step is scored twice: with the settings that the run had at that step, and with the user's overrides on
top of them. An override of the reward function grades the stored texts again, and a lower
`rollout.max_new_tokens` truncates the stored responses.
"""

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
from megarl.analysis.regrading import Regrader
from megarl.analysis.replay_comparison import ReplayComparison
from megarl.analysis.samples import DIFFICULTY_KEY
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
from megarl.runs.history import read_history

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReplayResult:
    steps: int
    rows: list[dict[str, Any]]  # each row's mask, reasons and advantage with the overrides, in file order
    metrics: dict[str, float]  # over all steps, with the overrides
    comparison: dict[str, Any]  # with the run's own settings


def replay_rollouts(
    path: Path,
    overrides: Sequence[str] = (),
    keep_rows: bool = True,
    cut_reward: float = 0.0,
    difficulty_key: str = DIFFICULTY_KEY,
) -> ReplayResult:
    """Replays a rollout file or a run. Given a folder of several seeds, it adds up their runs.

    `cut_reward` is the reward of a sample that a lower `rollout.max_new_tokens` truncates.
    """
    paths = runs_in(path)
    if paths != [path]:
        for empty in [run for run in paths if not rollout_files(run)]:
            log.warning("%s holds no rollouts, and is left out", empty)
            paths.remove(empty)
    with closing(Regrader()) as regrader:
        replayer = _Replayer(overrides, regrader, cut_reward, difficulty_key, keep_rows=keep_rows)
        for rollouts in paths or [path]:
            replayer.replay(rollouts)
        regrader.report_problems()
        return replayer.result()


def scored_steps(path: Path) -> Iterator[tuple[RolloutStep, Batch, Config]]:
    """Yields each stored step, its batch with masks and advantages, and the run's config at that step."""
    history = read_history(run_of(path))
    for step in read_rollouts(path):
        config = history.at(step.step)
        yield step, _mask_and_score(step.batch, config, path, step.step), config


class _Replayer:
    """Replays one or more runs with the same overrides, and collects the result."""

    def __init__(
        self,
        overrides: Sequence[str],
        regrader: Regrader,
        cut_reward: float,
        difficulty_key: str,
        *,
        keep_rows: bool,
    ) -> None:
        self._overrides = overrides
        self._override_tree = read_tree(None, overrides)
        self._regrader = regrader
        self._cut_reward = cut_reward
        self._keep_rows = keep_rows
        self._comparison = ReplayComparison(difficulty_key)
        self._steps = 0
        self._rows: list[dict[str, Any]] = []
        self._keys_changed_by_overrides: list[str] = []
        self._changes_during_run: list[str] = []

    def replay(self, path: Path) -> None:
        run = run_of(path)
        overridden = read_history(run, self._overrides)
        if not self._steps:
            warn_of_unused_keys(overridden.latest)
            warn_of_ignored_keys(overridden.latest)
        for config in overridden.configs:
            check_plugins(config)
        for first_step, changes in read_history(run).changes.items():
            self._changes_during_run += [f"from step {first_step}, {change}" for change in changes]

        is_validation = (path if path.is_dir() else path.parent).resolve().name == "validation" and not run
        rows: dict[int, dict[str, Any]] = {}  # by their index in the files, whose steps may be interleaved
        for step, stored, stored_config in scored_steps(path):
            config = overridden.at(step.step)
            self._note_changed_keys(changed_keys(config, stored_config))
            batch = self._regrade(step, config, is_validation)
            batch = _truncate(batch, self._length_caps(batch, config), self._cut_reward)
            if batch is step.batch and config == stored_config:
                replayed = stored
            else:
                replayed = _mask_and_score(batch, config, path, step.step)
            self._comparison.add_step(stored, stored_config, replayed, config)
            self._steps += 1
            if self._keep_rows:
                rows.update(zip(step.rows, _describe_rows(replayed), strict=True))
        self._rows += [rows[index] for index in range(len(rows))]

    def result(self) -> ReplayResult:
        comparison = self._comparison.summary() | {
            "changed": self._keys_changed_by_overrides,
            "cut_reward": self._cut_reward,
            "regraded": self._regrader.num_graded,
            "history": list(dict.fromkeys(self._changes_during_run)),
        }
        return ReplayResult(self._steps, self._rows, self._comparison.replayed_metrics(), comparison)

    def _note_changed_keys(self, keys: Sequence[str]) -> None:
        for key in keys:
            if key.endswith("reward.special_tokens"):
                raise InputError(
                    f"{key}: a replay has no tokenizer, so it can grade only the text that the run stored. "
                    "Leave this override out"
                )
            if key not in self._keys_changed_by_overrides:
                self._keys_changed_by_overrides.append(key)

    def _regrade(self, step: RolloutStep, config: Config, is_validation: bool) -> Batch:
        """Grades again if the overrides name a reward function, even the run's own: it may have changed."""
        batch = step.batch
        configs = {
            task: config.for_task(task)
            for task in set(batch.task)
            if any(self._is_overridden(config, task, "reward", key) for key in ("function", "kwargs"))
        }
        return self._regrader.regrade(batch, configs, step.step, is_validation) if configs else batch

    def _length_caps(self, batch: Batch, config: Config) -> Tensor:
        """Returns each row's length cap. Only an override sets one, or the default would cut a bare file."""
        caps = dict.fromkeys(batch.task, sys.maxsize)
        for task in caps:
            if self._is_overridden(config, task, "rollout", "max_new_tokens"):
                caps[task] = config.for_task(task).rollout.max_new_tokens
        return torch.tensor([caps[task] for task in batch.task])

    def _is_overridden(self, config: Config, task: str, section: str, key: str) -> bool:
        """Returns whether an override reaches the task: by its name, or by a key that the task inherits."""

        def is_set_in(tree: Any) -> bool:
            return key in ((tree or {}).get(section) or {})

        task_overrides = (self._override_tree.get("tasks") or {}).get(task)
        task_sets_key = task in config.tasks and key in config.tasks[task].own_keys(section)
        return is_set_in(task_overrides) or (is_set_in(self._override_tree) and not task_sets_key)


def _mask_and_score(batch: Batch, config: Config, path: Path, step: int) -> Batch:
    try:
        objective = load_objective(config)
        return objective.for_report(objective.add_targets(apply_mask(batch, config)))
    except InputError as error:
        location = f"{path}, step {step}" if step else path
        raise InputError(f"{location}: {error}") from None


def _truncate(batch: Batch, caps: Tensor, cut_reward: float) -> Batch:
    """Returns the batch as it would be under these length caps, which hold for whole episodes.

    What the reward function would make of a shortened episode is unknown, so it gets `cut_reward`.
    """
    episodes = EpisodeIndex(batch)
    lengths = batch.response_ids.lengths
    kept = (caps - episodes.sum_before(lengths)).clamp(min=0).minimum(lengths)
    is_shortened = kept < lengths
    if not is_shortened.any():
        return batch
    fields: dict[str, Any] = {
        name: Ragged.from_rows([row[:n] for row, n in zip(value.rows(), kept, strict=True)], value.dtype)
        for name, value in batch.fields.items()
        if name == "response_ids" or isinstance(FIELDS[name], PerToken)
    }
    if "values" in batch:
        # The value after the new last token is the one before the first token that was cut off.
        next_value = batch.next_value if "next_value" in batch else torch.full((len(batch),), torch.nan)
        first_cut_tokens = (batch.values.offsets[:-1] + kept)[is_shortened]
        fields["next_value"] = next_value.masked_scatter(is_shortened, batch.values.values[first_cut_tokens])
    is_cut = episodes.any(is_shortened)[episodes.of_row]  # true for all rows of a shortened episode
    if "out_of_turns" in batch:
        fields["out_of_turns"] = batch.out_of_turns & ~is_cut  # the tokens would have run out first
    rows = zip(fields["response_ids"].rows(), is_cut.tolist(), strict=True)
    loops = episodes.any(torch.tensor([cut and ends_in_a_loop(ids.tolist()) for ids, cut in rows]))
    return batch.replace(
        **fields,
        truncated=batch.truncated | is_cut,
        looping=batch.looping.where(~is_cut, loops[episodes.of_row]),
        turns=batch.turns.where(~is_cut, 0),  # the files do not say how many turns would have fitted
        cut_turns=batch.cut_turns.where(~is_cut, 0),
        tool_calls=batch.tool_calls.where(~is_cut, -1),
        broken_calls=batch.broken_calls.where(~is_cut, -1),
        reward=batch.reward.where(~is_cut, cut_reward),
        components={
            name: column.where(~is_cut | column.isnan(), cut_reward)
            for name, column in batch.components.items()
        },
    )


def _describe_rows(batch: Batch) -> list[dict[str, Any]]:
    advantages: list[Any]
    if "advantage" in batch:
        advantages = batch.advantage.tolist()
    elif "token_advantages" in batch:
        advantages = batch.token_advantages.tolist()
    else:
        advantages = [None] * len(batch)
    rows = zip(batch.sample_mask.tolist(), advantages, named_reasons(batch), strict=True)
    return [{"sample_mask": mask, "advantage": value, "reasons": reasons} for mask, value, reasons in rows]
