"""The HTTP response to a request for a turn, which stays alive however long the turn takes."""

import contextlib
import json
from typing import Any

from aiohttp import web

from megarl.rollout.agents.chat_request import APIError
from megarl.rollout.agents.chat_response import ChatResponse

_SECONDS = 1.0  # between two keep-alives
_MIN_SECONDS = 0.02
_EVENTS, _JSON = "text/event-stream", "application/json"


class KeepAliveResponder:
    """The status line goes out with the first keep-alive. Until then, an error has its own status."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._request = request
        self._response: web.StreamResponse | None = None
        self.interval = _SECONDS
        with contextlib.suppress(KeyError, ValueError):  # OpenAI's client tells how long it waits for a byte
            read_timeout = float(request.headers["x-stainless-read-timeout"])
            self.interval = max(_MIN_SECONDS, min(_SECONDS, read_timeout / 4))

    async def keep_alive(self, is_stream: bool) -> None:
        """Sends what clients skip: a comment among events, or white space before JSON."""
        await self._write(": keep-alive\n\n" if is_stream else "\n", is_stream)

    async def send(self, answer: ChatResponse) -> web.StreamResponse:
        if answer.is_stream:
            return await self._write("".join(map(_event, answer.chunks())) + "data: [DONE]\n\n", True)
        return await self._write(json.dumps(answer.whole()), False)

    async def refuse(self, refusal: APIError) -> web.StreamResponse:
        if self._response is None:
            return web.json_response(refusal.body, status=refusal.status, headers={"x-should-retry": "false"})
        if self._response.content_type == _EVENTS:
            return await self._write(_event(refusal.body), True)
        # Clients take any whole body under status 200 for a completion. A broken connection makes them
        # raise or retry, and the retry gets this error at once, with its status.
        if transport := self._request.transport:
            transport.abort()
        return self._response

    async def _write(self, text: str, is_stream: bool) -> web.StreamResponse:
        if self._response is None:
            self._response = web.StreamResponse(headers={"Content-Type": _EVENTS if is_stream else _JSON})
        with contextlib.suppress(ConnectionError):  # the client has hung up, which cancels its handler
            await self._response.prepare(self._request)
            await self._response.write(text.encode())
        return self._response


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
