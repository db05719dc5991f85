"""How full the engines' KV caches are. An engine has one cache, or under DP attention one for each rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self


class CacheId(NamedTuple):
    engine: int
    dp_rank: int = 0


def cache_ids(dp_sizes: Sequence[int]) -> list[CacheId]:
    """Lists the caches of engines with these values of `attn_dp_size`."""
    return [CacheId(engine, dp_rank) for engine, size in enumerate(dp_sizes) for dp_rank in range(size)]


@dataclass(frozen=True)
class CacheLoad:
    cache: CacheId
    capacity: int  # in tokens
    used_tokens: int  # by the running requests
    running: int
    waiting: int  # requests that do not fit yet, or that the engine has retracted

    @classmethod
    def from_sglang(cls, engine: int, load: dict[str, Any]) -> Self:
        """Reads an entry of SGLang's `/v1/loads`."""
        return cls(
            CacheId(engine, load["dp_rank"]),
            capacity=load["max_total_num_tokens"],
            used_tokens=load["num_used_tokens"],
            running=load["num_running_reqs"],
            waiting=load["num_waiting_reqs"],
        )


@dataclass(frozen=True)
class LoadReport:
    """What one rollout worker knows."""

    loads: list[CacheLoad]  # of its own engine; empty if that did not answer
    movable: dict[CacheId, int]  # how many of its responses it could move out of each cache, of any engine


@dataclass(frozen=True)
class Move:
    """An order to a rollout worker: continue so many of your responses in another cache."""

    source: CacheId
    target: CacheId
    count: int
