"""Writes an HTTP response, with keep-alives that stop the client from timing out while a turn is sampled."""

import contextlib
import json
from typing import Any

from aiohttp import web

from megarl.rollout.agents.chat_request import APIError
from megarl.rollout.agents.chat_response import ChatResponse

_MAX_INTERVAL_SECONDS = 1.0
_MIN_INTERVAL_SECONDS = 0.02
_EVENT_STREAM = "text/event-stream"
_JSON = "application/json"


class KeepAliveResponder:
    """Answers one request. Status 200 goes out with the first keep-alive, and cannot be changed after it."""

    def __init__(self, request: web.BaseRequest) -> None:
        self._request = request
        self._response: web.StreamResponse | None = None
        self.interval = _MAX_INTERVAL_SECONDS  # between two keep-alives
        with contextlib.suppress(KeyError, ValueError):  # OpenAI's client tells how long it waits for a byte
            read_timeout = float(request.headers["x-stainless-read-timeout"])
            self.interval = max(_MIN_INTERVAL_SECONDS, min(_MAX_INTERVAL_SECONDS, read_timeout / 4))

    async def keep_alive(self, is_stream: bool) -> None:
        """Sends something that clients skip: a comment in an event stream, or white space before JSON."""
        await self._write(": keep-alive\n\n" if is_stream else "\n", is_stream=is_stream)

    async def send(self, response: ChatResponse) -> web.StreamResponse:
        if response.is_stream:
            events = "".join(map(_event, response.as_chunks()))
            return await self._write(events + "data: [DONE]\n\n", is_stream=True)
        return await self._write(json.dumps(response.as_object()), is_stream=False)

    async def send_error(self, error: APIError) -> web.StreamResponse:
        if self._response is None:
            return web.json_response(error.body, status=error.status, headers={"x-should-retry": "false"})
        if self._response.content_type == _EVENT_STREAM:
            return await self._write(_event(error.body), is_stream=True)
        # Clients take any whole body under status 200 for a completion. A broken connection makes them
        # raise or retry, and the retry gets this error at once, with its status.
        if transport := self._request.transport:
            transport.abort()
        return self._response

    async def _write(self, text: str, *, is_stream: bool) -> web.StreamResponse:
        if self._response is None:
            self._response = web.StreamResponse(
                headers={"Content-Type": _EVENT_STREAM if is_stream else _JSON}
            )
        with contextlib.suppress(ConnectionError):  # the client has disconnected, which cancels its handler
            await self._response.prepare(self._request)
            await self._response.write(text.encode())
        return self._response


def _event(data: dict[str, Any]) -> str:
    return f"data: {json.dumps(data)}\n\n"
