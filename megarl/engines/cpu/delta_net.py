"""Torch versions of the Triton kernels in SGLang's gated delta net, registered through its hook registry.

A request's recurrent state always continues from its own last token, so the engine must not cache prefixes.
"""

import functools
from typing import Any

import torch
from sglang.srt.layers.attention.hybrid_linear_attn_backend import MambaAttnBackendBase
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from torch import Tensor
from torch.nn.functional import rms_norm, silu, softplus


@functools.cache
def replace_kernels() -> None:
    operations = "sglang.kernels.ops"
    splitting = f"{operations}.attention.triton_gdn_fused_proj"
    replacements = {
        "sglang.srt.layers.attention.linear.gdn_backend.GDNAttnBackend": CpuDeltaNet,
        f"{splitting}.fused_qkvzba_split_reshape_cat": _split_by_head,
        f"{splitting}.fused_qkvzba_split_reshape_cat_contiguous": _split,
        f"{operations}.attention.fla.layernorm_gated.RMSNorm.forward": _gated_norm,
        f"{operations}.attention.fla.fused_norm_gate.FusedRMSNormGated.forward": _gated_norm,
        f"{operations}.elementwise.elementwise.fused_sigmoid_mul": _sigmoid_gate,
        f"{operations}.elementwise.elementwise.fused_gate_sigmoid_mul_add": _add_shared_expert,
        f"{operations}.mamba.mamba_state_scatter_triton.scatter_mamba_states_after_mtp_verify": _roll_back,
    }
    for target, replacement in replacements.items():
        HookRegistry.register(target, replacement, HookType.REPLACE)
    HookRegistry.apply_hooks()


