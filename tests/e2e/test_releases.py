"""What each release stored still opens, and its runs go on as they would have.

`tests/releases/write.py` wrote the files.
"""

import json

import pytest
import torch

from megarl.algorithms import add_advantages, apply_mask
from megarl.batch.rollout_files import read_rollouts
from megarl.config import load_config
from megarl.controller.inputs import read_inputs
from megarl.controller.runs import export, train
from megarl.metrics.loggers import read_metrics
from megarl.runs.resuming import find_start
from tests.support import tiny_models
from tests.support.stored_runs import copy_release
from tests.support.workers import ROOT, layout_keys, weights_of

pytestmark = pytest.mark.workers

STORED_RUNS = [path.parent.parts[-2:] for path in sorted(ROOT.glob("tests/releases/*/*/config.yaml"))]
COMPARED = ("actor/loss", "actor/grad_norm", "critic/loss", "critic/grad_norm")


@pytest.fixture(params=["0.1.0", "58f637b"])
def release(request, tmp_path):
    return copy_release(request.param, tmp_path)


def trained_steps(run):
    return [metrics for metrics in read_metrics(run) if metrics["step"]]


def compared(metrics):
    return {name: metrics[name] for name in COMPARED if name in metrics}


@pytest.mark.parametrize(("release", "run"), STORED_RUNS, indirect=["release"])
def test_a_run_opens_whole_and_may_resume(release, run):
    config = load_config(release / run / "config.yaml")
    inputs = read_inputs(config)
    config = inputs.config
    start = find_start(config, release / run, inputs.data.fingerprint)
    progress = start.progress
    assert not start.changes
    assert (progress.step, progress.positions[""].prompts) == (2, 4 if run == "live" else 0)
    files = sorted((release / run / "rollouts").iterdir())
    for path, metrics in zip(files, trained_steps(release / run), strict=True):
        batch = apply_mask(next(read_rollouts(path)).batch, config)
        assert int((batch.sample_mask > 0).sum()) == metrics["mask/num_valid_samples"]


@pytest.mark.parametrize(
    ("release", "run", "model", "layout", "tolerance"),
    [
        ("0.1.0", "moe", "experts", "tp=2 ep=2 pp=2", 1e-4),
        ("0.1.0", "live", "dense", "dp=2", 0.02),
        ("58f637b", "moe", "experts", "tp=2 ep=2 pp=2", 1e-4),
        ("58f637b", "live", "dense", "dp=2", 0.02),
        ("58f637b", "lora", "dense", "tp=2 lora_rank=4", 1e-4),
    ],
    indirect=["release"],
)
def test_a_checkpoint_exports_and_trains_on_in_another_layout(
    ranks, release, tmp_path, run, model, layout, tolerance
):
    config = load_config(release / run / "config.yaml")
    actor = ranks.start(
        release / model, f"model.dtype={config.model.dtype}", *layout_keys(f"{layout} lr=3e-3")
    )
    actor.workers.call("load", export(release / run, tmp_path / "export") / "actor")
    exported = tiny_models.stored_tensors(tiny_models.load_model(tmp_path / "export"))
    torch.testing.assert_close(weights_of(actor), exported, atol=1e-6 if run == "lora" else 0, rtol=0)
    for then in trained_steps(release / run)[2:]:  # the second step shows Adam's state
        stored = next(read_rollouts(release / run / "rollouts" / f"step_{then['step']:06}.parquet")).batch
        fields = {name: value for name, value in stored.fields.items() if name != "old_logprobs"}
        batch = add_advantages(apply_mask(type(stored)(**fields), config), config)
        assert compared(actor.update(batch, then["step"]).metrics) == pytest.approx(
            compared(then), rel=tolerance
        )


@pytest.mark.long
def test_a_whole_run_resumes_with_its_critic(ray, release):
    then = read_metrics(release / "ppo")
    assert train(load_config(release / "ppo" / "config.yaml", ["actor.tp=1"])) == 4
    now = read_metrics(release / "ppo")
    assert now[:2] == then[:2]
    for step in (2, 3):
        assert compared(now[step]) == pytest.approx(compared(then[step]), rel=1e-4)
    state = json.loads((release / "ppo/checkpoints/step_000004/state.json").read_text())
    assert state["progress"]["weight_version"] == 4
