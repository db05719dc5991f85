"""Every config key, with its type, default and meaning. The larger sections have files of their own."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    ModelWrapValidatorHandler,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    SerializationInfo,
    field_serializer,
    model_validator,
)

from megarl.config.migrations import is_of_earlier_release, with_old_defaults, without_removed_keys
from megarl.config.schema.fields import Fraction, OneOrMany, PathOrName, Plugin, Section, Text
from megarl.config.schema.frozen_models import FrozenConfig
from megarl.config.schema.mask import MaskConfig
from megarl.config.schema.model import ModelConfig
from megarl.config.schema.rollout import RolloutConfig
from megarl.config.schema.run import CheckpointConfig, RunConfig, ValidationConfig
from megarl.config.schema.tasks import ROLLOUT_KEYS, SECTIONS, task_prefix
from megarl.config.schema.trainer import ActorConfig, CriticConfig, TrainerConfig
from megarl.utils.env_references import KeyPath


class ClusterConfig(Section):
    address: Text | None = None
    """A Ray cluster to join (`auto` or `host:port`). If unset, a private Ray starts on this host."""
    nodes: PositiveInt = 1
    """How many nodes the run takes."""
    gpus_per_node: NonNegativeInt | None = None
    """GPUs taken on each node; all if unset. 0 runs on CPUs."""
    gpu_memory_gb: PositiveFloat | None = None
    """Each GPU's memory, in GiB. If unset, `plan` assumes 80, and `train` asks this host's GPUs."""
    host_memory_gb: PositiveFloat | None = None
    """Each node's own memory, in GiB. If unset, `plan` shows what a node needs, and checks nothing."""
    check_memory: bool = True
    """Refuse to train a layout that `megarl plan` does not expect to fit."""
    colocate: bool = False
    """Engines share the actor's GPUs, and the two take turns in memory."""
    env: dict[str, str] = {}
    """Environment variables for every worker and engine."""
    timeout: PositiveFloat = 3600
    """Seconds that a worker or engine may take to start, or to do one part of a step."""
    engine_timeout: PositiveFloat = 300
    """An engine that does not answer a health check for so many seconds is replaced."""
    max_restarts: NonNegativeInt = 3
    """How often a run restarts after losing a worker, and how often in a row engines are replaced."""


class DataConfig(Section):
    train: Annotated[list[PathOrName], OneOrMany] = []
    """Training prompts: one source or several."""
    validation: Annotated[list[PathOrName], OneOrMany] = []
    """Validation prompts: one source or several."""
    prompt_key: Text | None = None
    """The prompt's column; found by its usual names if unset. A dot reaches into a nested column."""
    answer_key: Text | None = None
    """The answer's column; found by its usual names if unset."""
    answers_as_text: bool = False
    """Turn an answer that is stored as a number or a bool into text. Off, it keeps its stored type."""
    strict: bool = True
    """Refuse rows that look damaged, or of which the run would lose a part. Off, they draw a warning."""
    max_prompt_tokens: PositiveInt | None = None
    """A longer templated prompt is masked; under `sft`, a longer row. If unset, what the model can hold."""
    chat_template: bool = True
    """Apply the tokenizer's chat template. Off, a prompt's text is tokenised as it stands."""
    chat_template_args: dict[str, Any] = {}
    """Passed to the chat template, such as `{enable_thinking: false}`."""
    system_prompt: str | None = None
    """Put before every prompt that has no system message."""
    prompt_suffix: str = ""
    """Appended to every prompt's last user message."""
    shuffle: bool = True
    """Visit the training prompts in a new order in each epoch."""
    max_row_bytes: PositiveInt = 16 * 2**20
    """A larger row is refused."""

    @model_validator(mode="before")
    @classmethod
    def _complete_earlier_releases(cls, values: Any) -> Any:
        return with_old_defaults(values)


class RewardConfig(Section):
    function: Plugin | None = None
    """`gsm8k`, `math`, `arithmetic`, `judge`, `module:name` or `file.py:name`."""
    kwargs: dict[str, Any] = {}
    """Keyword arguments for the function; for `judge`, its settings."""
    special_tokens: bool = False
    """Keep special tokens in the text that rewards and environments see."""
    timeout: PositiveFloat | None = None
    """Seconds for one grading (30 if unset), and for an environment or agent between turns (600 if unset)."""
    workers: PositiveInt = 2
    """Grader processes beside each engine."""
    max_error_fraction: Fraction | None = None
    """The share of a step's gradings that may fail. If unset: 0.9, and 0.2 in three steps in a row."""
    overlong_buffer: NonNegativeInt = 0
    """DAPO's soft penalty rises over this many tokens before `rollout.max_new_tokens`. 0 is off."""
    overlong_penalty: NonNegativeFloat = 1.0
    """What the soft penalty takes from a response that reaches the cap."""

    @property
    def grading_timeout(self) -> float:
        return self.timeout or 30.0

    @property
    def turn_timeout(self) -> float:
        """Tools run tests and start containers. A short limit would mask the episodes that call many."""
        return self.timeout or 600.0


