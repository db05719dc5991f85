"""Estimates of a KL divergence from sampled tokens."""

import torch
from torch import Tensor

# exp(20) leaves room in float32 for the sums and squares that follow.
MAX_LOG_RATIO = 20.0


def kl_estimate(logprobs: Tensor, reference: Tensor, kind: str) -> Tensor:
    """Each token's estimate of KL(policy || reference), for tokens sampled from the policy."""
    log_ratio = logprobs - reference
    if kind == "k1":
        return log_ratio
    if kind == "k2":
        return log_ratio.square() / 2
    log_ratio = log_ratio.clamp(min=-MAX_LOG_RATIO)
    return torch.expm1(-log_ratio) + log_ratio


def kl_loss(logprobs: Tensor, reference: Tensor, kind: str) -> Tensor:
    """The estimate, with a gradient that pulls towards the reference."""
    if kind != "k1":
        return kl_estimate(logprobs, reference, kind)
    # k1's own gradient ignores the reference and averages to 0. The divergence's true one is k2's.
    k2 = kl_estimate(logprobs, reference, "k2")
    return kl_estimate(logprobs.detach(), reference, "k1") + (k2 - k2.detach())
