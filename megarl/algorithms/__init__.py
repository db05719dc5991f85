"""Masks, advantages and losses, as pure torch functions of a batch and the config."""

from megarl.algorithms.advantages.estimation import add_advantages, estimator_reads_tokens, load_estimator
from megarl.algorithms.advantages.group_baselines import informative_groups
from megarl.algorithms.advantages.token_level import gae
from megarl.algorithms.aggregation import has_gradient, loss_shares, loss_weights
from megarl.algorithms.kl import kl_estimate
from megarl.algorithms.losses import actor_loss, critic_loss
from megarl.algorithms.lr_schedule import learning_rate
from megarl.algorithms.masks import apply_mask, load_rules
from megarl.algorithms.objectives.distill import add_teacher_advantages
from megarl.algorithms.policy_losses import PolicyTokens, load_policy_loss
from megarl.config import Config

__all__ = [
    "PolicyTokens",
    "actor_loss",
    "add_advantages",
    "add_teacher_advantages",
    "apply_mask",
    "check_plugins",
    "critic_loss",
    "estimator_reads_tokens",
    "gae",
    "has_gradient",
    "informative_groups",
    "kl_estimate",
    "learning_rate",
    "loss_shares",
    "loss_weights",
]


def check_plugins(config: Config) -> None:
    """Raises an InputError for an estimator, loss or mask rule that is unknown or does not import."""
    load_estimator(config)
    load_policy_loss(config)
    load_rules(config)
