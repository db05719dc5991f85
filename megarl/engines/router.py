"""Decides, in a rollout worker, which KV cache serves each of its responses.

The samples of one prompt tend to be all long or all short. Engines that get whole groups therefore end up
with very different amounts of work, and spreading each group over all caches evens that out. The price is
that every cache prefills the prompt. So a group is spread only if its prompt is short beside a typical
response. Otherwise it stays in one cache of the worker's own engine, where its samples share the prompt.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from megarl.engines.cache_load import CacheId, Move

_SPREAD_UP_TO = 0.25  # the longest input that is spread, as a share of a typical response
_FIRST_GUESS = 0.25  # a typical response as a share of the cap, until one has ended


@dataclass(eq=False)
class RoutedResponse:
    cache: CacheId  # that serves it from now on
    input_tokens: int
    max_tokens: int
    is_spread: bool
    was_moved: bool = False
    request_id: str = ""  # of its latest request


class Router:
    def __init__(self, engine: int, caches: Sequence[CacheId], *, spreads: bool = True) -> None:
        """`engine` is the worker's own, and `caches` are those of all engines."""
        self._own_caches = [cache for cache in caches if cache.engine == engine]
        self._can_spread = spreads and len(caches) > 1
        start = caches.index(self._own_caches[0])
        self._spread_order = itertools.cycle([*caches[start:], *caches[:start]])
        self._open: dict[RoutedResponse, None] = {}  # an ordered set, oldest first
        self._open_by_cache = Counter[CacheId]()
        self._groups_by_cache = Counter[CacheId]()
        self._ended = 0
        self._ended_tokens = 0

    def choose_home(self) -> CacheId:
        """Returns the own engine's least busy cache, for a new group. Equally busy ones take turns."""
        home = min(
            self._own_caches, key=lambda each: (self._open_by_cache[each], self._groups_by_cache[each])
        )
        self._groups_by_cache[home] += 1
        return home

    def open(self, home: CacheId, input_tokens: int, max_tokens: int) -> RoutedResponse:
        is_spread = self._can_spread and input_tokens <= _SPREAD_UP_TO * self._typical_length(max_tokens)
        cache = next(self._spread_order) if is_spread else home
        response = RoutedResponse(cache, input_tokens, max_tokens, is_spread)
        self._open[response] = None
        self._open_by_cache[cache] += 1
        return response

    def close(self, response: RoutedResponse, sampled_tokens: int | None) -> None:
        """`sampled_tokens` is None for a response that was cancelled or has failed."""
        del self._open[response]
        self._open_by_cache[response.cache] -= 1
        if sampled_tokens is not None:
            self._ended += 1
            self._ended_tokens += sampled_tokens

    def count_movable(self) -> dict[CacheId, int]:
        return Counter(response.cache for response in self._open if self._is_worth_moving(response))

    def move(self, move: Move) -> list[RoutedResponse]:
        """Reassigns the youngest responses, which have the least to prefill. The caller must abort them."""
        movable = (
            response
            for response in reversed(self._open)
            if response.cache == move.source and self._is_worth_moving(response)
        )
        moved = list(itertools.islice(movable, move.count))
        for response in moved:
            response.cache = move.target
            response.was_moved = True
        self._open_by_cache[move.source] -= len(moved)
        self._open_by_cache[move.target] += len(moved)
        return moved

    def _is_worth_moving(self, response: RoutedResponse) -> bool:
        """A move prefills everything again. So it happens once, and not for short turns on long inputs."""
        return not response.was_moved and response.input_tokens <= self._typical_length(response.max_tokens)

    def _typical_length(self, max_tokens: int) -> float:
        if not self._ended:
            return _FIRST_GUESS * max_tokens
        return min(max_tokens, self._ended_tokens / self._ended)
