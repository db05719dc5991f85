"""Settings that may differ from row to row, since each task can have its own."""

from collections.abc import Callable

import torch
from torch import Tensor

from megarl.batch import Batch
from megarl.config import Config


def setting_by_row(batch: Batch, config: Config, read: Callable[[Config], float]) -> Tensor:
    """What `read` gives for each row's task: float64 `[B]`."""
    values = {task: read(config.for_task(task)) for task in set(batch.task)}
    return torch.tensor([values[task] for task in batch.task], dtype=torch.float64)


def response_caps(batch: Batch, config: Config) -> Tensor:
    return setting_by_row(batch, config, lambda own: own.rollout.max_new_tokens)
