"""The worker that does, in the controller's place, whatever reads all of a batch's tokens."""

from collections.abc import Callable
from contextlib import suppress

from torch import Tensor

from megarl.algorithms import add_advantages, add_teacher_advantages
from megarl.batch import Batch, Ragged
from megarl.cluster.object_store import store
from megarl.config import Config
from megarl.errors import InputError
from megarl.metrics.batch_metrics import batch_metrics
from megarl.metrics.logprob_gap import gap_metrics


class TokenWorker:
    def __init__(self, config: Config, write_rollouts: Callable[[Batch, int], None]) -> None:
        self._config, self._write_rollouts = config, write_rollouts

    def add_advantages(self, batch: Batch) -> Batch:
        return store(add_advantages(batch, self._config))

    def sum_tokens(self, batch: Batch, per_token: Ragged) -> Tensor:
        """Each row's sum over its sampled tokens."""
        return per_token.like(per_token.values.where(batch.response_mask.values, 0)).sum()

    def record(self, batch: Batch, step: int) -> dict[str, float]:
        """Writes the batch's rollout file, and returns its metrics."""
        with suppress(InputError):  # in a step that left the actor alone, or whose gradient was not finite
            batch = add_teacher_advantages(batch, self._config)
        self._write_rollouts(batch, step)
        return batch_metrics(batch, self._config) | gap_metrics(batch)
