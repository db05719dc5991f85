"""Loss aggregation: how much each row counts in an optimizer step, and whether it is computed at all."""

from torch import Tensor

from megarl.algorithms.advantages.reward_shaping import response_caps
from megarl.algorithms.objectives import load_objective
from megarl.batch import Batch
from megarl.batch.episodes import EpisodeIndex
from megarl.config import Config


def loss_weights(batch: Batch, config: Config) -> Tensor:
    """A weight for each row, such that the step's loss is the weighted sum of all token losses.

    The weights hold the denominator of the whole optimizer batch, so skipping or splitting rows later
    cannot change it. Under `token_mean`, with unmasked rows of 30 and 10 tokens, both weights are 1/40.
    """
    numerators, denominator = loss_shares(batch, config)
    return numerators / denominator if denominator else numerators


def loss_shares(batch: Batch, config: Config) -> tuple[Tensor, float]:
    """The loss weights' numerators, and their denominator, which adds up over the parts of a batch."""
    tokens = batch.response_mask.sum()
    weight = batch.sample_mask.where(tokens > 0, 0)
    episodes = EpisodeIndex(batch)
    match aggregation := load_objective(config).loss_aggregation:
        case "token_mean":
            return weight, float((weight * tokens).sum())
        case "sequence_mean":
            episode_tokens = episodes.sum(tokens)[episodes.of_row]
            return weight / episode_tokens.clamp(min=1), float(episodes.max(weight).sum())
        case "constant_length":
            return weight, float(episodes.max(weight * response_caps(batch, config)).sum())
        case _:
            raise ValueError(f"{aggregation!r} is not one of the values of algorithm.loss_aggregation")


def has_gradient(batch: Batch, config: Config) -> Tensor:
    """The rows that the actor must compute: bool `[B]`. The others still count in the denominator."""
    is_unmasked = (batch.sample_mask > 0) & (batch.response_mask.sum() > 0)
    return is_unmasked & load_objective(config).may_have_gradient(batch)
