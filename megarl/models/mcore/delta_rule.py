"""The two kernels of Gated DeltaNet: the causal convolution and the delta rule.

Both take *runs*: independent sequences of tokens that are laid end to end.
"""

import itertools
from typing import NamedTuple

import torch
from megatron.core.ssm.gated_delta_net import torch_chunk_gated_delta_rule
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu

from megarl.errors import InputError


class RunBounds(NamedTuple):
    lengths: list[int]
    bounds: Tensor  # `cu_seqlens` on the device: where each run begins, and where the last ends


class TorchKernels:
    """Plain torch, with one call for each run. It is used on CPUs and for float32."""

    _CHUNK = 16  # Megatron's function loops over a chunk's tokens, and then over the chunks

    def convolve(self, inputs: Tensor, weight: Tensor, runs: RunBounds) -> Tensor:
        """Applies a causal depthwise convolution and a SiLU to `[tokens, channels]`."""
        padded = (pad(run.T, (weight.shape[-1] - 1, 0)) for run in inputs.split(runs.lengths))
        return silu(torch.cat([conv1d(run, weight, groups=len(weight)).T for run in padded]))

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, runs: RunBounds
    ) -> Tensor:
        """Takes `[tokens, heads, ...]` tensors. Queries and keys may have fewer heads, and get normalised."""
        copies = value.shape[1] // key.shape[1]
        query, key = (_l2_normalise(heads.float()).repeat_interleave(copies, dim=1) for heads in (query, key))
        by_run = (each[None].split(runs.lengths, dim=1) for each in (query, key, value, log_decay, beta))
        outputs = [
            torch_chunk_gated_delta_rule(*run, chunk_size=self._CHUNK)[0][0]
            for run in zip(*by_run, strict=True)
        ]
        return torch.cat(outputs).to(value.dtype)


def _l2_normalise(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


class FlashKernels:
    """flash-linear-attention's kernels, which take all runs in one call."""

    def __init__(self) -> None:
        try:
            from fla.modules.causal_conv1d import causal_conv1d
            from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        except ImportError as error:
            raise InputError(
                "model.path: on GPUs this model's linear attention needs flash-linear-attention; "
                f"install megarl[gpu] ({error})"
            ) from None
        self._convolve, self._delta_rule = causal_conv1d, chunk_gated_delta_rule

    def convolve(self, inputs: Tensor, weight: Tensor, runs: RunBounds) -> Tensor:
        return self._convolve(inputs[None], weight[:, 0], activation="silu", **_cu_seqlens(runs))[0][0]

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor, runs: RunBounds
    ) -> Tensor:
        inputs = (each[None] for each in (query, key, value, log_decay, beta))
        return self._delta_rule(*inputs, use_qk_l2norm_in_kernel=True, **_cu_seqlens(runs))[0][0]


def _cu_seqlens(runs: RunBounds) -> dict[str, Tensor]:
    """Adds a copy of the bounds on the host, which saves the library a device synchronisation."""
    on_host = torch.tensor([0, *itertools.accumulate(runs.lengths)], dtype=runs.bounds.dtype)
    return {"cu_seqlens": runs.bounds, "cu_seqlens_cpu": on_host}


def choose_kernels(dtype: torch.dtype) -> TorchKernels | FlashKernels:
    return FlashKernels() if torch.cuda.is_available() and dtype == torch.bfloat16 else TorchKernels()
