"""CPU versions of SGLang's attention and sampling, registered through its own registries."""

from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.sampler import Sampler
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention


class CpuAttention(TorchNativeAttnBackend):
    """Extends SGLang's torch backend with attention sinks, and makes it faster.

    It computes no queries for a cached prefix, and decodes all requests in one call.
    """

    _sinks: Tensor | None = None  # of the layer that is running

    def get_cpu_graph_seq_len_fill_value(self) -> int:
        """Returns the length of the dummy requests that pad a rank's batch under DP attention."""
        return 1

    def forward_extend(self, *args: Any, sinks: Tensor | None = None, **kwargs: Any) -> Tensor:
        self._sinks = sinks
        return super().forward_extend(*args, **kwargs)

    def forward_decode(self, *args: Any, sinks: Tensor | None = None, **kwargs: Any) -> Tensor:
        self._sinks = sinks
        return super().forward_decode(*args, **kwargs)

    def _run_sdpa_forward_extend(
        self,
        query: Tensor,
        output: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        req_to_token: Tensor,
        req_pool_indices: Tensor,
        seq_lens: Tensor,
        extend_prefix_lens: Tensor,
        extend_seq_lens: Tensor,
        *_: Any,
        scaling: float,
        sliding_window_size: int | None = None,
        **__: Any,
    ) -> Tensor:
        sinks = None if self._sinks is None else self._sinks[:, None, None]
        counts = extend_seq_lens.tolist()
        requests = zip(req_pool_indices.tolist(), seq_lens.tolist(), strict=True)
        tokens = sum(counts)  # under DP attention, padding may follow
        output[tokens:] = 0
        for (request, length), queries, outputs in zip(
            requests, query[:tokens].split(counts), output[:tokens].split(counts), strict=True
        ):
            slots = req_to_token[request, :length]
            keys, values = (cache[slots].transpose(0, 1)[None] for cache in (k_cache, v_cache))
            inputs = (queries.transpose(0, 1)[None], keys, values)
            if length == len(queries) and sinks is None and sliding_window_size is None:
                attended = scaled_dot_product_attention(
                    *inputs, is_causal=True, scale=scaling, enable_gqa=True
                )
            else:
                visible = _visible(torch.arange(length - len(queries), length), length, sliding_window_size)
                attended = _attend(*inputs, visible=visible, sinks=sinks, scale=scaling)
            outputs.copy_(attended[0].transpose(0, 1))
        return output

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
        last, longest = seq_lens - 1, int(seq_lens.max())
        visible = _visible(last, longest, sliding_window_size)[:, None, None]
        # Padding repeats a request's last token: other slots may hold anything, NaN included.
        slots = req_to_token[req_pool_indices[:, None], torch.arange(longest).minimum(last[:, None])]
        keys, values = (
            cache.index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
            for cache in (k_cache, v_cache)
        )
        # The query heads of one key-value head stand in for a sequence of queries.
        grouped = query.unflatten(1, (keys.shape[1], -1))
        sinks = None if self._sinks is None else self._sinks.view(keys.shape[1], -1, 1)
        attended = _attend(grouped, keys, values, visible=visible, sinks=sinks, scale=scaling)
        return output.copy_(attended.flatten(1, 2))


def _visible(positions: Tensor, keys: int, window: int | None) -> Tensor:
    """Returns which keys a query at each position attends to. SGLang's window excludes the query's own."""
    distance = positions[:, None] - torch.arange(keys)
    return distance >= 0 if window is None else (distance >= 0) & (distance <= window)


def _attend(
    query: Tensor, keys: Tensor, values: Tensor, *, visible: Tensor, sinks: Tensor | None, scale: float
) -> Tensor:
    mask = visible
    if sinks is not None:  # one more key and value, both zero, whose score the mask supplies
        keys, values = (pad(tensor, (0, 0, 0, 1)) for tensor in (keys, values))
        mask = query.new_zeros(*query.shape[:-1], keys.shape[-2])
        mask[..., :-1].masked_fill_(~visible, -torch.inf)
        mask[..., -1:] = sinks
    return scaled_dot_product_attention(query, keys, values, mask, scale=scale, enable_gqa=True)


class OneDrawSampler(Sampler):
    """Draws one random number for each token. `torch.multinomial` draws one for each vocabulary entry."""

    def _sample_from_probs(
        self, probs: Tensor, sampling_info: Any, positions: Tensor, simple_sampling_case: bool
    ) -> tuple[Tensor, Any]:
        if not simple_sampling_case or sampling_info.sampling_seed is not None:
            return super()._sample_from_probs(probs, sampling_info, positions, simple_sampling_case)
        cumulative = probs.cumsum(dim=1, dtype=torch.float64)
        draws = torch.rand(len(probs), 1, dtype=torch.float64) * cumulative[:, -1:]
        return torch.searchsorted(cumulative, draws, right=True, out_int32=True).flatten(), None
