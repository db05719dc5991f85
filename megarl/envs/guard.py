"""Runs a user's environment so that its faults cost only its own sample."""

import asyncio
import copy
from collections.abc import Awaitable, Callable
from typing import Any

from megarl.data.prompt import Message, Prompt
from megarl.envs.environment import Environment, Step, Turn
from megarl.envs.score import Score, failure, make_score


class GuardedEnvironment:
    """Adds up the turns' scores. After a fault, `score` holds the error and no messages come back."""

    def __init__(self, make: Callable[[], Environment], timeout: float) -> None:
        self.score = Score()
        self._make, self._timeout = make, timeout
        self._environment: Environment | None = None

    async def reset(self, prompt: Prompt) -> list[Message] | None:
        async def call() -> list[Message]:
            self._environment = self._make()
            # A copy, because the samples of a group, and later epochs, share the prompt.
            return _messages(await self._environment.reset(copy.deepcopy(prompt)), "what reset() returns")

        return await self._guard("reset", call)

    async def step(self, turn: Turn) -> list[Message] | None:
        """The observation, or None if the episode is over."""

        async def call() -> list[Message] | None:
            assert self._environment is not None
            step = await self._environment.step(turn)
            if not isinstance(step, Step):
                raise TypeError(f"step() must return a megarl.envs.Step, not {type(step).__name__}")
            self.score += make_score(step.reward, step.components, step.mask_sample)
            if step.observation is None or self.score.error:
                return None
            if isinstance(step.observation, str):
                return [{"role": "user", "content": step.observation}]
            return _messages(step.observation, "an observation that is not text")

        return await self._guard("step", call)

    async def close(self) -> None:
        if close := getattr(self._environment, "close", None):
            await self._guard("close", close)

    async def _guard[T](self, name: str, call: Callable[[], Awaitable[T]]) -> T | None:
        deadline = asyncio.timeout(self._timeout)
        try:
            async with deadline:
                return await call()
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if (task := asyncio.current_task()) and task.cancelling():
                raise  # the whole group is being stopped
            late = f"the environment's {name}() took more than reward.timeout ({self._timeout:g} s)"
            self.score += failure(late if deadline.expired() else error)
            return None


def _messages(value: Any, what: str) -> list[Message]:
    is_list = isinstance(value, list) and value
    if not is_list or not all(
        isinstance(item, dict) and {"role", "content"} <= item.keys() for item in value
    ):
        raise TypeError(f"{what} must be a list of messages with a role and a content, not {value!r:.200}")
    return value
