"""Keeps chosen parameters in float32 within a bfloat16 model.

Megatron's DDP gives each dtype its own buffer, and its optimizer updates float32 parameters in place, so both
already support this. But Megatron's and Transformer Engine's layers need parameters of their input's dtype,
so hooks cast them.
"""

from collections.abc import Collection
from typing import Any

import torch
from megatron.core.transformer.moe.router import Router
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from megarl.training.mcore.model_chunks import ModelChunk
from megarl.training.mcore.weights import shards_by_parameter


def keep_in_float32(chunk: ModelChunk, keys: Collection[str]) -> None:
    """Converts the parameters with these keys to float32. Call it before their values are loaded."""
    dtype = chunk.config.params_dtype
    if not keys or dtype == torch.float32:
        return
    shards = shards_by_parameter(chunk)
    for module in chunk.modules():
        parameters = dict(module.named_parameters(recurse=False))
        converted = {
            name: parameter for name, parameter in parameters.items() if shards[id(parameter)][0].key in keys
        }
        for parameter in converted.values():
            parameter.data = parameter.data.float()
        if not converted or getattr(module, "takes_float32", False):
            continue
        if isinstance(module, Router):  # it computes in float32 anyway
            if "weight" in converted:
                module.register_forward_pre_hook(_input_to_float32)
        else:
            _compute_with_rounded_copies(module, converted, dtype)


def _input_to_float32(_module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    return inputs[0].float(), *inputs[1:]


def _compute_with_rounded_copies(module: Any, parameters: dict[str, Any], dtype: torch.dtype) -> None:
    """Swaps in copies of the parameters in `dtype` while the module runs. Gradients pass through."""

    def put_in_copies(*_: Any) -> None:
        # Under overlap_param_gather, their all-gather may be unfinished.
        ensure_params_ready(parameters.values())
        copies: dict[str, Tensor] = {name: parameter.to(dtype) for name, parameter in parameters.items()}
        module._parameters.update(copies)

    module.register_forward_pre_hook(put_in_copies)
    module.register_forward_hook(lambda *_: module._parameters.update(parameters), always_call=True)
    if any(parameter.ndim > 1 for parameter in parameters.values()):
        # The fused kernels add to a matrix's `main_grad`, which a copy lacks.
        for switch in ("fuse_wgrad_accumulation", "gradient_accumulation_fusion"):
            if hasattr(module, switch):
                setattr(module, switch, False)
