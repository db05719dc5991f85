"""Which process resolves a config's `${oc.env:NAME}` references.

Workers resolve those in the values that are handed to them, each on its own node. Loading resolves the rest.
"""

import os
from collections.abc import Iterable
from typing import Any, Literal

from megarl.config.keys import kinds_of
from megarl.config.schema import Config
from megarl.config.texts import texts_in, within_task
from megarl.utils.env_references import (
    KeyPath,
    key_of,
    map_texts,
    resolve_references,
    variable_of,
    with_variables,
)

# Of any section.
_RESOLVED_BY_WORKERS = ("env", "kwargs", "environment_args", "agent_args", "sglang")


def resolve_own(tree: dict[str, Any], *, required: bool) -> tuple[dict[str, Any], dict[KeyPath, str]]:
    """The settings with the controller's references resolved, and those references.

    Unless they are `required`, one whose variable is not set stays as it is.
    """
    references = {}

    def resolve(place: KeyPath, text: str) -> str:
        variable = variable_of(text)
        if not variable or _is_for_workers(place) or not (required or variable in os.environ):
            return text
        references[place] = text
        return resolve_references(text, key_of(place))

    return map_texts(tree, resolve), references


def record_references(config: Config, references: dict[KeyPath, str]) -> None:
    """So that they are stored in place of their values. A number, a bool or a choice is stored as it is."""
    texts = texts_in(config)
    for place, reference in references.items():
        place = place if place in texts else (*place, 0)  # a single value may have become a list
        if place in texts and Literal not in kinds_of(key_of(place)):
            config.references[place] = reference, texts[place]


def check_references(config: Config, roles: Iterable[str]) -> None:
    """On one host the workers inherit this environment, so a missing variable is known before they start."""
    if config.cluster.address is not None:
        return
    environment = with_variables(os.environ, config.cluster.env, "cluster.env")
    for place, text in texts_in(config).items():
        if place[1] != "env":
            resolve_references(text, key_of(place), environment)
    for role in ("rollout", *roles):
        with_variables(environment, getattr(config, role).env, f"{role}.env")


def _is_for_workers(place: KeyPath) -> bool:
    return any(key in _RESOLVED_BY_WORKERS for key in within_task(place)[1:2])
