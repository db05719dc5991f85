"""Core attention over a packed stream, with rotary positions, shared prefixes and context parallelism."""

import itertools
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    set_tensor_model_parallel_attributes,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor
from torch.nn.functional import pad

from megarl.batch.packing import Packed
from megarl.models.architecture import Architecture
from megarl.models.parts.core import Core
from megarl.models.parts.rope import Rope
from megarl.training.device import to_device
from megarl.training.kernels.attention import attention_by_run, flash_attention


@dataclass(kw_only=True)
class StreamParams(PackedSeqParams):
    """What every layer needs to know of a micro-batch. Megatron hands it down, also when recomputing."""

    packed: Packed
    keys: Tensor | None
    rotations: dict[Rope, tuple[Tensor, Tensor]]  # each token's cosines and sines


def describe_stream(packed: Packed, model: Architecture, dtype: torch.dtype) -> StreamParams:
    def bounds(lengths: list[int]) -> Tensor:
        return to_device(torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32))

    # Megatron derives positions from sequence bounds, which a shared prefix breaks; so RoPE is applied here.
    positions = to_device(packed.positions).float()

    def rotation(rope: Rope) -> tuple[Tensor, Tensor]:
        angles = torch.outer(positions, to_device(torch.tensor(rope.frequencies)))[:, None]
        return (angles.cos() * rope.scale).to(dtype), (angles.sin() * rope.scale).to(dtype)

    stream = StreamParams(
        packed=packed,
        keys=None if packed.keys is None else to_device(packed.keys),
        rotations={rope: rotation(rope) for rope in {core.rope for core in model.cores}},
    )
    stream.qkv_format = "thd"
    stream.cu_seqlens_q, stream.cu_seqlens_kv = bounds(packed.query_lengths), bounds(packed.key_lengths)
    stream.max_seqlen_q, stream.max_seqlen_kv = max(packed.query_lengths), max(packed.key_lengths)
    return stream


def _rotate(heads: Tensor, rope: Rope, stream: StreamParams) -> Tensor:
    """Interleaved pairs come out as two halves. No score changes, since queries and keys both do."""
    cos, sin = stream.rotations[rope]
    pairs = len(rope.frequencies)
    rest = heads.shape[-1] - rope.start - 2 * pairs
    if rope.interleaved:
        before, both, after = heads.split([rope.start, 2 * pairs, rest], dim=-1)
        first, second = both.unflatten(-1, (pairs, 2)).unbind(-1)
    else:
        before, first, second, after = heads.split([rope.start, pairs, pairs, rest], dim=-1)
    return torch.cat([before, first * cos - second * sin, second * cos + first * sin, after], dim=-1)


def _widened(heads: Tensor, size: int) -> Tensor:
    return heads.contiguous() if heads.shape[-1] == size else pad(heads, (0, size - heads.shape[-1]))


class PackedAttention(torch.nn.Module):
    """Takes the place of Megatron's `DotProductAttention`. Tensors are `[tokens, heads, head size]`."""

    def __init__(self, config: TransformerConfig, pg_collection: Any, core: Core, **_: Any) -> None:
        super().__init__()
        self.core = core
        self.head_size = max(core.key_size, core.value_size)  # the kernels want one size for both
        self.cp_group, self.tp_group = pg_collection.cp, pg_collection.tp
        self.softmax_offset: Tensor | None = None  # the sinks, under Megatron's name for them
        if core.sinks:
            heads = core.heads // config.tensor_model_parallel_size
            self.softmax_offset = torch.nn.Parameter(torch.empty(heads, dtype=config.params_dtype))
            set_tensor_model_parallel_attributes(self.softmax_offset, is_parallel=True, dim=0, stride=1)

    def forward(
        self, query: Tensor, key: Tensor, value: Tensor, *_: Any, packed_seq_params: StreamParams, **__: Any
    ) -> Tensor:
        stream, core = packed_seq_params, self.core
        query, key = _rotate(query, core.rope, stream), _rotate(key, core.rope, stream)
        if stream.keys is not None:
            both = gather_from_sequence_parallel_region(torch.cat([key, value], -1), group=self.cp_group)
            key, value = both.index_select(0, stream.keys).split([core.key_size, core.value_size], dim=-1)
        query, key, value = (_widened(heads, self.head_size) for heads in (query, key, value))
        output = self.attend(query, key, value, stream)
        return output if core.value_size == self.head_size else output[..., : core.value_size]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, stream: StreamParams) -> Tensor:
        fused = not query.is_cpu and query.dtype == torch.bfloat16
        kernel = flash_attention if fused else attention_by_run
        return kernel(query, key, value, stream, self.core, self.softmax_offset)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: dict[str, Any]) -> Any:
        own = dict(self.named_parameters(recurse=False))
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        return make_sharded_tensors_for_checkpoint(
            own, prefix, dict.fromkeys(own, 0), sharded_offsets, **groups
        )


class TransformerEngineAttention(PackedAttention):
    def __init__(self, config: TransformerConfig, pg_collection: Any, core: Core, **_: Any) -> None:
        from transformer_engine.pytorch import DotProductAttention

        super().__init__(config, pg_collection, core)
        self.kernel = DotProductAttention(
            core.heads // config.tensor_model_parallel_size,
            self.head_size,
            num_gqa_groups=core.kv_heads // config.tensor_model_parallel_size,
            qkv_format="thd",
            attn_mask_type="padding_causal_bottom_right",
            window_size=(core.window - 1, 0) if core.window else None,
            softmax_scale=core.scale,
            softmax_type="learnable" if core.sinks else "vanilla",
        )
        self.kernel.softmax_offset = self.softmax_offset

    def attend(self, query: Tensor, key: Tensor, value: Tensor, stream: StreamParams) -> Tensor:
        if query.dtype == torch.float32:  # it has no kernel for that, and would pad and hold all scores
            return super().attend(query, key, value, stream)
        output = self.kernel(
            query,
            key,
            value,
            cu_seqlens_q=stream.cu_seqlens_q,
            cu_seqlens_kv=stream.cu_seqlens_kv,
            max_seqlen_q=stream.max_seqlen_q,
            max_seqlen_kv=stream.max_seqlen_kv,
        )
        return output.view_as(query)
