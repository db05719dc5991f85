"""Resolves `recompute=auto` to the least activation checkpointing with which a layout fits its GPUs.

Megatron calls activation checkpointing *recomputation*: activations are dropped after the forward pass, and
computed again for the backward pass.
"""

from typing import Any

from megarl.config import Config
from megarl.models.architecture import Architecture
from megarl.planning.trainer_memory import USABLE_FRACTION, longest_row, trainer_memory
from megarl.training.layout import stage_layers

_HEADROOM = 0.2  # a margin on the activations, which unlike the other sizes are an estimate


def resolve_recompute(
    config: Config, role: str, model: Architecture, ranks: int, gpu_bytes: float | None
) -> Config:
    """Returns the config with this role's `recompute` decided. If nothing less fits, it is `full`."""
    trainer = config.trainer(role)
    if trainer.recompute != "auto":
        return config

    def with_choice(choice: dict[str, Any]) -> Config:
        return config.updated({role: trainer.updated(choice)})

    if gpu_bytes is None:
        return with_choice({"recompute": "none"})
    for choice in _cheapest_first(config, role, model):
        stages = trainer_memory(with_choice(choice), role, model, ranks)
        if all(stage.peak + _HEADROOM * stage.activations <= USABLE_FRACTION * gpu_bytes for stage in stages):
            return with_choice(choice)
    return with_choice({"recompute": "full"})


def _cheapest_first(config: Config, role: str, model: Architecture) -> list[dict[str, Any]]:
    """Returns the choices short of `full`, ordered by the share of a forward pass that each repeats."""
    trainer = config.trainer(role)
    layers = max(stage_layers(role, trainer, len(model.layers))) // trainer.vpp
    choices: list[tuple[float, dict[str, Any]]] = [
        (0, {"recompute": "none"}),
        (_attention_share(model, longest_row(config)), {"recompute": "selective"}),
        *((count / layers, {"recompute": "layers", "recompute_layers": count}) for count in range(1, layers)),
    ]
    return [choice for _, choice in sorted(choices, key=lambda costed: costed[0])]


def _attention_share(model: Architecture, length: int) -> float:
    attention = model.mixing_products(length, length)
    return attention / (attention + length * model.products)
