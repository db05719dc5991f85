"""What each row counts for in an optimizer step, and whether it must be computed at all."""

from torch import Tensor

from megarl.algorithms.policy_losses import POLICY_LOSSES
from megarl.algorithms.task_settings import response_caps
from megarl.batch import Batch
from megarl.batch.episodes import EpisodeIndex
from megarl.config import Config


def loss_weights(batch: Batch, config: Config) -> Tensor:
    """For one optimizer batch, `w` such that its loss is the sum of `w[row]` times the row's token losses.

    The denominators are fixed here, so that skipping or splitting rows later cannot change them.
    """
    shares, denominator = loss_shares(batch, config)
    return shares / denominator if denominator else shares


def loss_shares(batch: Batch, config: Config) -> tuple[Tensor, float]:
    """The loss weights before their division, and the denominator, which adds up over parts of a batch."""
    tokens = batch.response_mask.sum()
    weight = batch.sample_mask.where(tokens > 0, 0)
    episodes = EpisodeIndex(batch)
    aggregation = "token_mean" if config.is_supervised else config.algorithm.loss_aggregation
    match aggregation:
        case "token_mean":
            return weight, float((weight * tokens).sum())
        case "sequence_mean":
            of_episode = episodes.sum(tokens)[episodes.of_row]
            return weight / of_episode.clamp(min=1), float(episodes.max(weight).sum())
        case "constant_length":
            return weight, float(episodes.max(weight * response_caps(batch, config)).sum())


def has_gradient(batch: Batch, config: Config) -> Tensor:
    """The rows that the actor must compute: bool `[B]`."""
    algorithm = config.algorithm
    trains = (batch.sample_mask > 0) & (batch.response_mask.sum() > 0)
    if algorithm.objective != "rl":
        return trains
    kl_in_loss = config.uses_reference and algorithm.kl_in == "loss"
    if algorithm.entropy_coef or kl_in_loss or algorithm.loss not in POLICY_LOSSES:
        return trains
    if "token_advantages" in batch:
        return trains & batch.token_advantages.any()
    return trains & (batch.advantage != 0)
