"""Walks over all the strings in a config, down into its tasks, mappings and lists."""

from collections.abc import Callable

from megarl.config.schema.fields import Section
from megarl.utils.env_references import KeyPath, map_texts


def change_texts[S: Section](section: S, change: Callable[[KeyPath, str], str], place: KeyPath = ()) -> S:
    """A deep copy, with `change` applied to each string."""
    copy = section.model_copy()
    for key, value in section:
        if isinstance(value, Section):
            value = change_texts(value, change, (*place, key))
        elif key == "tasks":
            value = {name: change_texts(task, change, (key, name)) for name, task in value.items()}
        else:
            value = map_texts(value, change, (*place, key))
        vars(copy)[key] = value  # assigning would mark the key as set, and a task would stop inheriting it
    return copy


def texts_in(section: Section) -> dict[KeyPath, str]:
    texts: dict[KeyPath, str] = {}
    change_texts(section, texts.setdefault)
    return texts


def within_task(place: KeyPath) -> KeyPath:
    """Without a leading `tasks.NAME`."""
    return place[2:] if place[0] == "tasks" else place
