"""CPU versions of the kernels of SGLang's sparse attention (DSA), built on the trainer's.

On a GPU, SGLang rounds the indexer's queries and keys to FP8, after a Hadamard transform that keeps their dot
products. Both are left out here.
"""

from typing import Any

import torch
from sglang.srt.layers.attention.attention_registry import register_attention_backend
from sglang.srt.layers.attention.dsa.dsa_indexer import Indexer
from sglang.srt.mem_cache.memory_pool import DSATokenToKVPool, KVWriteLoc
from sglang.srt.model_executor.forward_context import get_attn_backend
from sglang.srt.runtime_context import get_model
from torch import Tensor
from torch.nn.functional import pad

from megarl.engines.cpu.kernels import CpuAttention
from megarl.training.kernels.sparse_attention import Run, select_keys, sparse_attention


def replace_kernels(model: torch.nn.Module) -> None:
    Indexer.forward_native = _select
    register_attention_backend("torch_native")(_SparseCpuAttention)
    for module in model.modules():
        if isinstance(module, Indexer):
            module.weights_proj.to(_model_dtype())  # SGLang makes it bfloat16 even in a float32 model


class CpuSparsePool(DSATokenToKVPool):
    """Caches the latents and the indexer's keys in the model's dtype, and not in bfloat16 and FP8."""

    def __init__(self, size: int, **options: Any) -> None:
        super().__init__(size, **options | {"dtype": _model_dtype()})
        shape = (self.layer_num, size + self.page_size, self.index_head_dim)
        self.index_keys = torch.empty(shape, dtype=self.dtype)


def _model_dtype() -> torch.dtype:
    return getattr(torch, get_model().dtype)


def _select(
    indexer: Any, x: Tensor, q_lora: Tensor, positions: Tensor, forward_batch: Any, layer_id: int
) -> Tensor | None:
    """Returns each token's selected slots of the cache. Padding, as under DP attention, gets no rows."""
    if forward_batch.forward_mode.is_idle():
        return None
    backend = get_attn_backend()
    query, key = _query_and_key(indexer, x, q_lora, positions)
    keys = backend.token_to_kv_pool.index_keys[layer_id - backend.token_to_kv_pool.start_layer]
    keys[forward_batch.out_cache_loc] = key

    lengths = forward_batch.seq_lens.tolist()
    is_decode = forward_batch.forward_mode.is_decode()
    counts = [1] * len(lengths) if is_decode else forward_batch.extend_seq_lens.tolist()
    requests = zip(forward_batch.req_pool_indices.tolist(), lengths, counts, strict=True)
    slots = backend.req_to_token_pool.req_to_token
    runs = [Run(count, slots[request, :length]) for request, length, count in requests]
    tokens = sum(counts)
    weights = indexer._weights_proj_bf16_in_fp32_out(x[:tokens])
    return select_keys(query[:tokens], weights, keys, runs, indexer.index_topk)


def _query_and_key(indexer: Any, x: Tensor, q_lora: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """SGLang's own method for this gives RoPE shapes that only its GPU kernel takes."""
    query = indexer.wq_b(q_lora)[0].view(len(x), indexer.n_heads, indexer.head_dim)
    key = indexer.k_norm(indexer.wk(x)[0])[:, None]
    parts = [heads[..., : indexer.rope_head_dim] for heads in (query, key)]
    for part, rotated in zip(parts, indexer.rotary_emb(positions, *parts), strict=True):
        part.copy_(rotated.view_as(part))
    return query, key[:, 0]


class _SparseCpuAttention(CpuAttention):
    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        *args: Any,
        topk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if topk_indices is None:
            return super().forward(q, k, v, layer, forward_batch, *args, **kwargs)
        self.token_to_kv_pool.set_kv_buffer(layer, KVWriteLoc(forward_batch.out_cache_loc), k, v)
        keys = self.token_to_kv_pool.get_key_buffer(layer.layer_id)[:, 0]
        query = q.view(len(q), layer.tp_q_head_num, -1)[: len(topk_indices)]
        output = sparse_attention(query, keys, topk_indices, layer.v_head_dim, layer.scaling)
        return pad(output.flatten(1), (0, 0, 0, len(q) - len(query)))
