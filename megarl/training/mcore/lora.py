"""Trains LoRA adapters, as forward hooks on Megatron's or Transformer Engine's unchanged linear layers.

Every tensor-parallel rank holds a layer's adapters in full, uses the part that matches its shard of the
layer, and sums its gradient with the other ranks'. So an adapter's shape, name and initial value do not
depend on the parallel layout. The experts of a grouped GEMM have their adapters stacked in one parameter.

`models/adapters.py` says which adapters a model has. A and B are an adapter's *factors*.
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
    """Freezes the model, except for a critic's value head, and adds adapters. Call `initialise` next."""

    def __init__(self, chunks: list[ModelChunk], lora: Lora, *, critic: bool) -> None:
        self.lora = lora
        self._chunks = chunks
        self._enabled = True
        self._linear_adapters: list[_LinearAdapter] = []
        for chunk in chunks:
            chunk.requires_grad_(False)
            if critic and chunk.post_process:
                chunk.output_layer.requires_grad_(True)
            if chunk.pre_process:
                chunk.embedding.register_forward_hook(_require_gradient)
            chunk.adapters = _AdapterList(self._attach(chunk))
            self._linear_adapters += chunk.adapters
        self.factors: Mapping[str, Tensor] = _FactorViews(self._linear_adapters)

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """Initialises as PEFT does: A is random and B is zero, so the adapters change nothing at first."""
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
        """Describes the factors for checkpoints. Each is unsharded, and tensor-parallel rank 0 saves it."""
        return {
            id(stack): [
                ShardedTensor.from_rank_offsets(name, factor, replica_id=(0, linear_adapter.group.rank(), 0))
                for name, factor in zip(names, stack.detach(), strict=True)
            ]
            for linear_adapter in self._linear_adapters
            for names, stack in linear_adapter.stacks.items()
        }

    def base_checksums(self, dtype: torch.dtype) -> list[int]:
        """Returns a checksum for each tensor, in the weight mapping's order. All ranks must call this."""
        index_of_key = {key: index for index, key in enumerate(self.lora.model.weight_mapping)}
        sums = torch.zeros(len(index_of_key), dtype=torch.int64, device=device())
        for shard in (shard for chunk in self._chunks for shard in shards(chunk)):
            if is_main_replica(shard.replica_id) and not shard.data.requires_grad:
                sums[index_of_key[shard.key]] += checksum(shard.data, dtype)
        dist.all_reduce(sums)
        return sums.tolist()

    def _attach(self, chunk: ModelChunk) -> list["_LinearAdapter"]:
        parameter_shards = shards_by_parameter(chunk)
        linear_adapters = []
        for layer in chunk.decoder.modules():
            weights = [
                weight
                for weight in layer.parameters(recurse=False)
                if any(shard.key in self.lora.by_key for shard in parameter_shards.get(id(weight), ()))
            ]
            if weights:
                matrices = [parameter_shards[id(weight)] for weight in weights]
                linear_adapters.append(_LinearAdapter(self.lora, weights[0], matrices, chunk.config))
                layer.register_forward_hook(self._forward_hook(linear_adapters[-1]))
        return linear_adapters

    def _forward_hook(self, linear_adapter: "_LinearAdapter") -> Any:
        def add(layer: Any, inputs: tuple[Any, ...], outputs: Any) -> Any:
            if not self._enabled:
                return outputs
            if hasattr(layer, "num_gemms"):  # the experts of a grouped GEMM
                change = linear_adapter(inputs[0], tokens_per_expert=inputs[1])
            else:
                change = linear_adapter(inputs[0], norm_weight=getattr(layer, "layer_norm_weight", None))
            return outputs + change if isinstance(outputs, Tensor) else (outputs[0] + change, *outputs[1:])

        return add


def _require_gradient(_embedding: Any, _inputs: Any, output: Tensor) -> Tensor:
    """Makes the frozen embedding's output require a gradient, or checkpointed layers would get none."""
    return output.detach().requires_grad_(torch.is_grad_enabled())


