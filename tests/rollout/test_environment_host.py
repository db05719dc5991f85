"""Loading a user's environment, and reading its tools."""

import asyncio

import pytest

from megarl.chat.images import ImageStore
from megarl.config import Config
from megarl.data.prompt import Prompt
from megarl.errors import InputError
from megarl.rollout.environments.environment_host import EnvironmentHost
from megarl.rollout.plugin_checks import check_plugins

RESET = "    async def reset(self, prompt): ...\n"
STEP = "    async def step(self, turn): ...\n"


@pytest.mark.parametrize(
    ("body", "arguments", "message"),
    [
        (RESET, {}, r"rollout\.environment: .*async def step\(self, turn\)"),
        (RESET + STEP.replace("async ", ""), {}, "async def step"),
        (RESET.replace(", prompt", "") + STEP, {}, "async def reset"),
        (RESET + STEP + "    def close(self): ...", {}, "async def close"),
        (RESET + STEP, {"level": 1}, r"rollout\.environment_args: .*level"),
        (RESET + STEP + "    def __init__(self, url): ...", {}, r"rollout\.environment_args: .*url"),
        ("    1 / 0", {}, "cannot import"),
    ],
)
def test_a_class_that_does_not_follow_the_protocol_is_refused(tmp_path, body, arguments, message):
    (tmp_path / "game.py").write_text(f"class Game:\n{body}")
    rollout = {"environment": f"{tmp_path}/game.py:Game", "environment_args": arguments}
    with pytest.raises(InputError, match=message):
        check_plugins(Config(rollout=rollout))


def test_an_environment_needs_no_reward_function():
    check_plugins(Config(rollout={"environment": "megarl.envs.calculator:Calculator"}))


def test_tools_that_are_not_schemas_are_an_error(tmp_path):
    reset = RESET.replace("...", "return prompt.messages")
    (tmp_path / "game.py").write_text(f"class Game:\n    tools = [print]\n{reset}{STEP}")
    host = EnvironmentHost(f"{tmp_path}/game.py:Game", {}, ImageStore(None))
    with pytest.raises(ValueError, match="a tool must be a function with a name"):
        asyncio.run(host.reset(Prompt([{"role": "user", "content": "q"}]), 1000))
