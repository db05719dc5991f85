import asyncio

import pytest

from megarl.data.prompt import Prompt
from megarl.envs import Step, Turn
from megarl.envs.calculator import Calculator, calculate


@pytest.mark.parametrize(
    ("expression", "result"),
    [(" 23 * 47", "1081"), ("-(1 + 2) / 4", "-0.75"), ("0.1 + 0.2 - 0.3", "0")]
    + [
        (bad, "error")
        for bad in ["", "1 / 0", "2 ** 3", "abs(1)", "'a' * 2", "True", "1e999", "1+" * 200 + "1"]
    ],
)
def test_calculate_evaluates_only_simple_arithmetic(expression, result):
    assert calculate(expression) == result


@pytest.mark.parametrize(
    ("turn", "observation", "reward"),
    [
        (Turn("<calc>12 * 13</calc>"), "Result: 156", 0),
        (Turn("<calc>12 * 13", stop_string="</calc>"), "Result: 156", 0),
        (Turn("<calc>156</calc>", last=True), "Result: 156", 0),
        (Turn("The answer is 156."), None, 1),
        (Turn("The answer is 157."), None, 0),
        (Turn("The answer is 156", truncated=True, last=True), None, 0),
    ],
)
def test_the_calculator_answers_calls_and_grades_the_last_turn(turn, observation, reward):
    calculator, question = Calculator(), {"role": "user", "content": "What is 12 * 13?"}
    assert asyncio.run(calculator.reset(Prompt([question], "156")))[-1] == question
    components = {"accuracy": reward, "tool_calls": int(bool(observation))}
    assert asyncio.run(calculator.step(turn)) == Step(observation, reward, components)
