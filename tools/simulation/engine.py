"""A model of one SGLang engine: its admission, decode steps and retractions, with its default settings.

SGLang admits waiting requests in order while their tokens fit, along with a reserve for each running one.
The reserve shrinks as long as nothing goes wrong. When the cache is full, it retracts the requests that have
sampled the least: they lose their cache, go to the end of the queue, and are prefilled again later.

A group's prompt is cached once. Anything else that SGLang's prefix cache might still hold is ignored.
"""

import math
from collections import Counter, deque
from dataclasses import dataclass

from megarl.engines.cache_load import CacheId, CacheLoad
from tools.simulation.speed import EngineSpeed

# The reserve is a share of each request's remaining tokens, or of this many if it has more.
_RESERVE_CLIP = 4096
_FIRST_SHARE = 0.7
_LEAST_SHARE = 0.14 * _FIRST_SHARE
_SHARE_DECAY = (_FIRST_SHARE - _LEAST_SHARE) / 600  # at each step
_STEPS_AFTER_RETRACTION = 20


@dataclass(eq=False)
class Response:
    ticket: int
    prompt_tokens: int
    length: int  # at which it will end, which no scheduler knows
    cap: int
    sampled: int = 0
    sampled_before_request: int = 0  # an aborted response continues in a new request
    end: float = math.inf

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.sampled

    @property
    def reserve(self) -> int:
        return min(self.cap - self.sampled, _RESERVE_CLIP)


class Cache:
    """The KV cache of one DP rank, with the requests that it serves."""

    def __init__(self, capacity: int, max_running: int) -> None:
        self.capacity = capacity
        self.running: list[Response] = []
        self.waiting: deque[Response] = deque()
        self.used_tokens = 0
        self.context_tokens = 0  # what a decode step reads: a shared prompt counts for each of its responses
        self._max_running = max_running
        self._prompt_users = Counter[int]()  # by ticket
        self._reserve_share = _FIRST_SHARE
        self._is_full = False  # then SGLang admits nothing until a request has left

    def load(self, cache: CacheId) -> CacheLoad:
        return CacheLoad(cache, self.capacity, self.used_tokens, len(self.running), len(self.waiting))

    def admit(self, speed: EngineSpeed) -> float:
        """Starts the waiting requests that fit, and returns the seconds of their prefill."""
        if self._is_full or not self.waiting:
            return 0.0
        reserved = self._reserve_share * sum(response.reserve for response in self.running)
        seconds = 0.0
        has_admitted = False
        while self.waiting:
            response = self.waiting[0]
            cached = response.prompt_tokens if self._prompt_users[response.ticket] else 0
            needed = response.tokens - cached + response.reserve
            fits = self.used_tokens + reserved + needed < self.capacity or not self.running
            if not fits or len(self.running) >= self._max_running:
                # After a prefill, SGLang looks again, and reserves less for the requests that then run.
                if has_admitted:
                    return seconds + self.admit(speed)
                self._is_full = True
                break
            self.running.append(self.waiting.popleft())
            self._prompt_users[response.ticket] += 1
            self.used_tokens += response.tokens - cached
            self.context_tokens += response.tokens
            reserved += response.reserve
            seconds += speed.prefill(response.tokens, cached)
            has_admitted = True
        return seconds

    def retract(self) -> int:
        """Makes room for the next step, and returns how many requests had to go."""
        if self.used_tokens + len(self.running) <= self.capacity:
            return 0
        self.running.sort(key=_retraction_order)
        count = 0
        while self.used_tokens + len(self.running) > self.capacity:
            response = self.running[-1]
            self.remove(response)
            self.waiting.append(response)
            count += 1
        sampled = sum(each.sampled - each.sampled_before_request for each in self.running)
        allowed = sum(each.cap - each.sampled_before_request for each in self.running)
        self._reserve_share = min(1.0, (sampled + _STEPS_AFTER_RETRACTION * len(self.running)) / allowed)
        return count

    def steps_until_change(self) -> int:
        """The decode steps after which a response has ended or the cache is full."""
        until_full = (self.capacity - self.used_tokens) // len(self.running)
        return min(until_full, *(response.length - response.sampled for response in self.running))

    def decode(self, steps: int) -> list[Response]:
        """Returns the responses that have ended."""
        for response in self.running:
            response.sampled += steps
        self.used_tokens += steps * len(self.running)
        self.context_tokens += steps * len(self.running)
        self._reserve_share = max(self._reserve_share - steps * _SHARE_DECAY, _LEAST_SHARE)
        ended = [response for response in self.running if response.sampled == response.length]
        for response in ended:
            self.remove(response)
        return ended

    def remove(self, response: Response) -> None:
        if response not in self.running:
            self.waiting.remove(response)
            return
        self.running.remove(response)
        self._prompt_users[response.ticket] -= 1
        is_last_user = not self._prompt_users[response.ticket]
        self.used_tokens -= response.tokens if is_last_user else response.sampled
        self.context_tokens -= response.tokens
        self._is_full = False
        if not self.running and not self.waiting:
            self._reserve_share = _FIRST_SHARE


def _retraction_order(response: Response) -> tuple[int, int]:
    input_tokens = response.prompt_tokens + response.sampled_before_request
    return response.sampled_before_request - response.sampled, input_tokens


class Engine:
    """Its DP ranks take each step together, because they share the experts."""

    def __init__(self, speed: EngineSpeed, caches: list[Cache]) -> None:
        self.speed = speed
        self.caches = caches
        self.now = 0.0
        self.busy_seconds = 0.0
        self.retractions = 0

    def run_until(self, time: float) -> list[Response]:
        """Returns the responses that have ended. The last step or prefill may go on beyond `time`."""
        ended: list[Response] = []
        while self.now < time:
            self._spend(sum(cache.admit(self.speed) for cache in self.caches))
            self.retractions += sum(cache.retract() for cache in self.caches)
            busy = [cache for cache in self.caches if cache.running]
            if not busy:
                self.now = time
                break
            ended += self._decode(busy, time)
        return ended

    def _decode(self, caches: list[Cache], until: float) -> list[Response]:
        """Takes at once all the steps in which the batch stays the same."""
        batch = sum(len(cache.running) for cache in caches)

        def step_seconds(steps_ahead: float) -> float:
            context = max(cache.context_tokens + steps_ahead * len(cache.running) for cache in caches)
            return self.speed.decode(batch, context)

        in_time = max(1, int((until - self.now) / step_seconds(0)))
        steps = min(in_time, *(cache.steps_until_change() for cache in caches))
        self._spend(steps * step_seconds((steps - 1) / 2))
        ended = [response for cache in caches for response in cache.decode(steps)]
        for response in ended:
            response.end = self.now
        return ended

    def _spend(self, seconds: float) -> None:
        self.now += seconds
        self.busy_seconds += seconds
