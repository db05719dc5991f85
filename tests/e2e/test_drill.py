"""The fault drill on real workers: `make drill`. CI runs the case that is marked long."""

import re
import signal
import statistics

import psutil
import pytest
import torch

from megarl.batch.rollout_files import read_rollouts
from megarl.config import load_config
from megarl.controller.runs import export
from megarl.data import PromptCursor, load_prompts
from megarl.runs.checkpoints import checkpoints_by_step, read_state
from tests.support import tiny_models
from tests.support.command import survivors
from tests.support.workers import read_metrics

pytestmark = pytest.mark.workers

STEPS = 24
SETTINGS = [f"run.steps={STEPS}", "checkpoint.every=4", "actor.pp=2"]
MODES = {
    "barrier": ["actor.stream_update=false"],
    "streamed": [],
    "stale": ["rollout.max_staleness=1"],
    "ready": ["rollout.max_staleness=2", "rollout.order=ready"],
}


def check_order(run, settings):
    """Every step is there once, and every prompt, in order unless it may be put off. Gives the metrics."""
    config, metrics = load_config(None, settings), read_metrics(run)
    stream = PromptCursor(load_prompts(config.data.train, config.data), seed=0, shuffle=True).take(2 * STEPS)
    trained = [
        pair
        for step in read_rollouts(run)
        for pair in zip(step.batch.group[::8].tolist(), step.batch.prompt_index[::8].tolist(), strict=True)
    ]
    if config.rollout.order == "ready":
        trained.sort()
    assert trained == [(place, prompt.index) for place, prompt in enumerate(stream)]
    assert [step["step"] for step in metrics] == list(range(1, STEPS + 1))
    return metrics


def check_history(run, settings):
    """Besides, every step was sampled with the weights that it names."""
    config, metrics = load_config(None, settings), check_order(run, settings)
    assert max(step["rollout/staleness"] for step in metrics) <= config.rollout.max_staleness
    assert all(step["rollout/logprob_gap"] < 1e-3 for step in metrics if not step["rollout/staleness"])
    check_versions(run, metrics, config.model.path)


@torch.no_grad()
def check_versions(run, metrics, initial):
    """A stale sample is far from the trainer by right, so it is held to the saved weights of its version."""
    versions = {0: tiny_models.load_model(initial)}
    for saved_step, checkpoint in checkpoints_by_step(run).items():
        export(run, out := run.parent / f"exported-{checkpoint.name}", saved_step)
        versions[read_state(checkpoint)["progress"]["weight_version"]] = tiny_models.load_model(out)
    stale = 0
    for step, rollouts in zip(metrics, read_rollouts(run), strict=True):
        batch = rollouts.batch
        columns = (batch.weight_version, batch.prompt_ids, batch.response_ids, batch.logprobs)
        for version, prompt, response, logprobs in zip(*(column.tolist() for column in columns), strict=True):
            if version in versions:  # the first token alone, as a sync may have come before the others
                expected = tiny_models.logprobs(versions[version], prompt, response[:1]).item()
                assert logprobs[0] == pytest.approx(expected, abs=1e-3), (step["step"], version)
                stale += version < step["rollout/weight_version"]
    assert stale or not any(step["rollout/staleness"] for step in metrics)


