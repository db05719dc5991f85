"""A user's environment in a process of its own, so that its faults cost only its own sample."""

from typing import Any

from megarl.data.prompt import Message, Prompt
from megarl.data.tools import Tool
from megarl.envs.environment import Turn
from megarl.envs.processes import Died, Process
from megarl.envs.score import Score, failure

GRACE_SECONDS = 2  # to heed an interruption


class GuardedEnvironment:
    """Adds up the turns' scores. After a fault, `score` holds the error and None comes back.

    Messages of more than `most_bytes` come back as an empty list.
    """

    def __init__(self, process: Process, timeout: float, most_bytes: int) -> None:
        self.score = Score()
        self._process, self._timeout, self._most_bytes = process, timeout, most_bytes

    async def reset(self, prompt: Prompt) -> tuple[list[Message], list[Tool]] | None:
        return await self._call("reset", prompt, self._most_bytes)

    async def step(self, turn: Turn) -> list[Message] | None:
        """The observation, or None if the episode is over."""
        return await self._call("step", turn, self._most_bytes)

    async def close(self) -> None:
        was_busy = self._process.busy
        if await self._process.interrupt(min(self._timeout, GRACE_SECONDS)):
            is_clean = await self._call("close")
            self._process.reusable = bool(is_clean) and not was_busy and not self.score.error

    async def _call(self, name: str, *arguments: Any) -> Any:
        self._process.send((name, *arguments))
        try:
            score, value = await self._process.reply(self._timeout)
        except TimeoutError:
            late = f"the environment's {name}() took more than reward.timeout ({self._timeout:g} s)"
            score, value = failure(late), None
        except Died as error:
            score, value = failure(f"the environment's process died in {name}() ({error})"), None
        self.score += score
        return value
