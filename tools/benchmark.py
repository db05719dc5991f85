"""Measures the figures of docs/performance.md on this machine's CPUs, side by side.

    python tools/benchmark.py [step] [update] [logits] [controller] [overlap]      all, if none is named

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
from collections.abc import Callable
from pathlib import Path

RECIPE = str(Path(__file__).parent.parent / "recipes" / "cpu" / "benchmark.yaml")


def train(*overrides: str) -> list[dict[str, float]]:
    """The metrics of the benchmark recipe's steps."""
    with tempfile.TemporaryDirectory() as run:
        command = [sys.executable, "-m", "megarl", "train", RECIPE, f"run.dir={run}", *overrides]
        subprocess.run(command, check=True, stdout=sys.stderr)
        return [json.loads(line) for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def mean(steps: list[dict[str, float]], name: str) -> float:
    return statistics.mean(step.get(name, 0.0) for step in steps)


def step() -> None:
    import torch
    import trl
    import trl_baseline

    from megarl.training.flops import peak_flops

    dtype = max((torch.float32, torch.bfloat16), key=peak_flops)  # both get this CPU's faster one
    ours = train(f"model.dtype={str(dtype).removeprefix('torch.')}")[1:]
    phases = ", ".join(f"{name} {mean(ours, f'time/{name}'):.2f}" for name in ("rollout", "actor", "sync"))
    seconds, theirs = mean(ours, "time/step"), trl_baseline.step_seconds(RECIPE, dtype)
    print(f"step, in {dtype}: megarl {seconds:.2f} s ({phases}), TRL {trl.__version__} {theirs:.2f} s")
    print(f"step: {theirs / seconds:.2f}x (target 3x)")


def update() -> None:
    import updates

    from megarl.config import load_config
    from megarl.training.huggingface import model_folder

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
    import controller_work

    for estimator, rows in (("grpo", 4096), ("grpo", 40960), ("gae", 4096)):
        seconds = controller_work.seconds(rows, estimator)
        print(f"controller, {estimator}, {rows} rows: {seconds:.2f} s (target {rows / 2048:.0f} s)")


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
    part.__name__: part for part in (step, update, logits, controller, overlap)
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(PARTS)
    if not set(names) <= PARTS.keys():
        sys.exit(__doc__)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if len(names) == 1:
        PARTS[names[0]]()
    else:
        sys.exit(max(subprocess.run([sys.executable, __file__, name]).returncode for name in names))
