"""`rollout.quantization=fp8`: what the engines are told to hold, and weights in that form."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from megarl.models.architecture import Architecture

BLOCK = 128  # a square of this side shares one scale
_LARGEST = torch.finfo(torch.float8_e4m3fn).max
_QUANTIZED = [
    *["q_proj", "q_b_proj", "k_proj", "v_proj", "o_proj"],
    *["gate_proj", "up_proj", "gate_up_proj", "down_proj"],
]
# The other linear layers that SGLang would quantise, under its names and those of the checkpoints.
_KEPT = [
    *["fused_qkv_a_proj_with_mqa", "q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj"],
    *["linear_attn", "gate", "shared_expert_gate", "vision_tower"],
]
QUANTIZATION_CONFIG = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [BLOCK, BLOCK],
    "ignored_layers": _KEPT,
}


def quantize_weights(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """As a block-FP8 checkpoint has them."""
    result = {}
    for stored_name, stored in weights.items():
        for name, tensor in _expert_by_expert(stored_name, stored):
            if is_quantized(name):
                result[name], result[f"{name}_scale_inv"] = quantize(tensor)
            else:
                result[name] = tensor
    return result


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and for each block what they are to be multiplied by."""
    rows, columns = matrix.shape
    padded = pad(matrix.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = (blocks.abs().amax(dim=(1, 3)) / _LARGEST).clamp(min=torch.finfo(torch.float32).tiny)
    values = (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn)
    return values.reshape(padded.shape)[:rows, :columns], scales


@functools.cache
def quantized_parameters(model: Architecture) -> int:
    return sum(math.prod(shape) for name, shape in model.shapes.items() if is_quantized(name))


def is_quantized(name: str) -> bool:
    return name.removesuffix(".weight").rpartition(".")[2] in _QUANTIZED


def _expert_by_expert(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """SGLang takes no scales for experts that come stacked."""
    stem, _, kind = name.rpartition(".")
    if not stem.endswith(".experts"):
        yield name, tensor
        return
    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}[kind]
    for expert, matrices in enumerate(tensor):
        for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
            yield f"{stem}.{expert}.{part}.weight", matrix
