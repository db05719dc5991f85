"""Measures the figures of docs/evidence.md on this machine's CPUs, side by side.

    python -m tools.benchmarks.benchmark [PART ...]      all, if none is named

The parts are step, update, trees, logits, controller, sync, overlap, streamed, dapo and idle.
`dapo` compares with release 0.1.0, in the folder that MEGARL_RELEASE names: install it there, and
megatron-core 0.19.2, with `pip install --no-deps --target`.
`step` needs TRL (the `benchmark` extra). Each part runs in a process of its own, one after the other.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

RECIPE = str(Path(__file__).parents[2] / "recipes" / "cpu" / "benchmark.yaml")


def train(*overrides: str, recipe: str = RECIPE, code: str | None = None) -> list[dict[str, float]]:
    """The metrics of a run's steps. `code` is the import path of another megarl."""
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-P", "-m", "megarl", "train", recipe, f"run.dir={run}", *overrides]
        env = os.environ | {"PYTHONPATH": code} if code else None
        # Ray's workers import from the working folder, which therefore must not be this checkout.
        subprocess.run(command, check=True, stdout=sys.stderr, env=env, cwd=run)
        return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def spread(values: Iterable[float], form: str = ".2f") -> str:
    """The median and the range."""
    values = sorted(values)
    return f"{statistics.median(values):{form}} ({values[0]:{form}} to {values[-1]:{form}})"


def compare(part: str, runs: dict[str, list[dict[str, float]]]) -> None:
    """Of two runs, the slower first. Their first steps are left out."""
    for name, steps in runs.items():
        phases = ("step", "rollout", "actor", "sync")
        times = (f"{phase} {spread(step[f'time/{phase}'] for step in steps[1:])}" for phase in phases)
        print(f"{part}, {name}, in seconds: {', '.join(times)}")
    before, after = (statistics.median(step["time/step"] for step in steps[1:]) for steps in runs.values())
    print(f"{part}: {before / after:.2f}x (target 1.3x)", flush=True)


def mean(steps: list[dict[str, float]], name: str) -> float:
    return statistics.mean(step.get(name, 0.0) for step in steps)


def step() -> None:
    import torch
    import trl

    from tools.benchmarks import trl_baseline

    ours = train("model.dtype=bfloat16")[1:]
    phases = ("step", "rollout", "actor", "sync")
    times = (f"{phase} {spread(step[f'time/{phase}'] for step in ours)}" for phase in phases)
    print(f"step, megarl, in seconds: {', '.join(times)}", flush=True)
    theirs = trl_baseline.step_seconds(RECIPE, torch.bfloat16)
    print(f"step, TRL {trl.__version__}, in seconds: {spread(theirs)}")
    ratio = statistics.median(theirs) / statistics.median(step["time/step"] for step in ours)
    print(f"step: {ratio:.2f}x (target 5x)")


def update() -> None:
    from megarl.config import load_config
    from megarl.models.model_folder import model_folder
    from tools.benchmarks import updates

    folder = model_folder(str(load_config(RECIPE).model.path), weights=True)
    with updates.one_rank(folder, "model.dtype=float32", "actor.max_tokens_per_microbatch=2048") as trainer:
        for prompt, response, target in ((512, 128, "3x"), (64, 512, "1x")):
            batch = updates.recorded(1, prompt, response, trainer.model.vocab)
            (plain, before), (saving, after) = (
                updates.best_time(lambda: updates.update(trainer, batch, savings=savings), repeats=2)  # noqa: B023
                for savings in (False, True)
            )
            print(
                f"update, {prompt} + {response} tokens: {plain:.2f} s for {before.tokens} tokens, "
                f"{saving:.2f} s for {after.tokens}: {plain / saving:.2f}x (target {target}); "
                f"gradient norms {before.grad_norm:.4f} and {after.grad_norm:.4f}"
            )


def logits() -> None:
    import psutil
    import torch

    from megarl.training.logprobs import logprobs_and_entropy

    tokens, vocab, width = 16384, 151936, 256
    hidden, weight = (torch.randn(rows, width).mul_(0.1).requires_grad_() for rows in (tokens, vocab))
    before, start = psutil.Process().memory_info().rss, time.perf_counter()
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
                f"controller, 2,048 rows of {tokens} tokens: {spread(seconds)} s of CPU (target 1), "
                f"{spread(megabytes, '.0f')} MB (target 200)",
                flush=True,
            )


def sync() -> None:
    import sync_bytes

    sync_bytes.report(RECIPE)


def trees() -> None:
    import prefix_trees

    prefix_trees.report()


def streamed() -> None:
    from tools.benchmarks import long_tail

    with tempfile.TemporaryDirectory() as folder:
        recipe = str(long_tail.write_recipe(Path(folder)))
        whole, parts = (train(f"actor.stream_update={on}", recipe=recipe) for on in ("false", "true"))
    compare("streamed", {"unstreamed": whole, "streamed": parts})
    gap = max(abs(a["actor/grad_norm"] / b["actor/grad_norm"] - 1) for a, b in zip(whole, parts, strict=True))
    print(f"streamed: the gradient norms differ by up to {gap:.1e} of themselves (target 1e-5)")


def dapo() -> None:
    from tools.benchmarks import long_tail

    if not (release := os.environ.get("MEGARL_RELEASE")):
        print("dapo: skipped, as MEGARL_RELEASE is not set")
        return
    task = [
        "algorithm={dynamic_sampling: true, clip_high: 0.28}",
        "rollout.environment_args.flat_share=0.5",
    ]
    with tempfile.TemporaryDirectory() as folder:
        recipe = str(long_tail.write_recipe(Path(folder)))
        rounds = train(*task, recipe=recipe, code=release)
        ours = train(*task, recipe=recipe)
    compare("dapo", {"in rounds": rounds, "without": ours})


def idle() -> None:
    from tools.benchmarks import idle_shares

    schedules: dict[str, dict[str, Any]] = {
        "barrier": {},
        "streamed": {"streamed": True},
        "prompt, staleness 1": {"max_staleness": 1},
        "ready, staleness 1": {"max_staleness": 1, "order": "ready"},
        "ready, staleness 2": {"max_staleness": 2, "order": "ready"},
    }
    for name, options in schedules.items():
        seconds, engines, trainer = zip(
            *(idle_shares.simulate(seed, **options) for seed in range(3)), strict=True
        )
        print(
            f"idle, {name}: {spread(seconds, '.0f')} s a step, engines {spread(engines, '.1%')}, "
            f"trainer {spread(trainer, '.1%')}",
            flush=True,
        )


def overlap() -> None:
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
    for part in (step, update, trees, logits, controller, sync, overlap, streamed, dapo, idle)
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
