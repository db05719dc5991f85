"""A whole run that drafts with the MTP layer and trains it, with nothing set but `rollout.speculation`."""

import json

import pytest

from megarl.config import load_config
from megarl.controller import runs
from megarl.errors import InputError
from tests.support import mtp_models, vision_models
from tests.support.workers import ON_CPU, pass_preflight, read_metrics

pytestmark = [pytest.mark.workers, pytest.mark.slow]


def test_a_colocated_run_with_a_reference_and_routing_replay(ray, live_run, tmp_path):
    mtp_models.save_model(tmp_path / "model", "glm4_moe", counting=True)
    settings = [
        *ON_CPU,
        *live_run,
        f"model.path={tmp_path / 'model'}",
        f"run={{dir: {tmp_path / 'run'}, steps: 3}}",
        "cluster.colocate=true",
        "algorithm.kl_coef=0.1",
        "actor.replay_experts=true",
    ]
    runs.train(load_config(None, [*settings, "rollout.speculation=mtp"]))
    steps = read_metrics(tmp_path / "run")
    assert len(steps) == 3 and steps[0]["actor/kl"] == pytest.approx(0, abs=1e-6)
    for step in steps:
        assert step["rollout/logprob_gap"] < 1e-4 and step["rollout/accept_length"] > 1.1
        assert step["actor/mtp_loss"] > 0

    with pytest.raises(InputError, match=r"actor\.mtp_coef.*would be lost"):
        runs.train(load_config(None, [*settings, "run.steps=4"]))


def test_a_run_on_images(ray, live_run, tmp_path):
    folder, prompts = vision_models.save_model(tmp_path / "model", "qwen3_5"), tmp_path / "images.jsonl"
    mtp_models.add_layer(folder)
    images = [vision_models.save_image(tmp_path / f"{seed}.png", seed) for seed in (0, 1)]
    rows = [{"prompt": "w4 <image> w5", "images": [image]} for image in images] + [{"prompt": "w6"}]
    prompts.write_text("\n".join(map(json.dumps, rows)))
    settings = [f"model.path={folder}", f"data.train={prompts}", f"run={{dir: {tmp_path / 'run'}, steps: 3}}"]
    runs.train(load_config(None, [*ON_CPU, *live_run, *settings, "rollout.speculation=mtp"]))
    steps = read_metrics(tmp_path / "run")
    assert all(step["rollout/logprob_gap_max"] < 1e-3 and step["actor/mtp_loss"] > 0 for step in steps)
    assert max(step["rollout/accept_length"] for step in steps) > 1


def test_preflight_tries_the_layer_on_its_tiny_model(model_folder, tmp_path):
    recipe = "cluster/deepseek-v3-grpo"
    _, out = pass_preflight(recipe, model_folder("llama"), tmp_path, "rollout.speculation=mtp")
    assert all(
        {"actor/mtp_loss", "rollout/accept_length"} <= step.keys() for step in read_metrics(out / "run")
    )
