"""Latent attention with DeepSeek Sparse Attention (DSA), and its indexer."""

import functools
from typing import Any

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from megarl.models.families.deepseek_v32 import Indexer
from megarl.models.mcore.latent_attention import LatentSelfAttention

_KEY_NORM_EPS = 1e-6


class SparseSelfAttention(LatentSelfAttention):
    """Gives core attention the latents and their up-projection, and never computes the heads' keys."""

    def __init__(
        self, config: TransformerConfig, indexer: Indexer | None, layer_number: int, **options: Any
    ) -> None:
        super().__init__(config, layer_number=layer_number, **options)
        assert self.query_rank
        self.layer_number = layer_number
        self.indexer = _FrozenIndexer(config, indexer, self.query_rank) if indexer else None

    def forward(self, hidden: Tensor, packed_seq_params: Any, **_: Any) -> tuple[Tensor, Tensor | None]:
        """`hidden` is `[tokens, 1, hidden size]`, with this tensor-parallel rank's share of the tokens."""
        query_latent = self.q_latent_norm(self.linear_q_down_proj(hidden))
        queries, _bias = self.linear_q_up_proj(query_latent)
        latent, shared = self.linear_kv_down_proj(hidden).tensor_split([self.kv_rank], dim=-1)
        latents = torch.cat([self.kv_latent_norm(latent.contiguous()), shared], dim=-1)
        inputs = (queries, latents, self._up_projection(hidden))
        selected = self._select(hidden, query_latent, packed_seq_params)
        attend = functools.partial(self.core_attention, selected=selected, stream=packed_seq_params)
        return self.linear_proj(self._attend(attend, *inputs)[:, None])

    def _up_projection(self, like: Tensor) -> Tensor:
        """Returns the matrix of `linear_kv_up_proj`, as `[outputs, inputs]`.

        It calls the layer on an identity matrix, so that LoRA, FP8 and DDP's hooks work as for any layer.
        """
        identity = torch.eye(self.kv_rank, dtype=like.dtype, device=like.device)
        own_rows = identity.chunk(self.tp_group.size())[self.tp_group.rank()]  # the layer gathers them
        transposed, _ = self.linear_kv_up_proj(own_rows[:, None])
        return transposed[:, 0].T.contiguous()

    @torch.no_grad()
    def _select(self, hidden: Tensor, query_latent: Tensor, stream: Any) -> Tensor:
        if not self.indexer:
            return stream.selections[
                max(number for number in stream.selections if number < self.layer_number)
            ]
        if self.layer_number in stream.selections:  # the layer is being recomputed
            return stream.selections[self.layer_number]
        projected = self.indexer(hidden, query_latent)
        selected = self.core_attention.select(*projected, self.indexer.spec.rope, stream)
        if self.indexer.spec.is_shared:
            stream.selections[self.layer_number] = selected
        return selected


class _FrozenIndexer(torch.nn.Module):
    """The indexer's projections. Every tensor-parallel rank holds them in full."""

    takes_float32 = True  # as `keep_in_float32` asks
    query_weight: Tensor
    key_weight: Tensor
    key_norm_weight: Tensor
    key_norm_bias: Tensor
    head_weight: Tensor

    def __init__(self, config: TransformerConfig, spec: Indexer, query_rank: int) -> None:
        super().__init__()
        self.spec = spec
        for weight in spec.weights(config.hidden_size, query_rank):
            values = torch.empty(weight.shape, dtype=config.params_dtype)
            setattr(self, weight.key.rpartition(".")[2], torch.nn.Parameter(values, requires_grad=False))

    def forward(self, hidden: Tensor, query_latent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the queries, their heads' weights, and the keys.

        transformers also scales the scores by a constant, which changes no selection.
        """
        query = linear(query_latent, self.query_weight.to(hidden.dtype)).view(
            len(hidden), self.spec.heads, -1
        )
        key = linear(hidden, self.key_weight.to(hidden.dtype)).float()
        gain, bias = self.key_norm_weight.float(), self.key_norm_bias.float()
        key = layer_norm(key, gain.shape, gain, bias, _KEY_NORM_EPS).to(hidden.dtype)
        return query, linear(hidden[:, 0].float(), self.head_weight.float()), key
