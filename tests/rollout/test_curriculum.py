"""Retiring prompts and users' samplers, in the real buffer on scripted engines and a virtual clock."""

import json
import math
import random

import numpy as np
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from megarl.algorithms import apply_mask
from megarl.batch import Batch
from megarl.cli.data import data
from megarl.config import Config
from megarl.config.schema.data import DataConfig
from megarl.data import Position, PromptCursor
from megarl.data.curriculum import Curriculum, load_sampler
from megarl.errors import InputError, RunError
from megarl.metrics.group_outcomes import group_outcomes
from megarl.metrics.loggers import read_metrics
from megarl.runs.checkpoints import Progress, checkpoints_by_step, read_progress, write_histories
from tests.support import scripted_run
from tests.support.virtual_engines import VirtualEngines, buffer_on

PROMPTS = 9


def least_solved_first(epoch, history):
    return pc.array_sort_indices(history["pass_rate"].fill_null(0))[: PROMPTS - epoch % 3]


def rewards_of(seed):
    """Prompt 0 is never solved. The others' rewards follow from the group's id, in any run."""

    def rewards(job):
        rng = random.Random(f"{seed} {job.group} {job.prompt.index}")
        return [float(rng.random() < 0.55), float(job.prompt.index > 0 and rng.random() < 0.55)]

    return rewards


def through_a_checkpoint(position, folder):
    progress = Progress(1, 1, {"": position})
    write_histories(folder, progress)
    (folder / "state.json").write_text(json.dumps({"format_version": 3, "progress": progress.to_json()}))
    return read_progress(folder).positions[""]


def run_steps(config, seed, resume_after=(), folder=None):
    """Returns each step's used groups as (prompt, rewards), its metrics, and the last position."""
    timing, position, steps, metrics = random.Random(f"{seed} {resume_after}"), Position(), [], []
    for step in range(1, config.run.steps + 1):
        if step == 1 or step - 1 in resume_after:
            engines = VirtualEngines(2, lambda job: [timing.lognormvariate(0, 1)] * 2, rewards_of(seed))
            position = position if step == 1 else through_a_checkpoint(position, folder)
            buffer = buffer_on(engines, config, position, PROMPTS, budget=99)
        buffer.begin(step)
        groups = buffer.take(whole=True)
        position = buffer.positions[""]
        engines.now += timing.expovariate(1)
        buffer.poll()
        batch = Batch.cat(groups) if groups else buffer.used[0].select([])
        metrics.append(buffer.record_outcomes(apply_mask(batch, config)))
        used = sorted(buffer.used, key=lambda group: int(group.group[0]))
        steps.append([(int(group.prompt_index[0]), group.reward.tolist()) for group in used])
    return steps, metrics, position


def configure(size, steps, data, staleness=0, order="prompt", refills=None):
    rollout = {"prompts_per_step": size, "samples_per_prompt": 2, "max_staleness": staleness, "order": order}
    algorithm = {} if refills is None else {"dynamic_sampling": True, "max_refills": refills}
    return Config(run={"steps": steps}, data=data, rollout=rollout, algorithm=algorithm)


@pytest.mark.parametrize("seed", range(12))
def test_each_epoch_visits_what_a_plain_loop_has_not_retired(seed):
    config = configure(2 + seed % 3, 14, {"retire_above": 1}, refills=[None, 2][seed % 2])
    steps, metrics, position = run_steps(config, seed)

    pass_rates, visits, left = {}, [0] * PROMPTS, set()
    for groups, logged in zip(steps, metrics, strict=True):
        solved = {prompt for prompt, rate in pass_rates.items() if rate == 1}  # as the step begins
        for prompt, rewards in groups:
            if not left:
                left = set(range(PROMPTS)) - solved
                expected = {"data/epoch_prompts": len(left), "data/retired_prompts": len(solved)}
            left.remove(prompt)
            pass_rates[prompt] = sum(rewards) / 2
            visits[prompt] += 1
        assert logged == expected
    assert expected["data/retired_prompts"] > 0
    table = position.history.table("").to_pydict()
    assert table["visits"] == visits and table["pass_rate"] == [pass_rates[i] for i in range(PROMPTS)]


@pytest.mark.parametrize("seed", range(40))
def test_a_resumed_run_visits_what_an_unbroken_one_does(seed, tmp_path):
    rng = random.Random(seed)
    data = rng.choice([{"retire_above": 1}, {"sampler": f"{__file__}:least_solved_first"}])
    staleness, refills = rng.choice([(0, None), (0, 3), (1, None), (3, None)])
    config = configure(rng.randint(1, 5), 10, data, staleness, refills=refills)
    unbroken = run_steps(config, seed)[:2]
    assert run_steps(config, seed, rng.sample(range(1, 10), 4), tmp_path)[:2] == unbroken


