"""Describes core attention: Megatron's term for the step from queries, keys and values to their output."""

from dataclasses import dataclass

from megarl.models.parts.rope import Rope

LARGEST_FLASH_HEAD = 256  # the limit of FlashAttention, and of cuDNN's backward pass


@dataclass(frozen=True)
class Core:
    """The sizes and options of one layer's core attention."""

    heads: int
    kv_heads: int
    key_size: int  # the head size of queries and keys
    value_size: int
    rope: Rope
    scale: float  # the softmax scale
    window: int | None = None  # the sliding window: how many keys a query sees, including its own
    # Attention sinks: a learned score for each head, which joins the softmax but has no value.
    sinks: bool = False
    top_k: int | None = None  # under sparse attention, how many keys are selected for a query

    @property
    def fits_flash_attention(self) -> bool:
        return max(self.key_size, self.value_size) <= LARGEST_FLASH_HEAD

    def shapes(self, tp: int) -> list[tuple[int, int]]:
        """Returns (heads, head size) of the queries, the keys and the values on one of `tp` ranks."""
        kv_heads = self.kv_heads // tp
        return [(self.heads // tp, self.key_size), (kv_heads, self.key_size), (kv_heads, self.value_size)]

    def products(self, queries: int, keys: int) -> int:
        """Counts the multiply-adds for the last `queries` of a row of `keys` tokens."""
        pairs = self._pairs(keys) - self._pairs(keys - queries)
        return pairs * self.heads * (self.key_size + self.value_size)

    def _pairs(self, tokens: int) -> int:
        """Counts the (query, key) pairs that the causal mask and the window allow in a row of this length."""
        seen = min(tokens, self.window or self.top_k or tokens)
        return seen * (seen + 1) // 2 + (tokens - seen) * seen
