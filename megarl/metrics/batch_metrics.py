"""The metrics of a training batch: rewards, lengths, masks, advantages and the log-prob gap.

Most are computed in three stages:

1. The batch becomes named *columns*, each with one number for each sample, such as its length.
2. Each column is reduced to its sum and its count, for the whole batch and for each task.
3. The metrics are computed from those sums.

The sums of several steps can be added, which means cannot, so `megarl replay` uses them to report on a whole
run. An episode of several rows counts once. A metric that is undefined is left out, and is never NaN.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from megarl.algorithms import kl_estimate
from megarl.algorithms.objectives import MetricGroup, load_objective
from megarl.batch import Batch, Ragged
from megarl.batch.episodes import join_episodes
from megarl.batch.mask_reasons import Reason, masks_by_rule
from megarl.config import Config


@dataclass(frozen=True)
class ColumnSum:
    """The sum of a column's known values, how many there are, and their range."""

    total: float = 0.0
    count: float = 0
    lowest: float = math.inf
    highest: float = -math.inf

    def __add__(self, other: "ColumnSum") -> "ColumnSum":
        return ColumnSum(
            self.total + other.total,
            self.count + other.count,
            min(self.lowest, other.lowest),
            max(self.highest, other.highest),
        )

    @property
    def mean(self) -> float:
        return _ratio(self.total, self.count)


# `[B]` tensors by name. NaN means that a sample has no such value.
type Columns = dict[str, Tensor]
type Sums = dict[str, ColumnSum]
# The keys are the prefixes of metric names: "" for the whole batch, and "task/NAME/" for a task.
type SumsByTask = dict[str, Sums]

_METRIC_OF_REASON = {
    Reason.PROMPT: "mask/num_prompt_filtered",
    Reason.ENV: "mask/num_mask_sample_filtered",
    Reason.TRUNCATED: "mask/num_truncated_filtered",
    Reason.OUT_OF_TURNS: "mask/num_out_of_turns_filtered",
    Reason.REWARD_ERROR: "mask/num_reward_error_filtered",
    Reason.MISMATCH: "mask/num_mismatch_filtered",
    Reason.CUSTOM: "mask/num_custom_filtered",
}
# Each per-token metric needs all the fields of one of these sets.
_TOKEN_FIELD_SETS = (
    ("token_advantages",),
    ("returns", "values"),
    ("old_logprobs", "ref_logprobs"),
    ("old_logprobs", "teacher_logprobs"),
)


def batch_metrics(batch: Batch, config: Config) -> dict[str, float]:
    """Returns the metrics of a batch that has been masked and has the objective's targets."""
    return metrics_from_sums(batch_sums(batch, config))


def reward_metrics(batch: Batch, metric_groups: MetricGroup = MetricGroup.ALL) -> dict[str, float]:
    """Returns the metrics that need no masks or advantages: raw rewards, truncation and length."""
    batch = join_episodes(batch)
    sums = _sum_by_task(outcome_columns(batch, metric_groups), batch)
    return _for_each_task(sums, _training_outcome_metrics)


def dynamic_sampling_metrics(sampled: Batch, dropped: Collection[int]) -> dict[str, float]:
    """Counts the groups that a step sampled, and those of them whose ids are in `dropped`."""
    metrics: dict[str, float] = {}
    for prefix, rows in rows_by_task(sampled).items():
        groups = set(sampled.group[rows].tolist())
        metrics[f"{prefix}rollout/num_groups_sampled"] = len(groups)
        metrics[f"{prefix}rollout/num_groups_dropped"] = len(groups.intersection(dropped))
    return metrics


def logprob_gap_metrics(batch: Batch) -> dict[str, float]:
    """Returns the mean and the largest absolute difference of the engine's and the actor's log-probs."""
    if "old_logprobs" not in batch:
        return {}
    sums, counts, largest = _gaps_by_row(batch, batch.old_logprobs)
    metrics = {}
    for prefix, rows in rows_by_task(batch).items():
        if counts[rows].any():
            metrics[f"{prefix}rollout/logprob_gap"] = float(sums[rows].sum() / counts[rows].sum())
            metrics[f"{prefix}rollout/logprob_gap_max"] = float(largest[rows].max())
    return metrics


