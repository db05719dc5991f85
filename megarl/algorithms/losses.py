"""The actor's and the critic's loss for one micro-batch, weighted so that micro-batches add up.

Each takes the model's outputs for every sampled token. It returns the loss, and the sums of what is logged.
"""

import torch
from torch import Tensor

from megarl.algorithms.objectives import load_objective
from megarl.algorithms.trained_tokens import TrainedTokens
from megarl.batch import Batch
from megarl.config import Config
from megarl.errors import LossError


def actor_loss(
    batch: Batch, logprobs: Tensor, entropy: Tensor, config: Config
) -> tuple[Tensor, dict[str, Tensor]]:
    tokens = TrainedTokens(batch, logprobs)
    logprobs, entropy = tokens.select(logprobs), tokens.select(entropy)
    tokens.log("entropy", entropy)
    losses = load_objective(config).token_losses(tokens, logprobs, entropy)
    if not isinstance(losses, Tensor) or losses.shape != logprobs.shape:
        raise LossError(
            f"algorithm.objective: {config.algorithm.objective} must give one loss for each token"
        )
    return tokens.weighted_sum(losses), tokens.logged_sums


def mtp_loss(batch: Batch, logprobs: Tensor, config: Config) -> tuple[Tensor, dict[str, Tensor]]:
    """The cross-entropy of the multi-token prediction layer, on the policy's tokens and with its weights."""
    tokens = TrainedTokens(batch, logprobs)
    losses = -tokens.select(logprobs)
    tokens.log("mtp_loss", losses)
    return config.actor.mtp_coef * tokens.weighted_sum(losses), tokens.logged_sums


def critic_loss(batch: Batch, values: Tensor, config: Config) -> tuple[Tensor, dict[str, Tensor]]:
    """PPO's clipped value loss. `batch.values` are the values from before the step."""
    tokens = TrainedTokens(batch, values)
    values, returns = tokens.select(values), tokens.per_token(batch.returns)
    errors = worst_errors = (values - returns).square()
    if (clip := config.critic.value_clip) is not None:
        old_values = tokens.per_token(batch.values)
        clipped_errors = (values.clamp(old_values - clip, old_values + clip) - returns).square()
        worst_errors = torch.where(clipped_errors > errors, clipped_errors, errors)
    tokens.log("clip_fraction", worst_errors > errors)
    return tokens.weighted_sum(worst_errors / 2), tokens.logged_sums
