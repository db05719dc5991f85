"""Chooses between cuDNN, FlashAttention and SDPA for a layer, and runs it. None stores the score matrix."""

import functools
import math
from collections.abc import Iterable
from enum import StrEnum

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from megarl.models.parts.core import LARGEST_FLASH_HEAD, Core
from megarl.training.kernels.cudnn_attention import CudnnAttention
from megarl.training.kernels.gathering import Kernel, attend_gathered
from megarl.training.kernels.torch_attention import (
    HEAD_ALIGNMENT,
    AttentionRuns,
    attention_by_run,
    flash_attention,
)


class AttentionBackend(StrEnum):
    CUDNN = "cuDNN attention"
    FLASH = "FlashAttention"
    SDPA = "SDPA attention"  # torch's `scaled_dot_product_attention`, one run at a time


def preferred_backend(dtype: torch.dtype, *, gpu: bool, transformer_engine: bool) -> AttentionBackend:
    if not gpu or dtype != torch.bfloat16:
        return AttentionBackend.SDPA
    return AttentionBackend.CUDNN if transformer_engine else AttentionBackend.FLASH


def fused_attention_problem(cores: Iterable[Core], preferred: AttentionBackend) -> str | None:
    """Returns why no fused kernel can run these layers, or None if one can.

    FlashAttention is the fallback for whatever cuDNN refuses, so only its limits matter. Larger heads go to
    SDPA's memory-efficient kernel, which for a window would need a mask of tokens by tokens.
    """
    if preferred == AttentionBackend.SDPA:
        return None
    if any(core.window and not core.fits_flash_attention for core in cores):
        return f"fused attention with a sliding window supports head sizes up to {LARGEST_FLASH_HEAD}"
    if torch.cuda.is_available() and (capability := torch.cuda.get_device_capability()) < (8, 0):
        return "fused attention needs compute capability 8.0, and this GPU has {}.{}".format(*capability)
    return None


class CoreAttention(torch.nn.Module):
    """Core attention for the heads on one of `tp` ranks. Tensors are `[tokens, heads, head size]`."""

    def __init__(self, core: Core, tp: int, preferred: AttentionBackend) -> None:
        super().__init__()
        self.core = core
        if not core.fits_flash_attention:
            preferred = AttentionBackend.SDPA
        self.fallback = (
            AttentionBackend.SDPA if preferred == AttentionBackend.SDPA else AttentionBackend.FLASH
        )
        # With sinks, cuDNN has no packed backward pass before 9.26, and a faulty gradient of them until 9.30.
        self.cudnn = (
            CudnnAttention(core, tp) if preferred == AttentionBackend.CUDNN and not core.sinks else None
        )

    def backend(self, calls: list[AttentionRuns]) -> AttentionBackend:
        """Chooses the backend for one micro-batch, as cuDNN's support depends on the sequence lengths."""
        return (
            AttentionBackend.CUDNN if self.cudnn and all(map(self.cudnn.supports, calls)) else self.fallback
        )

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        calls: list[AttentionRuns],
        sinks: Tensor | None = None,
    ) -> Tensor:
        backend = self.backend(calls)
        core = self.core
        if backend == AttentionBackend.CUDNN:
            assert self.cudnn
            return _attend(self.cudnn, query.contiguous(), key.contiguous(), value.contiguous(), calls)
        # Torch's kernels want one size for keys and values. Zeros change neither scores nor outputs.
        size = math.ceil(max(core.key_size, core.value_size) / HEAD_ALIGNMENT) * HEAD_ALIGNMENT
        query, key, value = (_pad_head_size(heads, size) for heads in (query, key, value))
        kernel: Kernel
        if backend == AttentionBackend.FLASH:
            kernel = functools.partial(flash_attention, core=core, sinks=sinks)
        else:
            kernel = functools.partial(attention_by_run, core=core, sinks=sinks)
            # Otherwise SDPA would save copies of the gathered keys, and a mask for each run.
            if calls[0].keys is not None:
                kernel = functools.partial(checkpoint, kernel, use_reentrant=False, preserve_rng_state=False)
        return _attend(kernel, query, key, value, calls)[..., : core.value_size]


def _attend(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, calls: list[AttentionRuns]) -> Tensor:
    if calls[0].keys is None:
        return kernel(query, key, value, calls[0])
    return attend_gathered(kernel, query, key, value, calls)


def _pad_head_size(heads: Tensor, size: int) -> Tensor:
    return heads.contiguous() if heads.shape[-1] == size else pad(heads, (0, size - heads.shape[-1]))
