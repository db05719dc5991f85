"""The user's config, cut down to what a CPU does in seconds."""

from pathlib import Path
from typing import Any

from megarl.algorithms import load_objective
from megarl.algorithms.roles import frozen_models, trainer_configs
from megarl.config import Config
from megarl.config.schema.checkpoint import CheckpointConfig
from megarl.config.schema.cluster import ClusterConfig
from megarl.config.schema.frozen_models import FrozenModelConfig
from megarl.config.schema.model import ModelConfig
from megarl.config.schema.trainer import TrainerConfig
from megarl.engines.lora_serving import served_lora
from megarl.models.architecture import Architecture

STEPS = 2
_LEARNING_RATE = 5e-6  # enough that a missed sync shows; at far more, the model unlearns to end its turns
_LORA_GAIN = 320
_ENTROPY_COEF = 0.01
_FOR_GPUS = ("transformer_engine", "fp8", "deep_ep", "cpu_adam", "optimizer_offload", "megatron", "env")


def small_config(real: Config, model: Architecture, folder: Path) -> Config:
    """For the tiny model in `folder`/model, and a run beside it. The layouts are still the real ones."""
    model_path = str(folder / "model")
    changes: dict[str, Any] = {
        "model": ModelConfig(path=model_path, dtype="float32", family=real.model.family),
        "cluster": ClusterConfig(
            gpus_per_node=0, colocate=real.cluster.colocate, env=real.cluster.env, timeout=900, max_restarts=0
        ),
        "checkpoint": CheckpointConfig(every=STEPS),
        "run.dir": str(folder / "run"),
        "run.steps": STEPS,
        "run.epochs": None,
        "run.loggers": [],
        "run.start_from": None,
        "validation.every": 0,
        "validation.before_training": False,
        "validation.max_prompts": min(real.validation.max_prompts or 2, 2),
        "validation.samples_per_prompt": min(real.validation.samples_per_prompt, 2),
        # A random model earns the same reward everywhere. That gives no gradient, and no group that is kept.
        "algorithm.entropy_coef": real.algorithm.entropy_coef or _ENTROPY_COEF,
        "algorithm.dynamic_sampling": False,
        "critic.warmup_steps": 0,
        # The tiny model is its own teacher and reference, on a rank each.
        "teacher": FrozenModelConfig(),
        "reference": FrozenModelConfig(),
        "algorithm.teacher": model_path if load_objective(real).uses_teacher else None,
        "algorithm.reference": model_path if "reference" in frozen_models(real) else None,
    }
    changes |= _small_rollouts(real, model)
    for role, trainer in trainer_configs(real).items():
        changes |= {f"{role}.{key}": value for key, value in _small_trainer(trainer).items()}
    if real.rollout.from_file:
        changes["actor.replay_experts"] = False  # the file's expert choices are the real model's
    return real.updated(changes)


def _small_rollouts(real: Config, model: Architecture) -> dict[str, Any]:
    """Returns the changes for one small engine, and for batches that draw from every task."""
    sends_merged_weights = real.actor.lora_rank and not served_lora(real, model)  # as to the real engines
    changes: dict[str, Any] = {
        "rollout.engines": 1,
        "rollout.tp": 1,
        "rollout.urls": [],
        "rollout.env": {},
        "rollout.sync": "full" if sends_merged_weights else "auto",
        "rollout.quantization": "none",
        "rollout.prompts_per_step": max(min(real.rollout.prompts_per_step, 4), len(real.task_weights)),
        "rollout.samples_per_prompt": min(real.rollout.samples_per_prompt, 4),
        "rollout.sglang": {"max_total_tokens": _cache_tokens(model), "max_running_requests": 32},
        "reward.workers": min(real.reward.workers, 2),
    }
    for name, task in real.tasks.items():
        if task.weight:
            changes[f"tasks.{name}.weight"] = 1.0
        if task.reward.workers > 2:
            changes[f"tasks.{name}.reward.workers"] = 2
    return changes


def _small_trainer(trainer: TrainerConfig) -> dict[str, Any]:
    """Returns the changes that let the actor or the critic take a few visible steps on a CPU."""
    lr = _LEARNING_RATE
    if trainer.lora_rank:  # a step moves the weights far less, in proportion to lora_alpha
        lr *= _LORA_GAIN / trainer.lora_alpha
    return {key: getattr(TrainerConfig(), key) for key in _FOR_GPUS} | {
        "lr": lr,
        "min_lr": 0.0,
        "lr_warmup_steps": 0,
        "lr_decay_steps": 100,
        "minibatches": min(trainer.minibatches, 2),
        "epochs": min(trainer.epochs, 2),
        "recompute_layers": 1,
    }


def _cache_tokens(model: Architecture) -> int:
    """Enough that the engine limits a prompt as the real ones do, and never waits for room."""
    return model.context[0] + 2**17
