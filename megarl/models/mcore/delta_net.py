"""Gated DeltaNet for packed sequences.

Megatron's own module cannot be built without flash-linear-attention and does not support shared prefixes.
This one is made of Megatron's linear layers, and uses the same kernels on a GPU.
"""

from typing import Any

import torch
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    set_tensor_model_parallel_attributes,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.module import MegatronModule
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus
from torch.utils.checkpoint import checkpoint

from megarl.models.mcore.delta_rule import RunBounds, choose_kernels
from megarl.models.parts.delta_net import DeltaNet


class PackedDeltaNet(MegatronModule):
    """Replaces Megatron's `SelfAttention` in a layer, and reuses the linear layers of its spec."""

    takes_float32 = True  # `keep_in_float32` need not cast this module's float32 parameters

    def __init__(
        self, config: TransformerConfig, submodules: Any, pg_collection: Any, part: DeltaNet, **_: Any
    ) -> None:
        super().__init__(config)
        self.part = part
        self.kernels = choose_kernels(config.params_dtype)
        self.tp_group, self.cp_group = pg_collection.tp, pg_collection.cp
        self.key_heads = part.key_heads // config.tensor_model_parallel_size
        value_heads = part.value_heads // config.tensor_model_parallel_size
        options = {"config": config, "bias": False, "is_expert": False, "tp_group": self.tp_group}
        self.in_proj = submodules.linear_qkv(
            config.hidden_size,
            part.key_heads * sum(part.projected.values()),
            init_method=config.init_method,
            gather_output=False,
            skip_bias_add=False,
            **options,
        )
        self.conv_weight = self._sharded_parameter(
            self.key_heads * sum(part.convolved.values()), 1, part.taps
        )
        self.A_log = self._sharded_parameter(value_heads)
        self.dt_bias = self._sharded_parameter(value_heads)
        # Unlike the model's other norms, this is not zero-centred. All heads share it.
        self.out_norm = _OutputNorm(part.value_size, config.layernorm_epsilon, dtype=config.params_dtype)
        self.out_norm.weight.sum_gradients_across_tp_domain = True  # type: ignore[attr-defined]
        self.out_proj = submodules.linear_proj(
            part.value_heads * part.value_size,
            config.hidden_size,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            skip_bias_add=True,
            **options,
        )

    def _sharded_parameter(self, *shape: int) -> torch.nn.Parameter:
        parameter = torch.nn.Parameter(torch.empty(shape, dtype=self.config.params_dtype))
        set_tensor_model_parallel_attributes(parameter, is_parallel=True, dim=0, stride=1)
        return parameter

    def forward(self, hidden_states: Tensor, *, packed_seq_params: Any, **_: Any) -> tuple[Tensor, None]:
        stream = packed_seq_params
        gate_size = self.part.projected["z"]
        projected = self.in_proj(hidden_states)[0].view(len(stream.packed.tokens), self.key_heads, -1)
        inputs, gate = projected.split([projected.shape[-1] - gate_size, gate_size], dim=-1)
        if stream.packed.keys is None:
            output = self._recurrence(
                inputs, RunBounds(stream.packed.key_lengths, stream.calls[0].key_bounds)
            )
        else:
            output = self._recurrence_with_prefixes(inputs, stream)
        gated = self.out_norm(output).view_as(gate) * silu(gate)
        return self.out_proj(gated.view(len(gated), 1, -1))

    def _recurrence(self, inputs: Tensor, runs: RunBounds) -> Tensor:
        """Returns `[tokens, value heads, value size]`. Each run starts with an empty state."""
        sizes = self.part.projected
        convolved = list(self.part.convolved.values())
        mixed, beta, rate = inputs.split([sum(convolved), sizes["b"], sizes["a"]], dim=-1)
        mixed = self.kernels.convolve(mixed.flatten(1), self.conv_weight.to(mixed.dtype), runs).view_as(mixed)
        query, key, value = mixed.split(convolved, dim=-1)
        value = value.reshape(len(value), -1, self.part.value_size)
        log_decay = -self.A_log.float().exp() * softplus(rate.flatten(1).float() + self.dt_bias)
        return self.kernels.delta_rule(query, key, value, log_decay, beta.flatten(1).sigmoid(), runs)

    def _recurrence_with_prefixes(self, inputs: Tensor, stream: Any) -> Tensor:
        """Handles runs whose prefix is shared or on another rank, by running over that prefix again.

        The runs with their prefixes may be far longer than the micro-batch. So, as in attention, they are
        split into several kernel calls, and their activations are recomputed in the backward pass.
        """
        inputs = gather_from_sequence_parallel_region(inputs.contiguous(), group=self.cp_group)

        def run_call(inputs: Tensor, call: Any) -> Tensor:
            paths = inputs.index_select(0, call.keys)
            outputs = self._recurrence(paths, RunBounds(call.key_lengths, call.key_bounds)).split(
                call.key_lengths
            )
            return torch.cat(
                [path[-length:] for path, length in zip(outputs, call.query_lengths, strict=True)]
            )

        options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
        return torch.cat([checkpoint(run_call, inputs, call, **options) for call in stream.calls])

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: dict[str, Any]) -> Any:
        parameters = dict(self.named_parameters(recurse=False))
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        sharded = make_sharded_tensors_for_checkpoint(
            parameters, prefix, dict.fromkeys(parameters, 0), sharded_offsets, **groups
        )
        return super().sharded_state_dict(prefix, sharded_offsets, metadata) | sharded


class _OutputNorm(torch.nn.RMSNorm):
    takes_float32 = True

    def forward(self, x: Tensor) -> Tensor:
        if self.weight.dtype == x.dtype:
            return super().forward(x)
        return (rms_norm(x, self.normalized_shape, eps=self.eps) * self.weight).to(x.dtype)
