"""Rotary positions, by transformers' own functions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

# The others change with a sequence's length, so that a token's log-prob would depend on what follows it.
_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    """Rotates twice as many of a head's numbers as it has frequencies."""

    frequencies: tuple[float, ...]
    scale: float = 1.0  # of the cosines and sines
    start: int = 0  # the first number that is rotated
    interleaved: bool = False  # pairs neighbours, instead of the first half with the second


def read_rope(config: Any, head_size: int, layer_type: str | None = None) -> Rope:
    """`layer_type` is for configs that have `rope_parameters` for each."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters["rope_type"]
    if kind not in _TYPES:
        raise ValueError(f"rope_type = {kind!r} is not supported; {', '.join(_TYPES)} are")
    if kind == "default":  # which transformers keeps in each model's own file
        size = int(head_size * parameters.get("partial_rotary_factor", 1.0))
        frequencies, scale = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size), 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        if kind == "yarn":
            _check_yarn(parameters)
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if not frequencies.isfinite().all():
        raise ValueError(f"the RoPE parameters {parameters} give no finite frequencies")
    return Rope(tuple(frequencies.tolist()), float(scale))


def _check_yarn(parameters: Mapping[str, Any]) -> None:
    """Refuses what transformers and SGLang read differently."""
    neutral = {"attention_factor": None, "attn_factor": 1, "extrapolation_factor": 1}
    disputed = [name for name, value in neutral.items() if parameters.get(name) not in (None, value)]
    scale, for_all = parameters.get("mscale"), parameters.get("mscale_all_dim")
    if not (scale and for_all) and (for_all or scale not in (None, 1)):
        disputed.append("mscale_all_dim" if for_all else "mscale")
    if disputed:
        given = ", ".join(f"{name} = {parameters[name]!r}" for name in disputed)
        raise ValueError(f"YaRN with {given} is not supported: trainer and engine would read it differently")
