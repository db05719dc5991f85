"""LoRA on a rank's chunks: hooks on Megatron's or Transformer Engine's linear layers, which stay as they are.

Every tensor-parallel rank holds a layer's adapters whole, uses the part that goes with its shard of the
layer, and adds its gradient to the others'. So no layout changes an adapter's shape, name or first value.
The experts of a grouped GEMM have their adapters stacked in one parameter, which takes one grouped product.
"""

import math
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from megatron.core.dist_checkpointing.mapping import ShardedTensor, is_main_replica
from megatron.core.transformer import TransformerConfig
from torch import Tensor
from torch.nn.functional import linear, pad, rms_norm

from megarl.models.adapters import Lora
from megarl.training.device import device
from megarl.training.kernels.grouped import grouped_low_rank
from megarl.training.lora_checkpoint import checksum
from megarl.training.mcore.model_chunks import ModelChunk
from megarl.training.mcore.weights import shards, shards_by_parameter


class LoraAdapters:
    """Freezes the chunks but for a critic's head, and adds adapters that are yet to be initialised."""

    def __init__(self, chunks: list[ModelChunk], lora: Lora, *, critic: bool) -> None:
        self.lora, self._chunks, self._enabled = lora, chunks, True
        self._branches: list[_LinearAdapter] = []
        for chunk in chunks:
            chunk.requires_grad_(False)
            if critic and chunk.post_process:
                chunk.output_layer.requires_grad_(True)
            if chunk.pre_process:
                chunk.embedding.register_forward_hook(_start_gradient)
            chunk.adapters = _AdapterList(self._attach(chunk))
            self._branches += chunk.adapters
        self.factors: Mapping[str, Tensor] = _Factors(self._branches)

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """As PEFT does, so that they change nothing at first."""
        for name, factor in self.factors.items():
            if name.endswith("lora_B"):
                factor.zero_()
            else:
                random = torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))
                bound = 1 / math.sqrt(factor.shape[1])
                factor.copy_(torch.empty(factor.shape).uniform_(-bound, bound, generator=random))

    @contextmanager
    def disabled(self) -> Iterator[None]:
        self._enabled = False
        try:
            yield
        finally:
            self._enabled = True

    def merged(self, shard: ShardedTensor) -> Tensor:
        return self.lora.merged(shard.key, shard.global_offset, shard.data.detach(), self.factors)

    def shards_by_parameter(self) -> dict[int, list[ShardedTensor]]:
        """For checkpoints. Each factor is whole, and the first of its tensor-parallel copies counts."""
        return {
            id(stack): [
                ShardedTensor.from_rank_offsets(name, factor, replica_id=(0, branch.group.rank(), 0))
                for name, factor in zip(names, stack.detach(), strict=True)
            ]
            for branch in self._branches
            for names, stack in branch.stacks.items()
        }

    def base_checksums(self, dtype: torch.dtype) -> list[int]:
        """Of the frozen tensors of the whole model, in the table's order. All ranks must call this."""
        places = {key: place for place, key in enumerate(self.lora.model.weight_mapping)}
        sums = torch.zeros(len(places), dtype=torch.int64, device=device())
        for shard in (shard for chunk in self._chunks for shard in shards(chunk)):
            if is_main_replica(shard.replica_id) and not shard.data.requires_grad:
                sums[places[shard.key]] += checksum(shard.data, dtype)
        dist.all_reduce(sums)
        return sums.tolist()

    def _attach(self, chunk: ModelChunk) -> list["_LinearAdapter"]:
        of_parameter, branches = shards_by_parameter(chunk), []
        for layer in chunk.decoder.modules():
            weights = [
                weight
                for weight in layer.parameters(recurse=False)
                if any(shard.key in self.lora.by_key for shard in of_parameter.get(id(weight), ()))
            ]
            if weights:
                matrices = [of_parameter[id(weight)] for weight in weights]
                branches.append(_LinearAdapter(self.lora, weights[0], matrices, chunk.config))
                layer.register_forward_hook(self._adding(branches[-1]))
        return branches

    def _adding(self, branch: "_LinearAdapter") -> Any:
        def add(layer: Any, inputs: tuple[Any, ...], outputs: Any) -> Any:
            if not self._enabled:
                return outputs
            if hasattr(layer, "num_gemms"):  # the experts of a grouped GEMM
                change = branch(inputs[0], tokens_per_expert=inputs[1])
            else:
                change = branch(inputs[0], norm_weight=getattr(layer, "layer_norm_weight", None))
            return outputs + change if isinstance(outputs, Tensor) else (outputs[0] + change, *outputs[1:])

        return add


def _start_gradient(_embedding: Any, _inputs: Any, output: Tensor) -> Tensor:
    """A recomputed layer gets no backward pass unless its input wants a gradient."""
    return output.detach().requires_grad_(torch.is_grad_enabled())


class _Factors(Mapping[str, Tensor]):
    """Each adapter's A and B by name. The views are made when asked for, since DDP moves the parameters."""

    def __init__(self, branches: list["_LinearAdapter"]) -> None:
        self._places = {
            name: (stack, index)
            for branch in branches
            for names, stack in branch.stacks.items()
            for index, name in enumerate(names)
        }

    def __getitem__(self, name: str) -> Tensor:
        stack, index = self._places[name]
        return stack.detach()[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)


class _AdapterList(torch.nn.ModuleList):
    def sharded_state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:
        """Nothing, so that the chunk's holds the table's tensors alone."""
        return {}