class AlgorithmConfig(Section):
    objective: Plugin = "rl"
    """`rl` learns from rewards, `sft` from the data's answers, `distill` from a teacher; or your class."""
    teacher: PathOrName | None = None
    """For `distill`: a Hugging Face folder or hub name, or the URL of a running SGLang server."""
    reward_weight: NonNegativeFloat = 1.0
    """Under `distill`, what the reward's advantage counts for beside the teacher's."""
    estimator: Plugin = "grpo"
    """`grpo`, `dr_grpo`, `rloo`, `gdpo`, `gae`, `reinforce_pp`, or an import path."""
    component_weights: dict[str, float] = {}
    """The reward components that `gdpo` trains on, with their weights."""
    gamma: Fraction = 1.0
    """The discount of `gae` and `reinforce_pp`."""
    gae_lambda: Fraction = 1.0
    """The lambda of `gae`."""
    bootstrap_truncated: bool = False
    """`gae` continues a truncated response with the critic's value instead of 0."""
    loss: Plugin = "clipped"
    """`clipped`, `gspo`, `cispo`, or an import path."""
    clip_low: Fraction = 0.2
    """The ratio's lower bound is 1 minus this."""
    clip_high: NonNegativeFloat = 0.2
    """The ratio's upper bound is 1 plus this."""
    dual_clip: Annotated[float, Field(gt=1)] | None = None
    """Bounds the ratio where the advantage is negative."""
    loss_aggregation: Literal["token_mean", "sequence_mean", "constant_length"] = "token_mean"
    """How token losses become one number."""
    entropy_coef: NonNegativeFloat = 0.0
    """The weight of the entropy bonus."""
    kl_coef: NonNegativeFloat = 0.0
    """The weight of the KL to the reference. At 0 no reference is loaded."""
    reference: PathOrName | None = None
    """The reference's folder or hub name, for ranks of its own. If unset, the initial model."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """How the KL is estimated from sampled tokens."""
    kl_in: Literal["loss", "reward"] = "loss"
    """Where the KL term goes."""
    importance_cap: PositiveFloat | None = None
    """Caps each token's importance weight, trainer over engine. If unset, 2 with staleness or FP8."""
    dynamic_sampling: bool = False
    """Drop groups whose voters all have the same raw reward, and sample others in their place."""
    max_refills: NonNegativeInt = 3
    """Dynamic sampling may use so many times `rollout.prompts_per_step` more groups in a step."""

    @property
    def estimator_needs_critic(self) -> bool:
        return self.estimator == "gae"

    @property
    def has_kl_in_reward(self) -> bool:
        return self.kl_coef > 0 and self.kl_in == "reward"

    @property
    def has_kl_in_loss(self) -> bool:
        return self.kl_coef > 0 and self.kl_in == "loss"

    @property
    def teacher_url(self) -> str | None:
        """None unless `teacher` names a running server."""
        teacher = self.teacher or ""
        return teacher.rstrip("/") if re.match("https?://", teacher) else None


class TaskConfig(Section):
    weight: NonNegativeFloat = 1.0
    """Its share of each step's prompts is this over the sum of all weights. At 0 it is only validated."""
    data: DataConfig = DataConfig()
    """Keys of `data`, over the top level's."""
    reward: RewardConfig = RewardConfig()
    """Keys of `reward`, over the top level's."""
    rollout: RolloutConfig = RolloutConfig()
    """The cap, stop strings, turns, and environment or agent of `rollout`, over the top level's."""

    def own_keys(self, section: str) -> dict[str, Any]:
        """Those that the task sets. The others hold defaults, which do not count."""
        keys = getattr(self, section)
        return {name: value for name, value in keys if name in keys.model_fields_set}

    @field_serializer(*SECTIONS)
    def _store_only_own_keys(self, section: Section, info: SerializationInfo) -> dict[str, Any]:
        return section.model_dump(mode=info.mode, exclude_unset=True)


