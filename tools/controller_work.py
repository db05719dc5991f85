"""The controller's own work in a step, timed without workers."""

import time

import torch

from megarl.algorithms import add_advantages, apply_mask, has_gradient, loss_weights
from megarl.batch import Batch, Ragged
from megarl.batch.partition import partition
from megarl.cluster.store import describe_rows
from megarl.config import load_config
from megarl.metrics.batches import batch_metrics
from megarl.metrics.gap import gap_metrics, row_gaps

LONGEST, PROMPT, SAMPLES, REPLICAS = 16384, 512, 16, 32


def seconds(rows: int, estimator: str) -> float:
    """Masks, advantages, loss weights, partitioning, the ranks' messages, the gap and the metrics."""
    torch.manual_seed(0)
    config = load_config(None, ["mask.overlong_filtering=true", f"algorithm.estimator={estimator}"])
    lengths = torch.randint(1, LONGEST - PROMPT + 1, (rows,))
    response = Ragged(torch.ones(int(lengths.sum()), dtype=torch.int32), lengths)
    numbers = response.like(torch.rand(len(response.values)))
    batch = Batch(
        group=torch.arange(rows) // SAMPLES,
        prompt_ids=torch.randint(10**5, (rows // SAMPLES, PROMPT)).repeat_interleave(SAMPLES, 0),
        response_ids=response,
        logprobs=numbers,
        reward=torch.rand(rows),
        truncated=lengths > 0.9 * LONGEST,
        **({"values": numbers} if config.uses_critic else {}),
    )

    start = time.perf_counter()
    batch = add_advantages(apply_mask(batch, config), config)
    batch = batch.replace(loss_weight=loss_weights(batch, config))
    trained = has_gradient(batch, config).nonzero().flatten().tolist()
    for parts in partition(batch, trained, ranks=REPLICAS, budget=2 * LONGEST, share_prompts=True):
        for part in parts:
            describe_rows(batch, torch.tensor(part, dtype=torch.int64))
    batch = batch.replace(old_logprobs=numbers, logprob_gap=row_gaps(batch, numbers))
    batch_metrics(batch, config)
    gap_metrics(batch)
    return time.perf_counter() - start
