"""Gated DeltaNet: linear attention with a short convolution and a recurrent state for each head."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from megarl.config.schema.trainer import TrainerConfig
from megarl.models.parts.part import Divisor, Part, SpecProvider
from megarl.models.table import RowMapping, Weight, consecutive_rows, renamed

_CHUNK = 64  # the chunk size of flash-linear-attention's kernels, in tokens


@dataclass(frozen=True)
class DeltaNet(Part):
    """The input projection stores each key head next to its value heads, so TP shards it by rows."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # the convolution's kernel size
    files_by_head: bool  # whether the files group the projections by key head too, as Qwen3-Next's do

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError(
                f"linear_num_key_heads = {self.key_heads} does not divide "
                f"linear_num_value_heads = {self.value_heads}"
            )

    @property
    def convolved(self) -> dict[str, int]:
        """The sizes, for one key head, of the projections that go through the convolution."""
        values = self.value_heads // self.key_heads * self.value_size
        return {"q": self.key_size, "k": self.key_size, "v": values}

    @property
    def projected(self) -> dict[str, int]:
        """The sizes of all projections for one key head.

        `b` is how strongly a token is written to the state, `a` how fast the state decays, and `z` gates the
        output.
        """
        value_heads = self.value_heads // self.key_heads
        return self.convolved | {"b": value_heads, "a": value_heads, "z": value_heads * self.value_size}

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield renamed("self_attention.in_proj.layer_norm_weight", "input_layernorm.weight", hidden)
        groups = ("qkvz", "ba") if self.files_by_head else ("qkv", "z", "b", "a")
        names = {f"linear_attn.in_proj_{group}.weight": group for group in groups}
        yield self._by_head("in_proj.weight", self.projected, names, self.files_by_head, hidden)
        yield self._by_head(
            "conv_weight", self.convolved, {"linear_attn.conv1d.weight": "qkv"}, False, 1, self.taps
        )
        for name in ("A_log", "dt_bias"):
            yield renamed(f"self_attention.{name}", f"linear_attn.{name}", self.value_heads, split=True)
        yield renamed("self_attention.out_norm.weight", "linear_attn.norm.weight", self.value_size)
        shape = (hidden, self.value_heads * self.value_size)
        yield renamed("self_attention.out_proj.weight", "linear_attn.out_proj.weight", *shape, split=True)

    def _by_head(
        self, key: str, sizes: dict[str, int], names: dict[str, str], hf_by_head: bool, *columns: int
    ) -> Weight:
        """Maps a tensor whose rows are grouped by key head, with the projections of `sizes` in each group.

        `names` gives, for each HF tensor, the letters of the projections that it holds, in order.
        """
        megatron_rows = consecutive_rows(sizes)
        mappings = []
        for name, letters in names.items():
            heads_at_once = 1 if hf_by_head else self.key_heads
            hf_rows = consecutive_rows({letter: sizes[letter] * heads_at_once for letter in letters})
            shape = (self.key_heads * sum(sizes[letter] for letter in letters), *columns)
            mappings += [
                RowMapping(name, shape, megatron_rows[letter], hf_rows[letter]) for letter in letters
            ]
        shape = (self.key_heads * sum(sizes.values()), *columns)
        return Weight(f"self_attention.{key}", shape, tuple(mappings), split=True)

    def build(self, layer: Any, provider: SpecProvider) -> None:
        from megarl.models.mcore.delta_net import PackedDeltaNet

        layer.self_attention = replace(layer.self_attention, module=PackedDeltaNet, params={"part": self})
        # Checkpoints name this norm as part of the projection, where Transformer Engine fuses it.
        if "input_layernorm." in layer.sharded_state_dict_keys_map:
            layer.sharded_state_dict_keys_map["input_layernorm."] = "self_attention.in_proj.layer_norm_"

    def divisors(self) -> Iterator[Divisor]:
        yield Divisor("tp", self.key_heads, "key heads of the model's linear attention")

    def mixing_products(self, queries: int, keys: int) -> int:
        """Each token decays the state, reads it at its key, writes it, and reads it at its query."""
        return queries * 4 * self.value_heads * self.key_size * self.value_size

    def activations(self, hidden: int, trainer: TrainerConfig) -> float:
        convolved = self.key_heads * sum(self.convolved.values())
        projected = self.key_heads * sum(self.projected.values())
        # Kept: the convolution's input and output (or, with context parallelism, all ranks' inputs), and the
        # five intermediate results of the gated norm.
        return projected + convolved * max(2, trainer.cp) + self.value_heads * (_CHUNK + 5 * self.value_size)

    def workspace(self, trainer: TrainerConfig) -> float:
        """Counts one call's recurrence and its gradients, which are recomputed when runs have prefixes."""
        if not trainer.share_prompts and trainer.cp == 1:
            return 0
        convolved = self.key_heads * sum(self.convolved.values())
        return 2 * trainer.cp * (2 * convolved + self.value_heads * (_CHUNK + self.value_size))
