"""Measures the figures of docs/evidence.md on this machine's CPUs.

    python -m tools.benchmarks.benchmark [PART ...]

The parts are startup, step, long_step, vision, update, trees, logits, controller, sync, overlap and streamed.
If you name none, all of them run, one after the other and each in its own process. `step`, `long_step` and
`vision` need TRL (the `benchmark` extra).
"""

import functools
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from tools.benchmarks.commands import (
    RECIPE,
    describe_phases,
    mean,
    median_and_range,
    median_step_seconds,
    startup_seconds,
    train,
)


def startup() -> None:
    print(f"startup, in seconds: {median_and_range((startup_seconds() for _ in range(3)), '.1f')}")


def step() -> None:
    """Times a GRPO step of megarl and of TRL, on short prompts and responses."""
    from megarl.rewards.math.arithmetic import arithmetic
    from tools.benchmarks import step_times

    step_times.report("step", RECIPE, lambda *sample: arithmetic(*sample)["score"])


def long_step() -> None:
    """The same on a long prompt and long responses, where the target is 5 times TRL."""
    from tools.benchmarks import long_prompts, step_times

    with tempfile.TemporaryDirectory() as folder:
        recipe = long_prompts.write_recipe(Path(folder), RECIPE)
        step_times.report("long_step", str(recipe), long_prompts.variety)


def vision() -> None:
    """Times a GRPO step on images in megarl and in TRL, both in float32 and with a frozen tower."""
    import torch

    from megarl.config import load_config
    from megarl.rewards.math.arithmetic import arithmetic
    from tools.benchmarks import trl_baseline

    only_steps = ["checkpoint.every=0", "data.validation=null", "validation.samples_per_prompt=1"]
    overrides = ["run.steps=4", "rollout.prompts_per_step=2", *only_steps]
    ours = train(*overrides, recipe="cpu/vision")[1:]
    print(f"vision, megarl, in seconds: {describe_phases(ours)}", flush=True)
    config = load_config("cpu/vision", overrides)
    theirs, _ = trl_baseline.time_steps(config, lambda *sample: arithmetic(*sample)["score"], torch.float32)
    print(f"vision, TRL, in seconds: {median_and_range(theirs)}")
    print(f"vision: {statistics.median(theirs) / median_step_seconds(ours):.2f}x TRL (target 4x)")


def update() -> None:
    """Times an update with and without sharing prompts and skipping masked rows."""
    from megarl.config import load_config
    from megarl.models.model_folder import model_folder
    from tools.benchmarks import updates

    folder = model_folder(str(load_config(RECIPE).model.path), weights=True)
    with updates.one_rank(folder, "model.dtype=float32", "actor.max_tokens_per_microbatch=2048") as trainer:
        for prompt, response, target in ((512, 128, "3x"), (64, 512, "1x")):
            batch = updates.random_rollouts(1, prompt, response, trainer.model.vocab)
            run_update = functools.partial(updates.update, trainer, batch)
            slow_seconds, slow = updates.best_time(functools.partial(run_update, savings=False), repeats=2)
            fast_seconds, fast = updates.best_time(functools.partial(run_update, savings=True), repeats=2)
            print(
                f"update, {prompt} + {response} tokens: {slow_seconds:.2f} s for {slow.tokens} tokens, "
                f"{fast_seconds:.2f} s for {fast.tokens}: {slow_seconds / fast_seconds:.2f}x "
                f"(target {target}); gradient norms {slow.grad_norm:.4f} and {fast.grad_norm:.4f}"
            )


def logits() -> None:
    """Measures the memory of log-probs and their gradient, with a vocabulary the size of Qwen's."""
    import psutil
    import torch

    from megarl.training.logprobs import logprobs_and_entropy

    tokens = 16384
    vocab = 151936
    width = 256
    hidden, weight = (torch.randn(rows, width).mul_(0.1).requires_grad_() for rows in (tokens, vocab))
    before = psutil.Process().memory_info().rss
    start = time.perf_counter()
    logprobs, entropy = logprobs_and_entropy(
        hidden, weight, torch.randint(vocab, (tokens,)), temperature=1, vocab=vocab
    )
    (logprobs + entropy).sum().backward()
    extra = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before - weight.nbytes
    print(
        f"logits: {extra / 1e9:.2f} GB above the weights and their gradient (target 1.5), in "
        f"{time.perf_counter() - start:.0f} s; the logits alone would take {tokens * vocab * 4 / 1e9:.1f} GB"
    )


def controller() -> None:
    from megarl.cluster.runtime import ray_session
    from tools.benchmarks import controller_work

    with ray_session(None):
        for tokens in (10_000, 1_000):
            seconds, megabytes = zip(*controller_work.measure(tokens, steps=3), strict=True)
            print(
                f"controller, 2,048 rows of {tokens} tokens: {median_and_range(seconds)} s of CPU "
                f"(target 1), {median_and_range(megabytes, '.0f')} MB (target 200)",
                flush=True,
            )


def sync() -> None:
    from tools.benchmarks import sync_bytes

    sync_bytes.report(RECIPE)


def trees() -> None:
    from tools.benchmarks import prefix_trees

    prefix_trees.report()


def streamed() -> None:
    """Times steps with and without `actor.stream_update`, on a task with a few long responses."""
    from tools.benchmarks import long_tail

    with tempfile.TemporaryDirectory() as folder:
        recipe = str(long_tail.write_recipe(Path(folder)))
        off = train("actor.stream_update=false", recipe=recipe)
        on = train("actor.stream_update=true", recipe=recipe)
    print(f"streamed, off, in seconds: {describe_phases(off[1:])}")
    print(f"streamed, on, in seconds: {describe_phases(on[1:])}")
    print(f"streamed: {median_step_seconds(off[1:]) / median_step_seconds(on[1:]):.2f}x (target 1.3x)")
    gap = max(abs(a["actor/grad_norm"] / b["actor/grad_norm"] - 1) for a, b in zip(off, on, strict=True))
    print(f"streamed: the gradient norms have a relative difference of up to {gap:.1e} (target 1e-5)")


def overlap() -> None:
    """Times synchronous steps against those in which sampling overlaps with training."""
    # The entropy term gives every row a gradient, so that training keeps taking as long as generating.
    task = ["run.steps=14", "algorithm.entropy_coef=1e-4", "cluster.env.OMP_NUM_THREADS=1"]
    seconds = []
    for staleness in (0, 1):
        steps = train(*task, f"rollout.max_staleness={staleness}")
        seconds.append(mean(steps[1:-1], "time/step"))  # the last step has nothing left to overlap
        print(
            f"overlap, staleness {staleness}: {seconds[-1]:.2f} s a step (waiting for rollouts "
            f"{mean(steps[1:-1], 'time/rollout'):.2f}, training {mean(steps[1:-1], 'time/actor'):.2f}); "
            f"reward {mean(steps[:3], 'reward/mean'):.2f} to {mean(steps[-3:], 'reward/mean'):.2f}"
        )
    print(f"overlap: {seconds[0] / seconds[1]:.2f}x (target 1.3x)")


PARTS: dict[str, Callable[[], None]] = {
    part.__name__: part
    for part in (startup, step, long_step, vision, update, trees, logits, controller, sync, overlap, streamed)
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(PARTS)
    if not set(names) <= PARTS.keys():
        sys.exit(__doc__)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report each trainer that it builds
    if len(names) == 1:
        PARTS[names[0]]()
    else:
        sys.exit(
            max(subprocess.run([sys.executable, "-m", __spec__.name, name]).returncode for name in names)
        )
