"""Multi-head latent attention (MLA), built from Megatron's linear layers.

Megatron's `MLASelfAttention` derives RoPE positions from the sequence boundaries, which is wrong when rows
share a prefix. Here core attention applies RoPE instead, as it does in every other family.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import MegatronModule, ModuleSpec, TransformerConfig
from torch import Tensor

from megarl.models.parts.core import Core
from megarl.models.parts.part import SpecProvider

_LATENT_NORM_EPS = 1e-6  # transformers and DeepSeek's own code ignore `rms_norm_eps` for these norms


def use_latent_attention(
    layer: Any, provider: SpecProvider, core: Core, query_rank: int | None, kv_rank: int
) -> None:
    """Replaces the attention in a layer's spec with `LatentSelfAttention`."""
    layer.input_layernorm = provider.norm
    layer.sharded_state_dict_keys_map.pop("input_layernorm.", None)
    params = {"core": core, "query_rank": query_rank, "kv_rank": kv_rank, "provider": provider}
    layer.self_attention = ModuleSpec(LatentSelfAttention, params=params)


class LatentSelfAttention(MegatronModule):
    def __init__(
        self,
        config: TransformerConfig,
        pg_collection: Any,
        core: Core,
        query_rank: int | None,
        kv_rank: int,
        provider: SpecProvider,
        **options: Any,
    ) -> None:
        super().__init__(config)
        self.core = core
        self.query_rank = query_rank
        self.kv_rank = kv_rank
        self.tp_group = pg_collection.tp
        common = {"config": config, "bias": False, "is_expert": False, "tp_group": self.tp_group}
        common |= {"init_method": config.init_method, "skip_bias_add": True}
        column_parallel = functools.partial(
            provider.backend.column_parallel_linear(), gather_output=False, **common
        )
        norm = functools.partial(provider.norm, config=config, eps=_LATENT_NORM_EPS)
        if query_rank:
            self.linear_q_down_proj = ReplicatedLinear(config, query_rank)
            self.q_latent_norm = norm(hidden_size=query_rank)
            self.linear_q_up_proj = column_parallel(query_rank, core.heads * core.key_size)
        else:
            self.linear_q_proj = column_parallel(config.hidden_size, core.heads * core.key_size)
        self.linear_kv_down_proj = ReplicatedLinear(config, kv_rank + core.key_size - core.rope.start)
        self.kv_latent_norm = norm(hidden_size=kv_rank)
        self.linear_kv_up_proj = column_parallel(kv_rank, core.heads * (core.rope.start + core.value_size))
        self.core_attention = provider.core_attention(core)(
            config=config, pg_collection=pg_collection, **options
        )
        self.linear_proj = provider.backend.row_parallel_linear()(
            core.heads * core.value_size, config.hidden_size, input_is_parallel=True, **common
        )

    def forward(self, hidden: Tensor, packed_seq_params: Any, **_: Any) -> tuple[Tensor, Tensor | None]:
        """`hidden` is `[tokens, 1, hidden size]`."""
        heads = (self._queries(hidden), *self._keys_and_values(hidden))
        attend = functools.partial(self.core_attention, packed_seq_params=packed_seq_params)
        output = self._attend(attend, *heads)
        return self.linear_proj(output.reshape(len(output), 1, -1))

    def set_for_recompute_input_layernorm(self) -> None:
        """Does nothing.

        Megatron calls this for FP8 layers, which copy their input; `ReplicatedLinear` does not.
        """

    def _attend(self, attend: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
        is_selective = self.config.recompute_granularity == "selective"
        if self.training and is_selective and "core_attn" in self.config.recompute_modules:
            return tensor_parallel.checkpoint(attend, False, *inputs)
        return attend(*inputs)

    def _queries(self, hidden: Tensor) -> Tensor:
        if self.query_rank:
            queries, _ = self.linear_q_up_proj(self.q_latent_norm(self.linear_q_down_proj(hidden)))
        else:
            queries, _ = self.linear_q_proj(hidden)
        return queries.view(len(queries), -1, self.core.key_size)

    def _keys_and_values(self, hidden: Tensor) -> tuple[Tensor, Tensor]:
        compressed = self.linear_kv_down_proj(hidden)
        latent, shared = (part.contiguous() for part in compressed.tensor_split([self.kv_rank], dim=-1))
        # Every rank's heads use the shared end of the keys, so its gradient is summed over them.
        if self.config.sequence_parallel:
            shared = tensor_parallel.gather_from_sequence_parallel_region(shared, group=self.tp_group)
        else:
            shared = tensor_parallel.copy_to_tensor_model_parallel_region(shared, self.tp_group)
        keys_and_values, _ = self.linear_kv_up_proj(self.kv_latent_norm(latent))
        sizes = [self.core.rope.start, self.core.value_size]
        keys, values = keys_and_values.view(len(keys_and_values), -1, sum(sizes)).split(sizes, dim=-1)
        return torch.cat([keys, shared.expand(-1, keys.shape[1], -1)], dim=-1), values


class ReplicatedLinear(torch.nn.Linear):
    """A linear layer that every tensor-parallel rank holds in full and applies to its own tokens."""

    def __init__(self, config: TransformerConfig, outputs: int, inputs: int | None = None) -> None:
        super().__init__(inputs or config.hidden_size, outputs, bias=False, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def reset_parameters(self) -> None:
        """Skips initialisation, since the weight is loaded afterwards."""
