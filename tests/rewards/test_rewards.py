import json
import math
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from megarl.config import Config
from megarl.errors import InputError
from megarl.rewards import RewardRequest
from megarl.rewards.functions import load_reward
from megarl.rewards.info import MAX_INFO_BYTES, info_text
from megarl.rewards.score import Score, failure, read_result
from megarl.rollout.plugin_checks import check_plugins, needs_answer

LABELS = Path(__file__).parents[3] / "shared/data/gsm8k/example_model_solutions.jsonl"


def grade(name, text, answer, truncated=False, tokens=16):
    extra_info = {"truncated": truncated, "response_tokens": tokens}
    return load_reward(name).call(RewardRequest("", text, answer, extra_info))


def reward_file(folder, source):
    (folder / "reward.py").write_text(source)
    return f"{folder}/reward.py:f"


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (0.5, Score(0.5)),
        (True, Score(1.0)),
        (np.float32(2), Score(2.0)),
        ({"score": 1, "acc": True, "pred": "12", "skip": None, "gap": math.nan}, Score(1.0, {"acc": 1.0})),
        ({"score": 1, "extra_info": {"format": 0.5, "list": [1]}}, Score(1.0, {"format": 0.5})),
        ({"score": 1, "mask_sample": True}, Score(1.0, {}, True)),
        ({"score": 1, "mask_sample": False}, Score(1.0, {}, False)),
        ({"score": 1, "instance_config": {"mask_sample": True, "seed": 3}}, Score(1.0, {}, True)),
        ({"score": 1, "extra_info": {"mask_sample": True}}, Score(1.0, {}, True)),
    ],
)
def test_return_forms(result, expected):
    assert read_result(result) == expected


@pytest.mark.parametrize(
    ("result", "error"),
    [
        (None, "is None"),
        (math.nan, "is nan"),
        (math.inf, "is inf"),
        ("1", "is '1'"),
        ({"score": None, "acc": 1}, "is None"),
        ({"reward": 1}, "no 'score'"),
        ({"score": 1, "mean": 2}, "'mean' is reserved"),
        ({"score": 1, "extra_info": {"score": 2}}, "'score' is reserved"),
        ({"score": 1, "mask_sample": "False"}, "mask_sample is 'False'"),
        ({"score": 1, "instance_config": {"mask_sample": [0]}}, "mask_sample is [0]"),
        ({"score": 1, "mask_sample": math.nan}, "mask_sample is nan"),
        (1e200, "too large"),
        (-1e39, "too large"),
        (10**400, "not a finite number"),
    ],
)
def test_a_bad_result_is_an_error_and_not_a_zero(result, error):
    score = read_result(result)
    assert math.isnan(score.reward) and not score.components and error in score.error
    assert not score.mask_sample and len(score.error) < 200


def test_a_huge_result_is_a_short_error():
    keys = dict.fromkeys(range(10**5), 1)
    for result in (keys, keys | {"score": 1}, list(keys)):
        assert 0 < len(read_result(result).error) < 200


def test_info_holds_what_is_no_number():
    result = {"score": 1, "acc": 1, "pred": "12", "none": None, "extra_info": {"steps": np.arange(2)}}
    assert read_result(result).info == {"steps": [0, 1], "pred": "12", "none": None}


@pytest.mark.parametrize("seed", range(20))
def test_info_is_json_within_its_size_and_keeps_small_entries_whole(seed):
    rng, loop = random.Random(seed), []
    loop.append(loop)
    values = ["答\0\ud800" * 9000, ["x"] * 9000, loop, {(1, 2): math.nan}, b"\xff", object(), "y" * 3000]
    extras = {str(n) * rng.choice([1, 500]): rng.choice(values) for n in range(rng.choice([1, 3, 50]))}
    text = info_text(read_result({"score": 1, "pred": "12"} | extras).info)
    assert len(text.encode()) <= MAX_INFO_BYTES and json.loads(text)["pred"] == "12"


def test_a_long_error_keeps_its_type():
    error = failure(ValueError("x" * 10**6)).error
    assert error.startswith("ValueError") and len(error) < 2100


@pytest.mark.parametrize(
    ("parameters", "returned", "expected"),
    [
        ("data_source, solution_str, ground_truth, extra_info=None", "solution_str + extra_info", "bd"),
        ("data_source, solution_str, ground_truth", "data_source + ground_truth", "ac"),
        ("ground_truth, solution_str, method='m'", "solution_str + ground_truth + method", "bcm"),
        ("solution_str, **kwargs", "solution_str + kwargs['extra_info']", "bd"),
        ("w, x, y, z", "w + x + y + z", "abcd"),
        ("w=0, x=0, y=0, z=0", "w + x + y + z", "abcd"),
        ("data_source, text, truth, extra_info=None, **kwargs", "text + extra_info", "bd"),
    ],
)
def test_signatures_that_work(tmp_path, parameters, returned, expected):
    function = load_reward(reward_file(tmp_path, f"def f({parameters}): return {returned}"))
    assert function.call(RewardRequest(*"abcd")) == expected


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def f(response, answer): ...", r"takes \(response, answer\)"),
        ("def f(solution_str, answer, a=1, b=2): ...", "four positional"),
        ("def f(data_source, solution_str, ground_truth, extra_info, judge): ...", "judge"),
        ("import no_such_package", "no_such_package"),
        ("def g(): ...", "no function"),
    ],
)
def test_functions_that_are_refused(tmp_path, source, message):
    with pytest.raises(InputError, match=f"^reward.function: .*{message}"):
        check_plugins(Config(reward={"function": reward_file(tmp_path, source)}))


def test_a_reward_must_be_named():
    with pytest.raises(InputError, match=r"reward\.function: set it"):
        check_plugins(Config())
    with pytest.raises(InputError, match="did you mean gsm8k"):
        check_plugins(Config(reward={"function": "gsm8"}))


def test_only_built_ins_need_an_answer():
    names = ["gsm8k", "math", "arithmetic", "mine:f", None]
    assert [needs_answer(Config(reward={"function": name})) for name in names] == [True] * 3 + [False] * 2


def test_checks_and_graders_import_nothing_heavy():
    code = (
        "import sys, megarl.rewards.grader_host, megarl.envs.calculator, megarl.chat.tokenizer\n"
        "from megarl.rollout.plugin_checks import check_plugins\n"
        "check_plugins(megarl.config.Config(reward={'function': 'gsm8k'}))\n"
        "print({'torch', 'transformers', 'sympy'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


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
def test_arithmetic(text, answer, score):
    assert grade("arithmetic", text, answer) == {"score": score, "accuracy": score, "brevity": 0.5}


def test_arithmetic_wants_an_ending():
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
def test_maths(name, text, answer, score):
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