class CpuDeltaNet(MambaAttnBackendBase):
    def forward_decode(
        self, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **_: Any
    ) -> Tensor:
        slots = self.forward_metadata.mamba_cache_indices
        return self._advance(layer, slots, mixed_qkv[:, None], a[:, None], b[:, None]).transpose(0, 1)

    def forward_extend(
        self, layer: Any, forward_batch: Any, mixed_qkv: Tensor, a: Tensor, b: Tensor, **_: Any
    ) -> Tensor:
        slots = self.forward_metadata.mamba_cache_indices
        if forward_batch.forward_mode.is_target_verify():
            return self._verify(layer, slots, *(x.unflatten(0, (len(slots), -1)) for x in (mixed_qkv, a, b)))
        cache = self.req_to_token_pool.mamba2_layer_cache(layer.layer_id)
        new = slots[forward_batch.extend_prefix_lens == 0]
        cache.conv[0][new], cache.temporal[new] = 0, 0
        inputs = (
            tensor[None].split(forward_batch.extend_seq_lens_cpu, dim=1) for tensor in (mixed_qkv, a, b)
        )
        requests = zip(slots[:, None], *inputs, strict=True)
        return torch.cat([self._advance(layer, *request) for request in requests], dim=1)

    def _verify(self, layer: Any, slots: Tensor, qkv: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Runs drafted tokens, and keeps the states after each of them for `_roll_back`."""
        cache = self.req_to_token_pool.mamba2_layer_cache(layer.layer_id)
        outputs = []
        for step in range(qkv.shape[1]):
            outputs.append(self._advance(layer, slots, *(x[:, step : step + 1] for x in (qkv, a, b))))
            cache.intermediate_ssm[: len(slots), step] = cache.temporal[slots]
            cache.intermediate_conv_window[0][: len(slots), step] = cache.conv[0][slots]
        return torch.cat(outputs, dim=1).flatten(0, 1)[None]

    def _advance(self, layer: Any, slots: Tensor, qkv: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Runs `[requests, tokens, ...]` through the convolution and the delta rule, updating the states."""
        cache = self.req_to_token_pool.mamba2_layer_cache(layer.layer_id)
        conv_state, width = cache.conv[0], layer.conv_weights.shape[1]
        history = torch.cat([conv_state[slots].to(qkv), qkv.transpose(1, 2)], dim=2)
        conv_state[slots] = history[..., 1 - width :].to(conv_state)
        mixed = silu((history.unfold(2, width, 1).float() * layer.conv_weights[:, None]).sum(-1))

        queries, keys, values = mixed.transpose(1, 2).split([layer.q_dim, layer.k_dim, layer.v_dim], dim=2)
        queries, keys = (_normalize_heads(layer, tensor) for tensor in (queries, keys))
        values = values.unflatten(2, (layer.num_v_heads, -1))
        decays = (-layer.A_log.exp() * softplus(a.float() + layer.dt_bias)).exp()
        rates = b.float().sigmoid()

        state, outputs = cache.temporal[slots].float(), []  # [requests, heads, values, keys]
        for token in range(qkv.shape[1]):
            key = keys[:, token]
            state = state * decays[:, token, :, None, None]
            error = values[:, token, :, :, None] - state @ key[..., None]
            state = state + rates[:, token, :, None, None] * error * key[:, :, None]
            outputs.append((state @ queries[:, token, :, :, None])[..., 0])
        cache.temporal[slots] = state.to(cache.temporal)
        return (torch.stack(outputs, dim=1) * layer.head_k_dim**-0.5).to(qkv)


def _roll_back(caches: Any, slots: Tensor, last_accepted: Tensor, *_: Any, **__: Any) -> None:
    """Restores, in all layers, each request's states after the last token that a verification accepted."""
    requests = torch.arange(len(slots))
    caches.temporal[:, slots] = caches.intermediate_ssm[:, requests, last_accepted]
    caches.conv[0][:, slots] = caches.intermediate_conv_window[0][:, requests, last_accepted]


def _normalize_heads(layer: Any, tensor: Tensor) -> Tensor:
    """Scales queries or keys to length 1, and repeats them so that each value head has one."""
    heads = tensor.unflatten(2, (layer.num_k_heads, -1))
    heads = heads * (heads.square().sum(-1, keepdim=True) + 1e-6).rsqrt()
    return heads.repeat_interleave(layer.num_v_heads // layer.num_k_heads, dim=2)


def _split(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_size: int, value_size: int
) -> tuple[Tensor, ...]:
    """Splits the projections into: queries, keys and values as one tensor; the output gate; b; and a."""
    qkv, gate = qkvz.split(
        [2 * key_heads * key_size + value_heads * value_size, value_heads * value_size], dim=1
    )
    return qkv, gate.unflatten(1, (value_heads, -1)), *ba.chunk(2, dim=1)


def _split_by_head(
    qkvz: Tensor, ba: Tensor, key_heads: int, value_heads: int, key_size: int, value_size: int
) -> tuple[Tensor, ...]:
    """Like `_split`, for projections whose outputs are interleaved by key head."""

    def by_part(tensor: Tensor, sizes: list[int]) -> Tensor:
        parts = tensor.unflatten(1, (key_heads, -1)).split(sizes, dim=2)
        return torch.cat([part.flatten(1) for part in parts], dim=1)

    values_per_key = value_heads // key_heads
    qkvz = by_part(qkvz, [key_size, key_size, values_per_key * value_size, values_per_key * value_size])
    return _split(
        qkvz, by_part(ba, [values_per_key, values_per_key]), key_heads, value_heads, key_size, value_size
    )


def _gated_norm(norm: Any, x: Tensor, gate: Tensor) -> Tensor:
    activation = torch.sigmoid if norm.activation == "sigmoid" else silu
    return (rms_norm(x.float(), x.shape[-1:], norm.weight.float(), norm.eps) * activation(gate.float())).to(x)


def _sigmoid_gate(x: Tensor, gate: Tensor, inplace: bool = False) -> Tensor:
    return x * gate.reshape(x.shape).sigmoid()


def _add_shared_expert(x: Tensor, gate_weight: Tensor, shared: Tensor, routed: Tensor) -> None:
    routed += (x @ gate_weight).sigmoid()[:, None] * shared
