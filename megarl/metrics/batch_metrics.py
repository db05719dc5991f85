"""The metrics that follow from a batch alone. Each is finite, or absent, and counts episodes."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping

import torch
from torch import Tensor

from megarl.algorithms import kl_estimate
from megarl.algorithms.objectives import MetricGroup, load_objective
from megarl.batch import Batch
from megarl.batch.episodes import join_episodes
from megarl.batch.mask_reasons import Reason, masks_by_rule
from megarl.config import Config
from megarl.metrics.failed_gradings import has_failed, with_failures_wrong

# Named `[B]` tensors, NaN where a row lacks the fact.
type RowFacts = dict[str, Tensor]
# Each fact's sum, and the number of rows that have it. Unlike metrics, several steps' can be merged.
type Totals = dict[str, Tensor]
# By the prefix of their metrics: "" for the whole batch, and `task/NAME/` for each task.
type TotalsByTask = dict[str, Totals]

_REASON_COUNTS = {
    Reason.PROMPT: "mask/num_prompt_filtered",
    Reason.ENV: "mask/num_mask_sample_filtered",
    Reason.TRUNCATED: "mask/num_truncated_filtered",
    Reason.REWARD_ERROR: "mask/num_reward_error_filtered",
    Reason.MISMATCH: "mask/num_mismatch_filtered",
    Reason.CUSTOM: "mask/num_custom_filtered",
}


def rows_by_task(batch: Batch) -> dict[str, Tensor]:
    """All rows, and each task's, by the prefix of their metrics."""
    rows = defaultdict(list)
    for row, task in enumerate(batch.task):
        if task:
            rows[f"task/{task}/"].append(row)
    return {"": torch.arange(len(batch))} | {prefix: torch.tensor(rows[prefix]) for prefix in sorted(rows)}


def reward_metrics(batch: Batch, groups: MetricGroup = MetricGroup.ALL) -> dict[str, float]:
    """Raw rewards over the graded episodes; truncation and length over the generated ones."""
    batch = join_episodes(batch)
    totals = _add_up_by_task(_outcome_facts(batch, groups), batch)
    return _prefixed(totals, lambda own: _outcome_metrics(own, "", "rollout/"))


def sampling_metrics(sampled: Batch, dropped: Collection[int]) -> dict[str, float]:
    """Of dynamic sampling, from all groups that a step used, and the ids of those that it dropped."""
    metrics: dict[str, float] = {}
    for prefix, rows in rows_by_task(sampled).items():
        groups = set(sampled.group[rows].tolist())
        metrics[f"{prefix}rollout/num_groups_sampled"] = len(groups)
        metrics[f"{prefix}rollout/num_groups_dropped"] = len(groups.intersection(dropped))
    return metrics


def batch_metrics(batch: Batch, config: Config) -> dict[str, float]:
    """The reward, mask and advantage metrics of a batch that has its advantages."""
    return summarize(batch_totals(batch, config))


def validation_metrics(batch: Batch, groups: MetricGroup = MetricGroup.ALL) -> dict[str, float]:
    """Rewards and pass@k: of the whole batch, of each task and, where there are several, of each source."""
    batch = join_episodes(batch)
    counted = with_failures_wrong(batch)
    facts, passed, subsets = _outcome_facts(counted, groups), passes(counted), {}
    if MetricGroup.REWARDS in groups:
        facts["failed"] = has_failed(batch)
    for task, rows in rows_by_task(batch).items():
        subsets[f"{task}val/"] = rows
        sources = [batch.data_source[row] for row in rows.tolist()]
        if len(set(sources)) > 1:
            for source in sorted(set(sources)):
                subsets[f"{task}val/{source or 'unnamed'}/"] = rows[[name == source for name in sources]]
    metrics: dict[str, float] = {}
    for prefix, rows in subsets.items():
        totals = _add_up({name: column[rows] for name, column in facts.items()})
        metrics |= _outcome_metrics(totals, prefix, prefix)
        if MetricGroup.REWARDS in groups:
            metrics |= {f"{prefix}pass@{k}": rate for k, rate in _pass_rates(batch.group[rows], passed[rows])}
    return _finite(metrics)


def passes(batch: Batch) -> Tensor:
    """1 for a row that is right and 0 for one that is wrong; NaN where that is unknown."""
    passed = torch.full_like(batch.reward, math.nan)
    kinds = list(zip(batch.task, batch.data_source, strict=True))
    for kind in set(kinds):
        rows = torch.tensor([own == kind for own in kinds])
        passed[rows] = _passed(batch, rows)
    return passed