class _FactorViews(Mapping[str, Tensor]):
    """Maps names to each adapter's A and B. Views are made on demand, since DDP moves the parameters."""

    def __init__(self, linear_adapters: list["_LinearAdapter"]) -> None:
        self._places = {
            name: (stack, index)
            for linear_adapter in linear_adapters
            for names, stack in linear_adapter.stacks.items()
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
        """Returns nothing, so that the model's sharded state dict holds only the base model's tensors."""
        return {}


class _LinearAdapter(torch.nn.Module):
    """Computes what the adapters of one of this rank's linear layers add to the layer's output."""

    def __init__(
        self, lora: Lora, weight: Tensor, matrices: list[list[ShardedTensor]], config: TransformerConfig
    ) -> None:
        """`matrices` has the layer's one matrix, or one for each expert, all sharded like `weight`.

        Each matrix is given as its blocks of rows: one block, or a gated MLP's gate and up.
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
        self._is_column_parallel, self._is_row_parallel = (
            parts > 1 for parts in blocks[0].axis_fragmentations
        )
        self._columns = slice(blocks[0].global_offset[1], blocks[0].global_offset[1] + weight.shape[1])
        self._rows = _rows_of_b(lora, blocks)
        # Alternately the A and the B of each adapter. Each parameter stacks one factor for every matrix, and
        # is keyed by those factors' names.
        self.stacks: dict[tuple[str, ...], Tensor] = {}
        by_matrix = (
            [a for block in matrix_blocks for a in lora.by_key.get(block.key, ())]
            for matrix_blocks in matrices
        )
        for same_in_each_matrix in zip(*by_matrix, strict=True):
            for factor, shape in enumerate(same_in_each_matrix[0].shapes(lora.rank)):
                self._add_stack(
                    tuple(adapter.names[factor] for adapter in same_in_each_matrix), shape, weight
                )

    def forward(
        self, x: Tensor, *, norm_weight: Tensor | None = None, tokens_per_expert: Any = None
    ) -> Tensor:
        """Pass `norm_weight` if the layer has a norm fused into it, as some of Transformer Engine's do."""
        config = self._config
        a, b = self._joined_factors()
        if tokens_per_expert is not None:
            return grouped_low_rank(x, a, b, tokens_per_expert)
        a, b = a.squeeze(0), b.squeeze(0)
        if norm_weight is not None:
            x = rms_norm(x.to(a.dtype), norm_weight.shape, eps=config.layernorm_epsilon)
            gain = 1 + norm_weight.float() if config.layernorm_zero_centered_gamma else norm_weight
            a = (a * gain).to(x.dtype)
        return self._product(x, a, b)

    def _joined_factors(self) -> tuple[Tensor, Tensor]:
        """Joins each matrix's adapters into one A and one scaled B, cut to this rank's shard."""
        stacks = list(self.stacks.values())
        if self._is_expert:  # Megatron would sum their gradients over the wrong ranks
            stacks = [tensor_parallel.copy_to_tensor_model_parallel_region(s, self.group) for s in stacks]
        all_a, all_b = stacks[::2], stacks[1::2]
        rank = all_a[0].shape[1]
        last = len(all_b) - 1
        block_diagonal = [pad(b, (place * rank, (last - place) * rank)) for place, b in enumerate(all_b)]
        a = torch.cat(all_a, dim=1)[..., self._columns]
        b = torch.cat(block_diagonal, dim=1)
        if self._rows is not None:
            b = pad(b, (0, 0, 0, 1)).index_select(1, self._rows)
        return a, b * self._scale

    def _product(self, x: Tensor, a: Tensor, b: Tensor) -> Tensor:
        """Computes `x @ a.T @ b.T` with the same collectives as the base layer.

        Under sequence parallelism they act on the low-rank intermediate, which is much smaller.
        """
        group = self.group
        sequence_parallel = self._config.sequence_parallel
        if self._is_expert or not (self._is_column_parallel or self._is_row_parallel):
            return linear(linear(x, a), b)  # the experts' dispatcher communicates for them
        if self._is_column_parallel and sequence_parallel:
            return linear(tensor_parallel.gather_from_sequence_parallel_region(linear(x, a), group=group), b)
        if self._is_column_parallel:
            return linear(linear(tensor_parallel.copy_to_tensor_model_parallel_region(x, group), a), b)
        if sequence_parallel:
            return linear(tensor_parallel.reduce_scatter_to_sequence_parallel_region(linear(x, a), group), b)
        return tensor_parallel.reduce_from_tensor_model_parallel_region(linear(linear(x, a), b), group)

    def _add_stack(self, names: tuple[str, ...], shape: tuple[int, ...], weight: Tensor) -> None:
        values = torch.empty(len(names), *shape, dtype=self._config.params_dtype, device=weight.device)
        stack: Any = torch.nn.Parameter(values)
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(stack)
        # False makes DDP reduce it over the expert-data-parallel group.
        stack.allreduce = getattr(weight, "allreduce", True)
        is_partial = self._is_column_parallel or self._is_row_parallel or self._config.sequence_parallel
        stack.sum_gradients_across_tp_domain = is_partial and not self._is_expert
        self.register_parameter("_".join(names[0].split(".")[-2:]), stack)
        self.stacks[names] = stack


def _rows_of_b(lora: Lora, blocks: Sequence[ShardedTensor]) -> Tensor | None:
    """Maps each row of the blocks to its row in the concatenated B of their adapters.

    A row without an adapter maps to one past the end. Returns None if the map is the identity.
    """
    rows = [torch.full((block.local_shape[0],), -1) for block in blocks]
    total = 0
    for block, block_rows in zip(blocks, rows, strict=True):
        for adapter in lora.by_key.get(block.key, ()):
            megatron_rows, hf_rows = adapter.rows_within(block.global_offset[0], len(block_rows))
            block_rows[megatron_rows] = total + hf_rows
            total += adapter.shapes(lora.rank)[1][0]
    joined = torch.cat(rows)
    if torch.equal(joined, torch.arange(total)):
        return None
    return joined.where(joined >= 0, total).to(device())