def logprob_gap_by_row(batch: Batch, trainer_logprobs: Ragged) -> Tensor:
    """Returns each row's log-prob gap, or NaN if none of its tokens has both log-probs."""
    sums, counts, _ = _gaps_by_row(batch, trainer_logprobs)
    return sums / counts


def rows_by_task(batch: Batch) -> dict[str, Tensor]:
    """Maps "" to the indices of all rows, and "task/NAME/" to those of each task."""
    rows = defaultdict(list)
    for row, task in enumerate(batch.task):
        if task:
            rows[f"task/{task}/"].append(row)
    return {"": torch.arange(len(batch))} | {prefix: torch.tensor(rows[prefix]) for prefix in sorted(rows)}


def grading_failed(batch: Batch) -> Tensor:
    """Returns true for each row that should have been graded but has no reward."""
    return ~batch.reward.isfinite() & (batch.loss_multiplier > 0)


# ---- Stage 1: columns ----


def outcome_columns(batch: Batch, metric_groups: MetricGroup) -> Columns:
    """Returns how each sample turned out: its length, its rewards, and how it ended."""
    lengths = batch.response_ids.lengths
    generated = (batch.loss_multiplier > 0) | (lengths > 0)  # false for a prompt that was too long to sample
    columns = {"length": lengths.double().where(generated, math.nan)}
    if MetricGroup.REWARDS in metric_groups:
        rewards = batch.components | {"mean": batch.reward}
        columns |= {f"reward/{name}": column for name, column in rewards.items()}
        columns["grading_failed"] = grading_failed(batch)
        columns["reward.count"] = batch.reward.isfinite()
        columns["reward.sum"], columns["reward.squares"] = batch.reward, batch.reward.square()
    if MetricGroup.SAMPLING in metric_groups:
        columns["truncated"] = batch.truncated.double().where(generated, math.nan)
        columns["looping"] = batch.looping.double().where(generated, math.nan)
        columns |= _turn_columns(batch)
    return columns


def _turn_columns(batch: Batch) -> Columns:
    """Only an episode in which an environment or agent got a turn has these values."""
    has_turns = batch.turns > 0
    columns = {name: batch.fields[name] for name in ("turns", "cut_turns", "tool_calls", "broken_calls")}
    columns = {
        name: count.double().where(has_turns & (count >= 0), math.nan) for name, count in columns.items()
    }
    if "out_of_turns" in batch:
        columns["out_of_turns"] = batch.out_of_turns.double().where(has_turns, math.nan)
    return columns


def _mask_columns(batch: Batch) -> Columns:
    columns = {metric: reason.holds(batch.reasons) for reason, metric in _METRIC_OF_REASON.items()}
    columns |= {f"mask/num_{rule}_filtered": masked for rule, masked in masks_by_rule(batch).items()}
    columns["unmasked"] = batch.sample_mask > 0
    return columns


def _moment_columns(batch: Batch, config: Config) -> Columns:
    """Returns NAME.count, NAME.sum and NAME.squares for each quantity whose mean or variance is logged."""
    moments = _token_moments(batch, config)
    if "advantage" in batch:
        unmasked = batch.sample_mask > 0
        advantage = batch.advantage.where(unmasked, math.nan)
        moments["advantage"] = torch.stack([unmasked.double(), advantage, advantage.square()], 1)
    columns = {}
    for name, by_row in moments.items():
        columns[f"{name}.count"], columns[f"{name}.sum"], columns[f"{name}.squares"] = by_row.T
    return columns


def _group_columns(batch: Batch, has_advantage: Tensor) -> Columns:
    """Counts groups. Each sample of a group of n holds 1/n, so that the column adds up to the count."""
    _, group, sizes = batch.group.unique(return_inverse=True, return_counts=True)
    share = 1 / sizes[group].double()
    has_signal = torch.isin(group, group[has_advantage])
    return {"groups": share, "groups_without_signal": share.where(~has_signal, 0)}


