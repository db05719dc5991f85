"""Supervised fine-tuning: the mean cross-entropy of the assistant's turns in the data."""

from collections.abc import Iterator

from torch import Tensor

from megarl.algorithms.objectives.objective import MetricGroup, Objective
from megarl.algorithms.trained_tokens import TrainedTokens
from megarl.config.unused_keys import UnusedKeys, keys_except
from megarl.errors import InputError


class SupervisedFineTuning(Objective):
    samples_responses = False
    loss_aggregation = "token_mean"
    trains_entropy = False
    metric_groups = MetricGroup(0)

    def token_losses(self, tokens: TrainedTokens, logprobs: Tensor, entropy: Tensor) -> Tensor:
        return -logprobs

    def check(self) -> None:
        if self.config.actor.replay_experts and not self.config.rollout.from_file:
            raise InputError("actor.replay_experts: under sft, no engine chooses experts")

    def unused_keys(self) -> Iterator[UnusedKeys]:
        yield from self._unused_teacher_keys()
        keys = [
            *keys_except("rollout", "prompts_per_step", "from_file"),
            *keys_except("algorithm", "objective"),
            *keys_except("validation", "every", "before_training", "max_prompts"),
            *["data.retire_above", "data.sampler"],
            *["reward", "critic", "reference", "cluster.colocate", "mask.max_logprob_gap"],
        ]
        yield UnusedKeys(keys, "sft samples nothing, and its loss is the mean cross-entropy")
        if not self.config.rollout.from_file:  # recorded rollouts do carry these flags
            keys = [
                "mask.overlong_filtering",
                "mask.turn_limit_filtering",
                "mask.env_flags",
                "mask.keep_in_baseline",
            ]
            yield UnusedKeys(
                keys, "sft masks a row over the length limit in any case, and has no environment"
            )
