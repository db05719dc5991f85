"""Turns the schema's validation errors into messages that name the key and suggest a fix."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from megarl.config.keys import KINDS, SECTION_TYPES, kinds_of, may_hold_secrets, task_may_set
from megarl.config.other_trainers import advice_for
from megarl.config.schema import Config
from megarl.config.schema.frozen_models import FrozenModelConfig
from megarl.config.schema.tasks import TASK_SECTIONS, TaskConfig, split_task_key
from megarl.errors import InputError, suggest


def refuse_flags(arguments: Sequence[str]) -> None:
    """Refuses `--flags` among the overrides. They are likely slime's flags, or our keys with dashes."""
    problems = []
    for argument in arguments:
        if not argument.startswith("--"):
            continue
        flag = argument.partition("=")[0]
        name = flag.removeprefix("--")
        key = name if kinds_of(name) else "key"
        usage = f"a setting is written {key}=value, and --help lists the options"
        problems.append(f"{flag}: no such option; {advice_for(flag) or usage}")
    if problems:
        raise InputError(_list_unknown(problems))


def describe_validation_error(error: ValidationError) -> str:
    """Lists all unknown keys, since a ported recipe has many. Otherwise names the first bad value."""
    unknown = []
    for problem in error.errors():
        if problem["type"] == "extra_forbidden":
            path = [str(part) for part in problem["loc"]]
            for key in _leaf_keys(".".join(path), problem["input"]):
                unknown.append(_describe_unknown_key(key, path))
    return _list_unknown(unknown) if unknown else _describe_bad_value(error.errors()[0])


def _list_unknown(problems: list[str]) -> str:
    if len(problems) == 1:
        return problems[0]
    return "\n  ".join([f"{len(problems)} settings are unknown:", *problems])


def _leaf_keys(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _leaf_keys(f"{key}.{name}", inner)
    else:
        yield key


def _describe_unknown_key(key: str, path: list[str]) -> str:
    """`path` holds the parts of `key`, up to the first one that the schema does not have."""
    if path[0] == "tasks":
        return f"{key}: unknown key{_hint_within_task(key, path[2:])}"
    section, _, name = key.partition(".")
    if len(path) == 1 and "." in path[0] and kinds_of(key):  # a dotted key in a YAML file
        return f"{key}: write it as `{name}` inside the section `{section}`"
    if advice := advice_for(key):
        return f"{key}: unknown key; {advice}"
    return f"{key}: unknown key{_hint(key, path)}"


def _hint(key: str, path: list[str]) -> str:
    if len(path) == 1 and key != path[0]:  # an unknown section
        return suggest(path[0], Config.model_fields) or _hint_at_other_section(key.rpartition(".")[2])
    if len(path) == 1:  # a name outside any section
        return _hint_at_other_section(key) or suggest(key, Config.model_fields)
    same_name = _keys_named(path[-1])
    if path[0] == "validation" and len(same_name) == 1 and same_name[0].startswith(("rollout.", "reward.")):
        return f"; validation has none of its own, and shares {same_name[0]} with training"
    opposites = (key.replace("min_", "max_"), key.replace("max_", "min_"))
    in_section = [known for known in KINDS if known.startswith(f"{path[0]}.") and known not in opposites]
    return suggest(".".join(path), in_section) or _hint_at_other_section(path[-1])


def _hint_within_task(key: str, path: list[str]) -> str:
    """`path` starts after the task's name."""
    task, key_in_task = split_task_key(key)
    section, _, name = key_in_task.partition(".")
    if len(path) == 1 and section in TASK_SECTIONS:
        return f"; write it as `{name}` inside the task's section `{section}`"
    if len(path) == 1 and section in Config.model_fields:
        return f"; all tasks share `{section}`, so set it at the top level"
    if len(path) == 1:
        candidates = list(TaskConfig.model_fields)
    else:
        candidates = [known for known in KINDS if known.startswith(f"{section}.") and task_may_set(known)]
    if nearest := suggest(".".join(path), candidates):
        return nearest
    same_name = [known for known in _keys_named(path[-1]) if task_may_set(known)]
    if same_name:
        return f"; did you mean {' or '.join(task + known for known in same_name)}?"
    return f"; a task has {', '.join(TaskConfig.model_fields)}" if len(path) == 1 else ""


def _hint_at_other_section(name: str) -> str:
    """Suggests the one section that has a key of this name."""
    # The teacher and the reference only repeat the keys of `model` and `actor`.
    keys = [key for key in _keys_named(name) if SECTION_TYPES[key.partition(".")[0]] is not FrozenModelConfig]
    # Someone who sets `actor.value_clip` does not mean the critic.
    if len(keys) == 1 and not keys[0].startswith("critic."):
        return f"; did you mean {keys[0]}?"
    return ""


def _keys_named(name: str) -> list[str]:
    return [key for key in KINDS if key.endswith(f".{name}")]


def _describe_bad_value(problem: ErrorDetails) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    message = problem["msg"].removeprefix("Value error, ")
    if not key:  # one of `Config`'s own validators, which name their keys
        return message
    if problem["type"] == "value_error":
        return f"{key}: {message}"
    if problem["type"] == "model_type":
        message = "is a section of keys"
    value = problem["input"]
    hint = ""
    if problem["type"] in ("model_type", "dict_type") and re.match(r"[\w.-]+[:=][^ ]", str(value)):
        hint = "; write `name: value`, with an ordinary space after the colon"
    if problem["type"] == "string_type":
        hint = "; put text in quotes"
    given = "" if may_hold_secrets(key) else f", not {value!r}"
    return f"{key}: {message[0].lower()}{message[1:]}{given}{hint}"
