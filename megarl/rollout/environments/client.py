"""Calls a user's environment in its sandbox process, so that a failure costs only its own episode."""

from typing import Any

from megarl.chat.messages import Message
from megarl.chat.tools import Tool
from megarl.data.prompt import Prompt
from megarl.envs import Turn
from megarl.rewards.score import Score, failure
from megarl.sandbox.pool import INTERRUPT_SECONDS, ProcessDied, SandboxProcess


class EnvironmentClient:
    """The environment of one episode, as the rollout worker sees it.

    `score` is the sum of the turns' scores so far. If a call raises, times out or kills the process, it
    returns None, and `score` holds the error. Messages larger than `max_bytes` come back as an empty list.
    """

    def __init__(self, process: SandboxProcess, timeout: float, max_bytes: int) -> None:
        self.score = Score()
        self._process = process
        self._timeout = timeout
        self._max_bytes = max_bytes

    async def reset(self, prompt: Prompt) -> tuple[list[Message], list[Tool]] | None:
        """Returns the episode's opening messages and its tools."""
        return await self._call("reset", prompt, self._max_bytes)

    async def step(self, turn: Turn) -> list[Message] | None:
        """Returns the observation, or None if the episode is over."""
        return await self._call("step", turn, self._max_bytes)

    async def close(self) -> None:
        """Interrupts any call that is still running, and then lets the environment clean up."""
        was_busy = self._process.busy
        if await self._process.interrupt(min(self._timeout, INTERRUPT_SECONDS)):
            is_clean = await self._call("close")
            self._process.reusable = bool(is_clean) and not was_busy and not self.score.error

    async def _call(self, method: str, *arguments: Any) -> Any:
        self._process.send((method, *arguments))
        value = None
        try:
            score, value = await self._process.reply(self._timeout)
        except TimeoutError:
            score = failure(
                f"the environment's {method}() took more than reward.timeout ({self._timeout:g} s)"
            )
        except ProcessDied as error:
            score = failure(f"the environment's process died in {method}() ({error})")
        self.score += score
        return value
