"""What a layer's attention kernel computes from its queries, keys and values."""

from dataclasses import dataclass

from megarl.models.parts.rope import Rope


@dataclass(frozen=True)
class Core:
    heads: int
    kv_heads: int
    key_size: int
    value_size: int
    rope: Rope
    scale: float  # of the scores
    window: int | None = None  # the most keys that a query sees, its own among them
    sinks: bool = False  # a learned score for each head, which takes probability and has no value

    def shapes(self, tp: int) -> list[tuple[int, int]]:
        """The heads and their size, of a token's queries, keys and values on one of `tp` ranks."""
        kv_heads = self.kv_heads // tp
        return [(self.heads // tp, self.key_size), (kv_heads, self.key_size), (kv_heads, self.value_size)]

    def products(self, queries: int, keys: int) -> int:
        """For the last `queries` of a row of `keys` tokens."""
        pairs = self._pairs(keys) - self._pairs(keys - queries)
        return pairs * self.heads * (self.key_size + self.value_size)

    def _pairs(self, tokens: int) -> int:
        """Of a query and a key that it sees, in a row so long."""
        seen = min(tokens, self.window or tokens)
        return seen * (seen + 1) // 2 + (tokens - seen) * seen
