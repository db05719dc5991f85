"""The mathematics of a step, as pure torch functions of a batch and the config.

A batch passes through them in this order:

1. `masks.py` decides which samples train.
2. The objective, in `objectives/`, adds its targets. For RL these come from `advantages/`.
3. `aggregation.py` gives each row a loss weight.
4. `losses.py` runs on the trainer's ranks, and sums the objective's token losses by those weights.
"""

from megarl.algorithms.advantages import add_advantages, load_estimator
from megarl.algorithms.advantages.group_baselines import informative_groups
from megarl.algorithms.advantages.token_level import gae
from megarl.algorithms.aggregation import has_gradient, loss_shares, loss_weights
from megarl.algorithms.kl import kl_estimate
from megarl.algorithms.losses import actor_loss, critic_loss, mtp_loss
from megarl.algorithms.lr_schedule import learning_rate
from megarl.algorithms.masks import apply_mask, load_rules
from megarl.algorithms.objectives import load_objective
from megarl.algorithms.policy_losses import PolicyTokens, load_policy_loss
from megarl.config import Config
from megarl.config.unused_keys import warn_of_unused_keys

__all__ = [
    "PolicyTokens",
    "actor_loss",
    "add_advantages",
    "apply_mask",
    "check_plugins",
    "critic_loss",
    "gae",
    "has_gradient",
    "informative_groups",
    "kl_estimate",
    "learning_rate",
    "load_objective",
    "loss_shares",
    "loss_weights",
    "mtp_loss",
    "warn_of_ignored_keys",
]


def check_plugins(config: Config) -> None:
    """Raises an InputError for an objective, estimator, loss or mask rule that does not load."""
    load_objective(config)
    load_estimator(config)
    load_policy_loss(config)
    load_rules(config)


def warn_of_ignored_keys(config: Config) -> None:
    """Warns of each key that is set and that the objective ignores. Loading a config cannot know these."""
    warn_of_unused_keys(config, lambda task_config: load_objective(task_config).unused_keys())
