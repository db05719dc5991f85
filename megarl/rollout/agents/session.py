"""Keeps track of one episode's HTTP requests, so that a retry gets the turn that was sampled for it already.

A client that times out disconnects and sends its request again. Sampling goes on in between. A turn trains
only once the agent has received it, so one that the agent has abandoned is dropped.
"""

import asyncio
import time
from dataclasses import dataclass

from megarl.errors import InputError
from megarl.rollout.agents.api_error import APIError
from megarl.rollout.agents.chat_reply import ChatReply
from megarl.rollout.agents.chat_request import ChatRequest
from megarl.rollout.agents.conversation import Conversation, PendingTurn
from megarl.rollout.agents.keep_alive import KeepAliveResponder
from megarl.rollout.agents.model_names import ModelNames
from megarl.rollout.agents.response_store import ResponseStore
from megarl.rollout.context import RolloutContext

# An episode may make two requests for each turn, and this many more: refused ones, retries, token counts.
_SPARE_REQUESTS = 100
# How long a turn waits for a retry after each disconnect. OpenAI's clients pause for 0.5, 1, 2, 4 and 8 s.
_RETRY_WAIT_SECONDS = (2.0, 4.0, 8.0, 16.0)


class TooManyRequests(Exception):
    """The agent keeps sending requests that yield no turn. This fails its episode, but not the run."""


@dataclass(eq=False)
class _TrackedRequest:
    """A request, together with all its retries."""

    digest: bytes  # of its body
    is_stream: bool
    conversation: Conversation
    sampling: asyncio.Task[PendingTurn] | None  # None once there is a result
    result: ChatReply | APIError | None = None
    waiting_clients: int = 0
    disconnects: int = 0
    retry_deadline: float = 0.0

    @property
    def awaits_retry(self) -> bool:
        """Whether its client disconnected before it had a result."""
        return self.sampling is not None and not self.waiting_clients


