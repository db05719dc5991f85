"""Deletes the checkpoints that `checkpoint.keep_last` and `checkpoint.keep_best` do not keep."""

import logging
import math
import re
from collections import defaultdict
from pathlib import Path

from megarl.config import Config
from megarl.config.schema.checkpoint import CheckpointConfig
from megarl.errors import InputError
from megarl.metrics.loggers import suggest_metric
from megarl.runs import checkpoints
from megarl.runs.provenance import VALIDATION_DATA

log = logging.getLogger(__name__)

_VALIDATION_METRIC = re.compile(r"(task/[^/]+/)?val/")


def check_keep_best(config: Config) -> None:
    """Refuses a `keep_best` validation metric if only the last checkpoint would ever be validated."""
    settings = config.checkpoint
    every = config.validation.every
    steps = config.run.steps
    prunes = settings.keep_last and 0 < settings.every < steps
    if not prunes or not _VALIDATION_METRIC.match(settings.keep_best or ""):
        return
    problem = f"checkpoint.keep_best: {settings.keep_best} comes from validation"
    if not config.has_validation:
        raise InputError(f"{problem}, and this run reads no data.validation; set that, or unset keep_best")
    if not every or math.lcm(every, settings.every) >= steps:
        raise InputError(
            f"{problem}, and with validation.every={every} no checkpoint before the last is validated; "
            f"set validation.every={settings.every}, like checkpoint.every"
        )


class Pruner:
    def __init__(self, settings: CheckpointConfig, run: Path) -> None:
        self._settings = settings
        self._run = run
        self._has_warned = False

    def prune(self) -> None:
        if self._settings.keep_last is None:
            return
        committed = list(checkpoints.checkpoints_by_step(self._run).values())
        if older := committed[: -self._settings.keep_last]:
            kept = self._best(committed, self._settings.keep_best) if self._settings.keep_best else []
            for checkpoint in older:
                if checkpoint not in kept:
                    checkpoints.delete(checkpoint)

    def _best(self, committed: list[Path], metric: str) -> list[Path]:
        """Returns the best checkpoints. If none has the metric, returns all, since any could be best."""
        # Scores on different validation prompts are not comparable, so each set of prompts has its own best.
        scores: dict[str | None, dict[Path, float]] = defaultdict(dict)
        logged: set[str] = set()
        for checkpoint in committed:
            state = checkpoints.read_state(checkpoint)
            logged.update(state["metrics"])
            if math.isfinite(score := state["metrics"].get(metric, math.nan)):
                scores[state.get("provenance", {}).get(VALIDATION_DATA)][checkpoint] = score
        if scores:
            pick = min if metric.endswith(("loss", "kl")) else max
            return [pick(comparable, key=comparable.__getitem__) for comparable in scores.values()]
        if not self._has_warned:
            self._has_warned = True
            hint = suggest_metric(metric, logged)
            log.warning("checkpoint.keep_best: no checkpoint has %s yet, so all are kept%s", metric, hint)
        return committed
