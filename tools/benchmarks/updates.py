"""Times the trainer's update on random rollouts, for the benchmarks and `gpu_check.py`."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from megarl.algorithms import add_advantages, apply_mask, has_gradient, loss_weights
from megarl.batch import Batch
from megarl.batch.partition import partition
from megarl.config import load_config
from megarl.training.device import backend, device, synchronize
from megarl.training.mcore.model_runner import parallel_state
from megarl.training.mcore.trainer import Trainer
from megarl.training.pass_result import PassResult

SAMPLES = 8


def random_rollouts(groups: int, prompt: int, response: int, vocab: int) -> Batch:
    """Returns groups of eight random responses, of which a quarter are truncated and filtered."""
    random = torch.Generator().manual_seed(0)
    rows = groups * SAMPLES
    batch = Batch(
        group=torch.arange(rows) // SAMPLES,
        prompt_ids=torch.randint(vocab, (groups, prompt), generator=random).repeat_interleave(SAMPLES, 0),
        response_ids=torch.randint(vocab, (rows, response), generator=random),
        reward=torch.rand(rows, generator=random),
        truncated=torch.arange(rows) % 4 == 3,
    )
    config = load_config(None, ["mask.overlong_filtering=true"])
    batch = add_advantages(apply_mask(batch, config), config)
    return batch.replace(loss_weight=loss_weights(batch, config))


def save_random_model(shape: dict[str, Any], folder: Path) -> Any:
    """Saves a model in bfloat16 whose config has the fields `shape`, and returns it on the device."""
    torch.manual_seed(0)
    with device():
        config = transformers.AutoConfig.for_model(**shape)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return model


@contextmanager
def one_rank(folder: Path, *overrides: str) -> Iterator[Trainer]:
    dist.init_process_group(backend(), store=dist.HashStore(), rank=0, world_size=1)
    try:
        yield Trainer(load_config(None, overrides), "actor", folder)
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()


def microbatches(trainer: Trainer, batch: Batch, *, savings: bool) -> list[Batch]:
    """With `savings`, rows share their prompt, and rows without a gradient are skipped."""
    trainer.role_config = trainer.role_config.updated({"share_prompts": savings})
    rows = has_gradient(batch, trainer.config).nonzero().flatten().tolist() if savings else range(len(batch))
    budget = trainer.role_config.max_tokens_per_microbatch
    return [
        batch.select(part)
        for part in partition(batch, rows, ranks=1, budget=budget, share_prompts=savings)[0]
    ]


def update(trainer: Trainer, batch: Batch, *, savings: bool) -> PassResult:
    """Takes a whole optimizer step, at a learning rate of 0 so that it can be repeated."""
    return trainer.update(microbatches(trainer, batch, savings=savings), lr=0.0)


def best_time[T](work: Callable[[], T], repeats: int) -> tuple[float, T]:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        synchronize()
        times.append(time.perf_counter() - start)
    return min(times), result
