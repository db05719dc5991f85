"""Changing a run's settings on a resume, and forking it."""

import importlib.metadata
import json
import re
import shutil

import pytest

from megarl.analysis.replay import replay_rollouts
from megarl.analysis.sweeps.grid import read_sweep
from megarl.cli.plan import plan
from megarl.config.loading import read_tree
from megarl.engines.length_limits import prompt_limits
from megarl.errors import InputError
from megarl.metrics.loggers import read_metrics
from megarl.runs import provenance
from megarl.runs.history import read_history
from megarl.runs.resuming import find_start, record_fork_step
from tests.support import scripted_run
from tests.support.stored_runs import DATA, configure, copy_release, samples, store_run

BATCH = samples([(None, [(1, 2), (0, 3), (0, 8)])])
FILTER = "mask.overlong_filtering=true"


def start(folder, *overrides):
    return find_start(configure(folder, *overrides), folder, DATA)


def sample_masks(run, *overrides):
    return [row["sample_mask"] for row in replay_rollouts(run, overrides).rows][2::3]


def test_a_resume_reports_each_changed_setting(tmp_path):
    changes = [FILTER, "rollout.max_new_tokens=9", "rollout.prompts_per_step=2", "actor.lr=0.1", "actor.tp=2"]
    assert start(store_run(tmp_path, BATCH), *changes, "reward.function=math").describe() == [
        f"continuing {tmp_path} after step 2",
        'from step 3, reward.function: null -> "math"',
        "from step 3, rollout.prompts_per_step: 32 -> 2",
        "from step 3, rollout.max_new_tokens: 1024 -> 9",
        "from step 3, actor.lr: 1e-06 -> 0.1",
        "from step 3, mask.overlong_filtering: false -> true",
    ]


def test_one_error_names_every_setting_that_a_resume_cannot_change(tmp_path):
    fixed = ["model.path=other", "run.seed=1", "algorithm.estimator=gae", "rollout.prompts_per_step=2"]
    with pytest.raises(InputError) as error:
        start(store_run(tmp_path, BATCH), *fixed, "run.epochs=9", FILTER)
    assert all(f"{setting.partition('=')[0]}: is" in str(error.value) for setting in fixed)
    assert "mask." not in str(error.value)


def test_a_longer_run_changes_its_lr_decay_only_if_lr_decay_steps_is_given(tmp_path):
    store_run(tmp_path, BATCH, decay := "actor.lr_schedule=linear")
    with pytest.raises(InputError, match="lr_decay_steps: is 4"):
        start(tmp_path, decay, "run.steps=4")
    assert len(start(tmp_path, decay, "run.steps=4", "actor.lr_decay_steps=4").changes) == 1


def test_replay_uses_the_settings_in_effect_at_each_step(tmp_path):
    store_run(tmp_path, BATCH, steps=1)
    store_run(tmp_path, BATCH, FILTER, steps=2)
    store_run(tmp_path, BATCH, FILTER, steps=3)
    store_run(tmp_path, BATCH, steps=4)
    assert list(read_history(tmp_path).changes) == [2, 4]
    assert sample_masks(tmp_path) == [1, 0, 0, 1] and sample_masks(tmp_path, FILTER) == [0] * 4
    assert sample_masks(tmp_path / "rollouts" / "step_000002.parquet") == [0]
    assert (
        replay_rollouts(tmp_path).comparison["history"][0].startswith("from step 2, mask.overlong_filtering")
    )


def test_replay_takes_overrides_of_a_task_that_only_the_fork_has(tmp_path):
    base = store_run(tmp_path / "base", BATCH.replace(task=["math"] * 3), "tasks.math.weight=1")
    settings = ["tasks.math2.weight=1", f"run.start_from={base}", FILTER]
    fork = store_run(tmp_path / "fork", BATCH.replace(task=["math2"] * 3), *settings, steps=3)
    rows = replay_rollouts(fork, ["tasks.math2.rollout.max_new_tokens=2"]).rows
    assert [row["sample_mask"] for row in rows] == [1, 0, 0]


def test_steps_that_run_again_forget_their_settings_and_validations(tmp_path):
    store_run(tmp_path, BATCH, steps=1, validation=BATCH)
    store_run(tmp_path, BATCH, FILTER, steps=3, validation=BATCH)
    shutil.rmtree(tmp_path / "checkpoints" / "step_000003")
    store_run(tmp_path, BATCH, steps=2)
    assert not read_history(tmp_path).changes and sample_masks(tmp_path) == [1, 1]
    assert [file.name for file in (tmp_path / "validation").iterdir()] == ["step_000001.parquet"]
    assert len(list(tmp_path.glob("logs/superseded-*/validation_step_000003.parquet"))) == 1


