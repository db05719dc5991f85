import asyncio

import pytest

from megarl.config import Config
from megarl.data.prompt import Prompt
from megarl.envs import Step, Turn
from megarl.envs.calculator import Calculator, calculate
from megarl.errors import InputError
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
def test_environments_that_are_refused(tmp_path, body, arguments, message):
    (tmp_path / "game.py").write_text(f"class Game:\n{body}")
    rollout = {"environment": f"{tmp_path}/game.py:Game", "environment_args": arguments}
    with pytest.raises(InputError, match=message):
        check_plugins(Config(rollout=rollout))


def test_an_environment_needs_no_reward_function():
    check_plugins(Config(rollout={"environment": "megarl.envs.calculator:Calculator"}))


@pytest.mark.parametrize(
    ("expression", "result"),
    [(" 23 * 47", "1081"), ("-(1 + 2) / 4", "-0.75"), ("0.1 + 0.2 - 0.3", "0")]
    + [
        (bad, "error")
        for bad in ["", "1 / 0", "2 ** 3", "abs(1)", "'a' * 2", "True", "1e999", "1+" * 200 + "1"]
    ],
)
def test_calculate(expression, result):
    assert calculate(expression) == result


@pytest.mark.parametrize(
    ("turn", "observation", "reward"),
    [
        (Turn("<calc>12 * 13</calc>"), "Result: 156", 0),
        (Turn("<calc>12 * 13", stop_string="</calc>"), "Result: 156", 0),
        (Turn("<calc>156</calc>", last=True), None, 0),
        (Turn("The answer is 156."), None, 1),
        (Turn("The answer is 157."), None, 0),
        (Turn("The answer is 156", truncated=True, last=True), None, 0),
    ],
)
def test_calculator(turn, observation, reward):
    calculator, question = Calculator(), {"role": "user", "content": "What is 12 * 13?"}
    assert asyncio.run(calculator.reset(Prompt([question], "156")))[-1] == question
    components = {"accuracy": reward, "tool_calls": int(bool(observation))}
    assert asyncio.run(calculator.step(turn)) == Step(observation, reward, components)
