"""Checks that a trainer's parallel layout fits its model, and assigns layers to pipeline stages."""

from megarl.config.schema.trainer import TrainerConfig
from megarl.errors import InputError
from megarl.models.adapters import Lora
from megarl.models.architecture import Architecture
from megarl.models.vision.vision import Vision

_DEFAULTS = TrainerConfig()
# With these, Megatron does not call its linear layers, or changes what goes into or comes out of them.
_NOT_WITH_LORA = (
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_overlap",
    "use_transformer_engine_op_fuser",
)


def adjust_layout(role: str, trainer: TrainerConfig, model: Architecture) -> tuple[TrainerConfig, list[str]]:
    """Returns the config with every switch off that the model's layers do not support, and why each is."""
    unsupported = {key: reason for key, reason in model.limits.items() if getattr(trainer, key) is True}
    reasons = [f"{role}.{key} is off: {reason}" for key, reason in unsupported.items()]
    return trainer.updated(dict.fromkeys(unsupported, False)), reasons


def check_layout(role: str, trainer: TrainerConfig, model: Architecture) -> None:
    def must_divide(key: str, count: int, what: str) -> None:
        size = getattr(trainer, key)
        if count % size:
            raise InputError(f"{role}.{key}: {size} does not divide the {count} {what}")

    def must_be_unset(keys: tuple[str, ...], reason: str) -> None:
        for key in keys:
            if getattr(trainer, key) != getattr(_DEFAULTS, key):
                raise InputError(f"{role}.{key}: {reason}")

    if role == "critic":
        must_be_unset(("replay_experts",), "only the actor can replay the engine's routing; remove it")
    for key, reason in model.limits.items():
        if type(getattr(_DEFAULTS, key)) is int:
            must_be_unset((key,), f"must be 1: {reason}")
    for part in model.parts:
        for divisor in part.divisors():
            must_divide(*divisor)
    if model.experts:
        _check_experts(role, trainer)
    else:
        must_be_unset(("ep", "etp", "replay_experts", "deep_ep"), "the model has no experts")
    if trainer.pp == 1:
        must_be_unset(("vpp", "first_stage_layers", "last_stage_layers"), f"needs {role}.pp of 2 or more")
    for layers in stage_layers(role, trainer, len(model.layers)):
        must_divide("vpp", layers, "layers of a pipeline stage")
    if model.vision:
        _check_vision(role, trainer, model.vision, len(model.layers))
    _check_stage_starts(role, trainer, model)
    if lora := Lora.of(trainer, model):
        _check_lora(role, trainer, lora)


def _check_vision(role: str, trainer: TrainerConfig, vision: Vision, layers: int) -> None:
    if vision.trained and trainer.lora_rank:
        raise InputError(f"model.train_vision: cannot be combined with {role}.lora_rank")
    first_layers = len(stage_chunks(role, trainer, layers)[0][0])
    if first_layers < vision.deepstack:
        key = "vpp" if trainer.vpp > 1 else "first_stage_layers" if trainer.first_stage_layers else "pp"
        raise InputError(
            f"{role}.{key}: the model adds deepstack features of images to its first {vision.deepstack} "
            f"layers, which must all be in the first pipeline stage's first chunk; that has {first_layers}"
        )


def _check_stage_starts(role: str, trainer: TrainerConfig, model: Architecture) -> None:
    reasons = model.for_each_layer(lambda layer: [why for part in layer if (why := part.why_not_first())])
    for chunks in stage_chunks(role, trainer, len(model.layers)):
        for first in (chunk.start for chunk in chunks if reasons[chunk.start]):
            allowed = ", ".join(str(number) for number, why in enumerate(reasons) if not why)
            raise InputError(
                f"{role}.pp: a stage cannot begin with layer {first}, since {reasons[first][0]}; choose "
                f"{role}.first_stage_layers and {role}.last_stage_layers so that each begins with "
                f"one of {allowed}"
            )


def _check_lora(role: str, trainer: TrainerConfig, lora: Lora) -> None:
    lora.check_targets(role)
    for key in _NOT_WITH_LORA:
        if trainer.megatron.get(key):
            raise InputError(f"{role}.megatron.{key}: cannot be combined with {role}.lora_rank")
    for stage, chunks in enumerate(stage_chunks(role, trainer, len(lora.model.layers))):
        if not all(any(lora.parameters(layers)) for layers in chunks):
            raise InputError(
                f"{role}.lora_targets: some layers of pipeline stage {stage} would have nothing to train; "
                "add a target that those layers have"
            )


def _check_experts(role: str, trainer: TrainerConfig) -> None:
    if trainer.deep_ep and trainer.ep * trainer.etp == 1:
        raise InputError(f"{role}.deep_ep: needs {role}.ep of 2 or more")
    if trainer.tp > 1 and not trainer.uses_sequence_parallel:
        raise InputError(f"{role}.sequence_parallel: must be on for a mixture of experts when tp > 1")
    if trainer.replay_experts and trainer.megatron.get("moe_router_fusion"):
        raise InputError(f"{role}.megatron.moe_router_fusion: cannot be combined with {role}.replay_experts")


def stage_chunks(role: str, trainer: TrainerConfig, layers: int) -> list[list[range]]:
    """Returns, for each pipeline stage, the layers of each of its virtual stages."""
    counts = stage_layers(role, trainer, layers)
    start = 0
    stages: list[list[range]] = [[] for _ in counts]
    for _ in range(trainer.vpp):
        for chunks, count in zip(stages, counts, strict=True):
            chunks.append(range(start, start + count // trainer.vpp))
            start = chunks[-1].stop
    return stages


def stage_layers(role: str, trainer: TrainerConfig, layers: int) -> list[int]:
    """Returns the number of layers in each pipeline stage."""
    first = [trainer.first_stage_layers] if trainer.first_stage_layers else []
    last = [trainer.last_stage_layers] if trainer.last_stage_layers else []
    ends = first + last
    other_stages = trainer.pp - len(ends)
    other_layers = layers - sum(ends)
    if other_stages == other_layers == 0:
        return ends
    if 0 < other_stages <= other_layers and other_layers % other_stages == 0:
        return first + [other_layers // other_stages] * other_stages + last
    if ends:
        raise InputError(
            f"{role}.first_stage_layers and {role}.last_stage_layers leave {other_layers} of the model's "
            f"{layers} layers, which do not fill the other {other_stages} stages of {role}.pp evenly"
        )
    raise InputError(
        f"{role}.pp: {other_stages} does not divide the {layers} layers of the model; "
        f"{role}.first_stage_layers and {role}.last_stage_layers allow an uneven split"
    )
