"""A run's *provenance* is what it depends on besides its config and its training data.

Checkpoints store it, so that a resume can report what has changed.
"""

import hashlib
import importlib.util
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from megarl.config import Config
from megarl.config.schema.tasks import task_prefix
from megarl.data import Prompt
from megarl.data.cursor import fingerprint

VERSION = "megarl"
VALIDATION_DATA = "data.validation"

# megarl's version, a hash of the validation prompts, and for each plug-in's key a hash of its source file.
type Provenance = dict[str, str]


def read_provenance(config: Config, validation: Sequence[Prompt]) -> Provenance:
    provenance = {VERSION: version("megarl"), VALIDATION_DATA: fingerprint(validation)}
    for key, spec in _plugins(config):
        if spec and (file := _source_file(spec)):
            provenance[key] = hashlib.sha256(file.read_bytes()).hexdigest()
    return provenance


def describe_changes(before: Provenance, now: Provenance) -> Iterator[str]:
    for key in now:
        if before.get(key, now[key]) == now[key]:
            continue
        if key == VERSION:
            yield f"megarl's version: {before[key]} -> {now[key]}"
        elif key == VALIDATION_DATA:
            yield f"{key}: the prompts have changed"
        else:
            yield f"{key}: its source file has changed"


def _plugins(config: Config) -> Iterator[tuple[str, str | None]]:
    yield "model.family", config.model.family
    yield "algorithm.objective", config.algorithm.objective
    yield "algorithm.estimator", config.algorithm.estimator
    yield "algorithm.loss", config.algorithm.loss
    for number, rule in enumerate(config.mask.rules):
        yield f"mask.rules[{number}]", rule
    for task, task_config in config.task_configs.items():
        yield f"{task_prefix(task)}data.sampler", task_config.data.sampler
        yield f"{task_prefix(task)}reward.function", task_config.reward.function
        yield f"{task_prefix(task)}rollout.environment", task_config.rollout.environment
        yield f"{task_prefix(task)}rollout.agent", task_config.rollout.agent


def _source_file(spec: str) -> Path | None:
    """Finds the file of `file.py:name` or `module:name`. Returns None for a built-in, or if it is missing."""
    source = spec.rpartition(":")[0]
    if source and not source.endswith(".py"):
        try:
            module = importlib.util.find_spec(source)
        except ImportError:
            return None
        source = (module and module.origin) or ""
    return Path(source) if Path(source).is_file() else None
