"""Rotary position embeddings (RoPE), with frequencies from transformers' own functions."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

# Other types, such as "dynamic", depend on the sequence length, so a token's log-prob would depend on the
# tokens after it.
_SUPPORTED_TYPES = ("default", "linear", "llama3", "yarn")


@dataclass(frozen=True)
class Rope:
    """Rotates `2 * len(frequencies)` dimensions of each query and key head."""

    frequencies: tuple[float, ...]
    scale: float = 1.0  # multiplies the cosines and sines
    start: int = 0  # the first dimension that is rotated
    interleaved: bool = False  # pairs neighbouring dimensions, instead of the first half with the second
    # Under M-RoPE, which of an image token's positions each frequency reads: time, height or width.
    axes: tuple[int, ...] = ()


def read_rope(config: Any, head_size: int, layer_type: str | None = None) -> Rope:
    """Reads RoPE from a config. Give `layer_type` if its `rope_parameters` differ by type of layer."""
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters["rope_type"]
    if kind not in _SUPPORTED_TYPES:
        raise ValueError(f"rope_type = {kind!r} is not supported; {', '.join(_SUPPORTED_TYPES)} are")
    if kind == "default":  # transformers has no shared function for this type
        size = int(head_size * parameters.get("partial_rotary_factor", 1.0))
        frequencies = 1.0 / parameters["rope_theta"] ** (torch.arange(0, size, 2).float() / size)
        scale = 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        if kind == "yarn":
            _check_yarn(parameters)
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if not frequencies.isfinite().all():
        raise ValueError(f"the RoPE parameters {parameters} give no finite frequencies")
    return Rope(tuple(frequencies.tolist()), float(scale))


def _check_yarn(parameters: Mapping[str, Any]) -> None:
    """Refuses YaRN parameters that transformers and SGLang interpret differently."""
    neutral = {"attention_factor": None, "attn_factor": 1, "extrapolation_factor": 1}
    unsupported = [name for name, value in neutral.items() if parameters.get(name) not in (None, value)]
    mscale, mscale_all_dim = parameters.get("mscale"), parameters.get("mscale_all_dim")
    if not (mscale and mscale_all_dim) and (mscale_all_dim or mscale not in (None, 1)):
        unsupported.append("mscale_all_dim" if mscale_all_dim else "mscale")
    if unsupported:
        given = ", ".join(f"{name} = {parameters[name]!r}" for name in unsupported)
        raise ValueError(f"YaRN with {given} is not supported: trainer and engine would read it differently")
