"""Decides which samples train, which vote in statistics, and why."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megarl.batch import Batch
from megarl.batch.episodes import EpisodeIndex
from megarl.batch.mask_reasons import Reason
from megarl.config import Config
from megarl.config.schema.mask import rule_name
from megarl.errors import InputError
from megarl.utils.plugins import load_plugin


def apply_mask(batch: Batch, config: Config) -> Batch:
    """The batch with `reasons`, `sample_mask` and `votes`. A row's reason is its whole episode's."""
    mask, episodes = config.mask, EpisodeIndex(batch)

    def in_episode(rows: Tensor) -> Tensor:
        return episodes.any(rows)[episodes.of_row]

    unused_prompt = in_episode(batch.loss_multiplier == 0)
    spared_loop = batch.looping & mask.train_on_loops
    built_in = {
        Reason.PROMPT: unused_prompt,
        Reason.ENV: batch.mask_sample & mask.env_flags,
        Reason.TRUNCATED: batch.truncated & ~spared_loop & mask.overlong_filtering,
        Reason.REWARD_ERROR: ~batch.reward.isfinite() & ~unused_prompt & config.uses_reward,
        Reason.MISMATCH: batch.logprob_gap > (mask.max_logprob_gap or torch.inf),
    }
    by_rule = {name: in_episode(rows) for name, rows in _apply_rules(batch, config).items()}
    holds = [(reason, str(reason.name).lower(), in_episode(rows)) for reason, rows in built_in.items()]
    holds += [(Reason.CUSTOM, name, rows) for name, rows in by_rule.items()]

    reasons, votes = torch.zeros(len(batch), dtype=torch.int64), torch.ones(len(batch), dtype=torch.bool)
    for reason, name, rows in holds:
        reasons[rows] |= reason.value
        if name not in mask.keep_in_baseline:
            votes &= ~rows
    if named := {name: rows for name, rows in by_rule.items() if name != "custom"}:
        batch = batch.replace(masked_by_rule=named)
    return batch.replace(
        reasons=reasons, sample_mask=batch.loss_multiplier.where(reasons == 0, 0), votes=votes
    )


def load_rules(config: Config) -> dict[str, Callable[[Batch], Any]]:
    return {spec: load_plugin("mask.rules", spec) for spec in config.mask.rules}


def _apply_rules(batch: Batch, config: Config) -> dict[str, Tensor]:
    """The rows that they mask, by name. Rules that have the same name are one reason."""
    masked: dict[str, Tensor] = {}
    for spec, rule in load_rules(config).items():
        result = rule(batch)
        try:
            rows = torch.as_tensor(result, dtype=torch.bool).reshape(len(batch))
        except (TypeError, ValueError, RuntimeError):
            raise InputError(f"mask.rules: {spec} must return a bool for each of {len(batch)} rows") from None
        masked[rule_name(spec)] = rows | masked.get(rule_name(spec), False)
    return masked