def batch_totals(batch: Batch, config: Config) -> TotalsByTask:
    """All that `summarize` needs of a batch, in a few numbers."""
    batch = join_episodes(batch)
    groups = load_objective(config).metric_groups
    facts = _outcome_facts(batch, groups) | {
        name: reason.holds(batch.reasons) for reason, name in _REASON_COUNTS.items()
    }
    facts |= {f"mask/num_{name}_filtered": rows for name, rows in masks_by_rule(batch).items()}
    facts["valid"] = batch.sample_mask > 0
    moments = _token_moments(batch, config)
    if "advantage" in batch:
        value = batch.advantage.where(facts["valid"], math.nan)
        moments["advantage"] = torch.stack([facts["valid"].double(), value, value.square()], 1)
    for name, columns in moments.items():
        facts |= dict(zip((f"{name}.count", f"{name}.sum", f"{name}.squares"), columns.T, strict=True))
    if MetricGroup.ADVANTAGES not in groups:
        return _add_up_by_task(facts, batch)
    # A group's facts are spread over its rows, in shares that add up to 1.
    _, group, size = batch.group.unique(return_inverse=True, return_counts=True)
    signal = group[facts["advantage.squares"] > 0]
    facts["group_share"] = 1 / size[group].double()
    facts["idle_group_share"] = facts["group_share"].where(~torch.isin(group, signal), 0)
    return _add_up_by_task(facts, batch)


def summarize(totals: TotalsByTask) -> dict[str, float]:
    """The metrics over all episodes that went into the totals."""
    return _prefixed(totals, _summarize)


def merge(first: TotalsByTask, second: TotalsByTask) -> TotalsByTask:
    merged = {prefix: dict(first.get(prefix, {})) for prefix in first | second}
    for prefix, totals in second.items():
        merged[prefix] |= {name: merged[prefix].get(name, 0) + pair for name, pair in totals.items()}
    return merged


def _prefixed(totals: TotalsByTask, measure: Callable[[Totals], dict[str, float]]) -> dict[str, float]:
    return _finite(
        {prefix + name: value for prefix in totals for name, value in measure(totals[prefix]).items()}
    )


def _summarize(totals: Totals) -> dict[str, float]:
    mean, variance = _mean_and_variance(totals, "advantage")
    returns_variance = _mean_and_variance(totals, "returns")[1]
    # What is left of the variance of equal returns is rounding.
    unexplained = (
        _mean_and_variance(totals, "residual")[1] / returns_variance if returns_variance > 1e-12 else math.nan
    )
    counts = {
        "mask/num_samples": totals["valid"][1],
        "mask/num_valid_samples": totals["valid"][0],
        **{name: totals[name][0] for name in totals if name.startswith("mask/")},
    }
    if "group_share" in totals:
        counts["advantage/num_groups"] = totals["group_share"][0]
        counts["advantage/num_groups_without_signal"] = totals["idle_group_share"][0]
    return (
        _outcome_metrics(totals, "", "rollout/")
        | {name: round(float(count)) for name, count in counts.items()}
        | {
            "advantage/mean": mean,
            "advantage/std": math.sqrt(variance),
            "critic/explained_variance": 1 - unexplained,
            "actor/kl": _mean_and_variance(totals, "kl")[0],
            "actor/teacher_kl": _mean_and_variance(totals, "teacher_kl")[0],
        }
    )


def _add_up_by_task(facts: RowFacts, batch: Batch) -> TotalsByTask:
    return {
        prefix: _add_up({name: column[rows] for name, column in facts.items()})
        for prefix, rows in rows_by_task(batch).items()
    }


def _add_up(facts: RowFacts) -> Totals:
    known = {name: column[column.isfinite()].double() for name, column in facts.items()}
    return {
        name: torch.stack([values.sum(), values.new_tensor(len(values))]) for name, values in known.items()
    }


def _outcome_facts(batch: Batch, groups: MetricGroup) -> RowFacts:
    lengths = batch.response_ids.lengths
    generated = (batch.loss_multiplier > 0) | (lengths > 0)
    facts = {"length": lengths.double().where(generated, math.nan)}
    if MetricGroup.REWARDS in groups:
        rewards = batch.components | {"mean": batch.reward}
        facts |= {f"reward/{name}": column for name, column in rewards.items()}
        facts["failed"] = has_failed(batch)
    if MetricGroup.SAMPLING in groups:
        facts["truncated"] = batch.truncated.double().where(generated, math.nan)
        facts["looping"] = batch.looping.double().where(generated, math.nan)
        facts["turns"] = batch.turns
        facts["cut_turns"] = batch.cut_turns
    return facts


