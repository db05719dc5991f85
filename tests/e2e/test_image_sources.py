"""Images under SFT, distillation and `eval`, on real workers, against transformers."""

import json
import shutil

import pytest
import torch

from megarl.batch.rollout_files import read_rollouts
from megarl.config import load_config
from megarl.controller import runs
from tests.support import tiny_models, vision_models
from tests.support.workers import ON_CPU, ROOT, read_metrics

pytestmark = [pytest.mark.workers, pytest.mark.slow]


@pytest.fixture
def prompts(tmp_path):
    rows = [{"prompt": "w4 w5", "answer": "w7"}]
    for seed in (0, 1):
        vision_models.save_image(tmp_path / f"{seed}.webp", seed)
        rows.append({"prompt": "w4 <image> w5", "image": f"{seed}.webp", "answer": f"w{8 + seed} w6"})
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tmp_path / "prompts.jsonl"


@torch.no_grad()
def expected_logprobs(folder, batch):
    """Of all response tokens, one row after another."""
    model = vision_models.load_model(folder)
    rows = zip(tiny_models.rows(batch), batch.images, batch.image_spans, strict=True)
    return torch.cat([vision_models.logprobs(model, ids[0], ids[1], *images) for ids, *images in rows])


def test_sft_resumes_in_a_moved_folder_without_its_images(ray, vision_folder, prompts, tmp_path):
    folder = vision_folder("qwen3_vl")
    settings = [f"model.path={folder}", f"data.train={prompts}", "algorithm.objective=sft", *ON_CPU]
    settings += ["rollout.prompts_per_step=3", "actor.lr=1e-2"]
    runs.train(load_config(None, [*settings, f"run.dir={tmp_path}/run", "run.steps=1"]))
    [step] = read_rollouts(tmp_path / "run")
    assert sorted(map(len, step.batch.images)) == [0, 1, 1]
    loss = -expected_logprobs(folder, step.batch)[step.batch.response_mask.values].mean()
    assert read_metrics(tmp_path / "run")[-1]["actor/loss"] == pytest.approx(float(loss), abs=1e-4)

    moved = (tmp_path / "run").rename(tmp_path / "moved")
    shutil.rmtree(moved / "images")
    resumed = [f"run.dir={moved}", "run.steps=2", "checkpoint.keep_rollouts=0"]
    assert runs.train(load_config(None, [*settings, *resumed])) == 2
    assert read_metrics(moved)[-1]["actor/loss"] < loss and not any((moved / "images").iterdir())


def test_the_teacher_sees_the_students_images(ray, vision_folder, prompts, tmp_path):
    teacher = vision_folder("qwen3_vl", seed=1)
    settings = [f"model.path={vision_folder('qwen3_vl')}", f"data.train={prompts}", *ON_CPU]
    settings += [f"algorithm={{objective: distill, teacher: {teacher}}}", f"run.dir={tmp_path}/run"]
    settings += ["run.steps=1", "rollout={prompts_per_step: 3, samples_per_prompt: 2, max_new_tokens: 6}"]
    runs.train(load_config(None, settings))
    [step] = read_rollouts(tmp_path / "run")
    assert sum(map(len, step.batch.images)) == 4
    assert (step.batch.teacher_logprobs.values - expected_logprobs(teacher, step.batch)).abs().max() < 1e-4


def test_an_evaluation_without_a_run_folder_keeps_its_images(ray, vision_folder, prompts, tmp_path):
    folder = vision_folder("qwen3_vl")
    settings = [f"model.path={folder}", f"data.validation={prompts}", *ON_CPU]
    settings += [f"reward.function={ROOT}/tests/support/user_code.py:flagging_reward"]
    settings += ["rollout.max_new_tokens=6", "validation.temperature=1"]
    runs.evaluate(load_config(None, settings), tmp_path / "out.parquet")
    [step] = read_rollouts(tmp_path / "out.parquet")
    assert {path for row in step.batch.images for path in row} == set(map(str, tmp_path.glob("out_images/*")))
    assert sum(map(len, step.batch.images)) >= 2
    assert (step.batch.logprobs.values - expected_logprobs(folder, step.batch)).abs().max() < 1e-3
