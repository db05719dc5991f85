"""Runs the multi-token prediction (MTP) layer after the last model chunk, without touching its gradient.

Megatron's own MTP block shifts the tokens back by one, which a prefix tree does not allow: at a branch, the
next token differs by row. Here the hidden states are shifted forward instead, since a token has only one
predecessor. At each place, the layer gets that place's token and the hidden state of the token before it. So
it predicts the very token that the policy predicts there, and shares the policy's stream and targets.
"""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.optimizer.optimizer import MTP_GRAD_NORM_GROUP
from megatron.core.transformer import MegatronModule
from megatron.core.transformer.spec_utils import build_module
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from megarl.models.architecture import Architecture
from megarl.models.mcore.latent_attention import ReplicatedLinear
from megarl.training.device import to_device
from megarl.training.mcore.attention import PackedStreamParams


class MtpModule(MegatronModule):
    def __init__(self, chunk: Any, layer_spec: Any, norm: Any) -> None:
        config = chunk.config
        super().__init__(config)
        self.tp_group, self._cp_group = chunk.pg_collection.tp, chunk.pg_collection.cp
        hidden, eps = config.hidden_size, config.layernorm_epsilon
        self.embedding_norm = norm(config, hidden, eps)
        self.hidden_norm = norm(config, hidden, eps)
        self.projection = ReplicatedLinear(config, hidden, inputs=2 * hidden)
        layer = build_module(
            layer_spec,
            config=config,
            layer_number=config.num_layers,  # Megatron keeps statistics of routers only for its own layers
            add_layer_offset=False,
            pg_collection=chunk.pg_collection,
            vp_stage=chunk.vp_stage,
        )
        self._layer_name = str(config.num_layers)  # its keys are numbered after those of the other layers
        self.add_module(self._layer_name, layer)
        self.final_norm = norm(config, hidden, eps)
        for parameter in self.parameters():
            parameter.grad_norm_group = MTP_GRAD_NORM_GROUP  # which Megatron leaves out of the policy's norm

    def forward(self, hidden_states: Tensor, embedding: Tensor, stream: PackedStreamParams) -> Tensor:
        """Returns hidden states shaped like the model's own. `stream` describes `Packed.for_mtp`."""
        with torch.no_grad():
            embeddings = self._embed(to_device(stream.packed.tokens), embedding)
            previous = self._shift(hidden_states, stream.packed.predecessors)
        both = torch.cat([self.embedding_norm(embeddings), self.hidden_norm(previous)], dim=-1)
        layer = self.get_submodule(self._layer_name)
        output, _ = layer(self.projection(both), attention_mask=None, packed_seq_params=stream)
        return self.final_norm(output)

    def _embed(self, tokens: Tensor, embedding: Tensor) -> Tensor:
        """`embedding` has this tensor-parallel rank's part of the vocabulary."""
        rows = tokens - self.tp_group.rank() * len(embedding)
        own_rows = rows.clamp(0, len(embedding) - 1)
        found = (embedding.index_select(0, own_rows) * (own_rows == rows)[:, None])[:, None]
        found = found.to(self.config.params_dtype)
        if self.config.sequence_parallel:
            return tensor_parallel.reduce_scatter_to_sequence_parallel_region(found, group=self.tp_group)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(found, self.tp_group)

    def _shift(self, hidden_states: Tensor, predecessors: Tensor | None) -> Tensor:
        """Gives each token the hidden state of the one before it, which another rank may have."""
        assert predecessors is not None
        gather = tensor_parallel.gather_from_sequence_parallel_region
        if self.config.sequence_parallel:
            hidden_states = gather(hidden_states, group=self.tp_group)
            predecessors = predecessors.chunk(self.tp_group.size())[self.tp_group.rank()]
        return gather(hidden_states, group=self._cp_group).index_select(0, to_device(predecessors))


def embedding_on_last_stage(chunks: list[Any], model: Architecture) -> Tensor | None:
    """Returns the embedding's weight on the last pipeline stage, and None on others. All ranks must call it.

    The first stage sends it for each pass. So the last keeps no copy that could go stale, or need training.
    """
    first, last = chunks[0], chunks[-1]
    if model.tied or (first.pre_process and last.post_process):
        if not last.post_process:
            return None
        return (first.embedding.word_embeddings if first.pre_process else last.output_layer).weight.detach()
    dtype = first.config.params_dtype
    if first.pre_process:
        ensure_params_ready([first.embedding.word_embeddings.weight])
        weight = first.embedding.word_embeddings.weight.detach().to(dtype)
    elif last.post_process:
        weight = torch.empty_like(last.output_layer.weight, dtype=dtype)
    else:
        return None
    sender = parallel_state.get_pipeline_model_parallel_first_rank()
    dist.broadcast(weight, sender, group=parallel_state.get_embedding_group())
    return weight if last.post_process else None
