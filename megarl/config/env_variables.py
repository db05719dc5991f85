"""Resolves a config's `${oc.env:NAME}` references to environment variables.

Loading resolves most of them. Those in keys with `Trait.RESOLVED_BY_WORKERS` stay as they are, and each
worker resolves them on its own node.
"""

import os
from collections.abc import Iterable
from typing import Any, Literal

from megarl.config.keys import kinds_of, texts_in, traits_of
from megarl.config.schema import Config
from megarl.config.schema.section import Trait
from megarl.utils.env_references import (
    KeyPath,
    key_of,
    map_texts,
    resolve_references,
    variable_of,
    with_variables,
)


def resolve_on_load(tree: dict[str, Any], *, required: bool) -> tuple[dict[str, Any], dict[KeyPath, str]]:
    """Returns the settings with their references resolved, and the references that were resolved.

    If a variable is not set, that is an error with `required`. Otherwise its reference stays as it is.
    """
    references = {}

    def resolve(path: KeyPath, text: str) -> str:
        variable = variable_of(text)
        if not variable or Trait.RESOLVED_BY_WORKERS in traits_of(key_of(path)):
            return text
        if not required and variable not in os.environ:
            return text
        references[path] = text
        return resolve_references(text, key_of(path))

    return map_texts(tree, resolve), references


def record_references(config: Config, references: dict[KeyPath, str]) -> Config:
    """Returns a config that remembers these references, so that it stores them in place of their values.

    A number, a bool or a choice is no secret, so its value is stored.
    """
    texts = texts_in(config)
    recorded = {}
    for path, reference in references.items():
        if path not in texts:  # a single value may have become a list
            path = (*path, 0)
        if path in texts and Literal not in kinds_of(key_of(path)):
            recorded[path] = (reference, texts[path])
    return config.with_references(recorded)


def check_references(config: Config, roles: Iterable[str]) -> None:
    """Raises an InputError for a variable that the workers would lack, before they start.

    That can be known only on a single host, where the workers inherit this process's environment.
    """
    if config.cluster.address is not None:
        return
    environment = with_variables(os.environ, config.cluster.env, "cluster.env")
    for path, text in texts_in(config).items():
        if path[1] != "env":
            resolve_references(text, key_of(path), environment)
    for role in ("rollout", *roles):
        with_variables(environment, getattr(config, role).env, f"{role}.env")
