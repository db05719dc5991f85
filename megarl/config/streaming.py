"""When the actor trains on finished groups while the others are still being sampled."""

from megarl.config.schema import Config

_WITHIN_A_GROUP = ("grpo", "dr_grpo", "rloo")
# Parts of the names of Megatron's settings under which a gradient depends on what else is in the pass.
_BY_PASS = ("loss_coeff", "dropout", "jitter", "capacity", "expert_bias", "balancing", "fp8", "fp4", "quant")


def why_not_streamed(config: Config) -> str | None:
    """None if the update is streamed, which it is only where that gives the same gradient."""
    actor, estimator = config.actor, config.algorithm.estimator
    by_pass = [key for key, value in actor.megatron.items() if value and any(w in key for w in _BY_PASS)]
    obstacles = [
        (not actor.stream_update, "actor.stream_update is off"),
        (config.rollout.from_file, "rollout.from_file gives the whole batch at once"),
        (config.is_supervised, "sft has the whole batch at once"),
        (config.cluster.colocate, "colocated engines and the actor take turns"),
        (config.rollout.max_staleness, "under rollout.max_staleness, the engines run ahead instead"),
        (estimator not in _WITHIN_A_GROUP, f"the estimator {estimator} may look beyond a group"),
        (config.mask.rules, "mask.rules may look beyond a group"),
        (actor.minibatches > 1 or actor.epochs > 1, "a batch makes several optimizer steps"),
        (actor.fp8, "under actor.fp8, Transformer Engine overwrites the gradient at the start of each pass"),
        (by_pass, f"the gradient depends on how the batch is split, under megatron's {', '.join(by_pass)}"),
    ]
    return next((reason for holds, reason in obstacles if holds), None)
