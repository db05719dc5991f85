"""Core attention over a packed stream, with rotary positions, shared prompts and context parallelism."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from megarl.batch.packing import Packed
from megarl.models.architecture import Architecture
from megarl.models.parts.core import Core
from megarl.models.parts.rope import Rope
from megarl.training.device import to_device


@dataclass(kw_only=True)
class Stream(PackedSeqParams):
    """What every layer needs to know of a micro-batch. Megatron hands it down, also when recomputing."""

    packed: Packed
    keys: Tensor | None
    rotations: dict[Rope, tuple[Tensor, Tensor]]  # cosines and sines


def describe_stream(packed: Packed, model: Architecture, dtype: torch.dtype) -> Stream:
    def bounds(lengths: list[int]) -> Tensor:
        return to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32))

    # Megatron derives positions from sequence bounds, which a shared prompt breaks; so RoPE is applied here.
    def rotation(rope: Rope) -> tuple[Tensor, Tensor]:
        frequencies = to_device(torch.tensor(rope.frequencies))
        angles = torch.outer(to_device(packed.positions).float(), frequencies)[:, None]
        return (angles.cos() * rope.scale).to(dtype), (angles.sin() * rope.scale).to(dtype)

    stream = Stream(
        packed=packed,
        keys=None if packed.keys is None else to_device(packed.keys),
        rotations={core.rope: rotation(core.rope) for core in model.cores},
    )
    stream.qkv_format = "thd"
    stream.cu_seqlens_q, stream.cu_seqlens_kv = bounds(packed.query_lengths), bounds(packed.key_lengths)
    stream.max_seqlen_q, stream.max_seqlen_kv = max(packed.query_lengths), max(packed.key_lengths)
    return stream


def _rotate(heads: Tensor, rope: Rope, stream: Stream) -> Tensor:
    cos, sin = stream.rotations[rope]
    before, turning, after = heads.tensor_split([rope.start, rope.start + 2 * len(rope.frequencies)], dim=-1)
    first, second = (turning[..., 0::2], turning[..., 1::2]) if rope.interleaved else turning.chunk(2, dim=-1)
    return torch.cat([before, first * cos - second * sin, second * cos + first * sin, after], -1)


class PackedAttention(torch.nn.Module):
    """Takes the place of Megatron's `DotProductAttention`. Tensors are `[tokens, heads, head size]`."""

    def __init__(self, config: TransformerConfig, pg_collection: Any, core: Core, **_: Any) -> None:
        super().__init__()
        self.cp_group, self.core = pg_collection.cp, core

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: Stream, **__: Any
    ) -> Tensor:
        stream = packed_seq_params
        query, key = _rotate(query, self.core.rope, stream), _rotate(key, self.core.rope, stream)
        if missing := self.core.key_size - self.core.value_size:
            value = torch.nn.functional.pad(value, (0, missing))
        if stream.keys is not None:
            both = gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=self.cp_group)
            key, value = both.index_select(0, stream.keys).unbind(1)
        return self.attend(query, key.contiguous(), value.contiguous(), stream)[..., : self.core.value_size]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, stream: Stream) -> Tensor:
        fused = not query.is_cpu and query.dtype == torch.bfloat16
        return (flash_attention if fused else attention_by_run)(query, key, value, stream, self.core)


class TransformerEngineAttention(PackedAttention):
    def __init__(self, config: TransformerConfig, pg_collection: Any, core: Core, **_: Any) -> None:
        from transformer_engine.pytorch import DotProductAttention

        super().__init__(config, pg_collection, core)
        self.kernel = DotProductAttention(
            config.num_attention_heads // config.tensor_model_parallel_size,
            core.key_size,
            num_gqa_groups=config.num_query_groups // config.tensor_model_parallel_size,
            softmax_scale=core.scale,
            qkv_format="thd",
            attn_mask_type="padding_causal_bottom_right",
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, stream: Stream) -> Tensor:
        if query.dtype == torch.float32:  # it has no kernel for that, and would pad and hold all scores
            return attention_by_run(query, key, value, stream, self.core)
        return self.kernel(
            query,
            key,
            value,
            cu_seqlens_q=stream.cu_seqlens_q,
            cu_seqlens_kv=stream.cu_seqlens_kv,
            max_seqlen_q=stream.max_seqlen_q,
            max_seqlen_kv=stream.max_seqlen_kv,
        )


def flash_attention(query: Tensor, key: Tensor, value: Tensor, stream: Stream, core: Core) -> Tensor:
    """Torch's variable-length FlashAttention, whose causal mask ends at each run's last key."""
    bounds = (stream.cu_seqlens_q, stream.cu_seqlens_kv, stream.max_seqlen_q, stream.max_seqlen_kv)
    return torch.ops.aten._flash_attention_forward(
        query, key, value, *bounds, dropout_p=0.0, is_causal=True, return_debug_mask=False, scale=core.scale
    )[0]


def attention_by_run(query: Tensor, key: Tensor, value: Tensor, stream: Stream, core: Core) -> Tensor:
    """One fused kernel call a run: for CPUs, and for float32, which FlashAttention lacks."""

    def runs(heads: Tensor, lengths: list[int]) -> tuple[Tensor, ...]:
        heads = heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1)
        return heads.transpose(0, 1)[None].split(lengths, dim=2)

    queries = runs(query, stream.packed.query_lengths)
    keys, values = runs(key, stream.packed.key_lengths), runs(value, stream.packed.key_lengths)
    outputs = [
        scaled_dot_product_attention(q, k, v, causal_lower_right(q.shape[2], k.shape[2]), scale=core.scale)
        for q, k, v in zip(queries, keys, values, strict=True)
    ]
    return torch.cat(outputs, dim=2)[0].transpose(0, 1)