@pytest.mark.parametrize("seed", range(10))
def test_groups_that_are_put_off_over_a_resume_keep_their_prompts(seed, tmp_path):
    """Here the order depends on timing. The epochs all have the prompts 0 and 1, in turn reversed."""
    config = configure(3, 10, {"sampler": f"{__file__}:two_in_turn"}, staleness=2, order="ready")
    steps, _, end = run_steps(config, seed, (2, 3, 7), tmp_path)
    used = [place for place in range(end.prompts) if place not in end.pending]
    expected = [two_in_turn(place // 2, None)[place % 2] for place in used]
    assert sorted(prompt for groups in steps for prompt, _ in groups) == sorted(expected)
    assert len(end.history.epochs) <= 2


def two_in_turn(epoch, history):
    return [1, 0] if epoch % 2 else [0, 1]


def test_a_position_without_a_history_goes_on_in_the_seeds_order():
    cursor = PromptCursor(range(PROMPTS), seed=3, shuffle=True)
    curriculum = Curriculum(cursor, DataConfig(retire_above=1), "", Position(20, (7, 19)))
    places = [7, *range(19, 45)]
    assert [curriculum.at(place) for place in places] == [cursor.at(place) for place in places]


def test_masked_samples_make_a_prompt_neither_solved_nor_failed():
    right, wrong = {"reward": 1.0}, {"reward": 0.0}
    cut, flagged, failed = {"truncated": True}, {"mask_sample": True}, {"reward": math.nan}
    groups = [
        [right, wrong, right, right],
        [right | flagged, right | cut],
        [wrong | cut, failed],
        [right, wrong | flagged, failed],
        [right, wrong | cut, wrong | cut, wrong | cut],
    ]
    rows = [row | {"group": number} for number, group in enumerate(groups) for row in group]
    columns = {name: [row.get(name, False) for row in rows] for name in {*right, *cut, *flagged, "group"}}
    responses = [[2] * (8 if row.get("truncated") else 2) for row in rows]
    batch = Batch(prompt_ids=[[1]] * len(rows), response_ids=responses, **columns)
    outcomes = group_outcomes(apply_mask(batch, Config(mask={"overlong_filtering": True})))
    assert outcomes["pass_rate"] == pytest.approx([0.75, math.nan, math.nan, 1, 0.25], nan_ok=True)
    assert (outcomes["response_length"][4], outcomes["truncated_fraction"][4]) == (6.5, 0.75)


def test_retiring_stops_the_run_if_rewards_do_not_say_what_is_right():
    config = configure(2, 9, {"retire_above": 0.5})
    buffer = buffer_on(VirtualEngines(1, lambda job: [1, 1], lambda job: [3, 7]), config, Position(), 9, 99)
    buffer.begin(1)
    buffer.record_outcomes(apply_mask(Batch.cat(buffer.take(whole=True)), config))
    with pytest.raises(RunError, match=r"data\.retire_above: needs to know which samples are right"):
        buffer.begin(2)


NONSENSE = {
    "1 / 0": "failed in epoch 1: ZeroDivisionError",
    "None": "returned None",
    "[]": r"returned \[\]",
    "[0.5]": "as integers",
    "[True, False]": "as integers",
    "[[1]]": "as integers",
    "[0, -1]": "the index -1",
    "(i for i in [21])": "the index 21 in epoch 1, but the prompts are 0 to 20",
}


@pytest.mark.parametrize("staleness", [0, 1])
@pytest.mark.parametrize("result", NONSENSE)
def test_a_bad_sampler_stops_the_run_by_name_after_a_save(tmp_path, result, staleness):
    file = tmp_path / "mine.py"
    file.write_text(f"def pick(epoch, history):\n    return {result} if epoch else range(9)\n")
    settings = [f"data.sampler={file}:pick", "checkpoint.every=9", f"rollout.max_staleness={staleness}"]
    with pytest.raises(RunError, match=rf"data\.sampler: .*mine\.py:pick .*{NONSENSE[result]}"):
        scripted_run.ScriptedRun(scripted_run.configure(tmp_path / "run", *settings)).train()
    assert list(checkpoints_by_step(tmp_path / "run")) == [len(read_metrics(tmp_path / "run")) - 1]
    assert max(checkpoints_by_step(tmp_path / "run")) == 3 - staleness


def test_a_sampler_that_cannot_be_called_is_refused():
    with pytest.raises(InputError, match=r"data\.sampler: .* must take the keywords epoch and history"):
        load_sampler(DataConfig(sampler=f"{__file__}:rewards_of"))


def test_a_run_whose_prompts_have_all_retired_stops_and_goes_on_once_the_key_is_unset(tmp_path):
    settings = ["rollout.prompts_per_step=7", "checkpoint.every=9"]
    with pytest.raises(RunError, match="every prompt of epoch 1 is solved"):
        scripted_run.ScriptedRun(scripted_run.configure(tmp_path, *settings, "data.retire_above=0.5")).train()
    assert list(checkpoints_by_step(tmp_path)) == [3]
    assert scripted_run.ScriptedRun(scripted_run.configure(tmp_path, *settings)).train() == 5


def test_the_pass_rates_of_a_run_are_written_for_each_prompt_sampled(tmp_path):
    run, out = tmp_path / "run", tmp_path / "new" / "rates.parquet"
    with pytest.raises(InputError, match="not a run's folder with a checkpoint"):
        data(str(run), pass_rates=out)
    scripted_run.ScriptedRun(scripted_run.configure(run)).train()
    for _ in range(2):  # it may replace its own file
        data(str(run), pass_rates=out)
    sampled = sorted(prompt.index for prompt in PromptCursor(scripted_run.PROMPTS, 0, True).take(15))
    outcome = {"visits": 1, "pass_rate": 0.5, "response_length": 1, "truncated_fraction": 0}
    assert pq.read_table(out).to_pylist() == [{"task": "", "prompt_index": i} | outcome for i in sampled]
    with pytest.raises(InputError, match="holds something else"):
        data(str(run), pass_rates=run / "rollouts" / "step_000001.parquet")

    history = checkpoints_by_step(run)[5] / "prompts.npz"
    assert np.load(history)["visits"].sum() == 15
    history.write_bytes(history.read_bytes()[:100])
    with pytest.raises(InputError, match="step_000005 is damaged"):
        scripted_run.ScriptedRun(scripted_run.configure(run, "run.steps=6")).train()
