"""The built-in rewards `arithmetic`, `gsm8k` and `math`. test_math.py covers their rules in detail."""

import json
from pathlib import Path

import pytest

from megarl.rewards import RewardRequest
from megarl.rewards.functions import load_reward

LABELS = Path(__file__).parents[3] / "shared/data/gsm8k/example_model_solutions.jsonl"


def grade(name, text, answer, truncated=False, tokens=16):
    extra_info = {"truncated": truncated, "response_tokens": tokens}
    return load_reward(name).call(RewardRequest("", text, answer, extra_info))


@pytest.mark.parametrize(
    ("text", "answer", "score"),
    [
        ("3 + 4 = 7.", "7", 1),
        ("7 or 8", "7", 0),
        ("17", 7, 0),
        ("It is 1,081", 1081, 1),
        ("1,7", "7", 1),
        ("7.0", 7, 1),
        ("7.5", 7, 0),
        ("-7", 7, 0),
        ("9-7", 7, 1),
        ("seven", 7, 0),
    ],
)
def test_arithmetic_compares_the_last_number(text, answer, score):
    assert grade("arithmetic", text, answer) == {"score": score, "accuracy": score, "brevity": 0.5}


def test_arithmetic_gives_0_to_a_truncated_response():
    assert grade("arithmetic", "7", "7", True, 48) == {"score": 0, "accuracy": 0, "brevity": 0.25}


@pytest.mark.parametrize(
    ("name", "text", "answer", "score"),
    [
        ("gsm8k", "She has 9, at $2 each, so she makes $18.", "9 * 2 = <<9*2=18>>18\n#### 18", 1),
        ("gsm8k", "#### 1080\nThat took 3 steps.", "#### 1,080", 1),
        ("gsm8k", "#### Step 1\nAdd them: 18", 18, 1),
        ("gsm8k", "#### 1. Add\nThe sum is 18", 18, 1),
        ("gsm8k", r"So \boxed{18}, in 2 steps", 18.0, 1),
        ("gsm8k", "It is 3", "#### -3", 0),
        ("gsm8k", "18, no, 19", "18", 0),
        ("gsm8k", "", "18", 0),
        ("math", "1/2", "0.5", 1),
        ("math", r"\boxed{\frac{\sqrt{2}}{2}}", r"\frac{1}{\sqrt{2}}", 1),
        ("math", r"\boxed{1 + x^2}", r"Expanding $2$ terms gives $\boxed{x^2+1}$.", 1),
        ("math", r"\boxed{0.00001}", 1e-5, 1),
        ("math", r"\boxed{2}", r"2\pi", 0),
    ],
)
def test_gsm8k_and_math_compare_the_final_answer(name, text, answer, score):
    assert grade(name, text, answer) == {"score": score, "accuracy": score}


@pytest.mark.parametrize("name", ["gsm8k", "math", "arithmetic"])
def test_a_missing_answer_is_an_error(name):
    with pytest.raises(ValueError, match="ground truth None"):
        grade(name, "1", None)


@pytest.mark.skipif(not LABELS.exists(), reason="needs GSM8K's example_model_solutions.jsonl")
@pytest.mark.parametrize("stride", [20, pytest.param(1, marks=pytest.mark.slow)])
def test_gsm8k_agrees_with_its_authors_labels(stride):
    agreed = [
        grade("gsm8k", attempt["solution"], row["ground_truth"])["score"] == attempt["is_correct"]
        for row in map(json.loads, LABELS.read_text().splitlines()[::stride])
        for attempt in row.values()
        if isinstance(attempt, dict)
    ]
    print(f"{sum(agreed)} of {len(agreed)} agree")
    assert len(agreed) >= 5276 / stride and all(agreed)
