"""When failed gradings stop a run."""

import math

import pytest

from megarl.batch import Batch
from megarl.config import Config
from megarl.controller.grading_failures import GradingCheck
from megarl.errors import RunError


def step(failed, rows=10, task=""):
    return Batch(
        group=range(rows),
        prompt_ids=[[1]] * rows,
        response_ids=[[2]] * rows,
        reward=[math.nan] * failed + [1] * (rows - failed),
        error=["ValueError: no number"] * failed + [""] * (rows - failed),
        task=[task] * rows,
    )


def steps_survived(config, batches):
    check = GradingCheck(config)
    for survived, batch in enumerate(batches):
        try:
            check.check(batch)
        except RunError as error:
            assert "max_error_fraction" in str(error) and "no number" in str(error)
            return survived
    return len(batches)


@pytest.mark.parametrize(
    ("limit", "failures", "survived"),
    [
        (None, [8, 8, 8, 8], 2),
        (None, [3, 3, 3, 3], 2),
        (None, [2] * 9, 9),
        (None, [8, 8, 0, 8, 8, 1], 6),
        (None, [0, 10], 1),
        (0.9, [8] * 9, 9),
        (0.1, [1, 2], 1),
    ],
)
def test_a_run_stops_when_its_gradings_keep_failing(limit, failures, survived):
    config = Config(reward={"max_error_fraction": limit})
    assert steps_survived(config, [step(failed) for failed in failures]) == survived


def test_a_small_task_cannot_fail_for_ever_beside_a_large_one():
    batch = Batch.cat([step(2, rows=2, task="small"), step(0, rows=50, task="large")])
    assert steps_survived(Config(tasks={"small": {}, "large": {}}), [batch] * 5) == 2
