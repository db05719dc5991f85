"""Checks the weight sync with two-step training runs of a tiny model, on one actor rank and one engine."""

import json
from pathlib import Path

import torch

from megarl.checks.doctor import tiny_inputs
from megarl.checks.finding import require_below
from megarl.config import Config, load_config
from megarl.controller.runs import train
from megarl.errors import RunError
from megarl.metrics.loggers import read_metrics

_MAX_GAP = 0.1  # between the engine's and the trainer's log-probs
_SETTINGS = [
    "run.steps=2",
    "checkpoint.every=0",
    "cluster={timeout: 900, max_restarts: 0}",
    "data.chat_template=false",
    "reward={function: 'megarl.checks.doctor.tiny_inputs:reward', workers: 1}",
    "rollout={prompts_per_step: 2, max_new_tokens: 16, sync_bucket_mb: 1}",
    "rollout.sglang={max_total_tokens: 8192, max_running_requests: 16}",
    # At this learning rate, an engine that misses one weight sync has a gap of about 0.8.
    # Transformer Engine has a check of its own.
    "actor={lr: 5e-3, transformer_engine: false}",
]


def separate(config: Config, folder: Path) -> str:
    return _two_steps(config, folder, colocate=False)


def colocated(config: Config, folder: Path) -> str:
    return _two_steps(config, folder, colocate=True)


def _two_steps(user_config: Config, folder: Path, *, colocate: bool) -> str:
    prompts = folder / "prompts.jsonl"
    prompts.write_text("".join(json.dumps({"prompt": f"{n} 8 9", "answer": ""}) + "\n" for n in range(3, 7)))
    config = load_config(None, _SETTINGS)
    changes = {
        "model.path": str(tiny_inputs.save_model(folder / "model", tiny_inputs.DENSE)),
        "data.train": [str(prompts)],
        "run.dir": str(folder / "run"),
        "cluster.colocate": colocate,
        "cluster.gpus_per_node": min(torch.cuda.device_count(), 1 if colocate else 2),
        "cluster.env": user_config.cluster.env,
        "actor.env": user_config.actor.env,
        "rollout.env": user_config.rollout.env,
        "rollout.sglang": config.rollout.sglang | user_config.rollout.sglang,
    }
    train(config.updated(changes))
    return check_logprob_gaps(read_metrics(folder / "run"))


def check_logprob_gaps(steps: list[dict[str, float]]) -> str:
    if not steps[-1]["rollout/weight_version"]:
        raise RunError("the first step changed no weight, so the weight sync could not be checked")
    gaps = [step["rollout/logprob_gap"] for step in steps]
    return require_below(_MAX_GAP, {"log-prob gap": gaps[0], "gap after a weight sync": gaps[1]})
