"""Which checkpoints pruning keeps. The runs have scripted workers: see support/scripted_run.py."""

import json
import math

import pytest

from megarl.errors import InputError
from megarl.runs.checkpoints import checkpoints_by_step
from megarl.runs.pruning import check_keep_best
from tests.support import scripted_run
from tests.support.scripted_run import STEPS, ScriptedRun, configure

BEST = ["checkpoint={every: 1, keep_last: 1, keep_best: val/reward/mean}", "validation.every=1"]


def kept(run, *overrides, rewards=(0, 0.1, 0.9, 0.5, 0.2, 0.3, 0.25, 0.1)):
    scripted = ScriptedRun(configure(run, *overrides))
    scripted.validation_reward = rewards.__getitem__
    scripted.train()
    return list(checkpoints_by_step(run))


def test_the_best_checkpoint_is_kept_besides_the_last(tmp_path):
    assert kept(tmp_path, *BEST) == [2, STEPS]


def test_a_validation_that_failed_does_not_win(tmp_path):
    rewards = (0, 0.1, math.nan, 0.5, 0.2, 0.3)
    assert kept(tmp_path, *BEST, "reward.max_error_fraction=1", rewards=rewards) == [3, STEPS]


def test_nothing_is_pruned_while_no_checkpoint_has_the_metric(tmp_path, caplog):
    assert kept(tmp_path, *BEST, "checkpoint.keep_best=val/reward/maen") == [1, 2, 3, 4, 5]
    [warning] = caplog.messages
    assert "all are kept; did you mean val/reward/mean?" in warning


def test_a_score_that_an_earlier_release_stored_as_nan_is_ignored(tmp_path):
    kept(tmp_path, *BEST, "checkpoint.keep_last=9")
    state = json.loads((path := tmp_path / "checkpoints/step_000001/state.json").read_text())
    path.write_text(json.dumps(state | {"metrics": {"val/reward/mean": math.nan}}))
    assert kept(tmp_path, *BEST, "run.steps=6") == [2, 6]


def test_each_validation_set_has_its_own_best(tmp_path, monkeypatch):
    kept(tmp_path, *BEST)
    monkeypatch.setattr(scripted_run, "VALIDATION", scripted_run.PROMPTS[:1])
    assert kept(tmp_path, *BEST, "run.steps=7") == [2, 6, 7]


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("validation.every=0", "validation.every=0 no checkpoint before the last"),
        ("checkpoint.every=3", "validation.every=2 no checkpoint before the last"),
        ("data.validation=[]", "reads no data.validation"),
        ("rollout.from_file=rows.jsonl", "reads no data.validation"),
    ],
)
def test_a_schedule_that_cannot_find_the_best_is_refused_at_the_start(tmp_path, override, cause):
    with pytest.raises(InputError, match=f"checkpoint.keep_best: .*{cause}"):
        kept(tmp_path / "run", *BEST, "validation.every=2", override)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("override", ["checkpoint.keep_best=reward/mean", "checkpoint.every=50"])
def test_a_schedule_that_needs_no_validation_is_accepted(tmp_path, override):
    assert check_keep_best(configure(tmp_path, *BEST, "validation.every=0", override)) is None


def test_files_and_folders_with_other_names_are_never_deleted(tmp_path):
    users_files = [
        "checkpoints/step_000050_best/",
        "checkpoints/step_000050_1/",
        "checkpoints/step_000002.bak/",
        "checkpoints/step_000001_old.partial/",
        "rollouts/step_000050_1.parquet/",
        "validation/step_000050_1.parquet/",
        "settings/until_step_000050_1.yaml/",
    ]
    for name in users_files:
        (tmp_path / name).mkdir(parents=True)
    assert kept(tmp_path, "checkpoint={keep_last: 1, keep_rollouts: 1}") == [STEPS]
    assert all((tmp_path / name).exists() for name in users_files)
