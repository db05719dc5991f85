"""Warns when a run's metrics show that training is being wasted, and names the likely cause."""

import statistics
from collections import deque
from collections.abc import Iterator, Mapping

from megarl.algorithms import load_objective
from megarl.config import Config

_WINDOW_STEPS = 5  # metrics are averaged over this many steps, since a small batch's are noisy
_STEPS_BETWEEN_REPEATS = 50
_WORRYING_CLIMB = 0.15  # of the share of samples that a filter masks
_HARMLESS_LOGPROB_GAP = 0.05  # bfloat16 alone gives 0.02 to 0.04
# The keys are the middle of the metric names `mask/num_..._filtered`.
_CAUSES_OF_MASKING = {
    "truncated": "responses hit the length cap: raise rollout.max_new_tokens, or your agent's max_tokens",
    "out_of_turns": "episodes run out of turns: raise rollout.max_turns",
    "mask_sample": "the environment or the reward function sets mask_sample on them",
    "prompt": "their prompts are longer than data.max_prompt_tokens, or have a loss_multiplier of 0",
    "reward_error": "the reward function fails on them: see the `error` column of the rollout files",
    "mismatch": "mask.max_logprob_gap is below this run's usual log-prob gap: raise it",
    "custom": "one of your mask.rules masks them",
}


class TrainingMonitor:
    """Is shown each step's metrics in turn. Each `_check` method returns a warning, or None."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._recent_steps: deque[Mapping[str, float]] = deque(maxlen=_WINDOW_STEPS)
        self._lowest_means: dict[str, float] = {}  # by metric
        self._last_warned: dict[str, int] = {}  # the step, by check
        self._steps_seen = 0
        # With several tasks, the whole batch's metrics can hide that one task is wasted.
        tasks = list(config.task_weights) if len(config.task_weights) > 1 else []
        self._task_monitors = {task: TrainingMonitor(config.for_task(task)) for task in tasks}

    def observe(self, metrics: Mapping[str, float]) -> Iterator[str]:
        """Takes one step's metrics, and yields the warnings that are due."""
        self._recent_steps.append(metrics)
        self._steps_seen += 1
        checks = (
            self._check_masked_share,
            self._check_supervised_lengths,
            self._check_truncation,
            self._check_turn_limit,
            self._check_logprob_gap,
            self._check_groups_without_signal,
        )
        for check in checks:
            warning = check()
            last_warned = self._last_warned.get(check.__name__, -_STEPS_BETWEEN_REPEATS)
            if warning and self._steps_seen - last_warned >= _STEPS_BETWEEN_REPEATS:
                self._last_warned[check.__name__] = self._steps_seen
                yield warning
        for task, monitor in self._task_monitors.items():
            prefix = f"task/{task}/"
            task_metrics = {
                name.removeprefix(prefix): value for name, value in metrics.items() if name.startswith(prefix)
            }
            if task_metrics:
                yield from (f"in the task {task}, {warning}" for warning in monitor.observe(task_metrics))

    def _check_masked_share(self) -> str | None:
        samples = self._mean("mask/num_samples")
        masked = samples - self._mean("mask/num_valid_samples")
        if masked <= samples / 2:
            return None
        reason = max(_CAUSES_OF_MASKING, key=lambda reason: self._mean(f"mask/num_{reason}_filtered"))
        return f"{masked / samples:.0%} of the samples are masked. Most likely {_CAUSES_OF_MASKING[reason]}"

    def _check_supervised_lengths(self) -> str | None:
        step = self._recent_steps[-1]
        masked = step.get("mask/num_prompt_filtered")
        if load_objective(self._config).samples_responses or not masked:
            return None
        return (
            f"{masked} of the {step['mask/num_samples']} rows do not train: they are longer than "
            "data.max_prompt_tokens or the model's context, or have a loss_multiplier of 0"
        )

    def _check_truncation(self) -> str | None:
        lowest, current = self._lowest_and_current_mean("rollout/truncated_fraction")
        if not self._config.mask.overlong_filtering or current < lowest + _WORRYING_CLIMB:
            return None
        return (
            f"the share of truncated samples has climbed from {lowest:.0%} to {current:.0%}. Most likely "
            "nothing penalises long responses, as mask.overlong_filtering takes them out of the loss: raise "
            "rollout.max_new_tokens, or set reward.overlong_buffer"
        )

    def _check_turn_limit(self) -> str | None:
        lowest, current = self._lowest_and_current_mean("rollout/out_of_turns_fraction")
        if not self._config.mask.turn_limit_filtering or current < lowest + _WORRYING_CLIMB:
            return None
        return (
            f"the share of episodes that run out of turns has climbed from {lowest:.0%} to {current:.0%}. "
            "Most likely nothing penalises that, as mask.turn_limit_filtering takes them out of the loss: "
            "raise rollout.max_turns, or give each turn a cost in the reward"
        )

    def _check_logprob_gap(self) -> str | None:
        lowest, current = self._lowest_and_current_mean("rollout/logprob_gap")
        if current < max(2 * lowest, _HARMLESS_LOGPROB_GAP):
            return None
        if self._config.rollout.max_staleness:
            cause = (
                "the policy changes too much between generating a sample and training on it: "
                "lower rollout.max_staleness or actor.lr"
            )
        else:
            cause = (
                "they round differently, and the policy has become sensitive to that: lower actor.lr, or set "
                "algorithm.importance_cap (importance sampling). For a mixture-of-experts model, set "
                "actor.replay_experts (routing replay)"
            )
        return (
            f"the gap between the engine's and the trainer's log-probs has grown from {lowest:.3f} to "
            f"{current:.3f}. Most likely {cause}"
        )

    def _check_groups_without_signal(self) -> str | None:
        if load_objective(self._config).uses_teacher or len(self._recent_steps) < _WINDOW_STEPS:
            return None
        groups = self._mean("advantage/num_groups")
        without_signal = self._mean("advantage/num_groups_without_signal")
        if without_signal <= 0.75 * groups:
            return None
        if self._mean("mask/num_valid_samples") < 2 * groups:
            cause = (
                "fewer than two of their samples count in the baseline: raise rollout.samples_per_prompt, "
                "or mask fewer samples"
            )
        else:
            cause = (
                f"the prompts are too easy or too hard (mean reward {self._mean('reward/mean'):.2f}): "
                "change the data, or set algorithm.dynamic_sampling"
            )
        share = without_signal / groups
        return f"{share:.0%} of the groups have no signal, as all their advantages are 0. Most likely {cause}"

    def _mean(self, name: str) -> float:
        """Returns the metric's mean over the recent steps, or 0 if none of them has it."""
        return statistics.fmean([step[name] for step in self._recent_steps if name in step] or [0.0])

    def _lowest_and_current_mean(self, name: str) -> tuple[float, float]:
        """Both are means over a whole window of steps, and are 0 until there has been one."""
        if len(self._recent_steps) < _WINDOW_STEPS or not any(name in step for step in self._recent_steps):
            return 0.0, 0.0
        current = self._mean(name)
        self._lowest_means[name] = min(current, self._lowest_means.get(name, current))
        return self._lowest_means[name], current
