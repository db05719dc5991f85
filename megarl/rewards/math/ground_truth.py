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

# Only a list of strings counts, because `[1, 2]` is an interval.
_SAVED_LIST = re.compile(r"""\[\s*(["']).*["']\s*\]""", re.DOTALL)
_QUOTED_STRING = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")\s*,?""")
_FORMULA_AT_END = re.compile(r"(?:\$|\\\)|\\\])\.?$")


def stored_answers(ground_truth: Any, *, numeric: bool = False) -> list[list[str]]:
    """Returns the readings of a stored answer. Each is the list of parts that a response must give.

    If the answer is known to be `numeric`, a text with no marked answer stands for its last number.
    """
    value = _decode(ground_truth)
    if isinstance(value, list | tuple) and value:
        readings = [[part for item in value for part in stored_answers(item, numeric=numeric)[-1]]]
        if len(value) > 1 and all(type(item) in (int, float) for item in value):  # it may be an interval
            readings.append([str(list(value))])
        return readings
    is_nan = isinstance(value, float) and math.isnan(value)
    if value is None or is_nan or isinstance(value, dict | list | tuple) or not str(value).strip():
        raise no_answer_error(ground_truth)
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
        raise no_answer_error(ground_truth)
    return readings


def no_answer_error(ground_truth: Any) -> GradingError:
    return GradingError(f"the ground truth {reprlib.repr(ground_truth)} holds no answer")


def _decode(value: Any) -> Any:
    """Decodes bytes, and parses a list that JSON, Python or NumPy saved as text."""
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, str) and _SAVED_LIST.fullmatch(value.strip()):
        with contextlib.suppress(ValueError):
            return json.loads(value)
        # NumPy prints no commas, and Python would join '4' '5' into '45'.
        with_commas = _QUOTED_STRING.sub(lambda match: f"{match[1]},", value.strip())
        with contextlib.suppress(ValueError, SyntaxError):
            return ast.literal_eval(with_commas)
    return value
