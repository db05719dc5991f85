"""The per-token estimators: GAE for PPO, and REINFORCE++.

They see only sampled tokens, so credit passes over an environment's observations. A "baseline row" is
one that counts in the statistics: `batch.votes`.
"""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from megarl.algorithms.advantages.reward_shaping import baseline_tokens, kl_penalties, outcome_reward
from megarl.batch import Batch, Ragged
from megarl.config import Config
from megarl.errors import InputError

_BLOCK = 32


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float, next_value: float = 0.0) -> Tensor:
    """Unwhitened advantages of one response, from the rewards and values of its sampled tokens."""
    values = values.double()
    deltas = rewards.double() - values
    deltas[:-1].add_(values[1:], alpha=gamma)
    deltas[-1:] += gamma * next_value
    return _discounted_sums(deltas, gamma * lam)


def gae_estimator(batch: Batch, config: Config) -> dict[str, Ragged]:
    algorithm = config.algorithm
    values = baseline_tokens(batch, "values", "algorithm.estimator")
    rows = zip(_token_rewards(batch, config), values, _next_values(batch, config), strict=True)
    advantages = [gae(r, v, algorithm.gamma, algorithm.gae_lambda, last) for r, v, last in rows]
    returns = _scatter(batch, map(torch.add, advantages, values))
    return {"token_advantages": _scatter(batch, _whiten(advantages)), "returns": returns}


def reinforce_pp_estimator(batch: Batch, config: Config) -> dict[str, Ragged]:
    returns = [_discounted_sums(row, config.algorithm.gamma) for row in _token_rewards(batch, config)]
    return {"token_advantages": _scatter(batch, _whiten(returns))}


def _token_rewards(batch: Batch, config: Config) -> Iterator[Tensor]:
    """For each baseline row: the KL penalty on every sampled token, and the outcome on the last."""
    penalties = kl_penalties(batch, config)
    lengths = batch.response_mask.sum()[batch.votes].tolist()
    for i, outcome in enumerate(outcome_reward(batch, config)[batch.votes].tolist()):
        rewards = -penalties[i] if penalties else torch.zeros(lengths[i], dtype=torch.float64)
        rewards[-1:] += outcome
        yield rewards


def _next_values(batch: Batch, config: Config) -> list[float]:
    """For each baseline row, what the state after its last token is worth."""
    continues = batch.truncated & (batch.response_mask.sum() > 0) & config.algorithm.bootstrap_truncated
    known = batch.next_value if "next_value" in batch else torch.full((len(batch),), torch.nan)
    next_values = known.where(continues, 0)[batch.votes]
    if not next_values.isfinite().all():
        raise InputError("algorithm.bootstrap_truncated: a truncated row lacks a finite next_value")
    return next_values.tolist()


def _discounted_sums(terms: Tensor, decay: float) -> Tensor:
    """`out[t] = terms[t] + decay * out[t + 1]`: within blocks by a matrix, across blocks by recursion."""
    if decay == 1:
        return terms.flip(0).cumsum(0).flip(0)
    within, across = _block_weights(decay)
    blocks = torch.nn.functional.pad(terms, (0, -len(terms) % _BLOCK)).view(-1, _BLOCK) @ within
    if len(blocks) > 1:
        blocks[:-1].addr_(_discounted_sums(blocks[1:, 0], decay**_BLOCK), across)
    return blocks.flatten()[: len(terms)]


@functools.cache
def _block_weights(decay: float) -> tuple[Tensor, Tensor]:
    place = torch.arange(_BLOCK, dtype=torch.float64)
    return (decay ** (place[:, None] - place).abs()).tril(), decay ** (_BLOCK - place)


def _whiten(rows: list[Tensor]) -> Iterator[Tensor]:
    """Normalises over all rows' tokens. It works row by row, since a row fits the CPU's cache."""
    count = sum(map(len, rows))
    # Measured from one of the values, the mean of equal values is exactly that value.
    origin = next((row[0].item() for row in rows if len(row)), 0.0)
    mean = origin + sum((row - origin).sum().item() for row in rows) / max(count, 1)
    variance = sum((row - mean).square_().sum().item() for row in rows) / max(count - 1, 1)
    return ((row - mean).div_(math.sqrt(variance + 1e-8)) for row in rows)


def _scatter(batch: Batch, rows: Iterable[Tensor]) -> Ragged:
    """Puts each baseline row's numbers on its sampled tokens, with 0 everywhere else."""
    mask = batch.response_mask
    result = mask.like(torch.zeros(len(mask.values), dtype=torch.float64))
    targets = itertools.compress(zip(result.rows(), mask.rows(), strict=True), batch.votes.tolist())
    for (target, sampled), row in zip(targets, rows, strict=True):
        if len(row) == len(target):
            target.copy_(row)
        else:
            target.masked_scatter_(sampled, row)
    return result
