"""Core attention over a packed stream, with rotary positions, shared prefixes and context parallelism."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import (
    gather_from_sequence_parallel_region,
    set_tensor_model_parallel_attributes,
)
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor

from megarl.batch.packing import Packed
from megarl.config.schema.trainer import TrainerConfig
from megarl.models.architecture import Architecture
from megarl.models.parts.core import Core
from megarl.models.parts.rope import Rope
from megarl.training.device import to_device
from megarl.training.image_tokens import POSITIONS
from megarl.training.kernels.core_attention import AttentionBackend, CoreAttention
from megarl.training.kernels.gathering import split_into_calls
from megarl.training.kernels.torch_attention import AttentionRuns


class DeepstackFeatures(NamedTuple):
    """What images add to the output of the first layers. See `vision.py`."""

    places: Tensor  # indices in the rank's hidden states
    features: Tensor  # [places, layers, hidden]
    gradients: dict[int, Tensor] | None  # by layer, if the tower trains; the backward pass fills it in


@dataclass(kw_only=True)
class PackedStreamParams(PackedSeqParams):
    """Describes a packed micro-batch to every layer. Megatron passes it down, also when recomputing."""

    packed: Packed
    calls: list[AttentionRuns]  # the runs, grouped into kernel calls
    rotations: dict[Rope, tuple[Tensor, Tensor]]  # each token's RoPE cosines and sines
    # Under sparse attention, the selected keys that later layers share, by the layer that selected them.
    selections: dict[int, Tensor] = field(default_factory=dict)
    deepstack: DeepstackFeatures | None = None


def make_stream_params(packed: Packed, model: Architecture, dtype: torch.dtype) -> PackedStreamParams:
    # Megatron derives positions from sequence bounds, which a shared prefix breaks; so RoPE is applied here.
    positions = to_device(packed.positions).float()[:, None]

    def rotation(rope: Rope) -> tuple[Tensor, Tensor]:
        by_frequency = positions
        if rope.axes and packed.labels is not None:
            on_three_axes = to_device(packed.labels[:, POSITIONS].float())
            by_frequency = on_three_axes.index_select(1, to_device(torch.tensor(rope.axes)))
        angles = (by_frequency * to_device(torch.tensor(rope.frequencies)))[:, None]
        return (angles.cos() * rope.scale).to(dtype), (angles.sin() * rope.scale).to(dtype)

    stream = PackedStreamParams(
        packed=packed,
        calls=split_into_calls(packed),
        rotations={rope: rotation(rope) for rope in {core.rope for core in model.cores}},
    )
    stream.qkv_format = "thd"
    return stream


def describe_attention(model: Architecture, trainer: TrainerConfig, preferred: AttentionBackend) -> str:
    """Names the attention kernels that this device would use for a row that fills a micro-batch."""
    if any(core.top_k for core in model.cores):
        return "sparse attention"
    lengths = [trainer.max_tokens_per_microbatch]
    calls = [AttentionRuns.of(lengths, lengths)]
    backends = {CoreAttention(core, trainer.tp, preferred).backend(calls) for core in model.cores}
    return " and ".join(sorted(backends)) or "no attention"


def rotate(heads: Tensor, rope: Rope, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies RoPE. Interleaved pairs come out as two halves, which leaves the dot products the same."""
    pairs = len(rope.frequencies)
    rest = heads.shape[-1] - rope.start - 2 * pairs
    if rope.interleaved:
        before, both, after = heads.split([rope.start, 2 * pairs, rest], dim=-1)
        first, second = both.unflatten(-1, (pairs, 2)).unbind(-1)
    else:
        before, first, second, after = heads.split([rope.start, pairs, pairs, rest], dim=-1)
    return torch.cat([before, first * cos - second * sin, second * cos + first * sin, after], dim=-1)


class PackedAttention(torch.nn.Module):
    """Replaces Megatron's `DotProductAttention`. Tensors are `[tokens, heads, head size]`."""

    def __init__(
        self, config: TransformerConfig, pg_collection: Any, core: Core, backend: AttentionBackend, **_: Any
    ) -> None:
        super().__init__()
        self.core = core
        self.kernel = CoreAttention(core, config.tensor_model_parallel_size, backend)
        self.cp_group, self.tp_group = pg_collection.cp, pg_collection.tp
        self.softmax_offset: Tensor | None = None  # the sinks, under Megatron's name for them
        if core.sinks:
            heads = core.heads // config.tensor_model_parallel_size
            self.softmax_offset = torch.nn.Parameter(torch.empty(heads, dtype=config.params_dtype))
            set_tensor_model_parallel_attributes(self.softmax_offset, is_parallel=True, dim=0, stride=1)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *_: Any,
        packed_seq_params: PackedStreamParams,
        **__: Any,
    ) -> Tensor:
        stream = packed_seq_params
        core = self.core
        query, key = (rotate(heads, core.rope, *stream.rotations[core.rope]) for heads in (query, key))
        if stream.packed.keys is not None:
            # Context parallelism all-gathers the keys and values. With one rank, this does nothing.
            both = gather_from_sequence_parallel_region(torch.cat([key, value], -1), group=self.cp_group)
            key, value = both.split([core.key_size, core.value_size], dim=-1)
        return self.kernel(query, key, value, stream.calls, self.softmax_offset)

    def sharded_state_dict(self, prefix: str, sharded_offsets: Any, metadata: dict[str, Any]) -> Any:
        parameters = dict(self.named_parameters(recurse=False))
        groups = {"tp_group": self.tp_group, "dp_cp_group": metadata["dp_cp_group"]}
        return make_sharded_tensors_for_checkpoint(
            parameters, prefix, dict.fromkeys(parameters, 0), sharded_offsets, **groups
        )
