"""The HTTP server that agents talk to. Each API key belongs to one episode, and expires when that ends."""

import asyncio
import contextlib
import hashlib
import itertools
import secrets
import socket
from collections.abc import Iterator

from aiohttp import web

from megarl.chat.media import has_encoded_media
from megarl.errors import InputError
from megarl.rollout.agents.api_error import APIError, ContextLengthError, invalid_value, request_errors
from megarl.rollout.agents.client_settings import IMPORT_KEY
from megarl.rollout.agents.keep_alive import KeepAliveResponder
from megarl.rollout.agents.protocols.protocol import APIProtocol
from megarl.rollout.agents.session import AgentSession
from megarl.rollout.context import RolloutContext

# With the fields of both OpenAI's list of models and Anthropic's. Any other name works too.
_MODEL = {"id": "policy", "object": "model", "created": 0, "owned_by": "megarl"}
_MODEL |= {
    "type": "model",
    "display_name": "policy",
    "created_at": "1970-01-01T00:00:00Z",
    "lifecycle": "active",
}
_TURN_PATHS = ("chat/completions", "responses", "messages")
_TOKEN_COUNT_PATHS = ("responses/input_tokens", "messages/count_tokens")
_BACKLOG = 4096
_MAX_IMAGE_BYTES = 2**27  # of one request, which repeats all of its history's images


class AgentEndpoint:
    def __init__(self, context: RolloutContext) -> None:
        # Imported here, since the clients' types take seconds that a run without an agent need not spend.
        from megarl.rollout.agents.protocols.anthropic_messages import AnthropicMessages
        from megarl.rollout.agents.protocols.chat_completions import ChatCompletions
        from megarl.rollout.agents.protocols.responses import Responses

        self._protocols: dict[str, type[APIProtocol]] = {  # by the first part of the path
            "chat": ChatCompletions,
            "responses": Responses,
            "messages": AnthropicMessages,
        }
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
        # Anthropic's clients add /v1 to a base URL that may have it already.
        parts = list(itertools.dropwhile(lambda part: part in ("", "v1"), request.path.split("/")))
        default = self._protocols["messages" if "anthropic-version" in request.headers else "chat"]
        protocol = self._protocols.get(parts[0], default) if parts else default
        responder = KeepAliveResponder(request, protocol)
        try:
            return await self._route(request, "/".join(parts).rstrip("/"), protocol, responder)
        except APIError as error:
            return await responder.send_error(error)

    async def _route(
        self, request: web.BaseRequest, path: str, kind: type[APIProtocol], responder: KeepAliveResponder
    ) -> web.StreamResponse:
        session = self._find_session(request)
        session.count_request()
        if request.method == "GET" and path == "models":
            return web.json_response({"object": "list", "data": [_MODEL], "has_more": False})
        if request.method == "GET" and path.startswith("models/"):
            return web.json_response(_MODEL | {"id": path.removeprefix("models/")})
        if request.method != "POST" or path not in (*_TURN_PATHS, *_TOKEN_COUNT_PATHS):
            served = ", ".join(f"/v1/{each}" for each in _TURN_PATHS)
            message = f"{request.method} {request.path:.100} is not served; use POST {served}"
            raise APIError(message, "unknown_url", status=404)
        try:
            with request_errors():
                body = await self._read_body(request)
                protocol = await self._parse(kind, body, session)
        except ContextLengthError as error:
            if path in _TURN_PATHS:
                session.conversation.refuse_oversized_request(error)
            raise
        if path in _TOKEN_COUNT_PATHS:
            return web.json_response(protocol.token_count_body(session.count_tokens(protocol.request)))
        is_retry = request.headers.get("x-stainless-retry-count", "0") != "0"  # from both vendors' clients
        digest = hashlib.sha256(body).digest()
        reply = await session.complete(protocol.request, digest, responder, is_retry=is_retry)
        return await responder.send(protocol, reply)

    def _find_session(self, request: web.BaseRequest) -> AgentSession:
        headers = request.headers
        keys = (headers.get("Authorization", "").removeprefix("Bearer "), headers.get("x-api-key", ""))
        for key in keys:
            if key in self._sessions:
                return self._sessions[key]
        message = "this API key is unknown, or its episode has ended"
        if IMPORT_KEY in keys:
            message = "this API key was read on import, but each episode has its own; read it in the function"
        raise APIError(message, "invalid_api_key", status=401)

    async def _parse(self, kind: type[APIProtocol], body: bytes, session: AgentSession) -> APIProtocol:
        images = self._context.images
        if images.refusal:
            return kind(body, session.responses, images)
        # Decoding an image would hold up all other episodes.
        return await asyncio.to_thread(kind, body, session.responses, images)

    async def _read_body(self, request: web.BaseRequest) -> bytes:
        refusal = self._context.images.refusal
        limit = self._context.max_message_bytes + (0 if refusal else _MAX_IMAGE_BYTES)
        body = bytearray()
        # A body that is too large is read to its end too, or the client may fail and never see the error.
        async for chunk in request.content.iter_any():
            if len(body) <= limit:
                body += chunk
        if len(body) <= limit:
            return bytes(body)
        if refusal and has_encoded_media(body.decode(errors="replace")):
            raise invalid_value("messages", f"hold an image, audio or video, but {refusal}")
        raise ContextLengthError(f"the request is over {limit:,} bytes")


def _host_in_url(host: str) -> str:
    if host in ("0.0.0.0", "::"):
        return socket.gethostname()
    return f"[{host}]" if ":" in host else host