def _token_moments(batch: Batch, config: Config) -> dict[str, Tensor]:
    """Returns, for each per-token quantity, every unmasked row's count, sum and sum of squares: `[B, 3]`."""
    moments = {"advantage": torch.zeros(len(batch), 3, dtype=torch.float64)}
    names = [name for fields in _TOKEN_FIELD_SETS if all(name in batch for name in fields) for name in fields]
    if not names:
        return moments
    rows = {name: batch.fields[name].rows() for name in names}
    masks = batch.response_mask.rows()
    for i in batch.sample_mask.nonzero().flatten().tolist():
        sampled = slice(None) if masks[i].count_nonzero() == len(masks[i]) else masks[i].nonzero().flatten()
        row = {name: rows[name][i][sampled].double() for name in names}
        for name, values in _token_quantities(row, config):
            if name not in moments:
                moments[name] = torch.zeros_like(moments["advantage"])
            total = values.sum().item()
            if math.isfinite(total):
                moments[name].numpy()[i] = len(values), total, values.dot(values).item()
    return moments


def _token_quantities(row: Mapping[str, Tensor], config: Config) -> Iterator[tuple[str, Tensor]]:
    if "token_advantages" in row:
        yield "advantage", row["token_advantages"]
    if "returns" in row:
        yield "returns", row["returns"]
        yield "value_error", row["returns"] - row["values"]
    if "ref_logprobs" in row:
        yield "kl", kl_estimate(row["old_logprobs"], row["ref_logprobs"], config.algorithm.kl_estimator)
    if "teacher_logprobs" in row:
        yield "teacher_kl", row["old_logprobs"] - row["teacher_logprobs"]


def _gaps_by_row(batch: Batch, trainer_logprobs: Ragged) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the sum, the count and the largest of each row's gaps."""
    # This goes row by row, because a temporary tensor for the whole batch would take gigabytes.
    sums, counts, largest = [], [], []
    for engine, trainer in zip(batch.logprobs.rows(), trainer_logprobs.rows(), strict=True):
        gaps = (engine - trainer).abs_()
        counts.append(int(gaps.lt(math.inf).count_nonzero()))
        sums.append(float(gaps.nan_to_num_(0, 0, 0).sum(dtype=torch.float64)))
        largest.append(float(gaps.max()) if len(gaps) else 0.0)
    return torch.tensor(sums, dtype=torch.float64), torch.tensor(counts), torch.tensor(largest)


# ---- Stage 2: sums ----


def batch_sums(batch: Batch, config: Config) -> SumsByTask:
    """Reduces a batch to the few numbers that `metrics_from_sums` needs."""
    batch = join_episodes(batch)
    metric_groups = load_objective(config).metric_groups
    columns = outcome_columns(batch, metric_groups) | _mask_columns(batch) | _moment_columns(batch, config)
    if MetricGroup.ADVANTAGES in metric_groups:
        columns |= _group_columns(batch, has_advantage=columns["advantage.squares"] > 0)
    return _sum_by_task(columns, batch)


def add_sums(first: SumsByTask, second: SumsByTask) -> SumsByTask:
    """Returns the sums of two batches together."""
    added = {prefix: dict(first.get(prefix, {})) for prefix in first | second}
    for prefix, sums in second.items():
        for name, column_sum in sums.items():
            added[prefix][name] = added[prefix].get(name, ColumnSum()) + column_sum
    return added


def sum_columns(columns: Columns, rows: Tensor) -> Sums:
    sums = {}
    for name, column in columns.items():
        values = column[rows]
        known = values[values.isfinite()].double()
        sums[name] = ColumnSum()
        if len(known):
            sums[name] = ColumnSum(float(known.sum()), len(known), float(known.min()), float(known.max()))
    return sums


