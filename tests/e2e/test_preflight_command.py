import pytest

from tests.support.workers import pass_preflight, read_metrics

pytestmark = pytest.mark.workers


@pytest.mark.slow
def test_a_cluster_recipe_runs_resumes_and_agrees_with_transformers(model_folder, tmp_path):
    real = f"run.dir={tmp_path / 'real'}"
    result, out = pass_preflight("cluster/deepseek-v3-grpo", model_folder("llama"), tmp_path, real)
    assert "671," in result.stdout and "stage 0" in result.stdout
    for subject in ("rewards", "engine against trainer", "trainer against transformers", "resumed trainer"):
        assert f"\nok      {subject}" in result.stdout
    assert [step["rollout/weight_version"] for step in read_metrics(out / "run")] == [0, 1, 2]
    assert not (tmp_path / "real").exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["glm4_moe_lite", "minimax_m2", "kimi_k25", "gemma4_moe"])
def test_a_familys_engine_and_trainer_agree_with_transformers(model_folder, tmp_path, kind):
    settings = [f"model.path={model_folder(kind)}", "actor.replay_experts=true"]
    result, _ = pass_preflight("cpu/demo", model_folder(kind), tmp_path, *settings)
    for subject in ("engine against trainer", "trainer against transformers", "resumed trainer"):
        assert f"\nok      {subject}" in result.stdout
