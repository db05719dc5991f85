"""References to environment variables. A setting that is exactly `${oc.env:NAME}` stands for NAME's value."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from megarl.errors import InputError
from megarl.utils.credentials import is_secret_name, remember_secrets

type Place = tuple[str | int, ...]  # the names and list positions that lead to a value

_REFERENCE = re.compile(r"\$\{oc\.env:([A-Za-z_]\w*)\}")


def variable_of(value: object) -> str | None:
    """The name of the variable that a value refers to. None if it is no reference."""
    match = _REFERENCE.fullmatch(value) if isinstance(value, str) else None
    return match[1] if match else None


def map_texts(value: Any, change: Callable[[Place, str], str], place: Place = ()) -> Any:
    """A copy of nested mappings and lists, with `change` applied to each string among the values."""
    if isinstance(value, dict):
        return {name: map_texts(entry, change, (*place, str(name))) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_texts(item, change, (*place, index)) for index, item in enumerate(value))
    return change(place, value) if isinstance(value, str) else value


def key_of(place: Place) -> str:
    """The dotted key that sets the value. A list is set whole."""
    end = next((index for index, part in enumerate(place) if isinstance(part, int)), len(place))
    return ".".join(map(str, place[:end]))


def resolve_references(value: Any, key: str, environment: Mapping[str, str] = os.environ) -> Any:
    """The value of the setting `key`, with each reference in it replaced from this process's environment."""

    def resolve(place: Place, text: str) -> str:
        if variable := variable_of(text):
            if variable not in environment:
                host = os.uname().nodename
                raise InputError(f"{key_of(place)}: the environment variable {variable} is not set on {host}")
            text = environment[variable]
        # So that an error of the code that gets it cannot bring it into a log or a rollout file.
        if any(is_secret_name(str(name)) for name in (*place[1:], variable or "")):
            remember_secrets([text])
        return text

    return map_texts(value, resolve, (key,))


def with_variables(inherited: Mapping[str, str], env: dict[str, str], key: str) -> dict[str, str]:
    """An environment after the setting `key`, whose references may also name its other variables."""
    environment = {**inherited, **{name: text for name, text in env.items() if not variable_of(text)}}
    return environment | resolve_references(env, key, environment)
