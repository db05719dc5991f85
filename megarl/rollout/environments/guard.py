"""Runs a user's environment so that its faults cost only its own sample."""

import asyncio
import copy
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from megarl.chat.messages import Message
from megarl.chat.tools import Tool
from megarl.data.prompt import Prompt
from megarl.envs.environment import Environment, Turn
from megarl.rewards.score import Score, failure
from megarl.rollout.environments.calls import EnvironmentCalls
from megarl.sandbox.pool import Died, Process

GRACE_SECONDS = 2  # to heed an interruption


class GuardedEnvironment(ABC):
    """Adds up the turns' scores. After a fault, `score` holds the error and None comes back.

    Messages of more than `most_bytes` come back as an empty list.
    """

    def __init__(self, timeout: float, most_bytes: int) -> None:
        self.score = Score()
        self._timeout, self._most_bytes = timeout, most_bytes

    async def reset(self, prompt: Prompt) -> tuple[list[Message], list[Tool]] | None:
        return await self._call("reset", prompt, self._most_bytes)

    async def step(self, turn: Turn) -> list[Message] | None:
        """The observation, or None if the episode is over."""
        return await self._call("step", turn, self._most_bytes)

    async def close(self) -> None:
        await self._call("close")

    async def _call(self, name: str, *arguments: Any) -> Any:
        try:
            score, value = await self._answer(name, arguments)
        except TimeoutError:
            late = f"the environment's {name}() took more than reward.timeout ({self._timeout:g} s)"
            score, value = failure(late), None
        except Died as error:
            score, value = failure(f"the environment's process died in {name}() ({error})"), None
        self.score += score
        return value

    @abstractmethod
    async def _answer(self, name: str, arguments: tuple[Any, ...]) -> tuple[Score, Any]:
        """What that method of `EnvironmentCalls` returns, or its failure."""


class IsolatedEnvironment(GuardedEnvironment):
    """In a process of its own."""

    def __init__(self, process: Process, timeout: float, most_bytes: int) -> None:
        super().__init__(timeout, most_bytes)
        self._process = process
        self.shared_names: list[str] = []  # of variables that it seems to think it shares; known once closed

    async def close(self) -> None:
        was_busy = self._process.busy
        if await self._process.interrupt(min(self._timeout, GRACE_SECONDS)):
            is_clean, self.shared_names = await self._call("close") or (False, [])
            self._process.reusable = is_clean and not was_busy and not self.score.error

    async def _answer(self, name: str, arguments: tuple[Any, ...]) -> tuple[Score, Any]:
        self._process.send((name, *arguments))
        return await self._process.reply(self._timeout)


class LocalEnvironment(GuardedEnvironment):
    """On the caller's event loop, beside all others. If it blocks or exits, so do they."""

    def __init__(self, make: Callable[[], Environment], timeout: float, most_bytes: int) -> None:
        super().__init__(timeout, most_bytes)
        self._calls = EnvironmentCalls(make)

    async def _answer(self, name: str, arguments: tuple[Any, ...]) -> tuple[Score, Any]:
        deadline = asyncio.timeout(self._timeout)
        try:
            async with deadline:
                # A copy, because the samples of a group share the prompt.
                return await getattr(self._calls, name)(*copy.deepcopy(arguments))
        except (Exception, SystemExit, asyncio.CancelledError) as error:
            if deadline.expired() or ((task := asyncio.current_task()) and task.cancelling()):
                raise  # it is late, or the whole group is being stopped
            return failure(error), None
