"""Which keys may differ between a checkpoint and the run that continues from it."""

import json
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.config.migrations import OLD_DEFAULTS, with_dropped_entries
from megarl.config.schema import Config
from megarl.config.schema.tasks import split_task_key
from megarl.config.secrets import has_secret_name, without_secrets
from megarl.config.texts import change_texts, texts_in
from megarl.config.unused_keys import changed_keys, settings_of
from megarl.errors import InputError
from megarl.utils.credentials import PLACEHOLDER
from megarl.utils.env_references import KeyPath, variable_of

# How the work is laid out, which changes no result beyond rounding.
_LAYOUT = (
    "tp pp vpp cp ep etp dp sequence_parallel first_stage_layers last_stage_layers max_tokens_per_microbatch "
    "share_prompts recompute recompute_layers optimizer_offload cpu_adam overlap_grad_reduce "
    "overlap_param_gather deep_ep transformer_engine env"
)
# Whole sections, or single keys. The files may move: their contents are checked instead.
_INCIDENTAL = (
    *["checkpoint", "cluster", "validation", "model.dimensions", "actor.stream_update"],
    *(f"run.{key}" for key in ("dir", "steps", "epochs", "loggers", "start_from")),
    *(f"data.{key}" for key in ("train", "validation", "max_row_bytes", "strict")),
    *(f"reward.{key}" for key in ("timeout", "workers", "max_error_fraction")),
    *(f"rollout.{key}" for key in ("from_file", "engines", "tp", "urls", "sglang", "env")),
    *(f"rollout.{key}" for key in ("sync", "sync_bucket_mb", "quantization", "store_experts")),
    *(f"rollout.{key}" for key in ("agent_host", "max_episodes")),
    *(f"{role}.{key}" for role in ("actor", "critic", "teacher", "reference") for key in _LAYOUT.split()),
)
_OPTIMIZER = (
    "lr lr_schedule lr_warmup_steps lr_decay_steps min_lr betas weight_decay max_grad_norm minibatches "
    "epochs fp8 replay_experts"
)
_SAMPLING = (
    "prompts_per_step samples_per_prompt max_new_tokens temperature top_p top_k stop keep_stop_tokens "
    "environment environment_args agent agent_args max_turns tool_call_parser reasoning_parser "
    "max_staleness order"
)
_ALGORITHM = (
    "estimator component_weights gamma gae_lambda bootstrap_truncated loss clip_low clip_high dual_clip "
    "loss_aggregation entropy_coef kl_coef kl_estimator kl_in importance_cap dynamic_sampling max_refills"
)
# These change what the later steps learn, and nothing in a checkpoint depends on them.
_ADJUSTABLE = (
    *["mask", "reward", "data.max_prompt_tokens", "critic.warmup_steps", "critic.value_clip"],
    "weight",  # a task's
    *(f"rollout.{key}" for key in _SAMPLING.split()),
    *(f"algorithm.{key}" for key in _ALGORITHM.split()),
    *(f"{role}.{key}" for role in ("actor", "critic") for key in _OPTIMIZER.split()),
)
MAY_CHANGE = (*_INCIDENTAL, *_ADJUSTABLE)
# The mappings that are handed to users' code.
_ARGUMENTS = (("reward", "kwargs"), ("rollout", "environment_args"), ("rollout", "agent_args"))
# How a judge is reached, which changes no verdict.
_JUDGE_ACCESS = ("base_url", "api_key_env", "max_concurrency", "retries")


@dataclass(frozen=True)
class Change:
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = (json.dumps(v, ensure_ascii=False, default=str) for v in (self.before, self.after))
        return f"{self.key}: {before} -> {after}"

    @property
    def affects_training(self) -> bool:
        return not _is_among(self.key, _INCIDENTAL)


def changes_between(before: Config, after: Config) -> list[Change]:
    """Those that bear on what is learnt, or on how it is validated."""
    before, after = _comparable(completed_from(before, after)), _comparable(after)
    before, after = _with_secrets_alike(before, after), _with_secrets_alike(after, before)
    then, now = (settings_of(config, inherited=True) for config in (before, after))
    changes = [Change(key, then[key], now[key]) for key in changed_keys(after, before)]
    return [change for change in changes if change.affects_training or change.key.startswith("validation.")]


