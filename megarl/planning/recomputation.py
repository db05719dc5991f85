"""Settles `recompute=auto`: the least recomputation with which a layout fits its GPUs."""

from typing import Any

from megarl.config import Config
from megarl.models.architecture import Architecture
from megarl.planning.trainer_memory import USABLE, longest_row, trainer_memory
from megarl.training.layout import stage_layers

_HEADROOM = 0.2  # of the activations, which unlike the rest are an estimate


def resolve_recompute(
    config: Config, role: str, model: Architecture, ranks: int, gpu_bytes: float | None
) -> Config:
    """The config with a definite choice for this role: everything, if nothing less fits."""
    trainer = config.trainer(role)
    if trainer.recompute != "auto":
        return config

    def choosing(choice: dict[str, Any]) -> Config:
        return config.model_copy(update={role: trainer.model_copy(update=choice)})

    if gpu_bytes is None:
        return choosing({"recompute": "none"})
    for choice in _cheapest_first(config, role, model):
        stages = trainer_memory(choosing(choice), role, model, ranks)
        if all(stage.peak + _HEADROOM * stage.activations <= USABLE * gpu_bytes for stage in stages):
            return choosing(choice)
    return choosing({"recompute": "full"})


def _cheapest_first(config: Config, role: str, model: Architecture) -> list[dict[str, Any]]:
    """A choice's cost is the share of a forward pass that it repeats."""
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
