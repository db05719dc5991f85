"""Calls an environment's methods, and turns what they return into a score and plain values."""

from collections.abc import Callable
from typing import Any

from megarl.chat.messages import Message, as_plain_json, normalize_environment_messages
from megarl.chat.tools import Tool, as_tools
from megarl.data.prompt import Prompt
from megarl.envs.environment import Environment, Step, Turn
from megarl.rewards.score import Score, make_score


class EnvironmentCalls:
    def __init__(self, make: Callable[[], Environment]) -> None:
        self._make = make
        self._environment: Environment | None = None

    async def reset(self, prompt: Prompt, most_bytes: int) -> tuple[Score, tuple[list[Message], list[Tool]]]:
        self._environment = self._make()
        messages = normalize_environment_messages(
            await self._environment.reset(prompt), "what reset() returns", most_bytes
        )
        tools = getattr(self._environment, "tools", None)
        # An older environment may keep something else under that name, such as its functions.
        declares = isinstance(tools, list | tuple) and all(isinstance(tool, dict) for tool in tools)
        return Score(), (messages, as_plain_json(as_tools(tools) if declares else prompt.tools))

    async def step(self, turn: Turn, most_bytes: int) -> tuple[Score, list[Message] | None]:
        assert self._environment is not None
        step = await self._environment.step(turn)
        if not isinstance(step, Step):
            raise TypeError(f"step() must return a megarl.envs.Step, not {type(step).__name__}")
        score, observation = make_score(step.reward, step.components, step.mask_sample), step.observation
        if observation is None or score.error:
            return score, None
        if isinstance(observation, str):
            observation = [{"role": "user", "content": observation}]
        return score, normalize_environment_messages(
            observation, "an observation that is not text", most_bytes
        )

    async def close(self) -> tuple[Score, Any]:
        environment, self._environment = self._environment, None
        if close := getattr(environment, "close", None):
            await close()
        return Score(), None
