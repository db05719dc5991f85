"""Scales the user's config and parallelism down to what a CPU runs in seconds."""

from pathlib import Path
from typing import Any

from megarl.algorithms import load_objective
from megarl.algorithms.roles import frozen_models, trainer_configs
from megarl.checks.preflight.tiny_model import tiny_settings
from megarl.config import Config
from megarl.config.schema.checkpoint import CheckpointConfig
from megarl.config.schema.cluster import ClusterConfig
from megarl.config.schema.frozen_models import FrozenModelConfig
from megarl.config.schema.tasks import task_prefix
from megarl.config.schema.trainer import TrainerConfig
from megarl.engines.lora_serving import served_lora
from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.training.layout import check_layout

STEPS = 2
_LEARNING_RATE = 5e-6  # a missed weight sync shows, but the model does not stop emitting EOS
_LORA_GAIN = 320  # divided by lora_alpha, it scales the learning rate under LoRA
_ENTROPY_COEF = 0.01
_GPU_KEYS = ("transformer_engine", "fp8", "deep_ep", "cpu_adam", "optimizer_offload", "megatron", "env")

PARALLELISMS = ("tp", "pp", "cp", "dp", "vpp", "ep", "etp")
_NEED_RANKS = ("tp", "pp", "cp", "dp")  # the others reuse the ranks of these


def small_config(real: Config, model: Architecture, folder: Path) -> Config:
    """Returns a config that trains `folder`/model into `folder`/run, still with the real parallelism."""
    model_path = str(folder / "model")
    changes: dict[str, Any] = {
        "model": tiny_settings(real.model).updated({"path": model_path, "dtype": "float32"}),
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
        # A random model earns the same reward everywhere. Without these, nothing would train.
        "algorithm.entropy_coef": real.algorithm.entropy_coef or _ENTROPY_COEF,
        "algorithm.dynamic_sampling": False,
        "critic.warmup_steps": 0,
        # The tiny model is its own teacher and reference, on a rank each.
        "teacher": FrozenModelConfig(),
        "reference": FrozenModelConfig(),
        "algorithm.teacher": model_path if load_objective(real).uses_teacher else None,
        "algorithm.reference": model_path if "reference" in frozen_models(real) else None,
    }
    for task, task_config in real.task_configs.items():
        validation = task_config.validation
        if task_config.data.validation:
            changes[f"{task_prefix(task)}validation.max_prompts"] = min(validation.max_prompts or 2, 2)
            changes[f"{task_prefix(task)}validation.samples_per_prompt"] = min(
                validation.samples_per_prompt, 2
            )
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
    return {key: getattr(TrainerConfig(), key) for key in _GPU_KEYS} | {
        "lr": lr,
        "min_lr": 0.0,
        "lr_warmup_steps": 0,
        "lr_decay_steps": 100,
        "minibatches": min(trainer.minibatches, 2),
        "epochs": min(trainer.epochs, 2),
        "recompute_layers": 1,
    }


def _cache_tokens(model: Architecture) -> int:
    """Sizes the KV cache so that the engine accepts the same prompts as the real ones, and never waits."""
    return model.context[0] + 2**17


def small_layouts(real: TrainerConfig, model: Architecture, ranks: int) -> list[dict[str, Any]]:
    """Returns two layouts of at most `ranks` ranks, in which each parallelism that `real` uses has size 2.

    The second, which is for the resume, has the parallelisms that did not fit into the first.
    """
    wanted = parallelisms_of(real.model_dump())
    first = _largest_layout(wanted, model, ranks)
    missing = [kind for kind in wanted if first[kind] == 1]
    if not missing:
        return [first, first]
    others = [kind for kind in wanted if kind not in missing]
    second = _largest_layout(missing + [kind for kind in others if kind not in _NEED_RANKS], model, ranks)
    if any(second[kind] == 1 for kind in missing):
        # For example, vpp needs pp again, although the first layout had it.
        second = _largest_layout(missing + others, model, ranks)
    return [first, second]


def parallelisms_of(layout: dict[str, Any]) -> list[str]:
    return [kind for kind in PARALLELISMS if (layout[kind] or 1) > 1]


def _largest_layout(wanted: list[str], model: Architecture, ranks: int) -> dict[str, Any]:
    """Sets each of the wanted parallelisms to 2 in turn, if there is still room for it."""
    layout: dict[str, Any] = dict.fromkeys(PARALLELISMS, 1) | {
        "first_stage_layers": None,
        "last_stage_layers": None,
    }
    for kind in sorted(wanted, key=lambda kind: kind not in _NEED_RANKS):
        if _fits(TrainerConfig.model_validate(layout | {kind: 2}), model, ranks):
            layout[kind] = 2
    return layout


def _fits(layout: TrainerConfig, model: Architecture, ranks: int) -> bool:
    stage = layout.tp * layout.cp * (layout.dp or 1)
    if stage * layout.pp > ranks or stage % (layout.ep * layout.etp):
        return False
    try:
        check_layout("actor", layout, model)
    except InputError:
        return False
    return True
