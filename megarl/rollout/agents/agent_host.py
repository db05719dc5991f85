"""Loads a user's agent, and runs it inside a sandbox process.

Each request gives one episode's `prompt`, `base_url` and `api_key`. The reply is the agent's score, or None
if it returned none, and whether the process can serve another episode.
"""

import asyncio
import functools
import importlib
import inspect
import signal
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from megarl.errors import InputError
from megarl.rewards.score import failure, read_result
from megarl.rollout.agents.client_settings import (
    NO_ENDPOINT,
    SharedClients,
    endpoint_for_import,
    set_common_variables,
    set_endpoint_variables,
)
from megarl.sandbox import wire
from megarl.sandbox.cleanup import cancel_on_sigint, is_process_clean
from megarl.utils.env_references import resolve_references
from megarl.utils.plugins import call_error, load_plugin, signature_of, takes_any_keyword

_KEY = "rollout.agent"
_EPISODE_ARGUMENTS = ("prompt", "base_url", "api_key")


@dataclass(frozen=True)
class AgentFunction:
    run: Callable[..., Any]  # with `rollout.agent_args` already bound
    parameters: tuple[str, ...]  # which of `prompt`, `base_url` and `api_key` it takes
    configures_clients: bool  # it names `base_url` and `api_key`, so the user's own variables stay


def load_agent(spec: str, arguments: dict[str, Any], base_url: str = NO_ENDPOINT) -> AgentFunction:
    """Imports the agent, and checks that it can be called."""
    with endpoint_for_import(base_url):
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
    configures_clients = {"base_url", "api_key"} <= signature.parameters.keys()
    return AgentFunction(functools.partial(function, **arguments), parameters, configures_clients)


class AgentHost:
    """The sandbox program for agents. It plays one episode at a time.

    An agent that is not async runs on the main thread with no event loop running, so it may start its own.
    """

    def __init__(self, spec: str, arguments: dict[str, Any], base_url: str = NO_ENDPOINT) -> None:
        self._agent = load_agent(spec, resolve_references(arguments, "rollout.agent_args"), base_url)
        for package, resources in (("openai", "resources"), ("anthropic", "resources.messages")):
            if package in sys.modules:
                importlib.import_module(f"{package}.{resources}")  # or each fork would, at its first request
        self._shared_clients = SharedClients()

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
        set_common_variables(request["base_url"])
        if not self._agent.configures_clients:
            set_endpoint_variables(request["base_url"], request["api_key"])
        self._shared_clients.change_key(request["api_key"])
        asyncio.set_event_loop(loop)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            result = self._agent.run(**{name: request[name] for name in self._agent.parameters})
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        return loop.run_until_complete(cancel_on_sigint(result)) if inspect.isawaitable(result) else result
