"""The schema by dotted key, and what to say of a key or a value that it refuses."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from megarl.config.other_trainers import advice_for
from megarl.config.schema import Config, TaskConfig
from megarl.config.schema.tasks import SECTIONS, split_task_key, task_may_set
from megarl.errors import InputError, suggest

KINDS: dict[str, frozenset[Any]] = {
    f"{section}.{key}": field.default.kinds(key)
    for section, field in Config.model_fields.items()
    if section != "tasks"
    for key in type(field.default).model_fields
}
_FROZEN = ("teacher.", "reference.")  # their keys are named after those of `model` and `actor`


def kinds_of(key: str) -> frozenset[Any]:
    """What a key, or an entry of one that is a mapping, admits. Empty for a section or an unknown key."""
    task, key = split_task_key(key)
    if task and key == "weight":
        return TaskConfig.kinds(key)
    kinds = KINDS.get(".".join(key.split(".")[:2]), frozenset())
    return kinds if key in KINDS else kinds - {dict}


def may_hold_secrets(key: str) -> bool:
    """Whether it is a free-form mapping or a part of one. No message repeats such a value."""
    kinds = kinds_of(".".join(split_task_key(key)[1].split(".")[:2]))
    return dict in kinds and bool(kinds & {str, Any})


def is_section(key: str) -> bool:
    """Whether it holds keys, as `data`, `tasks`, `tasks.a` and `tasks.a.data` do."""
    task, key = split_task_key(key)
    if task:
        return key in SECTIONS
    return key in Config.model_fields or key.startswith("tasks.")


def refuse_flags(arguments: Sequence[str]) -> None:
    """Answers `--flags` that are no options of the command: slime's, or our own keys with dashes."""
    problems = []
    for flag in (argument.partition("=")[0] for argument in arguments if argument.startswith("--")):
        key = flag.removeprefix("--") if kinds_of(flag.removeprefix("--")) else "key"
        usage = f"a setting is written {key}=value, and --help lists the options"
        problems.append(f"{flag}: no such option; {advice_for(flag) or usage}")
    if problems:
        raise InputError(_listed(problems))


def describe(error: ValidationError) -> str:
    """Every unknown key, since a ported recipe has many; otherwise the first bad value."""
    unknown = []
    for problem in error.errors():
        if problem["type"] == "extra_forbidden":
            path = [str(part) for part in problem["loc"]]
            unknown += [_unknown_key(key, path) for key in _leaves(".".join(path), problem["input"])]
    return _listed(unknown) if unknown else _bad_value(error.errors()[0])


def _listed(problems: list[str]) -> str:
    if len(problems) == 1:
        return problems[0]
    return "\n  ".join([f"{len(problems)} settings are unknown:", *problems])


def _leaves(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict) and value:
        for name, inner in value.items():
            yield from _leaves(f"{key}.{name}", inner)
    else:
        yield key


def _unknown_key(key: str, path: list[str]) -> str:
    """`path` leads to the first part of `key` that the schema lacks."""
    if path[0] == "tasks":
        return f"{key}: unknown key{_hint_within_task(key, path[2:])}"
    section, _, name = key.partition(".")
    if len(path) == 1 and "." in path[0] and kinds_of(key):
        return f"{key}: write it as `{name}` inside the section `{section}`"
    if advice := advice_for(key):
        return f"{key}: unknown key; {advice}"
    return f"{key}: unknown key{_hint(key, path)}"


def _hint(key: str, path: list[str]) -> str:
    namesakes = [known for known in KINDS if known.endswith(f".{path[-1]}")]
    if len(path) == 1 and key != path[0]:
        return suggest(path[0], Config.model_fields) or _moved(key.rpartition(".")[2])
    if len(path) == 1:
        return _moved(key) or suggest(key, Config.model_fields)
    if path[0] == "validation" and len(namesakes) == 1 and namesakes[0].startswith(("rollout.", "reward.")):
        return f"; validation has none of its own, and shares {namesakes[0]} with training"
    opposites = (key.replace("min_", "max_"), key.replace("max_", "min_"))
    own = [known for known in KINDS if known.startswith(f"{path[0]}.") and known not in opposites]
    return suggest(".".join(path), own) or _moved(path[-1])


def _hint_within_task(key: str, path: list[str]) -> str:
    """`path` starts below the task's name."""
    task, own = split_task_key(key)
    allowed = [known for known in KINDS if task_may_set(known)]
    section, _, name = own.partition(".")
    if len(path) == 1 and section in SECTIONS:
        return f"; write it as `{name}` inside the task's section `{section}`"
    if len(path) == 1 and section in Config.model_fields:
        return f"; all tasks share `{section}`, so set it at the top level"
    homes = [known for known in allowed if known.endswith(f".{path[-1]}")]
    if len(path) == 1:
        nearest = suggest(path[0], TaskConfig.model_fields)
    else:
        nearest = suggest(".".join(path), [known for known in allowed if known.startswith(f"{section}.")])
    if len(homes) == 1 and not nearest:
        return f"; did you mean {task}{homes[0]}?"
    return nearest or (f"; a task has {', '.join(TaskConfig.model_fields)}" if len(path) == 1 else "")


def _moved(name: str) -> str:
    """A key that stands in the wrong section. One of the critic's is never a slip for another model's."""
    homes = [known for known in KINDS if known.endswith(f".{name}") and not known.startswith(_FROZEN)]
    return f"; did you mean {homes[0]}?" if len(homes) == 1 and not homes[0].startswith("critic.") else ""


def _bad_value(problem: ErrorDetails) -> str:
    key, value = ".".join(str(part) for part in problem["loc"]), problem["input"]
    message = problem["msg"].removeprefix("Value error, ")
    if not key:
        return message
    if problem["type"] == "value_error":
        return f"{key}: {message}"
    if problem["type"] == "model_type":
        message = "is a section of keys"
    cure = ""
    if problem["type"] in ("model_type", "dict_type") and re.match(r"[\w.-]+[:=][^ ]", str(value)):
        cure = "; write `name: value`, with an ordinary space after the colon"
    if problem["type"] == "string_type":
        cure = "; put text in quotes"
    given = "" if may_hold_secrets(key) else f", not {value!r}"
    return f"{key}: {message[0].lower()}{message[1:]}{given}{cure}"