def _sum_by_task(columns: Columns, batch: Batch) -> SumsByTask:
    return {prefix: sum_columns(columns, rows) for prefix, rows in rows_by_task(batch).items()}


# ---- Stage 3: metrics ----


def metrics_from_sums(sums: SumsByTask) -> dict[str, float]:
    return _for_each_task(sums, _training_metrics)


def outcome_metrics(sums: Sums, *, reward_prefix: str, other_prefix: str) -> dict[str, float]:
    """Returns the metrics that follow from the sums of `outcome_columns`."""
    metrics = {reward_prefix + name: sums[name].mean for name in sorted(sums) if name.startswith("reward/")}
    if "truncated" in sums:
        metrics[f"{other_prefix}truncated_fraction"] = sums["truncated"].mean
        metrics[f"{other_prefix}looping_fraction"] = sums["looping"].mean
        metrics[f"{other_prefix}cut_turn_fraction"] = _ratio(sums["cut_turns"].total, sums["turns"].total)
        metrics |= {other_prefix + name: sums[name].mean for name in ("turns", "tool_calls", "broken_calls")}
    if "out_of_turns" in sums:
        metrics[f"{other_prefix}out_of_turns_fraction"] = sums["out_of_turns"].mean
    metrics[f"{other_prefix}response_length"] = sums["length"].mean
    if "grading_failed" in sums:
        metrics[f"{other_prefix}num_failed_gradings"] = int(sums["grading_failed"].total)
    return metrics


def only_finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


def _for_each_task(sums: SumsByTask, compute: Callable[[Sums], dict[str, float]]) -> dict[str, float]:
    metrics = {prefix + name: value for prefix in sums for name, value in compute(sums[prefix]).items()}
    return only_finite(metrics)


def _training_outcome_metrics(sums: Sums) -> dict[str, float]:
    metrics = outcome_metrics(sums, reward_prefix="", other_prefix="rollout/")
    metrics["rollout/response_length_max"] = sums["length"].highest
    if "reward.sum" in sums:  # not under reward/, where a component may have any of these names
        metrics["rollout/reward_std"] = math.sqrt(_variance(sums, "reward"))
        metrics["rollout/reward_min"] = sums["reward.sum"].lowest
        metrics["rollout/reward_max"] = sums["reward.sum"].highest
    return metrics


def _training_metrics(sums: Sums) -> dict[str, float]:
    metrics = _training_outcome_metrics(sums)
    metrics["mask/num_samples"] = sums["unmasked"].count
    metrics["mask/num_valid_samples"] = round(sums["unmasked"].total)
    metrics |= {name: round(sums[name].total) for name in sums if name.startswith("mask/")}
    if "groups" in sums:
        metrics["advantage/num_groups"] = round(sums["groups"].total)
        metrics["advantage/num_groups_without_signal"] = round(sums["groups_without_signal"].total)
    metrics["advantage/mean"] = _mean(sums, "advantage")
    metrics["advantage/std"] = math.sqrt(_variance(sums, "advantage"))
    returns_variance = _variance(sums, "returns")
    if returns_variance > 1e-12:  # anything less is the rounding error of equal returns
        metrics["critic/explained_variance"] = 1 - _variance(sums, "value_error") / returns_variance
    metrics["actor/kl"] = _mean(sums, "kl")
    metrics["actor/teacher_kl"] = _mean(sums, "teacher_kl")
    return metrics


def _mean(sums: Sums, name: str) -> float:
    if f"{name}.count" not in sums:
        return math.nan
    return _ratio(sums[f"{name}.sum"].total, sums[f"{name}.count"].total)


def _variance(sums: Sums, name: str) -> float:
    count, total, squares = (
        sums.get(f"{name}.{part}", ColumnSum()).total for part in ("count", "sum", "squares")
    )
    if count <= 1:
        return math.nan
    return max(squares - total * total / count, 0.0) / (count - 1)


def _ratio(numerator: float, denominator: float) -> float:
    return numerator / denominator if denominator else math.nan
