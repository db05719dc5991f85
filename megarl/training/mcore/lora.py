"""LoRA on a rank's chunks: hooks on Megatron's or Transformer Engine's linear layers, which stay as they are.

Every tensor-parallel rank holds a layer's adapters whole, uses the part that goes with its shard of the
layer, and adds its gradient to the others'. So no layout changes an adapter's shape, name or first value.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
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
from megarl.training.base import checksum
from megarl.training.device import device
from megarl.training.mcore.model import Chunk
from megarl.training.mcore.weights import shards, shards_by_parameter


class Adapters:
    """Freezes the chunks but for a critic's head, and adds adapters that are yet to be initialised."""

    def __init__(self, chunks: list[Chunk], lora: Lora, *, critic: bool) -> None:
        self.lora, self._chunks, self._enabled = lora, chunks, True
        self._branches: list[_Branch] = []
        for chunk in chunks:
            chunk.requires_grad_(False)
            if critic and chunk.post_process:
                chunk.output_layer.requires_grad_(True)
            if chunk.pre_process:
                chunk.embedding.register_forward_hook(_start_gradient)
            chunk.adapters = _Branches(self._attach(chunk))
            self._branches += chunk.adapters
        self.factors: dict[str, Tensor] = {
            name: factor for branch in self._branches for name, factor in branch.factors.items()
        }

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
            id(factor): [
                ShardedTensor.from_rank_offsets(name, factor, replica_id=(0, branch.group.rank(), 0))
            ]
            for branch in self._branches
            for name, factor in branch.factors.items()
        }

    def base_checksums(self, dtype: torch.dtype) -> list[int]:
        """Of the frozen tensors of the whole model, in the table's order. All ranks must call this."""
        places = {key: place for place, key in enumerate(self.lora.model.table)}
        sums = torch.zeros(len(places), dtype=torch.int64, device=device())
        for shard in (shard for chunk in self._chunks for shard in shards(chunk)):
            if is_main_replica(shard.replica_id) and not shard.data.requires_grad:
                sums[places[shard.key]] += checksum(shard.data, dtype)
        dist.all_reduce(sums)
        return sums.tolist()

    def _attach(self, chunk: Chunk) -> list["_Branch"]:
        of_parameter, all_branches = shards_by_parameter(chunk), []
        for layer in chunk.decoder.modules():
            branches = [
                _Branch(self.lora, weight, of_parameter[id(weight)], chunk.config)
                for weight in layer.parameters(recurse=False)
                if any(shard.key in self.lora.by_key for shard in of_parameter.get(id(weight), ()))
            ]
            if branches:
                layer.register_forward_hook(self._adding(branches))
            all_branches += branches
        return all_branches

    def _adding(self, branches: list["_Branch"]) -> Any:
        def add(layer: Any, inputs: tuple[Any, ...], outputs: Any) -> Any:
            if not self._enabled:
                return outputs
            if hasattr(layer, "num_gemms"):  # the experts of a grouped GEMM, and how many tokens each has
                parts = inputs[0].split(list(map(int, inputs[1])))
                change = torch.cat([branch(part) for branch, part in zip(branches, parts, strict=True)])
            else:
                change = branches[0](inputs[0], getattr(layer, "layer_norm_weight", None))
            return outputs + change if isinstance(outputs, Tensor) else (outputs[0] + change, *outputs[1:])

        return add


def _start_gradient(_embedding: Any, _inputs: Any, output: Tensor) -> Tensor:
    """A recomputed layer gets no backward pass unless its input wants a gradient."""
    return output.detach().requires_grad_(torch.is_grad_enabled())


class _Branches(torch.nn.ModuleList):
    def sharded_state_dict(self, *_: Any, **__: Any) -> dict[str, Any]:
        """Nothing, so that the chunk's holds the table's tensors alone."""
        return {}


class _Branch(torch.nn.Module):
    """What the adapters of one of this rank's matrices add to its output."""

    def __init__(
        self, lora: Lora, weight: Tensor, blocks: Sequence[ShardedTensor], config: TransformerConfig
    ) -> None:
        """`blocks` are the matrix's rows, in order: one block, or a gated MLP's two."""
        super().__init__()
        self._config, self._scale = config, lora.scale
        self._is_expert = lora.model.table[blocks[0].key].expert is not None
        self.group = (
            parallel_state.get_expert_tensor_parallel_group()
            if self._is_expert
            else parallel_state.get_tensor_model_parallel_group()
        )
        self._has_some_rows, self._has_some_columns = (parts > 1 for parts in blocks[0].axis_fragmentations)
        self._columns = slice(blocks[0].global_offset[1], blocks[0].global_offset[1] + weight.shape[1])
        self._rows = _rows_of_b(lora, blocks)
        self.factors: dict[str, Tensor] = {}
        for adapter in (adapter for block in blocks for adapter in lora.by_key.get(block.key, ())):
            for name, shape in zip(adapter.names, adapter.shapes(lora.rank), strict=True):
                self._add_factor(name, shape, weight)

    def forward(self, x: Tensor, norm_weight: Tensor | None = None) -> Tensor:
        """Transformer Engine norms the input within some layers, and `norm_weight` is then that norm's."""
        config, factors = self._config, list(self.factors.values())
        if self._is_expert:  # Megatron would sum their gradients over the wrong ranks
            factors = [tensor_parallel.copy_to_tensor_model_parallel_region(f, self.group) for f in factors]
        a, b = torch.cat(factors[::2])[:, self._columns], torch.block_diag(*factors[1::2])
        if self._rows is not None:
            b = pad(b, (0, 0, 0, 1)).index_select(0, self._rows)
        if norm_weight is not None:
            x = rms_norm(x.to(a.dtype), norm_weight.shape, eps=config.layernorm_epsilon)
            gain = 1 + norm_weight.float() if config.layernorm_zero_centered_gamma else norm_weight
            a = (a * gain).to(x.dtype)
        return self._product(x, a, b * self._scale)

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

    def _add_factor(self, name: str, shape: tuple[int, ...], weight: Tensor) -> None:
        factor: Any = torch.nn.Parameter(torch.empty(shape, dtype=weight.dtype, device=weight.device))
        tensor_parallel.set_defaults_if_not_set_tensor_model_parallel_attributes(factor)
        factor.allreduce = getattr(weight, "allreduce", True)  # false if the experts' replicas share it
        is_partial = self._has_some_rows or self._has_some_columns or self._config.sequence_parallel
        factor.sum_gradients_across_tp_domain = is_partial and not self._is_expert
        self.register_parameter("_".join(name.split(".")[-2:]), factor)
        self.factors[name] = factor


def _rows_of_b(lora: Lora, blocks: Sequence[ShardedTensor]) -> Tensor | None:
    """For each row of the blocks, its row among all their adapters' B; one past those if it has none.

    None if that would change nothing.
    """
    rows, total = [torch.full((block.local_shape[0],), -1) for block in blocks], 0
    for block, own in zip(blocks, rows, strict=True):
        for adapter in lora.by_key.get(block.key, ()):
            ours, theirs = adapter.rows_within(block.global_offset[0], len(own))
            own[ours] = total + theirs
            total += adapter.shapes(lora.rank)[1][0]
    joined = torch.cat(rows)
    if torch.equal(joined, torch.arange(total)):
        return None
    return joined.where(joined >= 0, total).to(device())
