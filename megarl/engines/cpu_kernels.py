"""Faster CPU forms of two of SGLang's steps, given to it through its own registries."""

from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.sampler import Sampler
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention


class BatchedDecodeAttention(TorchNativeAttnBackend):
    """Decodes all requests in one call instead of a Python loop."""

    def _run_sdpa_forward_decode(
        self,
        query: Tensor,
        output: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        req_to_token: Tensor,
        req_pool_indices: Tensor,
        seq_lens: Tensor,
        *_: Any,
        scaling: float,
        sliding_window_size: int | None = None,
        **__: Any,
    ) -> Tensor:
        positions, lengths = torch.arange(int(seq_lens.max())), seq_lens[:, None]
        visible = positions < lengths
        if sliding_window_size is not None:
            visible &= positions >= lengths - 1 - sliding_window_size
        # Padding repeats a request's last token: other slots may hold anything, NaN included.
        slots = req_to_token[req_pool_indices[:, None], positions.minimum(lengths - 1)]
        keys, values = (
            cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
            for cache in (k_cache, v_cache)
        )
        # The query heads of one key-value head stand in for a sequence of queries.
        grouped = query.unflatten(1, (keys.shape[1], -1))
        attended = scaled_dot_product_attention(grouped, keys, values, visible[:, None, None], scale=scaling)
        return output.copy_(attended.flatten(1, 2))


class OneDrawSampler(Sampler):
    """Draws one random number a token, where `torch.multinomial` draws one for each of the vocabulary."""

    def _sample_from_probs(
        self, probs: Tensor, sampling_info: Any, positions: Tensor, simple_sampling_case: bool
    ) -> tuple[Tensor, Any]:
        if not simple_sampling_case or sampling_info.sampling_seed is not None:
            return super()._sample_from_probs(probs, sampling_info, positions, simple_sampling_case)
        cumulative = probs.cumsum(dim=1, dtype=torch.float64)
        draws = torch.rand(len(probs), 1, dtype=torch.float64) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, draws, right=True, out_int32=True).flatten(), None
