"""What is taken from the raw reward before advantages are estimated. Each row is a whole episode."""

import torch
from torch import Tensor

from megarl.algorithms.kl import kl_estimate
from megarl.algorithms.task_settings import response_caps, setting_by_row
from megarl.batch import Batch
from megarl.config import Config
from megarl.errors import InputError


def overlong_fraction(batch: Batch, config: Config) -> Tensor:
    """How far each response reaches into the soft penalty's buffer, from 0 to 1."""
    buffer = setting_by_row(batch, config, lambda own: own.reward.overlong_buffer)
    excess = batch.response_ids.lengths - (response_caps(batch, config) - buffer)
    return (excess / buffer).clamp(0, 1).where(buffer > 0, 0)


def overlong_penalty(batch: Batch, config: Config) -> Tensor:
    """What the soft penalty would take from each response at its cap."""
    return setting_by_row(batch, config, lambda own: own.reward.overlong_penalty)


def outcome_reward(batch: Batch, config: Config) -> Tensor:
    """The raw reward less the soft overlong penalty."""
    return batch.reward - overlong_penalty(batch, config) * overlong_fraction(batch, config)


def kl_penalties(batch: Batch, config: Config) -> list[Tensor] | None:
    """For each voter, what the KL takes from each sampled token; None if no KL is in the reward."""
    algorithm = config.algorithm
    if not config.uses_reference or algorithm.kl_in != "reward":
        return None
    old, ref = (voters_tokens(batch, name, "algorithm.kl_in") for name in ("old_logprobs", "ref_logprobs"))
    return [
        algorithm.kl_coef * kl_estimate(policy.double(), reference.double(), algorithm.kl_estimator)
        for policy, reference in zip(old, ref, strict=True)
    ]


def shaped_reward(batch: Batch, config: Config) -> Tensor:
    """One number a row: the outcome reward less the row's whole KL penalty."""
    reward = outcome_reward(batch, config)
    if penalties := kl_penalties(batch, config):
        reward[batch.votes] -= torch.stack([row.sum() for row in penalties])
    return reward


def voters_tokens(batch: Batch, name: str, key: str) -> list[Tensor]:
    """For each voter, a per-token field on its sampled tokens. `key` is the setting that needs it."""
    voters = batch.votes.nonzero().flatten().tolist()
    if not voters:
        return []
    if name not in batch:
        raise InputError(f"{key}: this setting needs {name}, which the rollouts lack")
    rows, masks = batch.fields[name].rows(), batch.response_mask.rows()
    sampled = [rows[i] if masks[i].count_nonzero() == len(masks[i]) else rows[i][masks[i]] for i in voters]
    if lacking := sum(not row.sum().isfinite() for row in sampled):
        raise InputError(f"{key}: this setting needs finite {name}, which {lacking} voting rows lack")
    return sampled
