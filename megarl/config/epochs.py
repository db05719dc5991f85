"""How `run.epochs` becomes `run.steps`."""

import logging
import math
from collections.abc import Collection
from fractions import Fraction
from typing import Any

from megarl.config.schema import Config

_LENGTHS = {"steps", "epochs"}

log = logging.getLogger(__name__)


def drop_inherited_length(tree: dict[str, Any], run_keys: Collection[str]) -> None:
    """Before `run_keys` are set over the tree: one way to give the run's length replaces the other."""
    if _LENGTHS & set(run_keys) and isinstance(tree.get("run"), dict):
        tree["run"] = {key: value for key, value in tree["run"].items() if key not in _LENGTHS}


def steps_are_open(config: Config) -> bool:
    """Whether `run.steps` is a mere default, which `run.epochs` has yet to replace."""
    return config.run.epochs is not None and "steps" not in config.run.model_fields_set


def resolve_epochs(config: Config, steps_per_epoch: Fraction) -> None:
    """Sets `run.steps`, in place."""
    run = config.run
    if run.epochs is None:
        return
    steps = math.ceil(run.epochs * steps_per_epoch)
    if steps_are_open(config) or steps <= run.steps:
        run.steps = steps
    else:
        log.warning("run.steps ends the run at step %d, before the %d of run.epochs", run.steps, steps)
    config.resolve_decay()
