"""Telling a response that ends in a loop from one that only ran out of room."""

import json
import random

import pytest

from megarl.algorithms import apply_mask
from megarl.analysis.replay import replay_rollouts
from megarl.batch.mask_reasons import ends_in_a_loop, reason_names
from megarl.batch.rollout_files import read_rollouts
from megarl.config import Config
from tests.rollout.test_groups import Harness, sampled_turn


def by_the_definition(tokens):
    return any(
        tokens[-n:-period] == tokens[-n + period :]
        for n in range(16, len(tokens) + 1)
        for period in range(1, n // 4 + 1)
        if 4 * n >= len(tokens)
    )


def test_random_endings_agree_with_the_definition():
    rng, verdicts = random.Random(0), []
    for _ in range(1500):
        unit = rng.choices(range(3), k=rng.randint(1, 9))
        tokens = rng.choices(range(3), k=rng.randint(0, 90)) + (unit * 40)[: rng.randint(0, 40)]
        verdicts.append(ends_in_a_loop(tokens))
        assert verdicts[-1] == by_the_definition(tokens), tokens
    assert 200 < sum(verdicts) < 1300


@pytest.mark.parametrize(
    ("lead", "period", "repeated", "loops"),
    [
        (0, 1, 15, False),
        (0, 1, 16, True),
        (0, 5, 19, False),
        (0, 5, 20, True),
        (48, 2, 16, True),
        (49, 2, 16, False),
    ],
)
def test_a_loop_needs_enough_repeats_tokens_and_share(lead, period, repeated, loops):
    assert ends_in_a_loop([*range(100, 100 + lead), *(i % period for i in range(repeated))]) == loops


def test_comparisons_are_linear_in_the_tokens():
    class Token(int):
        comparisons = 0

        def __eq__(self, other):
            Token.comparisons += 1
            return int(self) == int(other)

        def __ne__(self, other):
            return not self == other

    tokens = [Token(i % 5000 == 0) for i in range(1, 19_000)]  # long runs, each just too short
    assert not ends_in_a_loop(tokens) and Token.comparisons < 4 * len(tokens)


@pytest.fixture
def file(tmp_path):
    rows = [
        {"response_ids": [7] * 20, "truncated": True},
        {"response_ids": list(range(20)), "truncated": True},
        {"response_ids": [7] * 19 + [2], "reward": 1},
        {"response_ids": [7] * 20, "truncated": True, "looping": False},
    ]
    common = {"group": 0, "prompt_ids": [1], "reward": 0}
    (tmp_path / "r.jsonl").write_text("\n".join(json.dumps(common | row) for row in rows))
    return tmp_path / "r.jsonl"


def test_looping_is_computed_for_a_file_without_the_column_and_can_train(file):
    batch = next(read_rollouts(file)).batch
    assert batch.looping.tolist() == [True, False, False, False]
    for train_on_loops, first in ((False, ["truncated"]), (True, [])):
        masked = apply_mask(
            batch, Config(mask={"overlong_filtering": True, "train_on_loops": train_on_loops})
        )
        assert reason_names(masked.reasons) == [first, ["truncated"], [], ["truncated"]]
    assert replay_rollouts(file).metrics["rollout/looping_fraction"] == 0.25


@pytest.mark.parametrize(("cap", "share"), [(16, 0.75), (15, 0)])
def test_replay_with_a_shorter_cap_looks_for_loops_in_the_new_endings(file, cap, share):
    assert (
        replay_rollouts(file, [f"rollout.max_new_tokens={cap}"]).metrics["rollout/looping_fraction"] == share
    )


def test_only_a_truncated_sample_loops(tmp_path):
    honest = " ".join("abcdefghijklmnopq")
    script = (
        sampled_turn("a b " * 8, truncated=True),
        sampled_turn("a b " * 8 + "</s>"),
        sampled_turn(honest, truncated=True),
    )
    assert Harness(tmp_path)(*script, samples=3).looping.tolist() == [True, False, False]
