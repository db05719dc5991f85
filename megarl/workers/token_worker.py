"""The token worker does whatever reads all of a batch's tokens, so that the controller never holds them."""

from collections.abc import Callable
from contextlib import suppress

from torch import Tensor

from megarl.algorithms import load_objective
from megarl.algorithms.objectives import MetricGroup
from megarl.batch import Batch, Ragged
from megarl.cluster.object_store import store_batch
from megarl.config import Config
from megarl.errors import InputError
from megarl.metrics.batch_metrics import batch_metrics, logprob_gap_metrics


class TokenWorker:
    def __init__(self, config: Config, write_rollouts: Callable[[Batch, int], None]) -> None:
        self._config = config
        self._objective = load_objective(config)
        self._write_rollouts = write_rollouts

    def add_targets(self, batch: Batch) -> Batch:
        return store_batch(self._objective.add_targets(batch))

    def sum_tokens(self, batch: Batch, per_token: Ragged) -> Tensor:
        """Each row's sum over its sampled tokens."""
        return per_token.like(per_token.values.where(batch.response_mask.values, 0)).sum()

    def record(self, batch: Batch, step: int) -> dict[str, float]:
        """Writes the batch's rollout file, and returns its metrics."""
        with suppress(InputError):  # in a step that left the actor alone, or whose gradient was not finite
            batch = self._objective.for_report(batch)
        self._write_rollouts(batch, step)
        metrics = batch_metrics(batch, self._config)
        if MetricGroup.SAMPLING in self._objective.metric_groups:
            metrics |= logprob_gap_metrics(batch)
        return metrics
