"""Reads the answer that is stored with a prompt, in whatever form a data set keeps it."""

import ast
import contextlib
import json
import math
import re
import reprlib
from typing import Any

from megarl.data.prompt import scalar_text
from megarl.rewards.math.extraction import answer_text, marked_answer
from megarl.rewards.math.prose import is_formula, last_value
from megarl.rewards.score import GradingError

_SAVED_LIST = re.compile(r"""\[\s*(["']).*["']\s*\]""", re.DOTALL)  # `[1, 2]` is an interval
_STRING = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")\s*,?""")
_FORMULA_AT_END = re.compile(r"(?:\$|\\\)|\\\])\.?$")


def stored_answers(ground_truth: Any, *, numeric: bool = False) -> list[list[str]]:
    """The ways to read a stored answer, each as the parts that a response must give.

    If the answer is known to be `numeric`, a text that marks none stands for its last number.
    """
    value = _unpacked(ground_truth)
    if isinstance(value, list | tuple) and value:
        readings = [[part for item in value for part in stored_answers(item, numeric=numeric)[-1]]]
        if len(value) > 1 and all(type(item) in (int, float) for item in value):
            readings.append([str(list(value))])
        return readings
    is_nan = isinstance(value, float) and math.isnan(value)
    if value is None or is_nan or isinstance(value, dict | list | tuple) or not str(value).strip():
        raise no_answer(ground_truth)
    text = answer_text(scalar_text(value)).strip()
    if (marked := marked_answer(text)) is not None:
        readings = [marked]
    elif is_formula(text):
        readings = [[text]]
    elif numeric:
        readings = [last_value(text)]
    elif _FORMULA_AT_END.search(text):
        readings = [last_value(text), [text]]
    else:
        readings = [[text]]
    if not any(readings):
        raise no_answer(ground_truth)
    return readings


def no_answer(ground_truth: Any) -> GradingError:
    return GradingError(f"the ground truth {reprlib.repr(ground_truth)} holds no answer")


def _unpacked(value: Any) -> Any:
    """A list that was saved as text, by JSON, Python or NumPy, is a list again."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str) and _SAVED_LIST.fullmatch(value.strip()):
        with contextlib.suppress(ValueError):
            return json.loads(value)
        # NumPy prints no commas, and Python would join '4' '5' into '45'.
        with_commas = _STRING.sub(lambda match: f"{match[1]},", value.strip())
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(with_commas)
    return value
