"""Quantises weights to block FP8 for `rollout.quantization=fp8`, and tells the engines of that format."""

import functools
import math
from collections.abc import Container, Iterator

import torch
from torch import Tensor
from torch.nn.functional import pad

from megarl.models.architecture import Architecture

BLOCK = 128  # each block of 128 x 128 weights shares one scale
_FP8_MAX = torch.finfo(torch.float8_e4m3fn).max
_QUANTIZED_LAYERS = [
    *["q_proj", "q_b_proj", "k_proj", "v_proj", "o_proj"],
    *["gate_proj", "up_proj", "gate_up_proj", "down_proj"],
    *["w1", "w3", "w2"],  # of MiniMax's experts
]
# The other linear layers that SGLang would quantise, under its names and those of the checkpoints.
_IGNORED_LAYERS = [
    *["fused_qkv_a_proj_with_mqa", "q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj", "indexer"],
    *["linear_attn", "gate", "shared_expert_gate", "vision_tower"],
]
QUANTIZATION_CONFIG = {
    "quant_method": "fp8",
    "activation_scheme": "dynamic",
    "weight_block_size": [BLOCK, BLOCK],
    "ignored_layers": _IGNORED_LAYERS,
}


def quantize_weights(weights: dict[str, Tensor], transposed: Container[str] = ()) -> dict[str, Tensor]:
    """Returns the tensors as a block-FP8 checkpoint stores them: FP8 values, and a `_scale_inv` for each.

    `transposed` names the stacks of experts that are `[experts, inputs, outputs]`.
    """
    result = {}
    for stored_name, stored in weights.items():
        for name, tensor in _unstack_experts(stored_name, stored.mT if stored_name in transposed else stored):
            if is_quantized(name):
                result[name], result[f"{name}_scale_inv"] = quantize(tensor)
            else:
                result[name] = tensor
    return result


def quantize(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Returns the FP8 values, and for each block the scale by which they are to be multiplied."""
    rows, columns = matrix.shape
    padded = pad(matrix.float().contiguous(), (0, -columns % BLOCK, 0, -rows % BLOCK))
    blocks = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))
    scales = (blocks.abs().amax(dim=(1, 3)) / _FP8_MAX).clamp(min=torch.finfo(torch.float32).tiny)
    values = (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn)
    return values.reshape(padded.shape)[:rows, :columns], scales


@functools.cache
def transposed_tensors(model: Architecture) -> frozenset[str]:
    mappings = (mapping for weight in model.weight_mapping.values() for mapping in weight.mappings)
    return frozenset(mapping.hf_name for mapping in mappings if mapping.transposed)


@functools.cache
def quantized_parameters(model: Architecture) -> int:
    return sum(math.prod(shape) for name, shape in model.shapes.items() if is_quantized(name))


def is_quantized(name: str) -> bool:
    is_in_tower = name.startswith("model.vision_model.")  # only SmolVLM's has layers with these names
    return not is_in_tower and name.removesuffix(".weight").rpartition(".")[2] in _QUANTIZED_LAYERS


def _unstack_experts(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """Splits a tensor of stacked experts into one for each, since SGLang takes no scales for a stack."""
    stem, _, kind = name.rpartition(".")
    if not stem.endswith(".experts"):
        yield name, tensor
        return
    parts = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}[kind]
    for expert, matrices in enumerate(tensor):
        for part, matrix in zip(parts, matrices.chunk(len(parts)), strict=True):
            yield f"{stem}.{expert}.{part}.weight", matrix
