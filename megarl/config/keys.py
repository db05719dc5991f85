"""Looks up the schema and a config's values by dotted key, such as `actor.lr` or `tasks.a.data.train`."""

from collections.abc import Callable
from typing import Any

from megarl.config.schema import Config
from megarl.config.schema.section import Resume, Section, Trait
from megarl.config.schema.tasks import TASK_SECTIONS, TaskConfig, split_task_key
from megarl.utils.env_references import KeyPath, map_texts

SECTION_TYPES: dict[str, type[Section]] = {
    name: type(section) for name, section in Config() if isinstance(section, Section)
}
# For every key outside `tasks`, the types and choices that it accepts.
KINDS: dict[str, frozenset[Any]] = {
    f"{name}.{key}": section.kinds(key)
    for name, section in SECTION_TYPES.items()
    for key in section.model_fields
}


def kinds_of(key: str) -> frozenset[Any]:
    """Returns what a key, or an entry of a mapping, accepts; nothing for a section or an unknown key."""
    task, key = split_task_key(key)
    if task and key == "weight":
        return TaskConfig.kinds(key)
    kinds = KINDS.get(".".join(key.split(".")[:2]), frozenset())
    return kinds if key in KINDS else kinds - {dict}


def traits_of(key: str) -> frozenset[Resume | Trait]:
    """Returns what a key's field declares. An entry of a mapping has the traits of the mapping."""
    task, key = split_task_key(key)
    section, _, rest = key.partition(".")
    if section in SECTION_TYPES:
        return SECTION_TYPES[section].traits(rest.partition(".")[0])
    return TaskConfig.traits(key) if task else frozenset()


def resume_rule(key: str) -> Resume:
    return Resume.among(traits_of(key))


def task_may_set(key: str) -> bool:
    return Trait.PER_TASK in traits_of(key)


def may_hold_secrets(key: str) -> bool:
    """Whether the key is a free-form mapping, or lies in one. No message may repeat such a key's value."""
    kinds = kinds_of(".".join(split_task_key(key)[1].split(".")[:2]))
    return dict in kinds and bool(kinds & {str, Any})


def is_section(key: str) -> bool:
    """Whether the key holds other keys, as `data`, `tasks`, `tasks.a` and `tasks.a.data` do."""
    task, key = split_task_key(key)
    if task:
        return key in TASK_SECTIONS
    return key in Config.model_fields or key.startswith("tasks.")


def settings_of(config: Config, *, inherited: bool) -> dict[str, Any]:
    """Returns every value by its dotted key, and the tasks' names as `tasks`.

    With `inherited`, each task also lists the values that it takes from the top level.
    """
    tree = config.model_dump(exclude={"tasks"})
    top_level = {f"{section}.{key}": value for section in tree for key, value in tree[section].items()}
    settings = top_level | {"tasks": sorted(config.tasks)}
    for name, task in config.tasks.items():
        of_task = {key: value for key, value in top_level.items() if inherited and task_may_set(key)}
        for section in TASK_SECTIONS:
            of_task |= {f"{section}.{key}": value for key, value in task.own_keys(section).items()}
        of_task["weight"] = task.weight
        settings |= {f"tasks.{name}.{key}": value for key, value in of_task.items()}
    return settings


def changed_keys(config: Config, base: Config) -> list[str]:
    """Returns the dotted keys whose values differ between two configs, and `tasks` if the tasks' names do.

    A value that a task inherits in both configs is listed only once, at the top level.
    """
    new = settings_of(config, inherited=True)
    old = settings_of(base, inherited=True)
    written = settings_of(config, inherited=False) | settings_of(base, inherited=False)
    return [key for key in new if key in written and key in old and new[key] != old[key]]


def change_texts[S: Section](section: S, change: Callable[[KeyPath, str], str], path: KeyPath = ()) -> S:
    """Returns a copy in which `change` has replaced every string, also in tasks, mappings and lists."""
    values: dict[str, Any] = {}
    for key, value in section:
        if isinstance(value, Section):
            values[key] = change_texts(value, change, (*path, key))
        elif key == "tasks":
            values[key] = {name: change_texts(task, change, (key, name)) for name, task in value.items()}
        else:
            values[key] = map_texts(value, change, (*path, key))
    return section.updated(values, mark_as_set=False)  # or a task would stop inheriting its unset keys


def texts_in(config: Config) -> dict[KeyPath, str]:
    """Returns every string in the config, by its path."""
    texts: dict[KeyPath, str] = {}
    change_texts(config, texts.setdefault)
    return texts
