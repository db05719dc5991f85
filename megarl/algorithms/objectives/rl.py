"""Reinforcement learning: a policy-gradient loss on advantages. GRPO, DAPO and PPO are its settings."""

from collections.abc import Iterator

from torch import Tensor

from megarl.algorithms.advantages import add_advantages, estimator_reads_tokens, is_group_estimator
from megarl.algorithms.importance import add_episode_ratios, importance_weights, needs_episode_ratios
from megarl.algorithms.kl import kl_estimate, kl_loss
from megarl.algorithms.objectives.objective import MetricGroup, Objective
from megarl.algorithms.policy_losses import PolicyTokens, policy_loss
from megarl.algorithms.trained_tokens import TrainedTokens
from megarl.batch import Batch
from megarl.config.unused_keys import UnusedKeys


class ReinforcementLearning(Objective):
    needs_old_logprobs = True

    @property
    def uses_critic(self) -> bool:
        return self.config.algorithm.estimator_needs_critic

    @property
    def uses_reference(self) -> bool:
        return self.config.algorithm.loss_may_read_reference

    def unused_keys(self) -> Iterator[UnusedKeys]:
        return self._unused_teacher_keys()

    def required_fields(self, batch: Batch, step: int) -> dict[str, Tensor]:
        # A masked row that counts in the baseline still needs whatever its advantage is computed from.
        fields = {}
        if self.config.algorithm.has_kl_in_reward:
            fields["old_logprobs"] = batch.votes
            fields["ref_logprobs"] = batch.votes
        elif self.uses_reference and self.trains_actor(step):
            fields["ref_logprobs"] = batch.sample_mask > 0
        if needs_episode_ratios(self.config) and self.trains_actor(step):
            fields.setdefault("old_logprobs", batch.sample_mask > 0)
        if self.uses_critic:
            fields["values"] = batch.votes
        return fields

    def add_targets(self, batch: Batch) -> Batch:
        if needs_episode_ratios(self.config) and "old_logprobs" in batch:
            batch = add_episode_ratios(batch)
        return self.add_advantages(batch)

    def add_advantages(self, batch: Batch) -> Batch:
        return add_advantages(batch, self.config)

    @property
    def targets_read_tokens(self) -> bool:
        return estimator_reads_tokens(self.config) or needs_episode_ratios(self.config)

    def trains_actor(self, step: int) -> bool:
        return not self.uses_critic or step > self.config.critic.warmup_steps

    def may_have_gradient(self, batch: Batch) -> Tensor | bool:
        """Every built-in policy loss is a multiple of the advantage, so an advantage of 0 gives none."""
        algorithm = self.config.algorithm
        if algorithm.entropy_coef or algorithm.has_kl_in_loss or algorithm.has_own_loss:
            return True
        if "token_advantages" in batch:
            return batch.token_advantages.any()
        return batch.advantage != 0

    def why_not_streamed(self) -> str | None:
        if is_group_estimator(self.config):
            return None
        return f"the estimator {self.config.algorithm.estimator} may look beyond a group"

    @property
    def trains_entropy(self) -> bool:
        return self.config.algorithm.entropy_coef > 0 or self.config.algorithm.has_own_loss

    def token_losses(self, tokens: TrainedTokens, logprobs: Tensor, entropy: Tensor) -> Tensor:
        algorithm, batch = self.config.algorithm, tokens.batch
        # With one optimizer step for each batch, the weights are still the old ones.
        old_logprobs = tokens.per_token(batch.old_logprobs) if "old_logprobs" in batch else logprobs.detach()
        advantages = self.token_advantages(tokens, old_logprobs)
        policy_tokens = PolicyTokens(logprobs, entropy, old_logprobs, advantages, tokens)
        losses, clipped = policy_loss(policy_tokens, self.config)
        tokens.log("clip_fraction", clipped)
        tokens.log("approx_kl", kl_estimate(old_logprobs, logprobs.detach(), "k3"))

        if algorithm.importance_cap is not None:
            losses = losses * importance_weights(tokens, old_logprobs, self.config)
        if algorithm.entropy_coef:
            losses = losses - algorithm.entropy_coef * entropy
        if algorithm.has_kl_in_loss:
            ref_logprobs = tokens.per_token(batch.ref_logprobs)
            losses = losses + algorithm.kl_coef * kl_loss(logprobs, ref_logprobs, algorithm.kl_estimator)
        return losses

    def token_advantages(self, tokens: TrainedTokens, old_logprobs: Tensor) -> Tensor:
        if "token_advantages" in tokens.batch:
            return tokens.per_token(tokens.batch.token_advantages)
        return tokens.per_row(tokens.batch.advantage)

    def describe_loss(self) -> Iterator[str]:
        algorithm = self.config.algorithm
        yield f"estimator {algorithm.estimator}"
        bounds = f" ({1 - algorithm.clip_low:g} to {1 + algorithm.clip_high:g})"
        yield f"loss {algorithm.loss}{'' if algorithm.has_own_loss else bounds}"
        yield self.loss_aggregation
        yield f"KL {algorithm.kl_coef:g} in the {algorithm.kl_in}" if algorithm.kl_coef else "no KL"
        if algorithm.entropy_coef:
            yield f"entropy bonus {algorithm.entropy_coef:g}"
        if algorithm.importance_cap:
            kind = "masked" if algorithm.importance == "mask" else "truncated"
            bounds = f"{algorithm.importance_floor:g} to {algorithm.importance_cap:g}"
            yield f"{kind} importance sampling by {algorithm.importance_level} ({bounds})"
        if algorithm.dynamic_sampling:
            yield "dynamic sampling"

    @property
    def metric_groups(self) -> MetricGroup:
        return MetricGroup.ALL