def _outcome_metrics(totals: Totals, reward_prefix: str, prefix: str) -> dict[str, float]:
    def mean(name: str) -> float:
        return float(totals[name][0] / totals[name][1])

    metrics = {reward_prefix + name: mean(name) for name in sorted(totals) if name.startswith("reward/")}
    if "truncated" in totals:
        metrics[f"{prefix}truncated_fraction"] = mean("truncated")
        metrics[f"{prefix}looping_fraction"] = mean("looping")
        metrics[f"{prefix}cut_turn_fraction"] = float(totals["cut_turns"][0] / totals["turns"][0])
    metrics[f"{prefix}response_length"] = mean("length")
    if "failed" in totals:
        metrics[f"{prefix}num_failed_gradings"] = int(totals["failed"][0])
    return metrics


def _token_moments(batch: Batch, config: Config) -> dict[str, Tensor]:
    """For each per-token quantity, its count, sum and sum of squares in each unmasked row: `[B, 3]`."""
    names = ["token_advantages"] if "token_advantages" in batch else []
    for pair in (
        ("returns", "values"),
        ("old_logprobs", "ref_logprobs"),
        ("old_logprobs", "teacher_logprobs"),
    ):
        if all(name in batch for name in pair):
            names += pair
    rows = {name: batch.fields[name].rows() for name in names}
    masks = batch.response_mask.rows()
    moments = {"advantage": torch.zeros(len(batch), 3, dtype=torch.float64)}
    if not names:
        return moments
    for i in batch.sample_mask.nonzero().flatten().tolist():
        sampled = slice(None) if masks[i].count_nonzero() == len(masks[i]) else masks[i].nonzero().flatten()
        row = {name: rows[name][i][sampled].double() for name in names}
        for name, values in _token_quantities(row, config):
            if name not in moments:
                moments[name] = torch.zeros_like(moments["advantage"])
            if math.isfinite(total := values.sum().item()):
                moments[name].numpy()[i] = len(values), total, values.dot(values).item()
    return moments


def _token_quantities(row: Mapping[str, Tensor], config: Config) -> Iterator[tuple[str, Tensor]]:
    if "token_advantages" in row:
        yield "advantage", row["token_advantages"]
    if "returns" in row:
        yield "returns", row["returns"]
        yield "residual", row["returns"] - row["values"]
    if "ref_logprobs" in row:
        yield "kl", kl_estimate(row["old_logprobs"], row["ref_logprobs"], config.algorithm.kl_estimator)
    if "teacher_logprobs" in row:
        yield "teacher_kl", row["old_logprobs"] - row["teacher_logprobs"]


def _mean_and_variance(totals: Totals, name: str) -> tuple[float, float]:
    if f"{name}.count" not in totals:
        return math.nan, math.nan
    count, total, squares = (totals[f"{name}.{part}"][0] for part in ("count", "sum", "squares"))
    variance = (squares - total * total / count).clamp(min=0) / (count - 1) if count > 1 else math.nan
    return float(total / count), float(variance)


def _passed(batch: Batch, rows: Tensor) -> Tensor:
    """For one source's rows, 1 if right and 0 if wrong; NaN if ungraded, or if nothing says what is right."""
    reward = batch.reward[rows]
    accuracy = torch.full_like(reward, math.nan)
    for name in ("acc", "accuracy"):
        if name in batch.components:
            column = batch.components[name][rows]
            accuracy = column.where(column.isfinite(), accuracy)
    is_right_or_wrong = set(reward[reward.isfinite()].tolist()) <= {-1, 0, 1}
    if not accuracy.isfinite().any() and not is_right_or_wrong:
        return accuracy
    score = accuracy.where(accuracy.isfinite(), reward)
    return (score >= 1).double().where(score.isfinite(), math.nan)


def _pass_rates(group: Tensor, passed: Tensor) -> Iterator[tuple[int, float]]:
    """The unbiased pass@k, over the prompts that were sampled and that have a notion of right."""
    _, index, sizes = group.unique(return_inverse=True, return_counts=True)
    samples = max(sizes.tolist(), default=0)
    if samples < 2:
        return
    graded = index[passed.isfinite()].bincount(minlength=len(sizes)).tolist()
    wrong = index[passed == 0].bincount(minlength=len(sizes)).tolist()
    prompts = [(n, w) for n, w in zip(graded, wrong, strict=True) if n]
    for k in sorted({2**power for power in range(samples.bit_length())} | {samples}):
        if k <= max(graded):
            misses = [math.comb(w, min(k, n)) / math.comb(n, min(k, n)) for n, w in prompts]
            yield k, 1 - sum(misses) / len(misses)


def _finite(metrics: Mapping[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}
