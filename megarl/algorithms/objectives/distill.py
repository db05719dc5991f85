"""On-policy distillation: the student samples, and a teacher scores every sampled token.

A token's advantage is the teacher's log-prob of it minus the student's. A reward is optional. With one,
`algorithm.reward_weight` times the reward's advantage is added.
"""

from collections.abc import Iterator
from urllib.parse import urlsplit

import torch
from torch import Tensor

from megarl.algorithms.advantages import add_advantages
from megarl.algorithms.objectives.objective import MetricGroup
from megarl.algorithms.objectives.rl import ReinforcementLearning
from megarl.algorithms.trained_tokens import TrainedTokens
from megarl.batch import Batch
from megarl.config.unused_keys import UnusedKeys
from megarl.errors import InputError


class Distillation(ReinforcementLearning):
    uses_teacher = True

    @property
    def needs_reward(self) -> bool:
        tasks = self.config.task_configs.values()
        return any(task.reward.function or task.rollout.has_turns for task in tasks)

    @property
    def _may_have_rewards(self) -> bool:
        """Recorded rollouts may bring their own."""
        return self.needs_reward or bool(self.config.rollout.from_file)

    def check(self) -> None:
        algorithm = self.config.algorithm
        if not algorithm.teacher:
            raise InputError(
                "algorithm.teacher: distill needs a model's path, or the URL of an SGLang server"
            )
        if algorithm.teacher_url:
            self._check_server(algorithm.teacher_url)
        if self._may_have_rewards:
            return
        fix = "set reward.function too"
        if algorithm.dynamic_sampling:
            raise InputError(f"algorithm.dynamic_sampling: without a reward it would drop every group; {fix}")
        if self.uses_critic:
            raise InputError(
                f"algorithm.estimator: without a reward, gae's critic has nothing to learn; {fix}"
            )

    def _check_server(self, url: str) -> None:
        if "@" in urlsplit(url).netloc or "?" in url:
            raise InputError(
                "algorithm.teacher: the URL takes no user, password or query; put a key in MEGARL_ENGINE_KEY"
            )
        if self.config.rollout.temperature != 1:
            raise InputError(
                "rollout.temperature: an SGLang server scores given tokens only at a temperature of 1; "
                "sample at 1, or give algorithm.teacher as a model's path"
            )
        engines = [engine.rstrip("/").rpartition("://")[2] for engine in self.config.rollout.urls]
        if url.partition("://")[2] in engines:
            raise InputError("algorithm.teacher: is one of rollout.urls, whose weights the run would replace")

    def unused_keys(self) -> Iterator[UnusedKeys]:
        if not self._may_have_rewards:
            yield UnusedKeys(["algorithm.reward_weight"], "there is no reward")

    def required_fields(self, batch: Batch, step: int) -> dict[str, Tensor]:
        return super().required_fields(batch, step) | {"teacher_logprobs": batch.sample_mask > 0}

    def add_advantages(self, batch: Batch) -> Batch:
        """Adds the reward's part of the advantages. A sample without a reward stays out of the baseline."""
        rewarded = batch.replace(votes=batch.votes & batch.reward.isfinite())
        estimated = add_advantages(rewarded, self.config, scale=self.config.algorithm.reward_weight)
        return estimated.replace(votes=batch.votes)

    def may_have_gradient(self, batch: Batch) -> Tensor | bool:
        return True

    def token_advantages(self, tokens: TrainedTokens, old_logprobs: Tensor) -> Tensor:
        """The teacher's part is added here, because the update's own pass gives the student's log-probs."""
        teacher_logprobs = tokens.per_token(tokens.batch.teacher_logprobs)
        return super().token_advantages(tokens, old_logprobs) + (teacher_logprobs - old_logprobs)

    def describe_loss(self) -> Iterator[str]:
        yield f"distillation from {self.config.algorithm.teacher}"
        yield from super().describe_loss()

    @property
    def metric_groups(self) -> MetricGroup:
        return MetricGroup.ALL if self._may_have_rewards else MetricGroup.ALL & ~MetricGroup.REWARDS

    def for_report(self, batch: Batch) -> Batch:
        """Adds the teacher's part to the advantages, so that they are those which the loss followed.

        Where the trainer's log-probs are not known, the engine's stand in.
        """
        mask = batch.response_mask
        trains = mask.values & mask.spread(batch.sample_mask > 0)
        teacher = batch.teacher_logprobs.values if "teacher_logprobs" in batch else torch.nan
        student = batch.logprobs.values
        if "old_logprobs" in batch:
            student = batch.old_logprobs.values.where(batch.old_logprobs.values.isfinite(), student)
        teacher_part = (teacher - student).double().where(trains, 0)
        if lacking := int(mask.like(~teacher_part.isfinite()).any().sum()):
            raise InputError(
                "algorithm.objective: distill needs finite teacher_logprobs, and old_logprobs or logprobs, "
                f"which {lacking} unmasked rows lack"
            )
        if "token_advantages" in batch:
            reward_part = batch.token_advantages.values
        else:
            reward_part = mask.spread(batch.advantage)
        advantages = mask.like(teacher_part + reward_part.where(trains, 0))
        return batch.without("advantage").replace(token_advantages=advantages)
