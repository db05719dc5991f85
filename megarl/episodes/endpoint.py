"""The HTTP server that agents talk to. A key opens one episode, and dies with it."""

import contextlib
import json
import secrets
import socket
from collections.abc import Iterator

from aiohttp import web

from megarl.episodes.request import Refusal
from megarl.episodes.session import Session
from megarl.episodes.stage import Stage
from megarl.errors import InputError

_MODEL = {"id": "policy", "object": "model", "created": 0, "owned_by": "megarl"}  # any other name works too
_BACKLOG = 4096


class Endpoint:
    def __init__(self, stage: Stage) -> None:
        self._stage, host = stage, stage.config.rollout.agent_host
        self._sessions: dict[str, Session] = {}
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, 0), family=family, backlog=_BACKLOG)
        except OSError as error:
            raise InputError(f"rollout.agent_host: cannot listen on {host}: {error.strerror}") from None
        name = f"[{host}]" if ":" in host else host
        if host in ("0.0.0.0", "::"):
            name = socket.gethostname()
        self.url = f"http://{name}:{self._socket.getsockname()[1]}/v1"
        server = web.Server(self._handle, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=1)

    async def start(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._socket, backlog=_BACKLOG).start()

    async def close(self) -> None:
        await self._runner.cleanup()
        self._socket.close()

    @contextlib.contextmanager
    def key_for(self, session: Session) -> Iterator[str]:
        key = f"sk-{secrets.token_hex(24)}"
        self._sessions[key] = session
        try:
            yield key
        finally:
            del self._sessions[key]

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        try:
            return await self._route(request)
        except Refusal as refusal:
            response = web.json_response(refusal.body, status=refusal.status)
            response.headers["x-should-retry"] = "false"
            return response

    async def _route(self, request: web.BaseRequest) -> web.Response:
        session = self._sessions.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if session is None:
            raise Refusal(
                "this key opens no episode, or its episode has ended", "invalid_api_key", status=401
            )
        session.count_request()
        match request.method, request.path.rstrip("/").split("/")[1:]:
            case "POST", ["v1", "chat", "completions"]:
                return await self._complete(request, session)
            case "GET", ["v1", "models"]:
                return web.json_response({"object": "list", "data": [_MODEL]})
            case "GET", ["v1", "models", *name]:
                return web.json_response(_MODEL | {"id": "/".join(name)})
        message = f"{request.method} {request.path:.100} is not served; use POST /v1/chat/completions"
        raise Refusal(message, "unknown_url", status=404)

    async def _complete(self, request: web.BaseRequest, session: Session) -> web.Response:
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # from OpenAI's clients
        answer = await session.complete(await self._read(request), is_retry=is_retry)
        if not answer.is_stream:
            return web.json_response(answer.whole())
        events = [*map(json.dumps, answer.chunks()), "[DONE]"]
        return web.Response(
            text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream"
        )

    async def _read(self, request: web.BaseRequest) -> bytes:
        content, limit = bytearray(), self._stage.most_bytes
        async for part in request.content.iter_any():
            content += part
            if max(len(content), request.content_length or 0) > limit:
                message = f"The maximum context length is exceeded: the request is over {limit:,} bytes"
                raise Refusal(message, "context_length_exceeded", "messages", status=413)
        return bytes(content)
