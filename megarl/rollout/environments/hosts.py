"""What runs in an episode's process: a user's environment or agent, at its parent's word.

A message is a method's name and its arguments. The answer is a score, which may be a failure, and a value.
"""

import asyncio
import contextlib
import importlib
import inspect
import os
import signal
import socket
import sys
import threading
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from urllib.parse import urlsplit

from megarl.rewards.functions import load_agent, load_environment
from megarl.rewards.score import Score, failure, read_result
from megarl.rollout.environments.calls import EnvironmentCalls
from megarl.rollout.environments.shared_state import SharedState
from megarl.sandbox import wire
from megarl.utils.env_references import resolve_references
from megarl.utils.plugins import load_plugin

_VARIABLES = {"base_url": "OPENAI_BASE_URL", "api_key": "OPENAI_API_KEY"}
_SETTLING_SECONDS = 0.05  # for tasks and threads that are about to end


class EnvironmentHost(EnvironmentCalls):
    """All calls come from one task, on a loop that runs between them too."""

    def __init__(self, spec: str, arguments: dict[str, Any]) -> None:
        super().__init__(load_environment(spec, resolve_references(arguments, "rollout.environment_args")))
        self._shared = SharedState(load_plugin("rollout.environment", spec))

    def serve(self, channel: socket.socket) -> None:
        asyncio.new_event_loop().run_until_complete(self._serve(channel))

    async def close(self) -> tuple[Score, tuple[bool, list[str]]]:
        """Also says whether the process is clean, and which variables the environment would have shared."""
        score, _ = await super().close()
        return score, (await _is_clean(), self._shared.in_use())

    async def _serve(self, channel: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=channel)
        while True:
            name, *arguments = await wire.receive(reader)
            try:
                answer = await _interruptibly(getattr(self, name)(*arguments))
            except BaseException as error:
                answer = failure(error), None
            writer.write(wire.encode(answer))


class AgentHost:
    """A plain function has the main thread and no running loop, so it may start its own."""

    def __init__(self, spec: str, arguments: dict[str, Any]) -> None:
        self._agent = load_agent(spec, resolve_references(arguments, "rollout.agent_args"))
        if "openai" in sys.modules:
            importlib.import_module("openai.resources")  # or each fork would, at its first request

    def serve(self, channel: socket.socket) -> None:
        loop, stream = asyncio.new_event_loop(), channel.makefile("rb")
        while True:
            given = wire.read(stream)
            try:
                result = self._run(given, loop)
                score = None if result is None else read_result(result)
            except BaseException as error:
                score = failure(error)
            is_clean = not loop.is_closed() and loop.run_until_complete(_is_clean())
            channel.sendall(wire.encode((score, is_clean)))

    def _run(self, given: dict[str, Any], loop: asyncio.AbstractEventLoop) -> Any:
        # What the agent does not take, an OpenAI client finds by itself.
        os.environ |= {
            variable: given[name] for name, variable in _VARIABLES.items() if name not in self._agent.takes
        }
        _exempt_from_proxy(str(urlsplit(given["base_url"]).hostname))
        asyncio.set_event_loop(loop)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            result = self._agent.run(**{name: given[name] for name in self._agent.takes})
        finally:
            signal.signal(signal.SIGINT, signal.SIG_IGN)
        return loop.run_until_complete(_interruptibly(result)) if inspect.isawaitable(result) else result


def _exempt_from_proxy(host: str) -> None:
    """Or a client would hand its requests to a cluster's `http_proxy`, which cannot reach the endpoint."""
    exempt = os.environ.get("no_proxy") or os.environ.get("NO_PROXY") or ""
    if host not in exempt.split(",") and exempt != "*":
        os.environ |= dict.fromkeys(("no_proxy", "NO_PROXY"), f"{exempt},{host}".lstrip(","))


async def _interruptibly[T](work: Awaitable[T]) -> T:
    """SIGINT cancels it."""
    task, loop = asyncio.current_task(), asyncio.get_running_loop()
    assert task is not None
    loop.add_signal_handler(signal.SIGINT, task.cancel)
    try:
        return await work
    finally:
        loop.add_signal_handler(signal.SIGINT, lambda: None)
        while task.cancelling():
            task.uncancel()


async def _is_clean() -> bool:
    """Whether the episode has left no task, thread or process that could disturb the next one."""
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor())  # the old one's idle threads end with it
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(tasks, timeout=_SETTLING_SECONDS)
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            with contextlib.suppress(RuntimeError, AssertionError):  # one that Python did not start
                thread.join(_SETTLING_SECONDS)
            if thread.is_alive():
                return False
    return len(asyncio.all_tasks()) == 1 and not _has_children()


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
