"""Loads a user's environment, and runs it inside a sandbox process.

Each request names a method of `EnvironmentHost` and gives its arguments. The reply is a score, which holds
the error if the environment failed, and the method's value.
"""

import asyncio
import functools
import inspect
import socket
from collections.abc import Callable
from typing import Any

from megarl.chat.images import ImageStore
from megarl.chat.messages import Message, as_plain_json, normalize_environment_messages
from megarl.chat.tools import Tool, as_tools
from megarl.data.prompt import Prompt
from megarl.envs import Environment, Step, Turn
from megarl.errors import InputError
from megarl.rewards.score import Score, failure, make_score
from megarl.sandbox import wire
from megarl.sandbox.cleanup import cancel_on_sigint, is_process_clean
from megarl.utils.env_references import resolve_references
from megarl.utils.plugins import call_error, load_plugin, signature_of

_KEY = "rollout.environment"
_METHODS = {"reset": ("self", "prompt"), "step": ("self", "turn"), "close": ("self",)}


def load_environment(spec: str, arguments: dict[str, Any]) -> Callable[[], Environment]:
    """Imports and checks the environment's class, and returns a function that makes an instance."""
    cls = load_plugin(_KEY, spec)
    for name, parameters in _METHODS.items():
        method = getattr(cls, name, None)
        if name == "close" and method is None:
            continue
        if not inspect.iscoroutinefunction(method) or call_error(signature_of(_KEY, method), *parameters):
            raise InputError(
                f"{_KEY}: {spec} must be a class with `async def {name}({', '.join(parameters)})`"
            )
    if error := call_error(signature_of(_KEY, cls), **arguments):
        raise InputError(f"rollout.environment_args: do not fit the constructor of {spec}: {error}")
    return functools.partial(cls, **arguments)


class EnvironmentHost:
    """The sandbox program for environments. It plays one episode at a time, each with a new instance.

    All of an environment's methods are called from one task, and the event loop runs between the calls too.
    """

    def __init__(self, spec: str, arguments: dict[str, Any], images: ImageStore) -> None:
        self._images = images
        self._make = load_environment(spec, resolve_references(arguments, "rollout.environment_args"))
        self._environment: Environment | None = None

    def serve(self, channel: socket.socket) -> None:
        asyncio.new_event_loop().run_until_complete(self._serve(channel))

    async def reset(self, prompt: Prompt, max_bytes: int) -> tuple[Score, tuple[list[Message], list[Tool]]]:
        self._environment = self._make()
        messages = normalize_environment_messages(
            await self._environment.reset(prompt), "what reset() returns", max_bytes, self._images
        )
        own_tools = getattr(self._environment, "tools", None)
        tools = prompt.tools if own_tools is None else as_tools(own_tools)
        return Score(), (messages, as_plain_json(tools))

    async def step(self, turn: Turn, max_bytes: int) -> tuple[Score, list[Message] | None]:
        assert self._environment is not None
        step = await self._environment.step(turn)
        if not isinstance(step, Step):
            raise TypeError(f"step() must return a megarl.envs.Step, not {type(step).__name__}")
        score = make_score(step.reward, step.components, step.mask_sample)
        observation = step.observation
        if observation is None or score.error:
            return score, None
        if isinstance(observation, str):
            observation = [{"role": "user", "content": observation}]
        return score, normalize_environment_messages(
            observation, "an observation that is not text", max_bytes, self._images
        )

    async def close(self) -> tuple[Score, bool]:
        """Closes the environment, and says whether this process can serve another episode."""
        await self._close_environment()
        return Score(), await is_process_clean()

    async def _close_environment(self) -> None:
        # The instance is released on return, so that threads which end with it do not count as left behind.
        close = getattr(self._environment, "close", None)
        self._environment = None
        if close:
            await close()

    async def _serve(self, channel: socket.socket) -> None:
        reader, writer = await asyncio.open_connection(sock=channel)
        while True:
            method, *arguments = await wire.receive(reader)
            try:
                reply = await cancel_on_sigint(getattr(self, method)(*arguments))
            except BaseException as error:
                reply = failure(error), None
            writer.write(wire.encode(reply))
