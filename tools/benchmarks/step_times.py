"""Times a recipe's steps in megarl and in TRL, and the matrix products that megarl's steps need."""

import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
import trl

from megarl.algorithms import add_advantages, apply_mask, has_gradient
from megarl.batch.rollout_files import read_rollouts
from megarl.config import Config, load_config
from tools.benchmarks import trl_baseline
from tools.benchmarks.commands import describe_phases, median_and_range, median_step_seconds, train_in
from tools.benchmarks.products import Products

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def report(name: str, recipe: str, reward: trl_baseline.Reward) -> None:
    """`reward` is the recipe's, for TRL. The first step of each side is a warm-up."""
    config = load_config(recipe)
    ours = _report_megarl(name, recipe, config)
    dtype = _faster_dtype(lambda dtype: trl_baseline.trial_seconds(config, dtype))
    seconds, tokens = trl_baseline.time_steps(config, reward, DTYPES[dtype])
    print(f"{name}, TRL {trl.__version__} in {dtype}: {median_and_range(seconds)} s")
    print(f"{name}, TRL: {median_and_range(tokens, '.0f')} tokens generated")
    print(f"{name}: {statistics.median(seconds) / ours:.2f}x TRL")


def _report_megarl(name: str, recipe: str, config: Config) -> float:
    """Returns the median step's seconds."""
    model = str(config.model.path)
    dtype = _faster_dtype(lambda dtype: _trial_seconds(Products(model, dtype)))
    with tempfile.TemporaryDirectory() as run:
        steps = train_in(Path(run), recipe, f"model.dtype={dtype}")[1:]
        batches = [stored.batch for stored in read_rollouts(run)][1:]
    products = Products(model, DTYPES[dtype])
    rollouts, updates, ratios = [], [], []
    for step, batch in zip(steps, batches, strict=True):
        is_trained = has_gradient(add_advantages(apply_mask(batch, config), config), config)
        outputs = int(batch.response_mask.sum()[is_trained].sum())
        rollouts.append(products.rollout_seconds(batch))
        updates.append(products.update_seconds(int(step["actor/tokens_computed"]), outputs))
        ratios.append(step["time/step"] / (rollouts[-1] + updates[-1]))
    tokens = [int(batch.response_ids.lengths.sum()) for batch in batches]
    totals = map(sum, zip(rollouts, updates, strict=True))
    print(f"{name}, megarl in {dtype}, in seconds: {describe_phases(steps)}")
    print(f"{name}, megarl: {median_and_range(tokens, '.0f')} tokens generated")
    print(
        f"{name}, its products alone, in seconds: {median_and_range(totals)}; "
        f"rollout {median_and_range(rollouts)}, actor {median_and_range(updates)}"
    )
    print(f"{name}: {median_and_range(ratios)} times its products (target 1.3)", flush=True)
    return median_step_seconds(steps)


def _trial_seconds(products: Products) -> float:
    return 4 * products.decode_seconds(8) + products.update_seconds(32, 32)


def _faster_dtype(trial_seconds: Callable[[torch.dtype], float]) -> str:
    return min(DTYPES, key=lambda name: trial_seconds(DTYPES[name]))
