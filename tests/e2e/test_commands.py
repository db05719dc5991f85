"""The `megarl` command as a user runs it, with its own Ray, through signals and failures."""

import os
import shutil
import signal
import subprocess
from ipaddress import ip_address

import pytest
import torch

from megarl.batch.rollout_files import read_rollouts
from megarl.config import load_config
from megarl.controller import runs
from megarl.errors import InputError, RunError
from tests.support import tiny_models, user_code
from tests.support.workers import ON_CPU, read_metrics, write_prompts

pytestmark = pytest.mark.workers


@pytest.mark.long
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(
    ray, command, model_folder, rollout_file, tmp_path
):
    settings = [
        f"model.path={model_folder('llama')}",
        f"rollout.from_file={rollout_file}",
        "run.steps=10",
        "algorithm.kl_coef=0.1",
        "actor={lr: 1e-3, lr_schedule: linear, minibatches: 2}",
        "checkpoint={every: 2, keep_last: 1, keep_best: actor/lr, keep_rollouts: 3}",
    ]
    killed = command(*settings)
    checkpoints = killed.run / "checkpoints"
    killed.until_step(1)
    with pytest.raises(InputError, match="another run is using"):
        runs.train(load_config(None, [*settings, f"run.dir={killed.run}", *ON_CPU]))
    killed.until(
        lambda: (
            (checkpoints / "step_000006.partial" / "actor").exists()
            and not killed.process.send_signal(signal.SIGSTOP)
        )
    )
    killed.end(signal.SIGKILL)
    names = sorted(path.name for path in checkpoints.iterdir())
    assert names == ["step_000002", "step_000004", "step_000006.partial"]
    (checkpoints / names[-1] / "actor" / ".metadata").unlink(missing_ok=True)  # the rank may have been quick

    stopped = command(*settings)
    stopped.until(lambda: "\n    5 " in stopped.output.read_text())
    status, output = stopped.end(signal.SIGTERM)
    assert status == 143 and "after step 4" in output
    assert (checkpoints / f"step_{read_metrics(killed.run)[-1]['step']:06}").exists()

    with pytest.raises(InputError, match=r"run\.seed: is 1, but .* was trained with 0"):
        runs.train(load_config(None, [*settings, f"run.dir={killed.run}", "run.seed=1", *ON_CPU]))
    results = []
    for run in (killed.run, tmp_path / "unbroken"):
        runs.train(load_config(None, [*settings, f"run.dir={run}", *ON_CPU]))
        runs.export(run, run / "export")
        metrics = [
            {
                k: v
                for k, v in m.items()
                if not k.startswith(("time/", "actor/mfu", "actor/tokens_per", "actor/peak_"))
            }
            for m in read_metrics(run)
        ]
        results.append((metrics, tiny_models.stored_tensors(tiny_models.load_model(run / "export"))))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert results[0][0][4]["actor/lr"] == pytest.approx(0.6e-3)
    assert sorted(path.name for path in checkpoints.iterdir()) == ["step_000002", "step_000010"]
    assert len(list((killed.run / "rollouts").iterdir())) == 3


@pytest.mark.long
@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a small disk needs root")
def test_a_full_disk_spares_the_last_checkpoint(ray, model_folder, rollout_file, tmp_path):
    def train(steps):
        settings = [f"model.path={model_folder('llama')}", f"rollout.from_file={rollout_file}", *ON_CPU]
        return runs.train(load_config(None, [*settings, f"run.dir={tmp_path}/run", f"run.steps={steps}"]))

    def mount(options):
        return subprocess.run(["mount", "-t", "tmpfs", "-o", options, "tmpfs", disk]).returncode == 0

    def contents():
        return {path: path.read_bytes() for path in disk.rglob("*") if path.is_file()}

    (disk := tmp_path / "run" / "checkpoints").mkdir(parents=True)
    if not mount("size=100m"):
        pytest.skip("this container may not mount")
    try:
        train(1)
        before = contents()
        assert mount(f"remount,size={shutil.disk_usage(disk).used * 3 // 2}")
        with pytest.raises((RunError, OSError), match=r"No space left|disk"):
            train(2)
        assert contents() == before
        assert mount("remount,size=100m") and train(2) == 2
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.long
def test_colocated_experts_train_until_ctrl_c_and_leave_nothing_behind(command, model_folder, tmp_path):
    run = command(
        f"model.path={model_folder('qwen3_moe')}",
        f"data.train={write_prompts(tmp_path / 'prompts.jsonl')}",
        f"reward.function={user_code.__file__}:flagging_reward",
        "cluster.colocate=true",
        "cluster.env.HF_TOKEN=hunter2",
        "actor={pp: 2, lr: 1e-2, replay_experts: true}",
        "rollout={prompts_per_step: 2, max_new_tokens: 12, sync_bucket_mb: 0.05, store_experts: true}",
    )
    run.until_step(4)
    assert any("sglang" in " ".join(process.cmdline()) for process in run.seen)
    assert {ip_address(address).is_loopback for address, _ in run.listeners()} == {True}
    key = run.writers("engine-0")[0].environ()["MEGARL_ENGINE_KEY"]
    status, output = run.end(signal.SIGINT)
    stored = b"".join(path.read_bytes() for path in run.run.rglob("*") if path.is_file()) + output.encode()
    assert b"api_key" in stored and key.encode() not in stored and b"hunter2" not in stored
    assert status == 130 and "Traceback" not in output
    [saved] = (run.run / "checkpoints").iterdir()
    assert saved.name == f"step_{read_metrics(run.run)[-1]['step']:06}"
    runs.export(run.run, tmp_path / "export")
    assert tiny_models.load_model(tmp_path / "export").num_parameters()
    # Each step changes the weights a lot, so this shows that each sync arrived whole.
    assert all(m["rollout/logprob_gap"] < 1e-4 for m in read_metrics(run.run))
    experts = next(read_rollouts(run.run)).batch.routed_experts.rows()[0].view(-1, 4, 2)[:-1]
    assert (experts >= 0).all() and (experts[..., 0] != experts[..., 1]).all()
