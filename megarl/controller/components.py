"""The running parts that the loop works with, and the forward pass that computes each field of a batch."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from torch import Tensor

from megarl.algorithms.objectives import Objective
from megarl.batch import Batch
from megarl.cluster.worker_group import WorkerGroup
from megarl.controller.recorder import Recorder
from megarl.controller.served_teacher import ServedTeacher
from megarl.controller.sources import Source
from megarl.controller.trainer_group import TrainerGroup
from megarl.workers.token_worker import TokenWorker


@dataclass(frozen=True)
class ForwardPass:
    timer_name: str  # its time is logged as `time/NAME`
    run: Callable[[Batch, Tensor], Batch]  # adds the field, for the rows where the bool `[B]` is true


@dataclass(frozen=True)
class Components:
    source: Source
    objective: Objective
    trainers: list[TrainerGroup]  # the actor, then the critic if there is one
    token_worker: WorkerGroup[TokenWorker]
    recorder: Recorder
    frozen_models: Mapping[str, TrainerGroup | ServedTeacher] = field(default_factory=dict)  # by role

    @property
    def actor(self) -> TrainerGroup:
        return self.trainers[0]

    @property
    def critic(self) -> TrainerGroup | None:
        return self.trainers[1] if len(self.trainers) > 1 else None

    @property
    def megatron_models(self) -> list[TrainerGroup]:
        frozen = [model for model in self.frozen_models.values() if isinstance(model, TrainerGroup)]
        return [*self.trainers, *frozen]

    def forward_pass(self, field: str) -> ForwardPass:
        return {
            "old_logprobs": ForwardPass("logprobs", self._add_old_logprobs),
            "ref_logprobs": ForwardPass("reference", self._add_ref_logprobs),
            "teacher_logprobs": ForwardPass("teacher", self._add_teacher_logprobs),
            "values": ForwardPass("values", self._add_values),
        }[field]

    def _add_old_logprobs(self, batch: Batch, rows: Tensor) -> Batch:
        outputs = self.actor.infer(batch, rows)
        return batch.replace(old_logprobs=outputs.per_token, logprob_gap=outputs.logprob_gaps)

    def _add_ref_logprobs(self, batch: Batch, rows: Tensor) -> Batch:
        if "reference" in self.frozen_models:
            return batch.replace(ref_logprobs=self.frozen_models["reference"].logprobs(batch, rows))
        return batch.replace(ref_logprobs=self.actor.logprobs(batch, rows, reference=True))

    def _add_teacher_logprobs(self, batch: Batch, rows: Tensor) -> Batch:
        return batch.replace(teacher_logprobs=self.frozen_models["teacher"].logprobs(batch, rows))

    def _add_values(self, batch: Batch, rows: Tensor) -> Batch:
        assert self.critic
        values, next_value = self.critic.values(batch, rows)
        return batch.replace(values=values, next_value=next_value)
