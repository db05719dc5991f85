"""Runs FP8 layers on a CPU, by dequantising their weights for each product. Activations are not quantised."""

from types import SimpleNamespace
from typing import Any

import torch
from sglang.srt.layers.moe.fused_moe_native import moe_forward_native
from sglang.srt.layers.moe.token_dispatcher import StandardCombineInput
from sglang.srt.layers.quantization.fp8 import Fp8LinearMethod, Fp8MoEMethod
from sglang.srt.layers.quantization.fp8_utils import block_quant_dequant
from torch import Tensor


def dequantize_on_the_fly(model: torch.nn.Module) -> None:
    for module in model.modules():
        method: Any = getattr(module, "quant_method", None)
        if isinstance(method, Fp8LinearMethod):
            method.apply = _linear
        elif isinstance(method, Fp8MoEMethod):
            method.apply = _experts


def _linear(layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch.nn.functional.linear(x, _dequantized(layer, "weight", x.dtype), bias)


def _experts(layer: Any, dispatch_output: Any) -> Any:
    x = dispatch_output.hidden_states
    weights = {name: _dequantized(layer, name, x.dtype) for name in ("w13_weight", "w2_weight")}
    plain = SimpleNamespace(num_experts=layer.num_experts, **weights)
    output = moe_forward_native(plain, x, dispatch_output.topk_output, layer.moe_runner_config)
    return StandardCombineInput(hidden_states=output)


def _dequantized(layer: Any, name: str, dtype: torch.dtype) -> Tensor:
    values, scales = getattr(layer, name), getattr(layer, f"{name}_scale_inv")
    return block_quant_dequant(values, scales, layer.quant_method.weight_block_size, dtype)
