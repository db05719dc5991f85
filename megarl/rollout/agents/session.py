"""One episode's requests: which are retries, which were given up, and how long the agent has been silent."""

import asyncio
import hashlib
import time
from dataclasses import dataclass
from typing import NoReturn

from megarl.errors import InputError
from megarl.rollout.agents.chat_request import APIError, ChatRequest, read_request
from megarl.rollout.agents.chat_response import ChatResponse
from megarl.rollout.agents.conversation import Conversation, PendingTurn
from megarl.rollout.agents.keep_alive import KeepAliveResponder
from megarl.rollout.context import RolloutContext

_SPARE_REQUESTS = 100  # beyond two for each turn: refused ones, retries, lists of models
# How long a turn waits for its retry after each hang-up. OpenAI's clients pause for 0.5, 1, 2, 4 and 8 s.
_RETRY_SECONDS = (2.0, 4.0, 8.0, 16.0)


class TooManyRequests(Exception):
    pass


@dataclass(eq=False)
class _Exchange:
    """A request, with all its retries."""

    digest: bytes  # of the request
    is_stream: bool
    drafting: asyncio.Task[PendingTurn] | None  # until there is a result
    result: ChatResponse | APIError | None = None
    waiters: int = 0
    hang_ups: int = 0
    retry_deadline: float = 0.0

    @property
    def abandoned(self) -> bool:
        return self.drafting is not None and not self.waiters


class AgentSession:
    def __init__(self, stage: RolloutContext, conversation: Conversation) -> None:
        self._stage, self._conversation = stage, conversation
        self._exchanges: list[_Exchange] = []
        self._requests_left = 2 * stage.config.rollout.max_turns + _SPARE_REQUESTS
        self._last_contact = time.monotonic()
        self._closed = False
        # What ends the episode from this side: a flood, an error of the engine, or a mistake in the config.
        self.broken: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    @property
    def silent_seconds(self) -> float:
        """Time spent waiting for the model is not the agent's."""
        is_waiting = any(exchange.waiters for exchange in self._exchanges)
        return 0.0 if is_waiting else time.monotonic() - self._last_contact

    def count_request(self) -> None:
        self._last_contact = time.monotonic()
        self._requests_left -= 1
        if self._requests_left < 0:
            message = f"the agent floods its endpoint: over {_SPARE_REQUESTS} requests brought no turn"
            self._break(TooManyRequests(message))
            raise APIError(message, "too_many_requests")

    def refuse_unread(self, why: str) -> NoReturn:
        self._conversation.refuse_unread(why)

    async def complete(self, content: bytes, response: KeepAliveResponder, *, is_retry: bool) -> ChatResponse:
        """The caller is cancelled if its client hangs up. Sampling goes on, for a retry to find."""
        if self._closed:
            raise _ended()
        digest = hashlib.sha256(content).digest()
        exchange = self._earlier(digest, is_retry)
        if exchange is None:
            exchange = self._begin(digest, read_request(content))
        elif exchange.abandoned:
            self._requests_left += 1  # however often a slow turn is retried, that is no flood
        if drafting := exchange.drafting:
            await self._wait(exchange, drafting, response)
            if exchange.result is None:
                exchange.drafting, exchange.result = None, self._result(drafting)
        if isinstance(exchange.result, APIError):
            raise exchange.result
        assert exchange.result is not None
        return exchange.result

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
        drafting = asyncio.create_task(self._conversation.draft(request))
        self._exchanges.append(_Exchange(digest, request.stream, drafting))
        return self._exchanges[-1]

    async def _wait(
        self, exchange: _Exchange, drafting: asyncio.Task[PendingTurn], response: KeepAliveResponder
    ) -> None:
        exchange.waiters += 1
        try:
            while True:
                self._forget_given_up()
                await asyncio.wait([drafting], timeout=response.interval)
                if drafting.done():
                    return
                await response.keep_alive(exchange.is_stream)
        except asyncio.CancelledError:
            patience = _RETRY_SECONDS[min(exchange.hang_ups, len(_RETRY_SECONDS) - 1)]
            exchange.hang_ups, exchange.retry_deadline = exchange.hang_ups + 1, time.monotonic() + patience
            raise
        finally:
            exchange.waiters -= 1
            self._last_contact = time.monotonic()

    def _forget_given_up(self) -> None:
        """The agent waits for another turn, so one that it has not asked for again must make room."""
        now = time.monotonic()
        for exchange in [each for each in self._exchanges if each.abandoned and each.retry_deadline <= now]:
            drafting = exchange.drafting
            assert drafting is not None
            self._exchanges.remove(exchange)
            if not (drafting.cancel() or drafting.cancelled() or drafting.exception()):
                self._conversation.drop(drafting.result())

    def _result(self, drafting: asyncio.Task[PendingTurn]) -> ChatResponse | APIError:
        """Keeps the turn, which the agent is about to be given."""
        if self._closed:
            return _ended()
        try:
            draft = drafting.result()
        except APIError as refusal:
            return refusal
        except RecursionError:
            return APIError("the request is nested too deeply", "invalid_value")
        except InputError as error:
            self._break(error)
            return APIError(str(error), "unsupported_value")
        except Exception as error:
            self._break(error)
            return APIError(f"the run is stopping: {error}", "engine_error", status=500)
        self._conversation.keep(draft)
        return ChatResponse(draft)

    def _break(self, cause: Exception) -> None:
        if not self.broken.done():
            self.broken.set_result(cause)

    def _warn_of_sampling(self, request: ChatRequest) -> None:
        rollout = self._stage.config.rollout
        own = {"temperature": rollout.temperature, "top_p": rollout.top_p, "top_k": rollout.top_k}
        asked = [f"{key}={value!r:.20}" for key, value in request.sampling.items() if value != own.get(key)]
        if asked:
            self._stage.warn_once(
                "sampling",
                f"rollout.agent asks for {', '.join(asked)}, and gets the run's own sampling, so that "
                "log-probs stay right; set rollout.temperature, top_p or top_k instead",
            )


def _ended() -> APIError:
    return APIError("this key's episode has ended", "invalid_api_key", status=401)
