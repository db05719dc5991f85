"""`Config`, which holds all settings of a run. Each section's keys are declared in a file beside this one."""

import logging
import math
import re
from fractions import Fraction
from typing import Annotated, Any, Self

from pydantic import ModelWrapValidatorHandler, PrivateAttr, model_validator

from megarl.config.migrations import is_of_earlier_release, without_removed_keys
from megarl.config.schema.algorithm import AlgorithmConfig
from megarl.config.schema.checkpoint import CheckpointConfig
from megarl.config.schema.cluster import ClusterConfig
from megarl.config.schema.data import DataConfig
from megarl.config.schema.frozen_models import FrozenModelConfig
from megarl.config.schema.mask import MaskConfig
from megarl.config.schema.model import ModelConfig
from megarl.config.schema.reward import RewardConfig
from megarl.config.schema.rollout import RolloutConfig
from megarl.config.schema.run import RunConfig
from megarl.config.schema.section import Section, Trait
from megarl.config.schema.tasks import TASK_SECTIONS, TaskConfig, task_prefix
from megarl.config.schema.trainer import ActorConfig, CriticConfig, TrainerConfig
from megarl.config.schema.validation import ValidationConfig
from megarl.utils.env_references import KeyPath

log = logging.getLogger(__name__)

_DEFAULT_IMPORTANCE_CAP = 2.0
_DEFAULT_MTP_COEF = 0.1


