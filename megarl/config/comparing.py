"""Compares a run's config with a stored one, and decides whether the run may resume from it.

Each key declares on its field whether a resume may change it: see `Resume` in `schema/section.py`.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.config.keys import change_texts, changed_keys, resume_rule, settings_of, task_may_set, texts_in
from megarl.config.migrations import KEYS_WITH_DROPPED_ENTRIES, OLD_DEFAULTS, with_dropped_entries
from megarl.config.schema import Config
from megarl.config.schema.section import Resume
from megarl.config.schema.tasks import split_task_key, task_prefix
from megarl.config.secrets import has_secret_name, without_secrets
from megarl.errors import InputError
from megarl.utils.credentials import PLACEHOLDER
from megarl.utils.env_references import KeyPath, variable_of


@dataclass(frozen=True)
class Change:
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before = json.dumps(self.before, ensure_ascii=False, default=str)
        after = json.dumps(self.after, ensure_ascii=False, default=str)
        return f"{self.key}: {before} -> {after}"

    @property
    def affects_training(self) -> bool:
        return resume_rule(self.key) is not Resume.FREE

    @property
    def affects_validation(self) -> bool:
        return split_task_key(self.key)[1].startswith("validation.")


def changes_between(before: Config, after: Config) -> list[Change]:
    """Returns the changes that affect what the model learns, or how it is validated."""
    before = _comparable(completed_from(before, after))
    after = _comparable(after)
    before, after = _with_secrets_alike(before, after), _with_secrets_alike(after, before)
    old = settings_of(before, inherited=True)
    new = settings_of(after, inherited=True)
    changes = [Change(key, old[key], new[key]) for key in changed_keys(after, before)]
    return [change for change in changes if change.affects_training or change.affects_validation]


def check_resumable(
    config: Config, stored: dict[str, Any], checkpoint: Path, *, fork: bool = False
) -> list[Change]:
    """Returns the changes since the checkpoint, or raises one InputError that lists all forbidden ones."""
    changes = changes_between(Config.model_validate(stored), config)
    problems = []
    for change in changes:
        if reason := _why_this_value_is_refused(change, config):
            problems.append(f"{_describe_conflict(change, checkpoint)} ({reason})")
        elif not _may_change(change, fork=fork):
            problems.append(_describe_conflict(change, checkpoint))
    _refuse(problems, "start from an export of it" if fork else "choose another run.dir")
    return changes


def is_another_task(before: Config, after: Config, task: str) -> bool:
    """Whether a fork has changed the task in a way that a resume could not."""
    after = without_secrets(after)  # first, since references are known by their path under `tasks`
    changes = changes_between(before.for_task(task), after.for_task(task))
    return any(task_may_set(change.key) and resume_rule(change.key) is Resume.FIXED for change in changes)


def check_same_training(config: Config, before: Config, run: Path) -> None:
    """Refuses every change that affects training. A sweep's run must keep its settings from start to end."""
    changes = [change for change in changes_between(before, config) if change.affects_training]
    if config.run.start_from not in (None, before.run.start_from):
        changes.append(Change("run.start_from", before.run.start_from, config.run.start_from))
    _refuse([_describe_conflict(change, run) for change in changes], "choose another run.dir")


def with_defaults_of(stored: Config, config: Config) -> Config:
    """Returns `config` with the stored run's value for each unset key whose default has changed since."""
    unset = OLD_DEFAULTS.keys() - config.data.model_fields_set
    return config.updated({f"data.{key}": getattr(stored.data, key) for key in unset})


def completed_from(stored: Config, config: Config) -> Config:
    """Returns `stored` with the arguments that an earlier release left out of it, taken from `config`."""
    if not stored.is_of_earlier_release:
        return stored
    stored_values = settings_of(stored, inherited=False)
    completed = {}
    for task in ("", *stored.tasks):
        given = settings_of(config.for_task(task), inherited=False)
        for key in KEYS_WITH_DROPPED_ENTRIES:
            full_key = task_prefix(task) + key
            if full_key in stored_values:  # otherwise the task inherits it
                completed[full_key] = with_dropped_entries(stored_values[full_key], given[key])
    return stored.updated(completed, mark_as_set=False)


def _why_this_value_is_refused(change: Change, config: Config) -> str | None:
    """Some keys that a resume may adjust still cannot take every value."""
    if change.key == "algorithm.estimator" and "gae" in (change.before, change.after):
        return "a critic cannot be added or removed"
    if change.key == "actor.mtp_coef" and not change.after:
        return "the MTP layer that has been trained would be lost, so keep this above 0"
    if change.key == "rollout.prompts_per_step" and config.run.epochs:
        return "run.epochs is counted in batches of one size, so set run.steps instead"
    if (
        split_task_key(change.key)[1] == "weight"
        and not (change.before and change.after)
        and config.run.epochs
    ):
        return "run.epochs is counted in the prompts of the tasks that train, so set run.steps instead"
    role, _, name = change.key.partition(".")
    follows_run_length = name == "lr_decay_steps" and name not in config.trainer(role).model_fields_set
    if follows_run_length and change.before and change.after:
        return "while it is unset it follows the run's length, so set it to one of these two values"
    return None


def _may_change(change: Change, *, fork: bool) -> bool:
    if change.key == "algorithm.teacher":  # a teacher's server may move
        return all(str(value).startswith(("http://", "https://")) for value in (change.before, change.after))
    if fork and (change.key in ("run.seed", "tasks") or task_may_set(change.key)):
        return True
    return resume_rule(change.key) is not Resume.FIXED


def _describe_conflict(change: Change, where: Path) -> str:
    return f"{change.key}: is {change.after!r}, but {where} was trained with {change.before!r}"


def _refuse(problems: list[str], alternative: str) -> None:
    if problems:
        fix = f"set {'them' if len(problems) > 1 else 'it'} back, or {alternative}"
        raise InputError("; ".join([*problems, fix]))


def _comparable(config: Config) -> Config:
    """Returns the config without its secrets, and without the settings for reaching a reward's server."""
    config = without_secrets(config)
    changes = {}
    for task, task_config in {"": config, **config.task_configs}.items():
        reward = task_config.reward
        if reward.kwargs_that_affect_rewards != reward.kwargs:
            has_own_kwargs = task and "kwargs" in config.tasks[task].own_keys("reward")
            prefix = task_prefix(task) if has_own_kwargs else ""
            changes[f"{prefix}reward.kwargs"] = reward.kwargs_that_affect_rewards
    return config.updated(changes)


def _with_secrets_alike(config: Config, other: Config) -> Config:
    """Makes a secret compare equal to another secret, whether each is a literal or a reference."""
    other_texts = texts_in(other)

    def alike(path: KeyPath, text: str) -> str:
        if not variable_of(text):
            return text
        if has_secret_name(path):
            return PLACEHOLDER
        return other_texts[path] if PLACEHOLDER in other_texts.get(path, "") else text

    return change_texts(config, alike)
