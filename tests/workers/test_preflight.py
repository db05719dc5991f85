import subprocess
import sys

import pytest

from tests.workers import plugins
from tests.workers.conftest import read_metrics, write_prompts


@pytest.mark.slow
def test_a_cluster_recipe_runs_resumes_and_agrees_with_transformers(model_folder, tmp_path):
    prompts, out = write_prompts(tmp_path / "prompts.jsonl"), tmp_path / "out"
    settings = [
        f"data={{train: {prompts}, validation: {prompts}}}",
        f"reward.function={plugins.__file__}:flagging_reward",
        f"run.dir={tmp_path / 'real'}",
    ]
    options = ["--tokenizer", model_folder("llama"), "--out", out]
    command = [sys.executable, "-m", "megarl", "preflight", "cluster/deepseek-v3-grpo", *settings, *options]
    result = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "671," in result.stdout and "stage 0" in result.stdout
    for subject in ("rewards", "engine against trainer", "trainer against transformers", "resumed trainer"):
        assert f"\nok      {subject}" in result.stdout
    assert [step["rollout/weight_version"] for step in read_metrics(out / "run")] == [0, 1, 2]
    assert not (tmp_path / "real").exists()
