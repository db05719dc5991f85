"""The HTTP server that agents talk to. A key opens one episode, and dies with it."""

import contextlib
import secrets
import socket
from collections.abc import Iterator

from aiohttp import web

from megarl.chat.media import TEXT_ONLY_HINT, has_encoded_media
from megarl.errors import InputError
from megarl.rollout.agents.chat_request import APIError
from megarl.rollout.agents.keep_alive import KeepAliveResponder
from megarl.rollout.agents.session import AgentSession
from megarl.rollout.context import RolloutContext

_MODEL = {"id": "policy", "object": "model", "created": 0, "owned_by": "megarl"}  # any other name works too
_BACKLOG = 4096


class AgentEndpoint:
    def __init__(self, stage: RolloutContext) -> None:
        self._stage, host = stage, stage.config.rollout.agent_host
        self._sessions: dict[str, AgentSession] = {}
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
    def key_for(self, session: AgentSession) -> Iterator[str]:
        key = f"sk-{secrets.token_hex(24)}"
        self._sessions[key] = session
        try:
            yield key
        finally:
            del self._sessions[key]

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        response = KeepAliveResponder(request)
        try:
            return await self._route(request, response)
        except APIError as refusal:
            return await response.refuse(refusal)

    async def _route(self, request: web.BaseRequest, response: KeepAliveResponder) -> web.StreamResponse:
        session = self._sessions.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if session is None:
            raise APIError(
                "this key opens no episode, or its episode has ended", "invalid_api_key", status=401
            )
        session.count_request()
        match request.method, request.path.rstrip("/").split("/")[1:]:
            case "POST", ["v1", "chat", "completions"]:
                is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # from OpenAI's clients
                content = await self._read(request, session)
                return await response.send(await session.complete(content, response, is_retry=is_retry))
            case "GET", ["v1", "models"]:
                return web.json_response({"object": "list", "data": [_MODEL]})
            case "GET", ["v1", "models", *name]:
                return web.json_response(_MODEL | {"id": "/".join(name)})
        message = f"{request.method} {request.path:.100} is not served; use POST /v1/chat/completions"
        raise APIError(message, "unknown_url", status=404)

    async def _read(self, request: web.BaseRequest, session: AgentSession) -> bytes:
        content, limit = bytearray(), self._stage.most_bytes
        # To the end even if it is too large, or the client may fail in sending and never see the refusal.
        async for part in request.content.iter_any():
            if len(content) <= limit:
                content += part
        if len(content) <= limit:
            return bytes(content)
        if has_encoded_media(content.decode(errors="replace")):
            raise APIError(
                f"messages: hold an image, audio or video; {TEXT_ONLY_HINT}", "invalid_value", "messages"
            )
        session.refuse_unread(f"the request is over {limit:,} bytes")
