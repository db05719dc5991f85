"""Loads a user's agent, and runs it inside a sandbox process.

Each request gives one episode's `prompt`, `base_url` and `api_key`. The reply is the agent's score, or None
if it returned none, and whether the process can serve another episode.
"""

import asyncio
import functools
import importlib
import inspect
import os
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from megarl.errors import InputError
from megarl.rewards.score import failure, read_result
from megarl.sandbox import wire
from megarl.sandbox.cleanup import cancel_on_sigint, is_process_clean
from megarl.utils.env_references import resolve_references
from megarl.utils.plugins import call_error, load_plugin, signature_of, takes_any_keyword

_KEY = "rollout.agent"
_EPISODE_ARGUMENTS = ("prompt", "base_url", "api_key")
_OPENAI_VARIABLES = {"base_url": "OPENAI_BASE_URL", "api_key": "OPENAI_API_KEY"}


@dataclass(frozen=True)
class AgentFunction:
    run: Callable[..., Any]  # with `rollout.agent_args` already bound
    parameters: tuple[str, ...]  # which of `prompt`, `base_url` and `api_key` it takes


def load_agent(spec: str, arguments: dict[str, Any]) -> AgentFunction:
    """Imports the agent, and checks that it can be called."""
    function = load_plugin(_KEY, spec)
    if inspect.isclass(function):
        raise InputError(f"{_KEY}: {spec} is a class, not a function; is it a rollout.environment?")
    if reserved := [name for name in arguments if name in _EPISODE_ARGUMENTS]:
        raise InputError(
            f"rollout.agent_args: {', '.join(reserved)} comes with each episode, and cannot be set"
        )
    signature = signature_of(_KEY, function)
    parameters = tuple(
        name for name in _EPISODE_ARGUMENTS if takes_any_keyword(signature) or name in signature.parameters
    )
    if error := call_error(signature, **dict.fromkeys(parameters), **arguments):
        raise InputError(
            f"{_KEY}: {spec} is called by keyword, with any of {', '.join(_EPISODE_ARGUMENTS)} and with "
            f"rollout.agent_args: {error}"
        )
    return AgentFunction(functools.partial(function, **arguments), parameters)


class AgentHost:
    """The sandbox program for agents. It plays one episode at a time.

    An agent that is not async runs on the main thread with no event loop running, so it may start its own.
    """

    def __init__(self, spec: str, arguments: dict[str, Any]) -> None:
        self._agent = load_agent(spec, resolve_references(arguments, "rollout.agent_args"))
        if "openai" in sys.modules:
            importlib.import_module("openai.resources")  # or each fork would, at its first request

    def serve(self, channel: socket.socket) -> None:
        loop = asyncio.new_event_loop()
        stream = channel.makefile("rb")
        while True:
            request = wire.read(stream)
            try:
                result = self._run(request, loop)
                score = None if result is None else read_result(result)
            except BaseException as error:
                score = failure(error)
            is_clean = not loop.is_closed() and loop.run_until_complete(is_process_clean())
            channel.sendall(wire.encode((score, is_clean)))

    def _run(self, request: dict[str, Any], loop: asyncio.AbstractEventLoop) -> Any:
        # If the agent does not take the URL or the key, its OpenAI client reads them from these variables.
        for name, variable in _OPENAI_VARIABLES.items():
            if name not in self._agent.parameters:
                os.environ[variable] = request[name]
        _exempt_from_proxy(str(urlsplit(request["base_url"]).hostname))
        asyncio.set_event_loop(loop)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            result = self._agent.run(**{name: request[name] for name in self._agent.parameters})
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        return loop.run_until_complete(cancel_on_sigint(result)) if inspect.isawaitable(result) else result


def _exempt_from_proxy(host: str) -> None:
    """Keeps a client from using a cluster's `http_proxy`, which cannot reach the endpoint."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if host not in exempt.split(",") and exempt != "*":
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{exempt},{host}".lstrip(",")
