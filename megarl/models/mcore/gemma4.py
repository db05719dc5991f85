"""The modules of Gemma 4 that Megatron lacks: attention, the experts' norms and scales, and the residual."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import MegatronModule, TransformerConfig
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor
from torch.nn.functional import rms_norm

from megarl.models.parts.core import Core
from megarl.models.parts.part import SpecProvider


class NormedValuesSelfAttention(MegatronModule):
    """Has the submodules of Megatron's `SelfAttention`, which would give every layer the same sizes."""

    def __init__(
        self,
        config: TransformerConfig,
        submodules: Any,
        pg_collection: Any,
        core: Core,
        keys_as_values: bool,
        **_: Any,
    ) -> None:
        super().__init__(config)
        self.core = core
        self.tp_group = pg_collection.tp
        # The heads that the projection gives for each key-value head: queries, a key, and perhaps a value.
        self.group_heads = [core.heads // core.kv_heads, 1] + ([] if keys_as_values else [1])
        common = {"config": config, "bias": False, "is_expert": False, "tp_group": self.tp_group}
        common |= {"init_method": config.init_method, "skip_bias_add": True}
        outputs = core.kv_heads * sum(self.group_heads) * core.key_size
        self.linear_qkv = submodules.linear_qkv(config.hidden_size, outputs, gather_output=False, **common)
        norm = {"config": config, "hidden_size": core.key_size, "eps": config.layernorm_epsilon}
        self.q_layernorm = submodules.q_layernorm(**norm)
        self.k_layernorm = submodules.k_layernorm(**norm)
        self.core_attention = submodules.core_attention(config=config, pg_collection=pg_collection)
        self.linear_proj = submodules.linear_proj(
            core.heads * core.value_size, config.hidden_size, input_is_parallel=True, **common
        )

    def forward(self, hidden: Tensor, packed_seq_params: Any, **_: Any) -> tuple[Tensor, Tensor | None]:
        """`hidden` is `[tokens, 1, hidden size]`."""
        projected, _bias = self.linear_qkv(hidden)
        groups = projected.view(len(projected), -1, sum(self.group_heads), self.core.key_size)
        parts = [part.flatten(1, 2).contiguous() for part in groups.split(self.group_heads, dim=2)]
        queries, keys, values = parts[0], parts[1], parts[-1]
        values = rms_norm(values, [self.core.value_size], eps=self.config.layernorm_epsilon)
        heads = (self.q_layernorm(queries), self.k_layernorm(keys), values)
        attend = functools.partial(self.core_attention, packed_seq_params=packed_seq_params)
        is_selective = self.config.recompute_granularity == "selective"
        if self.training and is_selective and "core_attn" in self.config.recompute_modules:
            output = tensor_parallel.checkpoint(attend, False, *heads)
        else:
            output = attend(*heads)
        return self.linear_proj(output.reshape(len(output), 1, -1))


def put_experts_beside_mlp(layer: Any, provider: SpecProvider) -> None:
    """Changes a layer's spec that has Megatron's MoE layer."""
    layer.pre_mlp_layernorm = IdentityOp  # the router, the experts and the dense MLP each have their own
    layer.mlp.keywords["submodules"].router = _ScaledRouter
    layer.mlp = functools.partial(_NormedMoELayer, norm=provider.norm, **layer.mlp.keywords)


class _NormedMoELayer(MoELayer):
    def __init__(self, config: TransformerConfig, norm: Any, **options: Any) -> None:
        super().__init__(config, **options)
        self.shared_norm, self.shared_post_norm, self.routed_norm, self.routed_post_norm = (
            norm(config=config, hidden_size=config.hidden_size, eps=config.layernorm_epsilon)
            for _ in range(4)
        )

    def shared_experts_compute(self, hidden: Tensor) -> Tensor:
        return self.shared_post_norm(super().shared_experts_compute(self.shared_norm(hidden)))

    def preprocess(self, hidden: Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().preprocess(self.routed_norm(hidden), *args, **kwargs)

    def postprocess(self, routed: Tensor, shared: Tensor) -> Tensor:
        return self.routed_post_norm(super().postprocess(routed, None)) + shared


class _ScaledRouter(TopKRouter):
    def __init__(self, config: TransformerConfig, **options: Any) -> None:
        super().__init__(config, **options)
        self.input_scale = torch.nn.Parameter(torch.empty(config.hidden_size, dtype=config.params_dtype))
        self.expert_scale = torch.nn.Parameter(torch.empty(self.num_experts, dtype=config.params_dtype))
        for scale in (self.input_scale, self.expert_scale):
            scale.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]

    def gating(self, hidden: Tensor) -> Tensor:
        gain = (self.input_scale * self.config.hidden_size**-0.5).to(hidden.dtype)
        return super().gating(rms_norm(hidden, gain.shape, gain, self.config.layernorm_epsilon))

    def routing(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        probabilities, chosen = super().routing(*args, **kwargs)  # `[tokens, experts]`
        return probabilities * self.expert_scale, chosen


class ScaledResidual(torch.nn.Module):
    """Replaces Megatron's bias-dropout-add after the MLP, which is called to get the function that adds."""

    scale: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", torch.empty(1, dtype=torch.float32))

    def forward(self, _training: bool, _fused: bool) -> Callable[..., Tensor]:
        return self._add

    def _add(self, output_and_bias: tuple[Tensor, None], residual: Tensor, _dropout: float) -> Tensor:
        return (residual + output_and_bias[0]) * self.scale.to(residual.dtype)