class Config(Section):
    model: ModelConfig = ModelConfig()
    run: RunConfig = RunConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    cluster: ClusterConfig = ClusterConfig()
    data: DataConfig = DataConfig()
    reward: RewardConfig = RewardConfig()
    rollout: RolloutConfig = RolloutConfig()
    validation: ValidationConfig = ValidationConfig()
    actor: ActorConfig = ActorConfig()
    critic: CriticConfig = CriticConfig()
    teacher: FrozenConfig = FrozenConfig()
    reference: FrozenConfig = FrozenConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    mask: MaskConfig = MaskConfig()
    tasks: dict[str, TaskConfig] = {}
    """By name, kinds of prompts that have files, rewards or caps of their own."""

    _references: dict[KeyPath, tuple[str, str]] = PrivateAttr(default_factory=dict)
    _is_of_earlier_release: bool = PrivateAttr(default=False)

    @property
    def references(self) -> dict[KeyPath, tuple[str, str]]:
        """Each `${oc.env:NAME}` that loading has resolved, with its value."""
        return self._references

    @property
    def is_of_earlier_release(self) -> bool:
        """Whether a release stored it that dropped what looked like a secret, without a placeholder."""
        return self._is_of_earlier_release

    def for_task(self, name: str) -> "Config":
        """The config as this task's prompts see it. For a name that it lacks, such as "", it is itself."""
        if name not in self.tasks:
            return self
        sections = {s: getattr(self, s).model_copy(update=self.tasks[name].own_keys(s)) for s in SECTIONS}
        return self.model_copy(update=sections | {"tasks": {}})

    @property
    def task_configs(self) -> dict[str, "Config"]:
        """By name, in alphabetical order. A run without `tasks` has one, named ""."""
        return {name: self.for_task(name) for name in sorted(self.tasks) or [""]}

    @property
    def task_weights(self) -> dict[str, float]:
        """Of the tasks that train."""
        if not self.tasks:
            return {"": 1.0}
        return {name: task.weight for name, task in sorted(self.tasks.items()) if task.weight}

    @property
    def has_validation(self) -> bool:
        """Whether training validates. A run on recorded rollouts reads no prompts at all."""
        tasks = self.task_configs.values()
        return any(task.data.validation for task in tasks) and not self.rollout.from_file

    def trainer(self, role: str) -> TrainerConfig:
        """The section `actor` or `critic`."""
        return {"actor": self.actor, "critic": self.critic}[role]

    @model_validator(mode="wrap")
    @classmethod
    def _note_release(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        config = validate(without_removed_keys(values))
        if isinstance(values, dict):
            config._is_of_earlier_release = is_of_earlier_release(values.get("data"))
        return config

    @model_validator(mode="after")
    def _refuse_contradictions(self) -> Self:
        algorithm = self.algorithm
        if algorithm.estimator == "gdpo" and not algorithm.component_weights:
            raise ValueError("algorithm.component_weights: gdpo needs the components that it trains on")
        if algorithm.estimator == "gdpo" and algorithm.has_kl_in_reward:
            raise ValueError("algorithm.kl_in: gdpo reads components, not the reward; put the KL in the loss")
        if self.cluster.colocate and self.rollout.urls:
            raise ValueError("cluster.colocate: engines given by rollout.urls cannot share the actor's GPUs")
        if self.cluster.nodes > 1 and self.cluster.address is None:
            raise ValueError("cluster.nodes: more than one node needs cluster.address")
        return self

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        for name, task in self.tasks.items():
            if not re.fullmatch(r"[\w-]+", name):
                raise ValueError(f"tasks: a name has only letters, digits, _ and -, unlike {name!r}")
            if shared := [f"rollout.{key}" for key in task.own_keys("rollout") if key not in ROLLOUT_KEYS]:
                keys = ", ".join(f"tasks.{name}.{key}" for key in shared)
                raise ValueError(f"{keys}: all tasks share it; set {', '.join(shared)}")
        if not self.task_weights:
            raise ValueError("tasks: at least one needs a weight above 0")
        for name, own in self.task_configs.items():
            prefix = task_prefix(name)
            if own.rollout.agent and own.rollout.environment:
                raise ValueError(f"{prefix}rollout.agent: takes the place of rollout.environment; unset one")
            if own.reward.overlong_buffer > own.rollout.max_new_tokens:
                raise ValueError(f"{prefix}reward.overlong_buffer: must not exceed rollout.max_new_tokens")
        return self

    @model_validator(mode="after")
    def _resolve_defaults(self) -> Self:
        if self.rollout.max_staleness and self.algorithm.importance_cap is None:
            self.algorithm.importance_cap = 2.0
        # FP8 engines sample from another model than the one that trains. A written null leaves that alone.
        holds_fp8 = self.rollout.quantization == "fp8" and not self.rollout.from_file
        if holds_fp8 and "importance_cap" not in self.algorithm.model_fields_set:
            self.algorithm.importance_cap = 2.0
        if self.run.epochs is None:  # otherwise the run's length is known once its data are
            self.resolve_decay()
        return self

    def resolve_decay(self) -> None:
        """Ends with the run each decay that has no length of its own."""
        trainers = [self.actor, self.critic] if self.algorithm.estimator_needs_critic else [self.actor]
        for trainer in trainers:
            if trainer.lr_schedule != "constant" and trainer.lr_decay_steps is None:
                # Stored, so that a longer run cannot bend the schedule.
                trainer.lr_decay_steps = self.run.steps
                trainer.model_fields_set.discard("lr_decay_steps")  # nobody asked for this value
