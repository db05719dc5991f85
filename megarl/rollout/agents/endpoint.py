"""The HTTP server that agents talk to. Each API key belongs to one episode, and expires when that ends."""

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
    def __init__(self, context: RolloutContext) -> None:
        self._context = context
        self._sessions: dict[str, AgentSession] = {}  # by API key
        host = context.config.rollout.agent_host
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, 0), family=family, backlog=_BACKLOG)
        except OSError as error:
            raise InputError(f"rollout.agent_host: cannot listen on {host}: {error.strerror}") from None
        self.url = f"http://{_host_in_url(host)}:{self._socket.getsockname()[1]}/v1"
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
        """Gives an API key whose requests go to the session, until the `with` block ends."""
        key = f"sk-{secrets.token_hex(24)}"
        self._sessions[key] = session
        try:
            yield key
        finally:
            del self._sessions[key]

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        responder = KeepAliveResponder(request)
        try:
            return await self._route(request, responder)
        except APIError as error:
            return await responder.send_error(error)

    async def _route(self, request: web.BaseRequest, responder: KeepAliveResponder) -> web.StreamResponse:
        session = self._sessions.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if session is None:
            raise APIError("this API key is unknown, or its episode has ended", "invalid_api_key", status=401)
        session.count_request()
        match request.method, request.path.rstrip("/").split("/")[1:]:
            case "POST", ["v1", "chat", "completions"]:
                is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # from OpenAI's clients
                body = await self._read_body(request, session)
                return await responder.send(await session.complete(body, responder, is_retry=is_retry))
            case "GET", ["v1", "models"]:
                return web.json_response({"object": "list", "data": [_MODEL]})
            case "GET", ["v1", "models", *name]:
                return web.json_response(_MODEL | {"id": "/".join(name)})
        message = f"{request.method} {request.path:.100} is not served; use POST /v1/chat/completions"
        raise APIError(message, "unknown_url", status=404)

    async def _read_body(self, request: web.BaseRequest, session: AgentSession) -> bytes:
        limit = self._context.max_message_bytes
        body = bytearray()
        # A body that is too large is read to its end too, or the client may fail and never see the error.
        async for chunk in request.content.iter_any():
            if len(body) <= limit:
                body += chunk
        if len(body) <= limit:
            return bytes(body)
        if has_encoded_media(body.decode(errors="replace")):
            message = f"messages: hold an image, audio or video; {TEXT_ONLY_HINT}"
            raise APIError(message, "invalid_value", "messages")
        session.conversation.refuse_oversized_request(f"the request is over {limit:,} bytes")


def _host_in_url(host: str) -> str:
    if host in ("0.0.0.0", "::"):
        return socket.gethostname()
    return f"[{host}]" if ":" in host else host