def completed_from(stored: Config, config: Config) -> Config:
    """Earlier releases dropped some arguments without a trace. Takes those from `config`."""
    if not stored.is_of_earlier_release:
        return stored
    completed = stored.model_copy(deep=True)
    for task, owner in (("", completed), *completed.tasks.items()):
        for name, key in _ARGUMENTS:
            section, given = getattr(owner, name), getattr(config.for_task(task), name)
            if not task or key in section.model_fields_set:  # else the task inherits them
                setattr(section, key, with_dropped_entries(getattr(section, key), getattr(given, key)))
    return completed


def check_resumable(
    config: Config, stored: dict[str, Any], checkpoint: Path, *, fork: bool = False
) -> list[Change]:
    """Returns what changes. Refuses all keys that cannot, at once."""
    before = Config.model_validate(stored)
    changes = changes_between(before, config)
    obstacles = {change.key: _obstacle(change, before, config, fork=fork) for change in changes}
    refused = [
        _contradiction(change, checkpoint) + obstacle
        for change in changes
        if (obstacle := obstacles[change.key]) is not None
    ]
    _refuse(refused, "start from an export of it" if fork else "choose another run.dir")
    return changes


def keep_defaults_of(before: Config, config: Config) -> None:
    """Where the recipe leaves open a key whose default has changed, the run goes on with what it had."""
    unset = OLD_DEFAULTS.keys() - config.data.model_fields_set
    config.data = config.data.model_copy(update={key: getattr(before.data, key) for key in unset})


def check_same_training(config: Config, before: Config, run: Path) -> None:
    """For a run that stands for one setting, as each of a sweep's does."""
    changes = [change for change in changes_between(before, config) if change.affects_training]
    if config.run.start_from not in (None, before.run.start_from):
        changes.append(Change("run.start_from", before.run.start_from, config.run.start_from))
    _refuse([_contradiction(change, run) for change in changes], "choose another run.dir")


def _obstacle(change: Change, before: Config, config: Config, *, fork: bool) -> str | None:
    """None if the change is possible. Otherwise the reason, where the key alone does not tell it."""
    role, _, name = change.key.partition(".")
    if change.key == "algorithm.estimator" and "gae" in (change.before, change.after):
        return " (a critic cannot join or leave)"
    if change.key == "rollout.prompts_per_step" and config.run.epochs:
        return " (run.epochs counts in batches of one size: set run.steps instead)"
    if split_task_key(change.key)[1] == "weight" and not (change.before and change.after):
        return " (a task cannot begin or cease to train)"
    is_open_decay = name == "lr_decay_steps" and name not in getattr(config, role).model_fields_set
    if is_open_decay and change.before and change.after:
        return " (it follows the run's length unless it is set: set it to either)"
    is_server = all(str(value).startswith(("http://", "https://")) for value in (change.before, change.after))
    if (change.key == "algorithm.teacher" and is_server) or (change.key == "run.seed" and fork):
        return None
    return None if _is_among(change.key, MAY_CHANGE) else ""


def _contradiction(change: Change, where: Path) -> str:
    return f"{change.key}: is {change.after!r}, but {where} was trained with {change.before!r}"


def _refuse(problems: list[str], way_out: str) -> None:
    if problems:
        cure = f"set {'them' if len(problems) > 1 else 'it'} back, or {way_out}"
        raise InputError("; ".join([*problems, cure]))


def _is_among(key: str, keys: Collection[str]) -> bool:
    key = split_task_key(key)[1]
    return key in keys or key.partition(".")[0] in keys


def _with_secrets_alike(config: Config, other: Config) -> Config:
    """A secret may be replaced by another, or move between a literal and a variable. That is no change."""
    theirs = texts_in(other)

    def alike(place: KeyPath, text: str) -> str:
        if variable_of(text) and has_secret_name(place):
            return PLACEHOLDER
        return theirs[place] if variable_of(text) and PLACEHOLDER in theirs.get(place, "") else text

    return change_texts(config, alike)


def _comparable(config: Config) -> Config:
    copy = without_secrets(config)
    for own in (copy, *copy.task_configs.values()):  # they hold the copy's own mappings
        if own.reward.function == "judge":
            for name in _JUDGE_ACCESS:
                own.reward.kwargs.pop(name, None)
    return copy
