"""Checks that a trainer's parallel layout divides its model."""

from megarl.config.trainer import TrainerConfig
from megarl.errors import InputError
from megarl.training.architecture import Architecture


def check_layout(role: str, trainer: TrainerConfig, model: Architecture) -> None:
    def must_divide(key: str, count: int, what: str) -> None:
        size = getattr(trainer, key)
        if count % size:
            raise InputError(f"{role}.{key}: {size} does not divide the {count} {what}")

    if role == "critic" and trainer.replay_experts:
        raise InputError("critic.replay_experts: the engine's choices are the actor's, not the critic's")
    must_divide("tp", model.heads, "attention heads of the model")
    must_divide("tp", model.kv_heads, "key-value heads of the model")
    if model.experts:
        must_divide("ep", model.experts, "experts of the model")
        must_divide("etp", model.ffn, "hidden units of an expert")
        if trainer.deep_ep and trainer.ep * trainer.etp == 1:
            raise InputError(f"{role}.deep_ep: needs {role}.ep of 2 or more")
        if trainer.tp > 1 and not trainer.uses_sequence_parallel:
            raise InputError(f"{role}.sequence_parallel: a mixture of experts needs it when tp > 1")
    else:
        must_divide("tp", model.ffn, "hidden units of the model's MLP")
        for key in ("ep", "etp", "replay_experts", "deep_ep"):
            if getattr(trainer, key) != getattr(TrainerConfig(), key):
                raise InputError(f"{role}.{key}: the model has no experts")
    for key in ("vpp", "first_stage_layers", "last_stage_layers"):
        if trainer.pp == 1 and getattr(trainer, key) != getattr(TrainerConfig(), key):
            raise InputError(f"{role}.{key}: needs {role}.pp of 2 or more")
    for layers in stage_layers(role, trainer, model.layers):
        must_divide("vpp", layers, "layers of a pipeline stage")


def stage_layers(role: str, trainer: TrainerConfig, layers: int) -> list[int]:
    """How many layers each pipeline stage has."""
    first = [trainer.first_stage_layers] if trainer.first_stage_layers else []
    last = [trainer.last_stage_layers] if trainer.last_stage_layers else []
    ends = first + last
    stages, left = trainer.pp - len(ends), layers - sum(ends)
    if stages == left == 0:
        return ends
    if 0 < stages <= left and left % stages == 0:
        return first + [left // stages] * stages + last
    if ends:
        raise InputError(
            f"{role}.first_stage_layers and {role}.last_stage_layers leave {left} of the model's "
            f"{layers} layers, which do not fill the other {stages} stages of {role}.pp evenly"
        )
    raise InputError(
        f"{role}.pp: {stages} does not divide the {layers} layers of the model; "
        f"{role}.first_stage_layers and {role}.last_stage_layers allow an uneven split"
    )