@pytest.mark.long
def test_the_run_outlives_a_rank(command, live_run):
    settings = [*live_run, *SETTINGS, *MODES["stale"]]
    run = strike(command, settings, "actor-1", signal.SIGKILL, "actor rank 1 died(.|\n)*restart 1 of 3")
    check_history(run.run, settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "blow", "mode", "message"),
    [
        ("engine-0", signal.SIGKILL, "ready", "engine-0 (is dead or hung|exited)"),
        ("engine-0", signal.SIGSTOP, "streamed", "engine-0 is dead or hung|did not answer"),
        ("actor-1", signal.SIGKILL, "barrier", "actor rank 1 died(.|\n)*restart 1 of 3"),
        ("rollout-0", signal.SIGKILL, "stale", r"saving step (\d+)(.|\n)*restart 1 of 3, after step \1"),
        ("actor-1", signal.SIGSTOP, "streamed", "actor rank 1 did not answer(.|\n)*restart 1 of 3"),
    ],
    ids=[
        "kill-engine-ready",
        "freeze-engine-streamed",
        "kill-rank-barrier",
        "kill-rollout-worker-stale",
        "freeze-rank-streamed",
    ],
)
def test_the_run_outlives_a_worker(command, live_run, victim, blow, mode, message):
    settings = [*live_run, *SETTINGS, *MODES[mode]]
    if blow == signal.SIGSTOP:
        settings.append("cluster.timeout=120")  # it must also cover the start of an engine and two ranks
    if victim == "engine-0":
        settings.append("checkpoint.every=1")  # so that the new engine's first weights are checked too
    run = strike(command, settings, victim, blow, message)
    check_history(run.run, settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "message"),
    [("engine-0", "engine-0 (is dead or hung|exited)"), ("actor-1", "actor rank 1 died")],
    ids=["kill-engine", "kill-rank"],
)
def test_deltas_go_on_after_a_loss(command, live_run, victim, message):
    settings = [*live_run, *SETTINGS, *MODES["stale"], "rollout.sync=delta", "model.dtype=bfloat16"]
    run = strike(command, [*settings, "actor.lr=1e-5"], victim, signal.SIGKILL, message)
    metrics = check_order(run.run, live_run)
    # Such small steps hide in bfloat16's rounding of log-probs, but not from the checksum of every sync.
    assert "checksum" not in run.output.read_text()
    assert max(step["rollout/logprob_gap"] for step in metrics) < 0.1
    whole = 2 * tiny_models.load_model(load_config(None, live_run).model.path).num_parameters()
    assert 0 < statistics.median(step["sync/bytes"] for step in metrics[-10:]) < whole / 4


def strike(command, settings, victim, blow, message):
    """Runs to the end, with a blow to the victim after step 10."""
    run = command(*settings, "cluster.engine_timeout=10")
    run.until_step(3)
    processes = run.writers(victim)
    run.until((run.run / "rollouts" / "step_000010.parquet").exists)
    for process in processes:
        process.send_signal(blow)
    run.until_step(STEPS - 2)
    assert not survivors(processes, 0)
    status, output = run.end()
    assert status == 0 and re.search(message, output), output
    return run


@pytest.mark.slow
def test_the_run_outlives_its_controller(command, live_run):
    settings = [*live_run, *SETTINGS, *MODES["ready"]]  # whose checkpoints list the prompts that were put off
    killed = command(*settings)
    killed.until_step(10)
    killed.end(signal.SIGKILL)
    resumed = command(*settings)
    resumed.until_step(STEPS - 2)
    status, output = resumed.end()
    assert status == 0 and "continuing" in output
    assert not survivors(killed.seen, 90)
    check_history(resumed.run, settings)


@pytest.mark.slow
def test_memory_stays_flat_over_200_steps(command, live_run):
    run = command(*live_run, "run.steps=220", "checkpoint={every: 20, keep_last: 2}", "algorithm.kl_coef=0.1")
    readings = []
    for step in (50, 210):
        run.until_step(step)
        processes = {"controller": [psutil.Process(run.process.pid)]}
        processes |= {name: run.writers(name) for name in ("actor-0", "engine-0", "rollout-0", "host-0")}
        readings.append(
            {name: sum(p.memory_info().rss for p in own) / 2**20 for name, own in processes.items()}
        )
    assert run.end()[0] == 0
    print({name: f"{before:.0f} to {readings[1][name]:.0f} MiB" for name, before in readings[0].items()})
    assert readings[1] == pytest.approx(readings[0], rel=0.03, abs=10)