class AgentSession:
    def __init__(self, context: RolloutContext, conversation: Conversation) -> None:
        self._context = context
        self.conversation = conversation
        self._requests: list[_TrackedRequest] = []
        self._served = conversation.for_served_models()
        self.model_names = ModelNames(context)
        self.responses = ResponseStore()
        rollout = context.config.rollout
        turns = rollout.max_turns * (2 if "serve" in rollout.agent_models.values() else 1)
        self._requests_left = 2 * turns + _SPARE_REQUESTS
        self._last_contact = time.monotonic()
        self._closed = False
        # Set if the episode cannot go on: too many requests, an engine's error, or a mistake in the config.
        self.fatal_error: asyncio.Future[Exception] = asyncio.get_running_loop().create_future()

    @property
    def silent_seconds(self) -> float:
        """How long the agent has been working by itself. Time spent waiting for the model does not count."""
        is_waiting = any(request.waiting_clients for request in self._requests)
        return 0.0 if is_waiting else time.monotonic() - self._last_contact

    def count_request(self) -> None:
        """Notes a request of any kind. Raises APIError once there are too many."""
        self._last_contact = time.monotonic()
        self._requests_left -= 1
        if self._requests_left < 0:
            message = (
                f"the agent floods its endpoint: over {_SPARE_REQUESTS} requests yielded no turn; "
                "does it retry after errors without a limit?"
            )
            self._fail(TooManyRequests(message))
            raise APIError(message, "too_many_requests")

    def count_tokens(self, request: ChatRequest) -> int:
        return self._conversation_for(request).count_tokens(request)

    async def complete(
        self, asked: ChatRequest, digest: bytes, responder: KeepAliveResponder, *, is_retry: bool
    ) -> ChatReply:
        """Returns the reply to a request for a turn, or raises APIError. `digest` is that of its body.

        This call is cancelled if the client disconnects. Sampling then goes on, so that a retry finds it.
        """
        if self._closed:
            raise _episode_ended()
        request = self._find_original(digest, is_retry)
        if request is None:
            request = self._start_sampling(digest, asked)
        elif request.awaits_retry:
            self._requests_left += 1  # a slow turn may be retried any number of times
        if sampling := request.sampling:
            await self._wait_for_turn(request, sampling, responder)
            if request.result is None:  # else another client that waited for it was first
                request.sampling = None
                request.result = self._deliver(request.conversation, sampling)
        if isinstance(request.result, APIError):
            raise request.result
        assert request.result is not None
        return request.result

    async def close(self) -> None:
        self._closed = True
        tasks = [request.sampling for request in self._requests if request.sampling]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    def _find_original(self, digest: bytes, is_retry: bool) -> _TrackedRequest | None:
        """Returns the earlier request of which this is a retry, if there is one.

        An identical request is a retry if the earlier one's client disconnected, or if it says that it is.
        Otherwise the agent wants another sample.
        """
        identical = [request for request in reversed(self._requests) if request.digest == digest]
        for request in identical:
            if request.awaits_retry:
                return request
        return identical[0] if identical and is_retry else None

    def _start_sampling(self, digest: bytes, request: ChatRequest) -> _TrackedRequest:
        self.model_names.check(request.model)
        self._warn_of_ignored_sampling(request)
        conversation = self._conversation_for(request)
        sampling = asyncio.create_task(conversation.sample_turn(request))
        self._requests.append(_TrackedRequest(digest, request.stream, conversation, sampling))
        return self._requests[-1]

    def _conversation_for(self, request: ChatRequest) -> Conversation:
        return self._served if self.model_names.is_served(request.model) else self.conversation

    async def _wait_for_turn(
        self, request: _TrackedRequest, sampling: asyncio.Task[PendingTurn], responder: KeepAliveResponder
    ) -> None:
        request.waiting_clients += 1
        try:
            while True:
                self._drop_abandoned_requests()
                await asyncio.wait([sampling], timeout=responder.interval)
                if sampling.done():
                    return
                await responder.keep_alive(request.is_stream)
        except asyncio.CancelledError:
            wait = _RETRY_WAIT_SECONDS[min(request.disconnects, len(_RETRY_WAIT_SECONDS) - 1)]
            request.disconnects += 1
            request.retry_deadline = time.monotonic() + wait
            raise
        finally:
            request.waiting_clients -= 1
            self._last_contact = time.monotonic()

    def _drop_abandoned_requests(self) -> None:
        """Frees the budget of turns whose retry never came, as the turn that is awaited may need it."""
        now = time.monotonic()
        abandoned = [each for each in self._requests if each.awaits_retry and each.retry_deadline <= now]
        for request in abandoned:
            self._requests.remove(request)
            sampling = request.sampling
            assert sampling is not None
            if not sampling.done():
                sampling.cancel()
            elif not sampling.cancelled() and sampling.exception() is None:
                request.conversation.drop(sampling.result())

    def _deliver(
        self, conversation: Conversation, sampling: asyncio.Task[PendingTurn]
    ) -> ChatReply | APIError:
        """Returns what the agent is about to receive. A turn is also added to the episode's rows."""
        if self._closed:
            return _episode_ended()
        try:
            turn = sampling.result()
        except APIError as error:
            return error
        except InputError as error:
            self._fail(error)
            return APIError(str(error), "unsupported_value")
        except Exception as error:
            self._fail(error)
            return APIError(f"the run is stopping: {error}", "engine_error", status=500)
        return conversation.commit(turn)

    def _fail(self, error: Exception) -> None:
        if not self.fatal_error.done():
            self.fatal_error.set_result(error)

    def _warn_of_ignored_sampling(self, request: ChatRequest) -> None:
        rollout = self._context.config.rollout
        in_use = {"temperature": rollout.temperature, "top_p": rollout.top_p, "top_k": rollout.top_k}
        differing = [
            f"{name}={value!r:.20}"
            for name, value in request.ignored_sampling.items()
            if value != in_use.get(name)
        ]
        if differing:
            self._context.warn_once(
                "sampling",
                f"rollout.agent asks for {', '.join(differing)}, but gets the run's own sampling, so that "
                "log-probs stay right; set rollout.temperature, top_p or top_k instead",
            )


def _episode_ended() -> APIError:
    return APIError("this API key's episode has ended", "invalid_api_key", status=401)
