"""Reading what a reward function returns."""

import json
import math
import random

import numpy as np
import pytest

from megarl.rewards.info import MAX_INFO_BYTES, info_text
from megarl.rewards.score import Score, failure, read_result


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
def test_each_form_of_result_is_read(result, expected):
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


def test_extras_that_are_not_numbers_go_to_info():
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
