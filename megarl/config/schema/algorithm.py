"""The section `algorithm`: the objective, the advantages and the loss."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from megarl.config.schema.section import PathOrName, Plugin, Resume, Section, Trait, UnitInterval


class AlgorithmConfig(Section):
    objective: Plugin = "rl"
    """What the model learns from: rewards (`rl`), the data's answers (`sft`) or a teacher (`distill`). Give
    an objective of your own as `module:Class` or `file.py:Class`."""
    teacher: PathOrName | None = None
    """The teacher for `distill`: a Hugging Face folder or hub name, or the URL of a running SGLang server. A
    resume may replace one URL with another."""
    reward_weight: NonNegativeFloat = 1.0
    """Under `distill`, the weight of the reward's advantage, which is added to the teacher's signal."""
    estimator: Annotated[Plugin, Resume.ADJUSTABLE] = "grpo"
    """The advantage estimator: `grpo`, `dr_grpo`, `rloo`, `gdpo`, `gae`, `reinforce_pp`, or your own as
    `module:name` or `file.py:name`. A resume cannot change it to or from `gae`, which has a critic."""
    component_weights: Annotated[dict[str, float], Resume.ADJUSTABLE] = {}
    """The reward components that `gdpo` trains on, with their weights."""
    gamma: Annotated[UnitInterval, Resume.ADJUSTABLE] = 1.0
    """The discount factor of `gae` and `reinforce_pp`."""
    gae_lambda: Annotated[UnitInterval, Resume.ADJUSTABLE] = 1.0
    """The lambda of `gae`."""
    bootstrap_truncated: Annotated[bool, Resume.ADJUSTABLE] = False
    """Under `gae`, use the critic's value for what would follow a truncated response, instead of 0."""
    loss: Annotated[Plugin, Resume.ADJUSTABLE] = "clipped"
    """The policy loss: `clipped` (PPO's), `gspo`, `cispo`, or your own as `module:name` or `file.py:name`."""
    loss_kwargs: Annotated[dict[str, Any], Resume.ADJUSTABLE, Trait.NO_SECRETS] = {}
    """Keyword arguments for your own loss."""
    clip_low: Annotated[UnitInterval, Resume.ADJUSTABLE] = 0.2
    """The probability ratio of the new policy to the old is clipped below at 1 minus this."""
    clip_high: Annotated[NonNegativeFloat, Resume.ADJUSTABLE] = 0.2
    """The probability ratio is clipped above at 1 plus this."""
    dual_clip: Annotated[Annotated[float, Field(gt=1)] | None, Resume.ADJUSTABLE] = None
    """Dual-clip PPO: the upper bound of the ratio for tokens with a negative advantage."""
    loss_aggregation: Annotated[
        Literal["token_mean", "sequence_mean", "constant_length"], Resume.ADJUSTABLE
    ] = "token_mean"
    """How the tokens' losses are averaged into the loss of a mini-batch."""
    entropy_coef: Annotated[NonNegativeFloat, Resume.ADJUSTABLE] = 0.0
    """The weight of the entropy bonus."""
    kl_coef: Annotated[NonNegativeFloat, Resume.ADJUSTABLE] = 0.0
    """The weight of the KL penalty against the reference model. With 0, a reference is loaded only for
    your own loss, if `reference` is set."""
    reference: PathOrName | None = None
    """The reference model's folder or hub name. It then gets ranks of its own. If unset, the reference is the
    model that the run started from."""
    kl_estimator: Annotated[Literal["k1", "k2", "k3"], Resume.ADJUSTABLE] = "k3"
    """How the KL is estimated from the sampled tokens."""
    kl_in: Annotated[Literal["loss", "reward"], Resume.ADJUSTABLE] = "loss"
    """Whether the KL penalty is added to the loss or subtracted from the reward."""
    importance_cap: Annotated[PositiveFloat | None, Resume.ADJUSTABLE] = None
    """Turns on importance sampling: each token's loss is weighted by its probability in the trainer divided
    by that in the engine, up to this cap. If unset, it is 2 with `rollout.max_staleness`, FP8 engines or one
    of the next three keys, and otherwise off."""
    importance: Annotated[Literal["truncate", "mask"], Resume.ADJUSTABLE] = "truncate"
    """Whether a ratio outside the floor and the cap is clamped (TIS), or gives a weight of 0 (IcePop)."""
    importance_floor: Annotated[NonNegativeFloat, Resume.ADJUSTABLE] = 0.0
    """The lower bound of that ratio."""
    importance_level: Annotated[Literal["token", "sequence"], Resume.ADJUSTABLE] = "token"
    """Whether each token has its own ratio, or the geometric mean of the ratios of its episode."""
    dynamic_sampling: Annotated[bool, Resume.ADJUSTABLE] = False
    """DAPO's dynamic sampling: drop a group if all its samples that count in the baseline have the same raw
    reward, and sample another prompt in its place."""
    max_refills: Annotated[NonNegativeInt, Resume.ADJUSTABLE] = 3
    """In one step, dynamic sampling may sample up to this many times `rollout.prompts_per_step` extra
    groups."""

    @property
    def estimator_needs_critic(self) -> bool:
        return self.estimator == "gae"

    @property
    def has_own_loss(self) -> bool:
        return ":" in self.loss

    @property
    def loss_may_read_reference(self) -> bool:
        return self.kl_coef > 0 or (self.has_own_loss and self.reference is not None)

    @property
    def has_kl_in_reward(self) -> bool:
        return self.kl_coef > 0 and self.kl_in == "reward"

    @property
    def has_kl_in_loss(self) -> bool:
        return self.kl_coef > 0 and self.kl_in == "loss"

    @property
    def teacher_url(self) -> str | None:
        """The teacher's URL, or None if `teacher` does not name a running server."""
        teacher = self.teacher or ""
        return teacher.rstrip("/") if re.match("https?://", teacher) else None
