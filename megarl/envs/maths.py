"""The `gsm8k` and `math` rewards. math-verify sets alarms, so they need a process's main thread."""

import re
from decimal import Decimal
from typing import Any

from math_verify import ExprExtractionConfig, parse, verify

# `#### 18` or `A: 18`, but not a Markdown heading such as `#### 1. Add them`.
_FINAL_LINE = re.compile(r"(?:####|^A:)[ \t]*(?!\d+[.)] +\S)(?=[-\\$(]*\.?\d)(.+)", re.MULTILINE)


def gsm8k(solution_str: str, ground_truth: Any) -> dict[str, float]:
    """1 if the response's final number equals the answer, bare or at the end of a worked solution."""
    return _compare(_final_number(_text(ground_truth)), _final_number(solution_str), ground_truth)


def math(solution_str: str, ground_truth: Any) -> dict[str, float]:
    """1 if the response's final expression is equivalent to the answer, bare or boxed in a solution."""
    answer = _text(ground_truth).strip()
    delimited = "\\boxed" in answer or re.search(r"(?<!\\)\$.+\$|\\\[.+\\\]|\\\(.+\\\)", answer, re.DOTALL)
    gold = parse(answer if delimited else f"\\boxed{{{answer}}}") if answer else []
    return _compare(gold, parse(solution_str), ground_truth)


def _text(ground_truth: Any) -> str:
    if isinstance(ground_truth, float):
        return format(Decimal(repr(ground_truth)), "f")  # LaTeX has no 1e-05
    return "" if ground_truth is None else str(ground_truth)


def _final_number(text: str) -> list[Any]:
    if marked := _FINAL_LINE.findall(text):
        text = marked[-1]
    elif "\\boxed" in text:
        return parse(text)
    # In these problems a dollar sign is money, and must not open a formula.
    return parse(re.sub(r"\\?\$", "", text), [ExprExtractionConfig()])


def _compare(gold: list[Any], answer: list[Any], ground_truth: Any) -> dict[str, float]:
    if not gold:
        raise ValueError(f"the ground truth {ground_truth!r} holds no answer")
    accuracy = float(verify(gold, answer))
    return {"score": accuracy, "accuracy": accuracy}


# The first call builds the LaTeX parser: that belongs to start-up, not to a sample's time-out.
verify(parse("$\\frac{1}{2}$"), parse("0.5"))
