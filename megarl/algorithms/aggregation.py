"""What each row counts for in an optimizer step, and whether it must be computed at all."""

import torch
from torch import Tensor

from megarl.algorithms.policy import POLICY_LOSSES
from megarl.batch import Batch
from megarl.config import Config


def loss_weights(batch: Batch, config: Config) -> Tensor:
    """For one optimizer batch, `w` such that its loss is the sum of `w[row]` times the row's token losses.

    The denominators are fixed here, so that skipping or splitting rows later cannot change them.
    """
    tokens = batch.response_mask.sum()
    weight = batch.sample_mask.where(tokens > 0, 0)
    if not weight.any():
        return weight
    match config.algorithm.loss_aggregation:
        case "token_mean":
            return weight / (weight * tokens).sum()
        case "sequence_mean":
            return weight / (weight.sum() * tokens.clamp(min=1))
        case "constant_length":
            return weight / (weight.sum() * config.rollout.max_new_tokens)


def has_gradient(batch: Batch, config: Config) -> Tensor:
    """The rows that the actor must compute: bool `[B]`."""
    algorithm = config.algorithm
    trains = (batch.sample_mask > 0) & (batch.response_mask.sum() > 0)
    kl_in_loss = config.uses_reference and algorithm.kl_in == "loss"
    if algorithm.entropy_coef or kl_in_loss or algorithm.loss not in POLICY_LOSSES:
        return trains
    if "token_advantages" in batch:
        return trains & torch.tensor(
            [bool(row.any()) for row in batch.token_advantages.rows()], dtype=torch.bool
        )
    return trains & (batch.advantage != 0)
