"""The policy losses. Each gives a loss for every token, and says which tokens it clipped."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from megarl.algorithms.kl import MAX_LOG_RATIO
from megarl.config import Config
from megarl.errors import InputError
from megarl.utils.plugins import load_plugin


@dataclass(frozen=True)
class PolicyTokens:
    """The trained tokens of a micro-batch: flat tensors of one length, on one device, in row order."""

    logprobs: Tensor  # with gradient
    entropy: Tensor  # with gradient
    old_logprobs: Tensor
    advantages: Tensor
    row: Tensor  # which row of the micro-batch each token is from

    def row_mean(self, values: Tensor) -> Tensor:
        """Gives each token the mean of `values` over its row's response."""
        counts = self.row.bincount()
        sums = counts.new_zeros(len(counts), dtype=torch.float64).index_add(0, self.row, values.double())
        return (sums[self.row] / counts[self.row]).to(values.dtype)


def clipped(tokens: PolicyTokens, config: Config) -> tuple[Tensor, Tensor]:
    """PPO's clipped surrogate, which GRPO and DAPO use too."""
    return _surrogate(_ratio(tokens.logprobs - tokens.old_logprobs), tokens.advantages, config)


def gspo(tokens: PolicyTokens, config: Config) -> tuple[Tensor, Tensor]:
    """GSPO clips one ratio for the whole response: the geometric mean of its tokens' ratios."""
    # Each token has that ratio's value but its own gradient, so that per-token advantages work too.
    logprobs = tokens.logprobs.detach()
    log_ratio = tokens.row_mean(logprobs - tokens.old_logprobs) + (tokens.logprobs - logprobs)
    return _surrogate(_ratio(log_ratio), tokens.advantages, config)


def cispo(tokens: PolicyTokens, config: Config) -> tuple[Tensor, Tensor]:
    """CISPO clips the importance weight, not the update, so every token keeps a gradient."""
    ratio = _ratio(tokens.logprobs.detach() - tokens.old_logprobs)
    weight = ratio.clamp(1 - config.algorithm.clip_low, 1 + config.algorithm.clip_high)
    return -weight * tokens.advantages * tokens.logprobs, weight != ratio


POLICY_LOSSES = {"clipped": clipped, "gspo": gspo, "cispo": cispo}


def load_policy_loss(config: Config) -> Callable[[PolicyTokens, Config], Any]:
    return load_plugin("algorithm.loss", config.algorithm.loss, POLICY_LOSSES)


def policy_loss(tokens: PolicyTokens, config: Config) -> tuple[Tensor, Tensor]:
    """Calls the loss that `algorithm.loss` names. A user's own need not say which tokens it clipped."""
    result = load_policy_loss(config)(tokens, config)
    losses, clipped = result if isinstance(result, tuple) else (result, torch.zeros_like(tokens.advantages))
    if not isinstance(losses, Tensor) or losses.shape != tokens.logprobs.shape:
        raise InputError(f"algorithm.loss: {config.algorithm.loss} must return one loss for each token")
    return losses, clipped


def _ratio(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def _surrogate(ratio: Tensor, advantages: Tensor, config: Config) -> tuple[Tensor, Tensor]:
    """PPO's pessimistic bound, written as a clamp on the side where the ratio would gain."""
    algorithm = config.algorithm
    bounded = torch.where(
        advantages > 0,
        ratio.clamp(max=1 + algorithm.clip_high),
        ratio.clamp(1 - algorithm.clip_low, algorithm.dual_clip),
    )
    return -advantages * bounded, (bounded != ratio) & (advantages != 0)
