"""The penalties that are subtracted from the raw reward: DAPO's soft overlong penalty, and the KL.

Each row is a whole episode here. A "baseline row" is one that counts in its group's baseline: `batch.votes`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from megarl.algorithms.kl import kl_estimate
from megarl.batch import Batch
from megarl.config import Config
from megarl.errors import InputError


def response_caps(batch: Batch, config: Config) -> Tensor:
    return _task_setting(batch, config, lambda task: task.rollout.max_new_tokens)


def overlong_fraction(batch: Batch, config: Config) -> Tensor:
    """How far each response reaches into the soft penalty's buffer, from 0 to 1."""
    buffer = _task_setting(batch, config, lambda task: task.reward.overlong_buffer)
    excess = batch.response_ids.lengths - (response_caps(batch, config) - buffer)
    return (excess / buffer).clamp(0, 1).where(buffer > 0, 0)


def overlong_penalty(batch: Batch, config: Config) -> Tensor:
    """What the soft penalty would take from each response at its cap."""
    return _task_setting(batch, config, lambda task: task.reward.overlong_penalty)


def outcome_reward(batch: Batch, config: Config) -> Tensor:
    """The raw reward minus the soft overlong penalty."""
    return batch.reward - overlong_penalty(batch, config) * overlong_fraction(batch, config)


def kl_penalties(batch: Batch, config: Config) -> list[Tensor] | None:
    """For each baseline row, each sampled token's KL penalty. None if the KL is not in the reward."""
    algorithm = config.algorithm
    if not algorithm.has_kl_in_reward:
        return None
    old = baseline_tokens(batch, "old_logprobs", "algorithm.kl_in")
    ref = baseline_tokens(batch, "ref_logprobs", "algorithm.kl_in")
    return [
        algorithm.kl_coef * kl_estimate(policy.double(), reference.double(), algorithm.kl_estimator)
        for policy, reference in zip(old, ref, strict=True)
    ]


def shaped_reward(batch: Batch, config: Config) -> Tensor:
    """Each row's outcome reward minus its whole KL penalty."""
    reward = outcome_reward(batch, config)
    if penalties := kl_penalties(batch, config):
        reward[batch.votes] -= torch.stack([row.sum() for row in penalties])
    return reward


def baseline_tokens(batch: Batch, name: str, key: str) -> list[Tensor]:
    """For each baseline row, a per-token field at its sampled tokens. Errors name the config `key`."""
    counted = batch.votes.nonzero().flatten().tolist()
    if not counted:
        return []
    if name not in batch:
        raise InputError(f"{key}: this setting needs {name}, which the rollouts lack")
    rows, masks = batch.fields[name].rows(), batch.response_mask.rows()
    sampled = [rows[i] if masks[i].count_nonzero() == len(masks[i]) else rows[i][masks[i]] for i in counted]
    if lacking := sum(not row.sum().isfinite() for row in sampled):
        raise InputError(
            f"{key}: this setting needs finite {name}, which {lacking} rows of the baseline lack"
        )
    return sampled


def _task_setting(batch: Batch, config: Config, read: Callable[[Config], float]) -> Tensor:
    """For each row, the value that `read` finds in its task's config: float64 `[B]`."""
    values = {task: read(config.for_task(task)) for task in set(batch.task)}
    return torch.tensor([values[task] for task in batch.task], dtype=torch.float64)
