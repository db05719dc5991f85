"""Importance sampling corrects for an engine that is stale, quantised, or just rounds differently.

A token's *ratio* is its probability in the trainer, before the step, over that in the engine.
"""

import torch
from torch import Tensor

from megarl.algorithms.kl import MAX_LOG_RATIO
from megarl.algorithms.trained_tokens import TrainedTokens, mean_over_rows
from megarl.batch import Batch
from megarl.batch.episodes import EpisodeIndex
from megarl.config import Config


def importance_weights(tokens: TrainedTokens, old_logprobs: Tensor, config: Config) -> Tensor:
    """Returns the factor on each token's policy loss. A factor of 0 leaves the denominator as it is."""
    algorithm, batch = config.algorithm, tokens.batch
    log_ratio = old_logprobs - tokens.per_token(batch.logprobs)  # NaN where the engine gave no log-prob
    if algorithm.importance_level == "sequence" and "episode_log_ratio" in batch:
        log_ratio = tokens.per_row(batch.episode_log_ratio)
    elif algorithm.importance_level == "sequence":
        row, is_known = tokens.row.to(log_ratio.device), ~log_ratio.isnan()
        log_ratio = mean_over_rows(log_ratio.nan_to_num(), row) / mean_over_rows(is_known.to(log_ratio), row)

    ratio = log_ratio.clamp(max=MAX_LOG_RATIO).exp()
    weight = ratio.clamp(algorithm.importance_floor, algorithm.importance_cap)
    if algorithm.importance == "mask":
        is_masked = (weight != ratio) & ~ratio.isnan()
        weight = weight.where(~is_masked, 0)
        tokens.log("importance_masked_fraction", is_masked)
    weight = weight.where(~ratio.isnan(), 1)
    tokens.log("importance_weight", weight)
    return weight


def needs_episode_ratios(config: Config) -> bool:
    """Whether an episode's ratio may span rows. They may go to different ranks, so it is computed first."""
    has_agent = any(task.rollout.agent for task in config.task_configs.values())
    return config.algorithm.importance_level == "sequence" and bool(has_agent or config.rollout.from_file)


def add_episode_ratios(batch: Batch) -> Batch:
    """Gives each row the mean log-ratio of all sampled tokens of its episode."""
    sums = torch.zeros(len(batch), dtype=torch.float64)
    counts = torch.zeros(len(batch), dtype=torch.float64)
    rows = zip(batch.old_logprobs.rows(), batch.logprobs.rows(), batch.response_mask.rows(), strict=True)
    for row, (trainer, engine, is_sampled) in enumerate(rows):
        log_ratios = (trainer - engine)[is_sampled].double()
        sums[row], counts[row] = log_ratios.nansum(), (~log_ratios.isnan()).sum()
    episodes = EpisodeIndex(batch)
    return batch.replace(episode_log_ratio=(episodes.sum(sums) / episodes.sum(counts))[episodes.of_row])
