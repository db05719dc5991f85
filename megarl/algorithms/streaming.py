"""Decides whether the update is streamed: the actor trains on finished groups while others are sampled."""

from megarl.algorithms.objectives import load_objective
from megarl.algorithms.roles import uses_engines
from megarl.config import Config

# Parts of the names of Megatron's settings under which a row's gradient depends on the rows beside it.
_MIXING_ROWS = (
    "loss_coeff",
    "dropout",
    "jitter",
    "capacity",
    "expert_bias",
    "balancing",
    "fp8",
    "fp4",
    "quant",
)


def why_not_streamed(config: Config) -> str | None:
    """The reason, or None if the update is streamed. It is streamed only if that gives the same gradient."""
    actor = config.actor
    if not actor.stream_update:
        return "actor.stream_update is off"
    if not uses_engines(config):
        return "nothing is sampled, so the whole batch is there at once"
    if config.cluster.colocate:
        return "colocated engines and the actor take turns"
    if config.rollout.max_staleness:
        return "under rollout.max_staleness, the engines run ahead instead"
    if reason := load_objective(config).why_not_streamed():
        return reason
    if config.mask.rules:
        return "mask.rules may look beyond a group"
    if actor.minibatches > 1 or actor.epochs > 1:
        return "a batch makes several optimizer steps"
    if actor.fp8:
        return "under actor.fp8, Transformer Engine overwrites the gradient at the start of each pass"
    mixing = [key for key, value in actor.megatron.items() if value and any(w in key for w in _MIXING_ROWS)]
    if mixing:
        return f"the gradient depends on how the batch is split, under megatron's {', '.join(mixing)}"
    return None