class _LinearAdapter(torch.nn.Module):
    """What the adapters of one of this rank's linear layers add to its output."""

    def __init__(
        self, lora: Lora, weight: Tensor, matrices: list[list[ShardedTensor]], config: TransformerConfig
    ) -> None:
        """The layer has one matrix, or one for each expert, all shaped and sharded like `weight`.

        Each is given as its blocks of rows, in order: one block, or a gated MLP's two.
        """
        super().__init__()
        blocks = matrices[0]
        self._config, self._scale = config, lora.scale
        self._is_expert = lora.model.weight_mapping[blocks[0].key].expert is not None
        self.group = (
            parallel_state.get_expert_tensor_parallel_group()
            if self._is_expert
            else parallel_state.get_tensor_model_parallel_group()
        )
        self._has_some_rows, self._has_some_columns = (parts > 1 for parts in blocks[0].axis_fragmentations)
        self._columns = slice(blocks[0].global_offset[1], blocks[0].global_offset[1] + weight.shape[1])
        self._rows = _rows_of_b(lora, blocks)
        # A and B of each adapter in turn, with a slice for each matrix, by the names of those slices.
        self.stacks: dict[tuple[str, ...], Tensor] = {}
        by_matrix = ([a for block in own for a in lora.by_key.get(block.key, ())] for own in matrices)
        for alike in zip(*by_matrix, strict=True):
            for factor, shape in enumerate(alike[0].shapes(lora.rank)):
                self._add_stack(tuple(adapter.names[factor] for adapter in alike), shape, weight)

    def forward(
        self, x: Tensor, *, norm_weight: Tensor | None = None, tokens_per_expert: Any = None
    ) -> Tensor:
        """Transformer Engine norms the input within some layers, and `norm_weight` is then that norm's."""
        config, (a, b) = self._config, self._joined_factors()
        if tokens_per_expert is not None:
            return grouped_low_rank(x, a, b, tokens_per_expert)
        a, b = a.squeeze(0), b.squeeze(0)
        if norm_weight is not None:
            x = rms_norm(x.to(a.dtype), norm_weight.shape, eps=config.layernorm_epsilon)
            gain = 1 + norm_weight.float() if config.layernorm_zero_centered_gamma else norm_weight
            a = (a * gain).to(x.dtype)
        return self._product(x, a, b)

    def _joined_factors(self) -> tuple[Tensor, Tensor]:
        """For each matrix, one A and one scaled B that stand for all its adapters on this rank's shard."""
        stacks = list(self.stacks.values())
        if self._is_expert:  # Megatron would sum their gradients over the wrong ranks
            stacks = [tensor_parallel.copy_to_tensor_model_parallel_region(s, self.group) for s in stacks]
        all_a, all_b = stacks[::2], stacks[1::2]
        rank, last = all_a[0].shape[1], len(all_b) - 1
        block_diagonal = [pad(b, (place * rank, (last - place) * rank)) for place, b in enumerate(all_b)]
        a, b = torch.cat(all_a, dim=1)[..., self._columns], torch.cat(block_diagonal, dim=1)
        if self._rows is not None:
            b = pad(b, (0, 0, 0, 1)).index_select(1, self._rows)
        return a, b * self._scale

    def _product(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """With the layer's own communication, on the narrow side where sequence parallelism allows it."""
        group, by_sequence = self.group, self._config.sequence_parallel
        if self._is_expert or not (self._has_some_rows or self._has_some_columns):
            return linear(linear(x, a), b)  # the experts' dispatcher communicates for them
        if self._has_some_rows and by_sequence:
            return linear(tensor_parallel.gather_from_sequence_parallel_region(linear(x, a), group=group), b)
        if self._has_some_rows:
            return linear(linear(tensor_parallel.copy_to_tensor_model_parallel_region(x, group), a), b)
        if by_sequence:
            return linear(tensor_parallel.reduce_scatter_to_sequence_parallel_region(linear(x, a), group), b)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(linear(linear(x, a), b), group)

    def _add_stack(self, names: tuple[str, ...], shape: tuple[int, ...], weight: Tensor) -> None:
        values = torch.empty(len(names), *shape, dtype=self._config.params_dtype, device=weight.device)
        stack: Any = torch.nn.Parameter(values)
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(stack)
        stack.allreduce = getattr(weight, "allreduce", True)  # false if the experts' replicas share it
        is_partial = self._has_some_rows or self._has_some_columns or self._config.sequence_parallel
        stack.sum_gradients_across_tp_domain = is_partial and not self._is_expert
        self.register_parameter("_".join(names[0].split(".")[-2:]), stack)
        self.stacks[names] = stack


def _rows_of_b(lora: Lora, blocks: Sequence[ShardedTensor]) -> Tensor | None:
    """For each row of the blocks, its row among all their adapters' B; one past those if it has none.

    None if that would change nothing.
    """
    rows, total = [torch.full((block.local_shape[0],), -1) for block in blocks], 0
    for block, own in zip(blocks, rows, strict=True):
        for adapter in lora.by_key.get(block.key, ()):
            megatron_rows, hf_rows = adapter.rows_within(block.global_offset[0], len(own))
            own[megatron_rows] = total + hf_rows
            total += adapter.shapes(lora.rank)[1][0]
    joined = torch.cat(rows)
    if torch.equal(joined, torch.arange(total)):
        return None
    return joined.where(joined >= 0, total).to(device())
