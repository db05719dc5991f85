"""The learning rate, as a function of the step alone, so that a resumed run needs no state."""

import math

from megarl.config.schema.trainer import TrainerConfig


def learning_rate(trainer: TrainerConfig, step: int, total_steps: int) -> float:
    """The rate for `step`, which counts from 1."""
    warmup = trainer.lr_warmup_steps
    if step <= warmup:
        return trainer.lr * step / warmup
    if trainer.lr_schedule == "constant":
        return trainer.lr
    end = trainer.lr_decay_steps or total_steps
    if step > end:
        return trainer.min_lr
    progress = (step - 1 - warmup) / (end - warmup)
    left = 1 - progress if trainer.lr_schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return trainer.min_lr + (trainer.lr - trainer.min_lr) * left
