"""Sparse core attention over a packed stream, for the families with an indexer.

Most of its cost is reading each token's selected latents, which all heads share. So tensor-parallel ranks
divide the tokens here, and not the heads: they exchange their queries before, and their outputs after.
"""

from dataclasses import replace
from typing import Any

import torch
from megatron.core.tensor_parallel import (
    all_to_all_hp2sp,
    all_to_all_sp2hp,
    gather_from_sequence_parallel_region,
)
from torch import Tensor

from megarl.models.parts.core import Core
from megarl.models.parts.rope import Rope
from megarl.training.kernels.sparse_attention import runs_within, select_keys, sparse_attention
from megarl.training.mcore.attention import PackedStreamParams, rotate


class PackedSparseAttention(torch.nn.Module):
    def __init__(self, pg_collection: Any, core: Core, **_: Any) -> None:
        super().__init__()
        self.core = core
        self.cp_group, self.tp_group = pg_collection.cp, pg_collection.tp

    def select(
        self, query: Tensor, weights: Tensor, key: Tensor, rope: Rope, stream: PackedStreamParams
    ) -> Tensor:
        """Takes the indexer's projections of this rank's tokens, and selects the keys of those tokens."""
        assert self.core.top_k
        keys = self._of_all_ranks(self._rotate(key, rope, stream))
        runs = runs_within(stream.packed, self._own_tokens(stream))
        return select_keys(self._rotate(query, rope, stream), weights, keys, runs, self.core.top_k)

    def forward(
        self,
        queries: Tensor,
        latents: Tensor,
        up_projection: Tensor,
        selected: Tensor,
        stream: PackedStreamParams,
    ) -> Tensor:
        """Attends in the absorbed form of MLA: to the latents, with the up-projection applied to the queries.

        `queries`, `up_projection` and the result have this rank's heads. `latents` has its tokens.
        """
        core = self.core
        rank = up_projection.shape[1]
        all_heads = gather_from_sequence_parallel_region(up_projection, group=self.tp_group)
        to_keys, to_values = all_heads.view(core.heads, -1, rank).tensor_split([core.rope.start], dim=1)

        queries = all_to_all_hp2sp(queries, self.tp_group).view(-1, core.heads, core.key_size)
        plain, rotated = self._rotate(queries, core.rope, stream).tensor_split([core.rope.start], dim=2)
        absorbed = torch.cat([torch.einsum("thk,hkr->thr", plain, to_keys), rotated], dim=2)
        keys = self._of_all_ranks(self._rotate(latents, replace(core.rope, start=rank), stream))

        attended = sparse_attention(absorbed, keys, selected, rank, core.scale)
        outputs = torch.einsum("thr,hvr->thv", attended, to_values)
        return all_to_all_sp2hp(outputs.flatten(1), self.tp_group)

    def _own_tokens(self, stream: PackedStreamParams) -> range:
        count = len(stream.packed.tokens) // self.tp_group.size()
        return range(self.tp_group.rank() * count, (self.tp_group.rank() + 1) * count)

    def _rotate(self, heads: Tensor, rope: Rope, stream: PackedStreamParams) -> Tensor:
        """`rope` has the frequencies of `core.rope`, and may rotate other dimensions."""
        own = self._own_tokens(stream)
        cos, sin = (table[own.start : own.stop] for table in stream.rotations[self.core.rope])
        return rotate(heads, rope, cos, sin)

    def _of_all_ranks(self, one_head: Tensor) -> Tensor:
        """Gathers `[tokens, 1, size]` into `[all tokens, size]`, in the order that `Packed.keys` indexes."""
        gathered = gather_from_sequence_parallel_region(one_head[:, 0], group=self.tp_group)
        return gather_from_sequence_parallel_region(gathered, group=self.cp_group)
