"""Watches a run's metrics for the ways in which masks waste it, and names the likely cause."""

import statistics
from collections import deque
from collections.abc import Iterator, Mapping

from megarl.algorithms import load_objective
from megarl.config import Config

_WINDOW = 5  # steps, over which a small batch's noise averages out
_REPEAT_AFTER = 50  # steps
_MIN_GAP = 0.05  # bfloat16 alone gives 0.02 to 0.04
_CAUSES = {
    "truncated": "responses hit the cap: raise rollout.max_new_tokens, or an agent's own max_tokens",
    "mask_sample": "the environment or the reward function sets mask_sample on them",
    "prompt": "their prompts are over data.max_prompt_tokens, or have a loss_multiplier of 0",
    "reward_error": "the grader fails on them: see the `error` column of the rollouts",
    "mismatch": "mask.max_logprob_gap is below the usual gap",
    "custom": "one of mask.rules masks them",
}


class Watch:
    def __init__(self, config: Config) -> None:
        self._config = config
        self._recent: deque[Mapping[str, float]] = deque(maxlen=_WINDOW)
        self._lowest: dict[str, float] = {}  # of each metric's mean over a whole window
        self._warned_at: dict[str, int] = {}
        self._steps = 0
        # In a mix, the whole batch's figures can hide that one task is wasted.
        is_mix = len(config.task_weights) > 1
        self._tasks = {task: Watch(config.for_task(task)) for task in config.task_weights} if is_mix else {}

    def observe(self, metrics: Mapping[str, float]) -> Iterator[str]:
        """The warnings that are due after this step."""
        self._recent.append(metrics)
        self._steps += 1
        for check in (self._masked, self._too_long, self._truncation, self._gap, self._signal):
            last = self._warned_at.get(check.__name__, -_REPEAT_AFTER)
            if (warning := check()) and self._steps - last >= _REPEAT_AFTER:
                self._warned_at[check.__name__] = self._steps
                yield warning
        for task, watch in self._tasks.items():
            prefix = f"task/{task}/"
            own = {name.removeprefix(prefix): metrics[name] for name in metrics if name.startswith(prefix)}
            if own:
                yield from (f"in the task {task}, {warning}" for warning in watch.observe(own))

    def _masked(self) -> str | None:
        rows = self._mean("mask/num_samples")
        if (masked := rows - self._mean("mask/num_valid_samples")) <= rows / 2:
            return None
        reason = max(_CAUSES, key=lambda reason: self._mean(f"mask/num_{reason}_filtered"))
        return f"{masked / rows:.0%} of the rows are masked. Most likely {_CAUSES[reason]}"

    def _too_long(self) -> str | None:
        masked = self._recent[-1].get("mask/num_prompt_filtered")
        if load_objective(self._config).samples_responses or not masked:
            return None
        return (
            f"{masked} of the {self._recent[-1]['mask/num_samples']} rows do not train: they are longer than "
            "data.max_prompt_tokens or the model's context, or have a loss_multiplier of 0"
        )

    def _truncation(self) -> str | None:
        lowest, now = self._trend("rollout/truncated_fraction")
        if not self._config.mask.overlong_filtering or now < lowest + 0.15:
            return None
        return (
            f"truncation has climbed from {lowest:.0%} to {now:.0%} while it is filtered. Most likely "
            "nothing pushes back on length, as filtered rows have no gradient: raise "
            "rollout.max_new_tokens, or set reward.overlong_buffer"
        )

    def _gap(self) -> str | None:
        lowest, now = self._trend("rollout/logprob_gap")
        if now < max(2 * lowest, _MIN_GAP):
            return None
        if self._config.rollout.max_staleness:
            cause = "the policy moves far while samples wait: lower rollout.max_staleness or actor.lr"
        else:
            cause = (
                "engine and trainer round differently in a policy that has become brittle: lower actor.lr, "
                "or set algorithm.importance_cap; with experts, set actor.replay_experts"
            )
        return f"the log-prob gap has grown from {lowest:.3f} to {now:.3f}. Most likely {cause}"

    def _signal(self) -> str | None:
        groups, idle = self._mean("advantage/num_groups"), self._mean("advantage/num_groups_without_signal")
        if load_objective(self._config).uses_teacher or len(self._recent) < _WINDOW or idle <= 0.75 * groups:
            return None
        if self._mean("mask/num_valid_samples") < 2 * groups:
            cause = "they have fewer than two voters: raise rollout.samples_per_prompt, or mask less"
        else:
            cause = (
                f"the prompts are too easy or too hard (mean reward {self._mean('reward/mean'):.2f}): "
                "change the data, or set algorithm.dynamic_sampling"
            )
        return f"{idle / groups:.0%} of the groups have no signal. Most likely {cause}"

    def _mean(self, name: str) -> float:
        return statistics.fmean([step[name] for step in self._recent if name in step] or [0.0])

    def _trend(self, name: str) -> tuple[float, float]:
        """The lowest mean so far and the current one; zeros until there is a whole window."""
        if len(self._recent) < _WINDOW or not any(name in step for step in self._recent):
            return 0.0, 0.0
        now = self._mean(name)
        self._lowest[name] = min(now, self._lowest.get(name, now))
        return self._lowest[name], now
