"""References to environment variables. A setting that is exactly `${oc.env:NAME}` stands for NAME's value."""

import os
import re
from collections.abc import Callable, Mapping
from typing import Any

from megarl.errors import InputError
from megarl.utils.credentials import is_secret_name, remember_secrets

type KeyPath = tuple[str | int, ...]  # the names and list positions that lead to a value

_REFERENCE = re.compile(r"\$\{oc\.env:([A-Za-z_]\w*)\}")


def variable_of(value: object) -> str | None:
    """Returns the name of the variable that a value refers to, or None if it is not a reference."""
    match = _REFERENCE.fullmatch(value) if isinstance(value, str) else None
    return match[1] if match else None


def map_texts(value: Any, change: Callable[[KeyPath, str], str], path: KeyPath = ()) -> Any:
    """Copies nested mappings and lists, with `change` applied to each string among the values."""
    if isinstance(value, dict):
        return {name: map_texts(entry, change, (*path, str(name))) for name, entry in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(map_texts(item, change, (*path, index)) for index, item in enumerate(value))
    return change(path, value) if isinstance(value, str) else value


def key_of(path: KeyPath) -> str:
    """Returns the dotted config key of a path. It stops at a list, since an override sets a list whole."""
    end = next((index for index, part in enumerate(path) if isinstance(part, int)), len(path))
    return ".".join(map(str, path[:end]))


def resolve_references(value: Any, key: str, environment: Mapping[str, str] = os.environ) -> Any:
    """Returns `value`, the setting `key`, with each reference in it replaced by its variable's value."""

    def resolve(path: KeyPath, text: str) -> str:
        if variable := variable_of(text):
            if variable not in environment:
                host = os.uname().nodename
                raise InputError(f"{key_of(path)}: the environment variable {variable} is not set on {host}")
            text = environment[variable]
        # Remember a secret, so that an error message cannot carry it into a log or a rollout file.
        if any(is_secret_name(str(name)) for name in (*path[1:], variable or "")):
            remember_secrets([text])
        return text

    return map_texts(value, resolve, (key,))


def with_variables(inherited: Mapping[str, str], env: dict[str, str], key: str) -> dict[str, str]:
    """Adds `env`, the setting `key`, to `inherited`. Its references may name a variable of either."""
    environment = {**inherited, **{name: text for name, text in env.items() if not variable_of(text)}}
    return environment | resolve_references(env, key, environment)
