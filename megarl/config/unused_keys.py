"""Finds keys that were set but that the other settings leave without effect."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from megarl.config.migrations import OLD_DEFAULTS
from megarl.config.schema import Config
from megarl.config.schema.tasks import SECTIONS, task_may_set

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class UnusedKeys:
    keys: Sequence[str]  # dotted keys, or whole sections
    reason: str


# Given one task's config, says which keys have no effect on it.
type Rules = Callable[[Config], Iterable[UnusedKeys]]


def keys_except(section: str, *used: str) -> list[str]:
    """All keys of the section but these."""
    names = type(getattr(Config(), section)).model_fields
    return [f"{section}.{name}" for name in names if name not in used]


def warn_of_unused_keys(config: Config, rules: Rules | None = None) -> None:
    for key, reason in keys_without_effect(config, rules):
        log.warning("%s has no effect: %s", key, reason)


def settings_of(config: Config, *, inherited: bool) -> dict[str, Any]:
    """Every value by its dotted key; with `inherited`, also those that a task takes from the top level."""
    tree = config.model_dump(exclude={"tasks"})
    settings = {f"{section}.{key}": value for section in tree for key, value in tree[section].items()}
    of_tasks: dict[str, Any] = {"tasks": sorted(config.tasks)}
    for name, task in config.tasks.items():
        own = {key: value for key, value in settings.items() if inherited and task_may_set(key)}
        own |= {f"{s}.{key}": value for s in SECTIONS for key, value in task.own_keys(s).items()}
        of_tasks |= {f"tasks.{name}.{key}": value for key, value in (own | {"weight": task.weight}).items()}
    return settings | of_tasks


def changed_keys(config: Config, base: Config) -> list[str]:
    """The dotted keys whose values differ between two configs; `tasks` itself if their names do."""
    ours, theirs = (settings_of(each, inherited=True) for each in (config, base))
    written = settings_of(config, inherited=False) | settings_of(base, inherited=False)
    return [key for key in ours if key in written and key in theirs and ours[key] != theirs[key]]


def keys_without_effect(config: Config, rules: Rules | None = None) -> Iterator[tuple[str, str]]:
    """Each such key, with the reason. One at the top level is idle only if it is so for every task."""
    idle = {
        name: _idle_keys(own, (rules or _general_rules)(own)) for name, own in config.task_configs.items()
    }
    written = settings_of(config, inherited=False)
    for key in changed_keys(config.model_copy(update={"tasks": {}}), Config()):
        heirs = [name for name in idle if f"tasks.{name}.{key}" not in written]
        if not heirs:
            yield key, "every task sets its own"
        elif all(key in idle[name] for name in heirs):
            yield key, idle[heirs[0]][key]
    for name in config.tasks:
        for key, reason in idle[name].items():
            if f"tasks.{name}.{key}" in written:
                yield f"tasks.{name}.{key}", reason


def _idle_keys(config: Config, rules: Iterable[UnusedKeys]) -> dict[str, str]:
    """Of a config without tasks."""
    rules = list(rules)
    idle: dict[str, str] = {}
    for key in changed_keys(config, Config()):
        if key.removeprefix("data.") in OLD_DEFAULTS:  # an earlier release's run has them unasked
            continue
        for rule in rules:
            if any(key == prefix or key.startswith(f"{prefix}.") for prefix in rule.keys):
                idle.setdefault(key, rule.reason)
    return idle


def _general_rules(config: Config) -> list[UnusedKeys]:
    return [UnusedKeys(keys.split(), reason) for holds, keys, reason in _rules(config) if holds]


def _rules(config: Config) -> Iterator[tuple[object, str, str]]:
    """A condition, the keys or sections that it leaves idle, and the reason."""
    algorithm, rollout, mask = config.algorithm, config.rollout, config.mask
    launch = "rollout.engines rollout.tp rollout.sglang rollout.env"
    yield algorithm.teacher_url, "teacher", "algorithm.teacher is a running server"
    yield (
        rollout.from_file,
        f"{launch} data validation reward.function reward.kwargs reward.special_tokens reward.timeout "
        "reward.workers rollout.prompts_per_step rollout.samples_per_prompt rollout.top_p rollout.top_k "
        "rollout.stop rollout.order rollout.environment rollout.agent rollout.urls "
        "algorithm.dynamic_sampling cluster.colocate",
        "rollout.from_file is set",
    )
    yield config.cluster.gpus_per_node == 0, "cluster.gpu_memory_gb cluster.check_memory", "there are no GPUs"
    yield rollout.urls, launch, "rollout.urls is set"
    yield not rollout.environment, "rollout.environment_args", "there is no environment"
    yield not rollout.agent, "rollout.agent_args rollout.agent_host", "there is no agent"
    yield (
        not rollout.has_turns,
        "rollout.max_turns rollout.max_episodes rollout.tool_call_parser rollout.reasoning_parser",
        "there is no environment or agent",
    )
    yield not config.reward.function, "reward.kwargs", "reward.function is not set"
    yield not config.actor.replay_experts, "rollout.store_experts", "actor.replay_experts is off"
    yield not rollout.max_staleness, "rollout.order", "rollout.max_staleness is 0"
    yield not (rollout.stop or rollout.agent), "rollout.keep_stop_tokens", "rollout.stop is empty"
    yield not config.data.validation, "validation", "data.validation is not set"
    yield not config.data.chat_template, "data.chat_template_args", "data.chat_template is off"
    yield not config.reward.overlong_buffer, "reward.overlong_penalty", "reward.overlong_buffer is 0"
    yield not config.checkpoint.keep_last, "checkpoint.keep_best", "every checkpoint is kept"
    yield (
        not algorithm.kl_coef,
        "algorithm.kl_estimator algorithm.kl_in algorithm.reference reference",
        "algorithm.kl_coef is 0",
    )
    yield not algorithm.dynamic_sampling, "algorithm.max_refills", "algorithm.dynamic_sampling is off"
    yield algorithm.loss == "cispo", "algorithm.dual_clip", "the loss is cispo"
    yield (
        not algorithm.estimator_needs_critic,
        "critic algorithm.bootstrap_truncated",
        "the estimator is not gae",
    )
    if ":" not in algorithm.estimator:
        reason = f"the estimator is {algorithm.estimator}"
        yield algorithm.estimator != "gdpo", "algorithm.component_weights", reason
        yield algorithm.estimator != "gae", "algorithm.gae_lambda", reason
        yield algorithm.estimator not in ("gae", "reinforce_pp"), "algorithm.gamma", reason
    yield not mask.overlong_filtering, "mask.train_on_loops", "mask.overlong_filtering is off"
    switches = {"env": mask.env_flags, "truncated": mask.overlong_filtering, "mismatch": mask.max_logprob_gap}
    yield (
        not any(switches.get(reason, True) for reason in mask.keep_in_baseline),
        "mask.keep_in_baseline",
        "none of its reasons is switched on",
    )
    for role in ("actor", "critic"):
        trainer = config.trainer(role)
        yield trainer.tp == 1 and trainer.sequence_parallel, f"{role}.sequence_parallel", f"{role}.tp is 1"
        yield trainer.ep == 1, f"{role}.deep_ep", f"{role}.ep is 1"
        yield not trainer.lora_rank, f"{role}.lora_alpha {role}.lora_targets", f"{role}.lora_rank is 0"
        yield trainer.recompute != "layers", f"{role}.recompute_layers", f"{role}.recompute is not layers"
        yield (
            trainer.lr_schedule == "constant",
            f"{role}.min_lr {role}.lr_decay_steps",
            "the rate is constant",
        )
