"""An example of tool calling: the model writes `<calc>23 * 47</calc>`, reads the result, and answers."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import TYPE_CHECKING

from megarl.envs import Step, Turn
from megarl.rewards.math.arithmetic import ends_with_answer

if TYPE_CHECKING:
    from megarl.chat.messages import Message
    from megarl.data.prompt import Prompt

_EXAMPLE: list[Message] = [
    {"role": "system", "content": "You have a calculator."},
    {"role": "user", "content": "What is 7 plus 5?"},
    {"role": "assistant", "content": "<calc>7 + 5</calc>"},
    {"role": "user", "content": "Result: 12"},
    {"role": "assistant", "content": "The answer is 12."},
]
_CALL = re.compile(r"<calc>([^<]*)</calc>")
_MAX_EXPRESSION_CHARACTERS = 200
# Powers are left out, so that a short expression is always quick to evaluate.
_OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}


class Calculator:
    """Evaluates each call. A turn without one ends the episode, and earns 1 if its last number is right."""

    async def reset(self, prompt: Prompt) -> list[Message]:
        self._answer = prompt.ground_truth
        return [*_EXAMPLE, *(message for message in prompt.messages if message["role"] != "system")]

    async def step(self, turn: Turn) -> Step:
        call = _CALL.search(turn.text + (turn.stop_string or ""))
        if call:  # answered on the last turn too, which marks the episode as out of turns
            return Step(f"Result: {calculate(call[1])}", components={"accuracy": 0, "tool_calls": 1})
        accuracy = float(not turn.truncated and ends_with_answer(turn.text, self._answer))
        return Step(reward=accuracy, components={"accuracy": accuracy, "tool_calls": 0})


def calculate(expression: str) -> str:
    """Evaluates numbers joined by + - * / and brackets. Anything else gives "error"."""
    if len(expression) > _MAX_EXPRESSION_CHARACTERS:
        return "error"
    try:
        value = _evaluate(ast.parse(expression.strip(), mode="eval").body)
        return str(value) if value.denominator == 1 else f"{float(value):.10g}"
    except (SyntaxError, ValueError, ArithmeticError):
        return "error"


def _evaluate(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int() | float() as number):
            return Fraction(str(number))
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand)
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(left), _evaluate(right))
    raise ValueError("not arithmetic")
