"""Decides which samples train, which vote in statistics, and why."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megarl.batch import Batch
from megarl.batch.episodes import EpisodeIndex
from megarl.batch.reasons import Reason
from megarl.config import Config
from megarl.errors import InputError
from megarl.plugins import load_plugin


def apply_mask(batch: Batch, config: Config) -> Batch:
    """The batch with `reasons`, `sample_mask` and `votes`. A row's reason is its whole episode's."""
    mask, episodes = config.mask, EpisodeIndex(batch)

    def in_episode(rows: Tensor) -> Tensor:
        return episodes.any(rows)[episodes.of_row]

    unused_prompt = in_episode(batch.loss_multiplier == 0)
    holds = {
        Reason.PROMPT: unused_prompt,
        Reason.ENV: batch.mask_sample & mask.env_flags,
        Reason.TRUNCATED: batch.truncated & mask.overlong_filtering,
        Reason.REWARD_ERROR: ~batch.reward.isfinite() & ~unused_prompt & config.uses_reward,
        Reason.MISMATCH: batch.logprob_gap > (mask.max_logprob_gap or torch.inf),
        Reason.CUSTOM: _apply_rules(batch, config),
    }
    reasons = torch.stack(
        [torch.where(in_episode(rows), reason.value, 0) for reason, rows in holds.items()]
    ).sum(0)
    tolerated = sum({Reason[name.upper()].value for name in mask.keep_in_baseline})
    return batch.replace(
        reasons=reasons,
        sample_mask=batch.loss_multiplier.where(reasons == 0, 0),
        votes=(reasons & ~tolerated) == 0,
    )


def load_rules(config: Config) -> dict[str, Callable[[Batch], Any]]:
    return {spec: load_plugin("mask.rules", spec) for spec in config.mask.rules}


def _apply_rules(batch: Batch, config: Config) -> Tensor:
    masked = torch.zeros(len(batch), dtype=torch.bool)
    for spec, rule in load_rules(config).items():
        result = rule(batch)
        try:
            masked |= torch.as_tensor(result, dtype=torch.bool).reshape(len(batch))
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"mask.rules: {spec} must return a bool for each of {len(batch)} rows") from None
    return masked
