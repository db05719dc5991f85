"""The `arithmetic` reward."""

import re
from decimal import Decimal
from typing import Any

from megarl.rewards.math.extraction import answer_text
from megarl.rewards.math.ground_truth import no_answer, stored_answers

# A minus right after a digit is a subtraction, and a comma counts only between thousands.
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?(?:[eE][-+]?\d{1,4}(?!\d))?")
_HALF_BREVITY_TOKENS = 16


def last_number(text: str) -> Decimal | None:
    numbers = _NUMBER.findall(text.replace("\N{MINUS SIGN}", "-"))
    return Decimal(numbers[-1].replace(",", "")) if numbers else None


def ends_with_answer(text: str, ground_truth: Any) -> bool:
    answer = last_number(" ".join(stored_answers(ground_truth, numeric=True)[0]))
    if answer is None:
        raise no_answer(ground_truth)
    return last_number(answer_text(text)) == answer


def arithmetic(solution_str: str, ground_truth: Any, extra_info: dict[str, Any]) -> dict[str, float]:
    """1 if the last number after any thinking is the answer and the response ended by itself."""
    accuracy = float(ends_with_answer(solution_str, ground_truth) and not extra_info["truncated"])
    brevity = _HALF_BREVITY_TOKENS / (_HALF_BREVITY_TOKENS + extra_info["response_tokens"])
    return {"score": accuracy, "accuracy": accuracy, "brevity": brevity}
