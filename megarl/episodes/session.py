"""One episode's requests: which are retries, which were given up, and how long the agent has been silent."""

import asyncio
import hashlib
import time
from dataclasses import dataclass

from megarl.episodes.conversation import Conversation, Draft
from megarl.episodes.replies import Answer
from megarl.episodes.request import ChatRequest, Refusal, read_request
from megarl.episodes.stage import Stage

_SPARE_REQUESTS = 100  # beyond two for each turn: refused ones, retries, lists of models


class Flood(Exception):
    pass


@dataclass(eq=False)
class _Exchange:
    digest: bytes  # of the request
    drafting: asyncio.Task[Draft] | None  # until the agent has the answer
    answer: Answer | None = None
    waiters: int = 0

    @property
    def abandoned(self) -> bool:
        return self.drafting is not None and not self.waiters


class Session:
    def __init__(self, stage: Stage, conversation: Conversation) -> None:
        self._stage, self._conversation = stage, conversation
        self._exchanges: list[_Exchange] = []
        self._requests_left = 2 * stage.config.rollout.max_turns + _SPARE_REQUESTS
        self._last_answer = time.monotonic()
        self._closed = False
        # What ends the episode from this side: a flood, or an error of the engine.
        self.broken: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    @property
    def silent_seconds(self) -> float:
        """Time spent waiting for the model is not the agent's."""
        is_waiting = any(exchange.waiters for exchange in self._exchanges)
        return 0.0 if is_waiting else time.monotonic() - self._last_answer

    def count_request(self) -> None:
        self._requests_left -= 1
        if self._requests_left < 0:
            message = f"the agent floods its endpoint: over {_SPARE_REQUESTS} requests brought no turn"
            self._break(Flood(message))
            raise Refusal(message, "too_many_requests")

    async def complete(self, content: bytes, *, is_retry: bool) -> Answer:
        """The caller is cancelled if its client hangs up. Sampling goes on, for a retry to find."""
        if self._closed:
            raise _ended()
        digest = hashlib.sha256(content).digest()
        exchange = self._earlier(digest, is_retry) or self._begin(digest, read_request(content))
        if drafting := exchange.drafting:
            exchange.waiters += 1
            try:
                await asyncio.wait([drafting])
            finally:
                exchange.waiters -= 1
                self._last_answer = time.monotonic()
            if exchange.answer is None:
                draft = self._result(exchange, drafting)
                self._conversation.keep(draft)
                exchange.drafting, exchange.answer = None, Answer(draft)
        assert exchange.answer is not None
        return exchange.answer

    async def close(self) -> None:
        self._closed = True
        tasks = [exchange.drafting for exchange in self._exchanges if exchange.drafting]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _earlier(self, digest: bytes, is_retry: bool) -> _Exchange | None:
        """The same request is a retry if its client says so, or hung up. Otherwise it wants a new sample."""
        same = [exchange for exchange in reversed(self._exchanges) if exchange.digest == digest]
        abandoned = [exchange for exchange in same if exchange.abandoned]
        return next(iter(abandoned or (same if is_retry else [])), None)

    def _begin(self, digest: bytes, request: ChatRequest) -> _Exchange:
        self._warn_of_sampling(request)
        for exchange in [exchange for exchange in self._exchanges if exchange.abandoned]:
            self._forget(exchange)  # the agent has moved on
        self._exchanges.append(_Exchange(digest, asyncio.create_task(self._conversation.draft(request))))
        return self._exchanges[-1]

    def _forget(self, exchange: _Exchange) -> None:
        assert exchange.drafting is not None
        self._exchanges.remove(exchange)
        if not exchange.drafting.cancel() and not exchange.drafting.exception():
            self._conversation.drop(exchange.drafting.result())

    def _result(self, exchange: _Exchange, drafting: asyncio.Task[Draft]) -> Draft:
        if self._closed:
            raise _ended()
        try:
            return drafting.result()
        except Refusal:
            if exchange in self._exchanges:
                self._exchanges.remove(exchange)
            raise
        except RecursionError:
            raise Refusal("the request is nested too deeply", "invalid_value") from None
        except Exception as error:
            self._break(error)
            raise Refusal(f"the run is stopping: {error}", "engine_error", status=500) from None

    def _break(self, cause: Exception) -> None:
        if not self.broken.done():
            self.broken.set_result(cause)

    def _warn_of_sampling(self, request: ChatRequest) -> None:
        rollout = self._stage.config.rollout
        own = {"temperature": rollout.temperature, "top_p": rollout.top_p, "top_k": rollout.top_k}
        asked = [f"{key}={value!s:.20}" for key, value in request.sampling.items() if value != own.get(key)]
        if asked:
            self._stage.warn_once(
                "sampling",
                f"rollout.agent asks for {', '.join(asked)}, and gets the run's own sampling, so that "
                "log-probs stay right; set rollout.temperature, top_p or top_k instead",
            )


def _ended() -> Refusal:
    return Refusal("this key's episode has ended", "invalid_api_key", status=401)
