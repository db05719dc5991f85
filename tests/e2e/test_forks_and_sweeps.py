"""The lab's workflows as whole runs: changing a run, forking it, and a sweep's runs side by side."""

import json

import pytest
import torch

from megarl.analysis.replay import replay_rollouts
from megarl.analysis.report import write_report
from megarl.batch.rollout_files import read_rollouts
from megarl.cli.sweep import sweep
from megarl.config import load_config
from megarl.config.loading import dump_config
from megarl.controller import runs
from tests.support import tiny_models
from tests.support.workers import ON_CPU, ROOT, read_metrics, write_prompts

pytestmark = [pytest.mark.workers, pytest.mark.slow]


def test_a_live_run_validates_at_a_longer_cap_and_raises_its_own(ray, live_run, tmp_path, capsys):
    run, held_out = tmp_path / "run", write_prompts(tmp_path / "held_out.jsonl", 4)
    settings = [
        *live_run,
        *ON_CPU,
        f"run.dir={run}",
        f"data.validation={held_out}",
        "rollout.max_new_tokens=3",
    ]
    settings += ["validation={max_new_tokens: 20, samples_per_prompt: 4}", "mask.overlong_filtering=true"]
    changes = [
        "rollout.max_new_tokens=8",
        "rollout.prompts_per_step=3",
        "actor.lr=1e-3",
        "mask.overlong_filtering=false",
    ]
    runs.train(load_config(None, [*settings, "run.steps=2"]))
    runs.train(load_config(None, [*settings, "run.steps=4", *changes]))
    assert "from step 3, rollout.max_new_tokens: 3 -> 8" in capsys.readouterr().err

    batches, steps = [step.batch for step in read_rollouts(run)], read_metrics(run)[1:]
    assert [(len(batch), int(batch.response_ids.lengths.max())) for batch in batches] == [(16, 3)] * 2 + [
        (24, 8)
    ] * 2
    assert [step["actor/lr"] for step in steps] == [3e-3, 3e-3, 1e-3, 1e-3]
    assert len({index for batch in batches for index in batch.prompt_index.tolist()}) == 10
    validations = {
        step.step: int(step.batch.response_ids.lengths.max()) for step in read_rollouts(run / "validation")
    }
    assert validations == {0: 20, 2: 20, 4: 20}
    again = replay_rollouts(run, [f"reward.function={ROOT}/tests/support/user_code.py:flagging_reward"])
    assert again.rows == replay_rollouts(run).rows and again.comparison["regraded"] == 80
    assert again.metrics["mask/num_valid_samples"] == sum(step["mask/num_valid_samples"] for step in steps)
    assert "accuracy by cap" in [chart.name for chart in write_report([run], tmp_path / "report.csv")]


def test_arms_fork_side_by_side_and_one_without_changes_equals_its_source(
    ray, model_folder, rollout_file, tmp_path, capsys
):
    base, settings = (
        tmp_path / "base",
        ["actor.lr=1e-3", "algorithm.kl_coef=0.1", "checkpoint.every=2", "run.steps=4"],
    )
    config = load_config(
        None,
        [
            f"model.path={model_folder('llama')}",
            f"rollout.from_file={rollout_file}",
            f"run.dir={base}",
            *ON_CPU,
            *settings,
        ],
    )
    runs.train(config)
    before = {path: path.stat().st_mtime_ns for path in base.rglob("*") if path.suffix != ".log"}
    (recipe := tmp_path / "sweep.yaml").write_text(dump_config(config))
    capsys.readouterr()
    fork = [f"run.dir={tmp_path}/sweep", f"run.start_from={base}/checkpoints/step_000002"]
    arms = "sweep={arms: {same: {}, slower: {actor.lr: 1e-4}}, final: actor/lr, parallel: 2}"
    sweep(str(recipe), [*fork, arms], json=True)
    rows = json.loads(capsys.readouterr().out)["rows"]
    assert [row["metrics"]["final actor/lr"]["mean"] for row in rows] == [1e-3, 1e-4]
    assert before == {path: path.stat().st_mtime_ns for path in base.rglob("*") if path.suffix != ".log"}

    same, slower = (tmp_path / "sweep" / arm / "seed-0" for arm in ("same", "slower"))
    assert "from step 3, actor.lr: 0.001 -> 0.0001" in (slower / "logs" / "controller.log").read_text()
    assert (slower / "logs" / "lock").stat().st_mtime < (same / "metrics.jsonl").stat().st_mtime
    assert [step["actor/kl"] for step in read_metrics(same)] == [
        step["actor/kl"] for step in read_metrics(base)[2:]
    ]
    for run in (base, same):
        runs.export(run, run / "export")
    weights = [tiny_models.stored_tensors(tiny_models.load_model(run / "export")) for run in (base, same)]
    torch.testing.assert_close(*weights, atol=0, rtol=0)
