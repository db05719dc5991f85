"""Writes an HTTP response, with keep-alives that stop the client from timing out while a turn is sampled."""

import contextlib
import json

from aiohttp import web

from megarl.rollout.agents.api_error import APIError
from megarl.rollout.agents.chat_reply import ChatReply
from megarl.rollout.agents.protocols.protocol import APIProtocol

_MAX_INTERVAL_SECONDS = 1.0
_MIN_INTERVAL_SECONDS = 0.02
_EVENT_STREAM = "text/event-stream"
_JSON = "application/json"


class KeepAliveResponder:
    """Answers one request. Status 200 goes out with the first keep-alive, and cannot be changed after it."""

    def __init__(self, request: web.BaseRequest, protocol: type[APIProtocol]) -> None:
        self._request = request
        self._protocol = protocol
        self._response: web.StreamResponse | None = None
        self.interval = _MAX_INTERVAL_SECONDS  # between two keep-alives
        with contextlib.suppress(KeyError, ValueError):  # some clients tell how long they wait for a byte
            read_timeout = float(request.headers["x-stainless-read-timeout"])
            self.interval = max(_MIN_INTERVAL_SECONDS, min(_MAX_INTERVAL_SECONDS, read_timeout / 4))

    async def keep_alive(self, is_stream: bool) -> None:
        """Sends something that clients skip: a comment or a ping in a stream, or white space before JSON."""
        await self._write(self._protocol.keep_alive_event if is_stream else "\n", is_stream=is_stream)

    async def send(self, protocol: APIProtocol, reply: ChatReply) -> web.StreamResponse:
        if protocol.request.stream:
            return await self._write("".join(protocol.reply_events(reply)), is_stream=True)
        return await self._write(json.dumps(protocol.reply_body(reply)), is_stream=False)

    async def send_error(self, error: APIError) -> web.StreamResponse:
        if self._response is None:
            body = self._protocol.error_body(error)
            response = web.json_response(body, status=error.status, headers={"x-should-retry": "false"})
            if self._request.content.exception():  # after a broken body, the connection cannot be reused
                response.force_close()
            return response
        if self._response.content_type == _EVENT_STREAM:
            return await self._write(self._protocol.error_event(error), is_stream=True)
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
