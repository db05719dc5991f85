"""On-policy distillation: a token's advantage is the teacher's log-prob of it less the student's."""

import torch

from megarl.batch import Batch
from megarl.config import Config
from megarl.errors import InputError


def add_teacher_advantages(batch: Batch, config: Config) -> Batch:
    """After `add_advantages`: the batch with the whole of what the actor's loss follows, to report it.

    The loss itself adds the teacher's part, since its own pass gives the student's log-probs. Where the
    trainer's are not known, the engine's stand in. Under other objectives the batch stays as it is.
    """
    if not config.is_distilling:
        return batch
    mask = batch.response_mask
    trains = mask.values & mask.spread(batch.sample_mask > 0)
    teacher = batch.teacher_logprobs.values if "teacher_logprobs" in batch else torch.nan
    student = batch.logprobs.values
    if "old_logprobs" in batch:
        student = batch.old_logprobs.values.where(batch.old_logprobs.values.isfinite(), student)
    gains = (teacher - student).double().where(trains, 0)
    if lacking := int(mask.like(~gains.isfinite()).any().sum()):
        raise InputError(
            "algorithm.objective: distill needs finite teacher_logprobs, and old_logprobs or logprobs, "
            f"which {lacking} unmasked rows lack"
        )
    rewarded = batch.token_advantages.values if "token_advantages" in batch else mask.spread(batch.advantage)
    others = {name: value for name, value in batch.fields.items() if name != "advantage"}
    return Batch(**others | {"token_advantages": mask.like(gains + rewarded.where(trains, 0))})