def test_a_fork_only_reads_its_source_and_later_resumes_without_it(tmp_path):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in base.rglob("*")}

    base, fork = store_run(store_run(tmp_path / "base", BATCH, steps=1), BATCH, steps=3), tmp_path / "fork"
    before, source = contents(), f"run.start_from={base}/checkpoints/step_000001"
    assert start(fork, f"run.start_from={base}").describe() == [f"forking {base} after step 3"]
    store_run(fork, BATCH, source, FILTER, "run.seed=1", steps=2)
    assert contents() == before
    assert [step["step"] for step in read_metrics(fork)] == [2] and sample_masks(fork) == [0]
    shutil.rmtree(base)
    assert start(fork, source, FILTER, "run.seed=1").describe() == [f"continuing {fork} after step 2"]
    with pytest.raises(InputError, match="has checkpoints, and did not start from"):
        start(fork, f"run.start_from={tmp_path}", FILTER, "run.seed=1")


def test_bad_forks_are_refused(tmp_path):
    base, fork = store_run(tmp_path / "base", BATCH), tmp_path / "fork"
    for settings, message in {
        (f"run.start_from={tmp_path}/nowhere",): "is neither a checkpoint",
        (f"run.start_from={fork}",): "is run.dir itself",
        (f"run.start_from={base}", "run.steps=2"): "run.steps: a fork continues from step 2",
        (f"run.start_from={base}", "model.path=other"): "model.path: .* an export",
    }.items():
        with pytest.raises(InputError, match=message):
            start(fork, *settings)
    with pytest.raises(InputError, match=r"data\.train: the data differ .* fork the run"):
        find_start(configure(base), base, "other data")


def test_each_seed_of_a_sweep_forks_the_run_of_the_same_seed(tmp_path):
    (tmp_path / "seed-3").mkdir()
    tree = read_tree(None, [f"run.start_from={tmp_path}", "sweep.seeds=[3,4]"])
    configs = read_sweep(tree, "runs")[1]["base"]
    assert [config.run.start_from for config in configs] == [f"{tmp_path}/seed-3", f"{tmp_path}/seed-4"]


def test_a_fork_keeps_the_step_that_it_first_saw(tmp_path):
    base, fork = store_run(tmp_path / "base", BATCH, steps=1), tmp_path / "fork"
    source = f"run.start_from={base}"
    record_fork_step(configure(fork, source), start(fork, source).checkpoint)
    store_run(base, BATCH, steps=3)
    assert start(fork, source).describe() == [f"forking {base} after step 1"]
    shutil.rmtree(base / "checkpoints" / "step_000001")
    with pytest.raises(InputError, match=r"forked step 1 of .* name another, such as .*step_000003"):
        start(fork, source)
    assert start(fork, f"{source}/checkpoints/step_000003").progress.step == 3


def test_changes_outside_the_config_are_reported_and_recorded(tmp_path, monkeypatch, capsys):
    run, reward = tmp_path / "run", tmp_path / "reward.py"

    def train(steps):
        config = scripted_run.configure(run, f"reward.function={reward}:reward", f"run.steps={steps}")
        scripted_run.ScriptedRun(config).train()

    reward.write_text("def reward(solution_str): return 0")
    train(1)
    train(2)
    reward.write_text("def reward(solution_str): return 1")
    monkeypatch.setattr(scripted_run, "VALIDATION", scripted_run.PROMPTS[:1])
    version = importlib.metadata.version("megarl")
    monkeypatch.setattr(provenance, "version", lambda package: "99")
    train(3)
    changes = [
        f"megarl's version: {version} -> 99",
        "data.validation: the prompts have changed",
        "reward.function: its source file has changed",
    ]
    assert re.findall("from step (.*)", capsys.readouterr().err) == [f"3, {change}" for change in changes]
    starts = [json.loads(line) for line in (run / "starts.jsonl").read_text().splitlines()]
    recorded = [(line["after_step"], line["megarl"], line["changes"]) for line in starts]
    assert recorded == [(0, version, []), (1, version, []), (2, "99", changes)]


def test_plan_gives_the_verdict_that_a_resume_would(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # which `plan` sets and never restores
    release = copy_release("58f637b", tmp_path)
    stored = str(release / "live" / "config.yaml")
    plan(stored, [FILTER])
    assert "from step 3, mask.overlong_filtering: false -> true" in capsys.readouterr().out
    with pytest.raises(InputError, match=r"run\.seed: is 1"):
        plan(stored, ["run.seed=1"])
    (release / "prompts.jsonl").write_text('{"prompt": "w4", "answer": 1}\n')
    with pytest.raises(InputError, match=r"data\.train: the data differ"):
        plan(stored, [])


def test_the_engine_must_have_room_for_validations_max_new_tokens(tmp_path):
    settings = ["rollout.max_new_tokens=10", "data.validation=arithmetic:validation"]
    config = configure(tmp_path, *settings, "validation.max_new_tokens=70")
    assert prompt_limits(config, 100, "the cache") == ({"": 90}, {"": 30})
    with pytest.raises(InputError, match=r"validation\.max_new_tokens: 70 tokens do not fit"):
        prompt_limits(config, 60, "the cache")
    assert prompt_limits(configure(tmp_path, *settings), 100, "the cache") == ({"": 90}, {})
