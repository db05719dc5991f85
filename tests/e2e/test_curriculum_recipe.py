"""The recipe `cpu/curriculum` on real workers: it retires solved prompts, also across a kill."""

import signal

import pyarrow.parquet as pq
import pytest

from megarl.batch.rollout_files import read_rollouts
from megarl.cli.data import data
from tests.support.workers import read_metrics

pytestmark = [pytest.mark.workers, pytest.mark.slow]


def groups_of(path):
    """Returns each group's prompt, and whether all four of its samples were right."""
    batch = next(read_rollouts(path)).batch
    solved = (batch.reward == 1).reshape(-1, 4).all(1)
    return list(zip(batch.prompt_index[::4].tolist(), solved.tolist(), strict=True))


def test_solved_prompts_retire_and_a_killed_run_goes_on_with_the_same_prompts(command, tmp_path):
    settings = ["checkpoint.every=8", "data.validation=null"]
    killed = command(*settings, recipe="cpu/curriculum")
    killed.until_step(10)
    killed.end(signal.SIGKILL)
    files = [killed.run / "rollouts" / f"step_{step:06}.parquet" for step in range(1, 12)]
    unbroken = [prompt for file in files[:10] for prompt, _ in groups_of(file)]

    status, output = command(*settings, recipe="cpu/curriculum").end()
    assert status == 0 and "after step 8" in output, output
    groups = [group for file in files for group in groups_of(file)]
    assert [prompt for prompt, _ in groups[:80]] == unbroken

    solved = {prompt for prompt, is_solved in groups[:56] if is_solved}  # the second epoch starts in step 8
    assert solved and solved.isdisjoint(prompt for prompt, _ in groups[61:])
    assert read_metrics(killed.run)[7]["data/retired_prompts"] == len(solved)
    data(str(killed.run), pass_rates=tmp_path / "rates.parquet")
    assert sum(pq.read_table(tmp_path / "rates.parquet")["visits"].to_pylist()) == 88
