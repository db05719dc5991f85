"""The user's config, cut down to what a CPU does in seconds."""

from pathlib import Path
from typing import Any

from megarl.algorithms import load_objective
from megarl.algorithms.roles import frozen_models, trainer_configs
from megarl.config import Config
from megarl.config.schema import ClusterConfig
from megarl.config.schema.frozen_models import FrozenConfig
from megarl.config.schema.model import ModelConfig
from megarl.config.schema.run import CheckpointConfig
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
    config = real.model_copy(deep=True)
    config.model = ModelConfig(path=str(folder / "model"), dtype="float32", family=real.model.family)
    config.cluster = ClusterConfig(
        gpus_per_node=0, colocate=real.cluster.colocate, env=real.cluster.env, timeout=900, max_restarts=0
    )
    config.checkpoint = CheckpointConfig(every=STEPS)
    _set(config.run, dir=str(folder / "run"), steps=STEPS, epochs=None, loggers=[], start_from=None)
    _set(config.validation, every=0, before_training=False)
    _limit(config.validation, max_prompts=2, samples_per_prompt=2)

    _set(config.rollout, engines=1, tp=1, urls=[], env={}, sync="auto", quantization="none")
    if real.actor.lora_rank and not served_lora(real, model):
        config.rollout.sync = "full"  # merged weights, as the real engines get
    _limit(config.rollout, prompts_per_step=4, samples_per_prompt=4)
    config.rollout.sglang = {"max_total_tokens": _cache_tokens(model), "max_running_requests": 32}
    for reward in (config.reward, *(task.reward for task in config.tasks.values())):
        if reward.workers > 2:
            reward.workers = 2
    _draw_from_every_task(config)

    # A random model earns the same reward everywhere. That gives no gradient, and no group that is kept.
    config.algorithm.entropy_coef = config.algorithm.entropy_coef or _ENTROPY_COEF
    config.algorithm.dynamic_sampling = False
    config.critic.warmup_steps = 0
    for trainer in trainer_configs(config).values():
        _set(trainer, **{key: getattr(TrainerConfig(), key) for key in _FOR_GPUS})
        _set(trainer, lr=_LEARNING_RATE, min_lr=0.0, lr_warmup_steps=0, lr_decay_steps=100)
        if trainer.lora_rank:  # a step moves the weights far less, in proportion to lora_alpha
            trainer.lr *= _LORA_GAIN / trainer.lora_alpha
        _limit(trainer, minibatches=2, epochs=2, recompute_layers=1)
    _stand_in_for_frozen(config, real)
    if config.rollout.from_file:
        config.actor.replay_experts = False  # the file's are the real model's
    return config


def _stand_in_for_frozen(config: Config, real: Config) -> None:
    """The tiny model is its own teacher and reference, on a rank each."""
    config.teacher = config.reference = FrozenConfig()
    config.algorithm.teacher = config.model.path if load_objective(real).uses_teacher else None
    config.algorithm.reference = config.model.path if "reference" in frozen_models(real) else None


def _draw_from_every_task(config: Config) -> None:
    trained = [task for task in config.tasks.values() if task.weight]
    for task in trained:
        task.weight = 1
    config.rollout.prompts_per_step = max(config.rollout.prompts_per_step, len(trained))


def _cache_tokens(model: Architecture) -> int:
    """Enough that the engine limits a prompt as the real ones do, and never waits for room."""
    return model.context[0] + 2**17


def _set(section: Any, **values: Any) -> None:
    for key, value in values.items():
        setattr(section, key, value)


def _limit(section: Any, **limits: int) -> None:
    _set(section, **{key: min(getattr(section, key) or limit, limit) for key, limit in limits.items()})
