"""The two kernels of a gated delta net, for runs of tokens that are laid end to end."""

import itertools
from typing import NamedTuple

import torch
from megatron.core.ssm.gated_delta_net import torch_chunk_gated_delta_rule
from torch import Tensor
from torch.nn.functional import conv1d, pad, silu

from megarl.errors import InputError


class RunBounds(NamedTuple):
    lengths: list[int]
    bounds: Tensor  # on the device: where each begins, and where the last ends


class TorchKernels:
    """One call a run: for CPUs, and for float32."""

    _CHUNK = 16  # Megatron's rule loops over a chunk's tokens, and then over the chunks

    def convolve(self, inputs: Tensor, weight: Tensor, runs: RunBounds) -> Tensor:
        """Causally, each of `[tokens, channels]` by itself, and then through a SiLU."""
        padded = (pad(run.T, (weight.shape[-1] - 1, 0)) for run in inputs.split(runs.lengths))
        return silu(torch.cat([conv1d(run, weight, groups=len(weight)).T for run in padded]))

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, runs: RunBounds
    ) -> Tensor:
        """All are `[tokens, heads, ...]`. Queries and keys have fewer heads, and are yet to be normalised."""
        copies = value.shape[1] // key.shape[1]
        query, key = (_unit_length(heads.float()).repeat_interleave(copies, dim=1) for heads in (query, key))
        by_run = (each[None].split(runs.lengths, dim=1) for each in (query, key, value, log_decay, strength))
        outputs = [
            torch_chunk_gated_delta_rule(*run, chunk_size=self._CHUNK)[0][0]
            for run in zip(*by_run, strict=True)
        ]
        return torch.cat(outputs).to(value.dtype)


def _unit_length(heads: Tensor) -> Tensor:
    return heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


class FlashKernels:
    """The same from flash-linear-attention, in one call for all runs."""

    def __init__(self) -> None:
        try:
            from fla.modules.causal_conv1d import causal_conv1d
            from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        except ImportError as error:
            advice = "install megarl[gpu]"
            raise InputError(
                f"model.path: on GPUs it needs flash-linear-attention; {advice} ({error})"
            ) from None
        self._convolve, self._delta_rule = causal_conv1d, chunk_gated_delta_rule

    def convolve(self, inputs: Tensor, weight: Tensor, runs: RunBounds) -> Tensor:
        return self._convolve(inputs[None], weight[:, 0], activation="silu", **_bounds(runs))[0][0]

    def delta_rule(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, strength: Tensor, runs: RunBounds
    ) -> Tensor:
        inputs = (each[None] for each in (query, key, value, log_decay, strength))
        return self._delta_rule(*inputs, use_qk_l2norm_in_kernel=True, **_bounds(runs))[0][0]


def _bounds(runs: RunBounds) -> dict[str, Tensor]:
    """With a copy on the host, the library need not wait for the device to read them."""
    on_host = torch.tensor([0, *itertools.accumulate(runs.lengths)], dtype=runs.bounds.dtype)
    return {"cu_seqlens": runs.bounds, "cu_seqlens_cpu": on_host}


def choose_kernels(dtype: torch.dtype) -> TorchKernels | FlashKernels:
    return FlashKernels() if torch.cuda.is_available() and dtype == torch.bfloat16 else TorchKernels()
