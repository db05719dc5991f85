"""The actor's and the critic's loss for one micro-batch, weighted so that micro-batches add up."""

import torch
from torch import Tensor

from megarl.algorithms.kl import kl_estimate, kl_loss
from megarl.algorithms.policy_losses import PolicyTokens, load_policy_loss
from megarl.batch import Batch, Ragged
from megarl.config import Config
from megarl.errors import InputError


def actor_loss(
    batch: Batch, logprobs: Tensor, entropy: Tensor, config: Config
) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss, and detached sums over its tokens. The tensors have an entry for each sampled token."""
    algorithm = config.algorithm
    trained = _TrainedTokens(batch, logprobs)
    logprobs, entropy = trained.output(logprobs), trained.output(entropy)
    if config.is_supervised:
        return trained.reduce(-logprobs, {"entropy": entropy})
    old = trained.per_token(batch.old_logprobs) if "old_logprobs" in batch else logprobs.detach()
    if "token_advantages" in batch:
        advantages = trained.per_token(batch.token_advantages)
    else:
        advantages = trained.per_row(batch.advantage)
    if config.is_distilling:
        advantages = advantages + (trained.per_token(batch.teacher_logprobs) - old)

    tokens = PolicyTokens(logprobs, entropy, old, advantages, trained.row.to(logprobs.device))
    losses, clipped = _policy_loss(tokens, config)
    logged = {
        "entropy": entropy,
        "clip_fraction": clipped,
        "approx_kl": kl_estimate(old, logprobs.detach(), "k3"),
    }
    if algorithm.importance_cap is not None:
        engine = trained.per_token(batch.logprobs)
        weight = (old - engine).exp().clamp(max=algorithm.importance_cap).where(~engine.isnan(), 1)
        losses = losses * weight
        logged["importance_weight"] = weight
    if algorithm.entropy_coef:
        losses = losses - algorithm.entropy_coef * entropy
    if config.uses_reference and algorithm.kl_in == "loss":
        reference = trained.per_token(batch.ref_logprobs)
        losses = losses + algorithm.kl_coef * kl_loss(logprobs, reference, algorithm.kl_estimator)
    return trained.reduce(losses, logged)


def critic_loss(batch: Batch, values: Tensor, config: Config) -> tuple[Tensor, dict[str, Tensor]]:
    """The clipped value loss, and detached sums over its tokens. `batch.values` are the old values."""
    trained = _TrainedTokens(batch, values)
    values, returns = trained.output(values), trained.per_token(batch.returns)
    errors = worst = (values - returns).square()
    if (clip := config.critic.value_clip) is not None:
        old = trained.per_token(batch.values)
        bounded = (values.clamp(old - clip, old + clip) - returns).square()
        worst = torch.where(bounded > errors, bounded, errors)
    return trained.reduce(worst / 2, {"clip_fraction": worst > errors})


def _policy_loss(tokens: PolicyTokens, config: Config) -> tuple[Tensor, Tensor]:
    result = load_policy_loss(config)(tokens, config)
    losses, clipped = result if isinstance(result, tuple) else (result, torch.zeros_like(tokens.advantages))
    if not isinstance(losses, Tensor) or losses.shape != tokens.logprobs.shape:
        raise InputError(f"algorithm.loss: {config.algorithm.loss} must return one loss for each token")
    return losses, clipped


class _TrainedTokens:
    """Picks the sampled tokens of rows that have weight, on the model's device.

    The others are dropped, not multiplied by 0, so that a NaN among them reaches no sum or gradient.
    """

    def __init__(self, batch: Batch, output: Tensor) -> None:
        mask = batch.response_mask
        sampled = mask.values.nonzero().flatten()
        if output.shape != sampled.shape:
            raise ValueError(f"expected outputs for {len(sampled)} tokens, not {list(output.shape)}")
        row = mask.spread(torch.arange(len(batch)))[sampled]
        kept = (batch.loss_weight[row] > 0).nonzero().flatten()
        self.row, self._places, self._like = row[kept], sampled[kept], output
        self._kept = kept.to(output.device) if len(kept) < len(sampled) else None
        self._weight = self.per_row(batch.loss_weight)

    def output(self, values: Tensor) -> Tensor:
        return values if self._kept is None else values[self._kept]

    def per_token(self, field: Ragged) -> Tensor:
        return field.values[self._places].to(self._like)

    def per_row(self, field: Tensor) -> Tensor:
        return field[self.row].to(self._like)

    def reduce(self, losses: Tensor, logged: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        sums = {name: values.detach().sum(dtype=self._like.dtype) for name, values in logged.items()}
        return (self._weight * losses).sum(), sums
