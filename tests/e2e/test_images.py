"""A whole run on images, in prompts and in observations, with a tower that trains."""

import json

import pytest
import torch

from megarl.batch.rollout_files import read_rollouts
from megarl.config import load_config
from megarl.controller import runs
from tests.support import tiny_models, vision_models
from tests.support.workers import ON_CPU, ROOT, read_metrics

pytestmark = pytest.mark.workers


@torch.no_grad()
def largest_gap(model, batch):
    """Between transformers' log-probs and those that the engine sampled with."""
    gaps = []
    for row, (prompt, response, mask) in enumerate(tiny_models.rows(batch)):
        expected = vision_models.logprobs(model, prompt, response, batch.images[row], batch.image_spans[row])
        gaps.append((expected - batch.logprobs.rows()[row])[mask].abs())
    return torch.cat(gaps).max()


@pytest.mark.parametrize(
    "kind", [pytest.param("smolvlm", marks=pytest.mark.long), pytest.param("qwen3_5", marks=pytest.mark.slow)]
)
def test_engine_trainer_and_transformers_agree_on_images_as_the_tower_trains(
    ray, vision_folder, tmp_path, kind
):
    folder, run, prompts = vision_folder(kind), tmp_path / "run", tmp_path / "prompts.jsonl"
    images = [vision_models.save_image(tmp_path / f"{seed}.jpg", seed) for seed in (0, 1)]
    prompts.write_text("\n".join(json.dumps({"prompt": "w4 <image> w5", "images": [i]}) for i in images))
    settings = [
        f"model={{path: {folder}, train_vision: true}}",
        f"run={{dir: {run}, steps: 3}}",
        "checkpoint={every: 1, keep_last: 3}",
        f"data.train={prompts}",
        "rollout={prompts_per_step: 2, samples_per_prompt: 8, max_turns: 2, max_new_tokens: 60}",
        f"rollout.environment={ROOT}/tests/support/picture_environment.py:Pictures",
        f"rollout.stop={[f'w{number}' for number in range(20, 30)]}",
        "actor.lr=1e-2",
    ]
    assert runs.train(load_config(None, [*settings, *ON_CPU])) == 3
    assert all(step["rollout/logprob_gap_max"] < 1e-3 for step in read_metrics(run))

    first, _, last = (step.batch for step in read_rollouts(run))
    assert max(map(len, last.images)) == 2 and len({images[0] for images in last.images}) == 2
    untrained = vision_models.load_model(folder)
    assert largest_gap(untrained, first) < 1e-3
    runs.export(run, tmp_path / "exported", step=2)
    trained = vision_models.load_model(tmp_path / "exported")
    assert largest_gap(trained, last) < 1e-3
    old_tower = {name: tensor for name, tensor in untrained.state_dict().items() if ".vis" in name}
    trained.load_state_dict(old_tower, strict=False)
    assert largest_gap(trained, last) > 0.01