class Config(Section):
    model: Annotated[ModelConfig, Trait.PINS_REFERENCES] = ModelConfig()
    run: Annotated[RunConfig, Trait.PINS_REFERENCES] = RunConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    cluster: ClusterConfig = ClusterConfig()
    data: DataConfig = DataConfig()
    reward: RewardConfig = RewardConfig()
    rollout: RolloutConfig = RolloutConfig()
    validation: ValidationConfig = ValidationConfig()
    actor: ActorConfig = ActorConfig()
    critic: CriticConfig = CriticConfig()
    teacher: Annotated[FrozenModelConfig, Trait.PINS_REFERENCES] = FrozenModelConfig()
    reference: Annotated[FrozenModelConfig, Trait.PINS_REFERENCES] = FrozenModelConfig()
    algorithm: Annotated[AlgorithmConfig, Trait.PINS_REFERENCES] = AlgorithmConfig()
    mask: MaskConfig = MaskConfig()
    tasks: dict[str, TaskConfig] = {}
    """Kinds of prompts that have their own data, reward or length limit, by name."""

    _references: dict[KeyPath, tuple[str, str]] = PrivateAttr(default_factory=dict)
    _is_of_earlier_release: bool = PrivateAttr(default=False)

    @property
    def references(self) -> dict[KeyPath, tuple[str, str]]:
        """For each value that loading read from the environment, its `${oc.env:NAME}` and the value."""
        return self._references

    def with_references(self, references: dict[KeyPath, tuple[str, str]]) -> Self:
        copy = self.model_copy()
        copy._references = references
        return copy

    @property
    def is_of_earlier_release(self) -> bool:
        """Whether an earlier release stored this config. Those left out secrets without a placeholder."""
        return self._is_of_earlier_release

    def for_task(self, name: str) -> "Config":
        """Returns the config with this task's keys applied. An unknown name, such as "", changes nothing."""
        if name not in self.tasks:
            return self
        task = self.tasks[name]
        sections = {each: getattr(self, each).updated(task.own_keys(each)) for each in TASK_SECTIONS}
        return self.updated(sections | {"tasks": {}})

    @property
    def task_configs(self) -> dict[str, "Config"]:
        """Each task's config, by name, in alphabetical order. A run without `tasks` has one, named ""."""
        return {name: self.for_task(name) for name in sorted(self.tasks) or [""]}

    @property
    def task_weights(self) -> dict[str, float]:
        """The weights of the tasks that train, by name."""
        if not self.tasks:
            return {"": 1.0}
        return {name: task.weight for name, task in sorted(self.tasks.items()) if task.weight}

    @property
    def validation_configs(self) -> dict[str, "Config"]:
        """The configs to validate with, of those tasks whose length limit is not the same as in training."""
        return {
            name: config.updated({"rollout.max_new_tokens": config.validation.max_new_tokens})
            for name, config in self.task_configs.items()
            if config.data.validation
            and config.validation.max_new_tokens not in (None, config.rollout.max_new_tokens)
        }

    @property
    def has_validation(self) -> bool:
        """Whether training validates. A run on recorded rollouts reads no prompts at all."""
        tasks = self.task_configs.values()
        return any(task.data.validation for task in tasks) and not self.rollout.from_file

    def trainer(self, role: str) -> TrainerConfig:
        """Returns the section `actor` or `critic`."""
        return {"actor": self.actor, "critic": self.critic}[role]

    def with_epochs_resolved(self, steps_per_epoch: Fraction) -> Self:
        """Returns the config with `run.steps` computed from `run.epochs`, if that is set."""
        run = self.run
        if run.epochs is None:
            return self
        steps = math.ceil(run.epochs * steps_per_epoch)
        if not run.steps_are_unresolved and run.steps < steps:
            log.warning("run.steps ends the run at step %d, before the %d of run.epochs", run.steps, steps)
            steps = run.steps
        return self.updated({"run.steps": steps})._with_decay_resolved()

    def _with_decay_resolved(self) -> Self:
        """A learning-rate decay without a length of its own ends with the run.

        The length is stored with the config, so that a resume with more steps cannot stretch the schedule
        unnoticed.
        """
        roles = ["actor", "critic"] if self.algorithm.estimator_needs_critic else ["actor"]
        config = self
        for role in roles:
            trainer = self.trainer(role)
            if trainer.lr_schedule != "constant" and trainer.lr_decay_steps is None:
                config = config.updated({f"{role}.lr_decay_steps": self.run.steps})
                # It counts as unset even if the user wrote null. The section is a fresh copy.
                config.trainer(role).model_fields_set.discard("lr_decay_steps")
        return config

    def _needs_default_importance_cap(self) -> bool:
        """Stale samples and FP8 engines both come from another policy than the one that trains."""
        algorithm = self.algorithm
        if algorithm.importance_cap is not None:
            return False
        if (
            algorithm.importance == "mask"
            or algorithm.importance_level != "token"
            or algorithm.importance_floor
        ):
            return True
        has_fp8_engines = self.rollout.quantization == "fp8" and not self.rollout.from_file
        is_turned_off = "importance_cap" in self.algorithm.model_fields_set  # by a written null
        return self.rollout.max_staleness > 0 or (has_fp8_engines and not is_turned_off)

    @model_validator(mode="wrap")
    @classmethod
    def _migrate(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        config = validate(without_removed_keys(values))
        if isinstance(values, dict):
            config._is_of_earlier_release = is_of_earlier_release(values.get("data"))
        return config

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        algorithm = self.algorithm
        if algorithm.estimator == "gdpo" and not algorithm.component_weights:
            raise ValueError("algorithm.component_weights: gdpo needs the reward components to train on")
        if algorithm.estimator == "gdpo" and algorithm.has_kl_in_reward:
            raise ValueError(
                "algorithm.kl_in: gdpo reads the reward's components, so it would not see a KL penalty in "
                "the reward; set algorithm.kl_in=loss"
            )
        if algorithm.importance_floor >= (cap := algorithm.importance_cap or _DEFAULT_IMPORTANCE_CAP):
            raise ValueError(f"algorithm.importance_floor: must be below algorithm.importance_cap, {cap:g}")
        if algorithm.importance == "mask" and not algorithm.importance_floor < 1 < cap:
            raise ValueError(
                "algorithm.importance: mask would drop the tokens on which engine and trainer agree; set "
                "importance_floor below 1 and importance_cap above 1"
            )
        if self.actor.lora_rank and (self.actor.mtp_coef or self.rollout.speculation == "mtp"):
            key = "rollout.speculation" if self.rollout.speculation == "mtp" else "actor.mtp_coef"
            raise ValueError(f"{key}: cannot be combined with actor.lora_rank")
        if self.cluster.colocate and self.rollout.urls:
            raise ValueError("cluster.colocate: engines given by rollout.urls cannot share the actor's GPUs")
        if self.cluster.nodes > 1 and self.cluster.address is None:
            raise ValueError("cluster.nodes: more than one node needs cluster.address")
        return self

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        for name, task in self.tasks.items():
            if not re.fullmatch(r"[\w-]+", name):
                raise ValueError(f"tasks: the name {name!r} may hold only letters, digits, _ and -")
            shared = [
                f"{section}.{key}"
                for section in TASK_SECTIONS
                for key in task.own_keys(section)
                if Trait.PER_TASK not in getattr(task, section).traits(key)
            ]
            if shared:
                keys = ", ".join(f"tasks.{name}.{key}" for key in shared)
                raise ValueError(f"{keys}: all tasks share it; set {', '.join(shared)} at the top level")
        if not self.task_weights:
            raise ValueError("tasks: at least one needs a weight above 0")
        for name, config in self.task_configs.items():
            prefix = task_prefix(name)
            if config.rollout.agent and config.rollout.environment:
                raise ValueError(f"{prefix}rollout.agent: takes the place of rollout.environment; unset one")
            if config.reward.overlong_buffer > config.rollout.max_new_tokens:
                raise ValueError(f"{prefix}reward.overlong_buffer: must not exceed rollout.max_new_tokens")
        return self

    @model_validator(mode="after")
    def _fill_in_dependent_defaults(self) -> Self:
        config = self
        if self._needs_default_importance_cap():
            config = config.updated({"algorithm.importance_cap": _DEFAULT_IMPORTANCE_CAP})
        if self.rollout.speculation == "mtp" and "mtp_coef" not in self.actor.model_fields_set:
            config = config.updated({"actor.mtp_coef": _DEFAULT_MTP_COEF})
        if self.run.epochs is None:  # otherwise the run's length is known only once the data are counted
            config = config._with_decay_resolved()
        vars(self).update(vars(config))  # pydantic needs a validator to return the object being built
        return self
