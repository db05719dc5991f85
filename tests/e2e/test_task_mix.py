"""Runs on two tasks, with a real engine."""

import pytest

from megarl.analysis.replay import replay_rollouts
from megarl.batch.rollout_files import read_rollouts
from megarl.config import load_config
from megarl.controller import runs
from tests.support.pretrained import skip_unless_downloadable
from tests.support.workers import ON_CPU, ROOT, read_metrics, write_prompts

pytestmark = pytest.mark.workers


@pytest.mark.slow
def test_two_tasks_keep_their_settings_and_their_places_across_a_resume(ray, live_run, tmp_path):
    few, run = write_prompts(tmp_path / "few.jsonl", 3), tmp_path / "run"
    settings = [
        f"run.dir={run}",
        "rollout={prompts_per_step: 3, samples_per_prompt: 4, max_new_tokens: 4}",
        f"data.validation={few}",
        "tasks.plain={}",
        f"tasks.echo={{data: {{train: {few}}}, reward: {{function: null}}, rollout: {{max_new_tokens: 20}}}}",
        f"tasks.echo.rollout.environment={ROOT}/tests/support/user_code.py:Echo",
    ]
    for steps in (1, 4):
        assert runs.train(load_config(None, [*live_run, *ON_CPU, *settings, f"run.steps={steps}"])) == steps

    prompts, longest = {"plain": [], "echo": []}, {"plain": 0, "echo": 0}
    for step in read_rollouts(run):
        batch = step.batch
        for row in range(0, len(batch), 4):
            prompts[batch.task[row]].append(int(batch.prompt_index[row]))
        for task, length in zip(batch.task, batch.response_ids.lengths.tolist(), strict=True):
            longest[task] = max(longest[task], length)
    assert sorted(prompts["echo"]) == [0, 0, 1, 1, 2, 2] and len(set(prompts["plain"])) == 6
    assert longest == {"plain": 4, "echo": 20}

    first, *_, last = metrics = read_metrics(run)
    assert "task/plain/val/reward/words" in first and "task/echo/val/reward/words" not in first
    assert {last["task/plain/mask/num_samples"], last["task/echo/mask/num_samples"]} == {4, 8}
    name = "task/echo/mask/num_valid_samples"
    assert replay_rollouts(run).metrics[name] == sum(step.get(name, 0) for step in metrics)
    assert all(step.get("rollout/logprob_gap", 0) < 1e-4 for step in metrics)


@pytest.mark.long
@pytest.mark.xdist_group("pretrained")  # two such runs at once may not fit into memory
def test_the_recipe_trains_an_unmodified_agent_and_a_code_task_in_one_step(ray, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    without_validation = [f"tasks.{task}.data.validation=null" for task in ("products", "functions")]
    config = load_config("cpu/agent-and-code", [f"run.dir={tmp_path}", "run.steps=1", *without_validation])
    skip_unless_downloadable(config.model.path)
    assert runs.train(config) == 1

    (step,) = read_metrics(tmp_path)
    assert step["rollout/num_failed_gradings"] == 0 and step["task/products/rollout/tool_calls"] > 0
    assert 0 < step["task/functions/reward/mean"] < 1
    assert step["actor/grad_norm"] > 0 and step["rollout/logprob_gap"] < 1e-4
