"""CPU versions of SGLang's attention, linear layers and sampling."""

from typing import Any

import torch
from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
from sglang.srt.layers.quantization.unquant import UnquantizedEmbeddingMethod, UnquantizedLinearMethod
from sglang.srt.layers.sampler import Sampler
from torch import Tensor

from megarl.engines.cpu.attention import DecodeAttention, extend_attention
from megarl.engines.cpu.linear import linear


class CpuAttention(TorchNativeAttnBackend):
    """Extends SGLang's torch backend with attention sinks, and makes it faster.

    It computes no queries for a cached prefix, and decodes all requests in one call.
    """

    _sinks: Tensor | None = None  # of the layer that is running
    _decoding: dict[tuple[int | None, int], DecodeAttention]  # by window and query heads to a key-value head

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        self._decoding = {}

    def get_cpu_graph_seq_len_fill_value(self) -> int:
        """Returns the length of the dummy requests that pad a rank's batch under DP attention."""
        return 1

    def forward_extend(self, *args: Any, sinks: Tensor | None = None, **kwargs: Any) -> Tensor:
        self._sinks = sinks
        return super().forward_extend(*args, **kwargs)

    def forward_decode(self, *args: Any, sinks: Tensor | None = None, **kwargs: Any) -> Tensor:
        self._sinks = sinks
        return super().forward_decode(*args, **kwargs)

    def _in_layers_cache(self, slots: Tensor, window: int | None) -> Tensor:
        """Layers with a window may have a KV cache of their own, in which tokens have other slots."""
        if window is None or not self.use_sliding_window_kv_pool:
            return slots
        return self.token_to_kv_pool.translate_loc_from_full_to_swa(slots)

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
        counts = extend_seq_lens.tolist()
        requests = zip(req_pool_indices.tolist(), seq_lens.tolist(), strict=True)
        tokens = sum(counts)  # under DP attention, padding may follow
        output[tokens:] = 0
        for (request, length), queries, outputs in zip(
            requests, query[:tokens].split(counts), output[:tokens].split(counts), strict=True
        ):
            slots = self._in_layers_cache(req_to_token[request, :length], sliding_window_size)
            keys, values = (cache.index_select(0, slots) for cache in (k_cache, v_cache))
            outputs.copy_(extend_attention(queries, keys, values, sliding_window_size, self._sinks, scaling))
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
        kind = sliding_window_size, query.shape[1] // k_cache.shape[1]
        if kind not in self._decoding:
            slots = req_to_token[req_pool_indices, : int(seq_lens.max())]
            slots = self._in_layers_cache(slots, sliding_window_size)
            self._decoding[kind] = DecodeAttention(slots, seq_lens, *kind, query.dtype)
        return output.copy_(self._decoding[kind](query, k_cache, v_cache, self._sinks, scaling))


class _OutputHead(UnquantizedEmbeddingMethod):
    """SGLang multiplies by an output head itself, unless the head's method is of a class that it lacks."""

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, layer.weight, bias)


def use_faster_linear(model: torch.nn.Module) -> None:
    for module in model.modules():
        method: Any = getattr(module, "quant_method", None)
        if type(method) is UnquantizedLinearMethod:
            method.apply = lambda layer, x, bias=None: linear(x, layer.weight, bias)
        elif type(method) is UnquantizedEmbeddingMethod:
            module.quant_method = _OutputHead()


class OneDrawSampler(Sampler):
    """Draws one random number for each token. `torch.multinomial` draws one for each vocabulary entry."""

    def _sample_from_probs(
        self, probs: Tensor, sampling_info: Any, positions: Tensor, simple_sampling_case: bool
    ) -> tuple[Tensor, Any]:
        if not simple_sampling_case or sampling_info.sampling_seed is not None:
            return super()._sample_from_probs(probs, sampling_info, positions, simple_sampling_case)
        return draw(probs), None


def draw(probs: Tensor) -> Tensor:
    """Samples an index from each row."""
    cumulative = probs.cumsum(dim=1, dtype=torch.float64)
    draws = torch.rand(len(probs), 1, dtype=torch.float64) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, draws, right=True, out_int32=True).flatten()
