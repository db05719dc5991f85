"""Finds keys that the user has set, but that have no effect under the other settings."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from megarl.config.keys import SECTION_TYPES, changed_keys, settings_of
from megarl.config.migrations import OLD_DEFAULTS
from megarl.config.schema import Config

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UnusedKeys:
    keys: Sequence[str]  # dotted keys, or whole sections
    reason: str


# Given one task's config, says which keys have no effect on it.
type Rules = Callable[[Config], Iterable[UnusedKeys]]


def keys_except(section: str, *used: str) -> list[str]:
    """Returns all dotted keys of the section, except for those with these names."""
    return [f"{section}.{name}" for name in SECTION_TYPES[section].model_fields if name not in used]


def warn_of_unused_keys(config: Config, rules: Rules | None = None) -> None:
    for key, reason in keys_without_effect(config, rules):
        log.warning("%s has no effect: %s", key, reason)


def keys_without_effect(config: Config, rules: Rules | None = None) -> Iterator[tuple[str, str]]:
    """Yields each unused key with the reason. A top-level key is unused only if no task uses it.

    Without `rules`, it applies those that hold for every objective.
    """
    unused = {
        task: _unused_in_task(task_config, rules or _general_rules)
        for task, task_config in config.task_configs.items()
    }
    written = settings_of(config, inherited=False)
    for key in changed_keys(config.updated({"tasks": {}}), Config()):
        inheriting_tasks = [task for task in unused if f"tasks.{task}.{key}" not in written]
        if not inheriting_tasks:
            yield key, "every task sets its own"
        elif all(key in unused[task] for task in inheriting_tasks):
            yield key, unused[inheriting_tasks[0]][key]
    for task in config.tasks:
        for key, reason in unused[task].items():
            if f"tasks.{task}.{key}" in written:
                yield f"tasks.{task}.{key}", reason


def _unused_in_task(config: Config, rules: Rules) -> dict[str, str]:
    """Returns the first reason for each unused key that differs from its default."""
    findings = list(rules(config))
    reasons: dict[str, str] = {}
    for key in changed_keys(config, Config()):
        if key.removeprefix("data.") in OLD_DEFAULTS:  # an earlier release's run has these without asking
            continue
        for finding in findings:
            if any(key == unused or key.startswith(f"{unused}.") for unused in finding.keys):
                reasons.setdefault(key, finding.reason)
    return reasons


def _general_rules(config: Config) -> Iterator[UnusedKeys]:
    yield from _unused_by_source(config)
    yield from _unused_in_sampling(config)
    yield from _unused_in_algorithm(config)
    yield from _unused_in_trainer(config, "actor")
    yield from _unused_in_trainer(config, "critic")


def _unused_by_source(config: Config) -> Iterator[UnusedKeys]:
    """The rules about where the rollouts come from, and about the run as a whole."""
    engine_keys = ["rollout.engines", "rollout.tp", "rollout.sglang", "rollout.env"]
    if config.algorithm.teacher_url:
        yield UnusedKeys(["teacher"], "algorithm.teacher is a running server")
    if config.rollout.from_file:
        reward_keys = ["function", "kwargs", "special_tokens", "timeout", "workers"]
        sampling_keys = ["prompts_per_step", "samples_per_prompt", "top_p", "top_k", "stop", "order"]
        keys = [
            *engine_keys,
            *(f"reward.{key}" for key in reward_keys),
            *(f"rollout.{key}" for key in (*sampling_keys, "environment", "agent", "urls", "speculation")),
            "data",
            "validation",
            "algorithm.dynamic_sampling",
            "cluster.colocate",
        ]
        yield UnusedKeys(keys, "rollout.from_file is set")
    if config.rollout.urls:
        yield UnusedKeys(engine_keys, "rollout.urls is set")
    if config.cluster.gpus_per_node == 0:
        yield UnusedKeys(["cluster.gpu_memory_gb", "cluster.check_memory"], "there are no GPUs")
    if not config.data.validation:
        yield UnusedKeys(["validation"], "data.validation is not set")
    if "prometheus" not in config.run.loggers:
        yield UnusedKeys(["run.metrics_host", "run.metrics_port"], "run.loggers does not have prometheus")
    if not config.checkpoint.keep_last:
        yield UnusedKeys(["checkpoint.keep_best"], "every checkpoint is kept")


def _unused_in_sampling(config: Config) -> Iterator[UnusedKeys]:
    rollout = config.rollout
    if not rollout.environment:
        yield UnusedKeys(["rollout.environment_args"], "there is no environment")
    if not rollout.agent:
        yield UnusedKeys(["rollout.agent_args", "rollout.agent_host"], "there is no agent")
    if not rollout.has_turns:
        keys = ["max_turns", "max_episodes", "tool_call_parser", "reasoning_parser"]
        yield UnusedKeys([f"rollout.{key}" for key in keys], "there is no environment or agent")
    if not config.actor.replay_experts:
        yield UnusedKeys(["rollout.store_experts"], "actor.replay_experts is off")
    if not rollout.max_staleness:
        yield UnusedKeys(["rollout.order"], "rollout.max_staleness is 0")
    if not rollout.stop and not rollout.agent:
        yield UnusedKeys(["rollout.keep_stop_tokens"], "rollout.stop is empty")
    if not config.data.chat_template:
        yield UnusedKeys(["data.chat_template_args"], "data.chat_template is off")
    if not config.reward.function:
        yield UnusedKeys(["reward.kwargs"], "reward.function is not set")
    if not config.reward.overlong_buffer:
        yield UnusedKeys(["reward.overlong_penalty"], "reward.overlong_buffer is 0")


def _unused_in_algorithm(config: Config) -> Iterator[UnusedKeys]:
    algorithm, mask = config.algorithm, config.mask
    if not algorithm.kl_coef:
        yield UnusedKeys(["algorithm.kl_estimator", "algorithm.kl_in"], "algorithm.kl_coef is 0")
    if not algorithm.loss_may_read_reference:
        yield UnusedKeys(["algorithm.reference", "reference"], "algorithm.kl_coef is 0")
    if not algorithm.dynamic_sampling:
        yield UnusedKeys(["algorithm.max_refills"], "algorithm.dynamic_sampling is off")
    if algorithm.loss == "cispo":
        yield UnusedKeys(["algorithm.dual_clip"], "the loss is cispo")
    if not algorithm.estimator_needs_critic:
        yield UnusedKeys(["critic", "algorithm.bootstrap_truncated"], "the estimator is not gae")
    if ":" not in algorithm.estimator:  # a user's own estimator may read any key
        reason = f"the estimator is {algorithm.estimator}"
        if algorithm.estimator != "gdpo":
            yield UnusedKeys(["algorithm.component_weights"], reason)
        if algorithm.estimator != "gae":
            yield UnusedKeys(["algorithm.gae_lambda"], reason)
        if algorithm.estimator not in ("gae", "reinforce_pp"):
            yield UnusedKeys(["algorithm.gamma"], reason)
    if not mask.overlong_filtering:
        yield UnusedKeys(["mask.train_on_loops"], "mask.overlong_filtering is off")
    is_on = {
        "env": mask.env_flags,
        "truncated": mask.overlong_filtering,
        "out_of_turns": mask.turn_limit_filtering,
        "mismatch": mask.max_logprob_gap,
    }
    if not any(is_on.get(name, True) for name in mask.keep_in_baseline):  # a user's rule is always on
        yield UnusedKeys(["mask.keep_in_baseline"], "none of its reasons is switched on")


def _unused_in_trainer(config: Config, role: str) -> Iterator[UnusedKeys]:
    trainer = config.trainer(role)
    if trainer.tp == 1 and trainer.sequence_parallel:
        yield UnusedKeys([f"{role}.sequence_parallel"], f"{role}.tp is 1")
    if trainer.ep == 1:
        yield UnusedKeys([f"{role}.deep_ep"], f"{role}.ep is 1")
    if not trainer.lora_rank:
        yield UnusedKeys([f"{role}.lora_alpha", f"{role}.lora_targets"], f"{role}.lora_rank is 0")
    if trainer.recompute != "layers":
        yield UnusedKeys([f"{role}.recompute_layers"], f"{role}.recompute is not layers")
    if trainer.lr_schedule == "constant":
        yield UnusedKeys([f"{role}.min_lr", f"{role}.lr_decay_steps"], f"{role}.lr_schedule is constant")
