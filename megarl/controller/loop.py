"""The training loop: the only one, for every algorithm and schedule."""

import logging
import math

import torch

from megarl.algorithms import apply_mask, has_gradient
from megarl.batch import Batch
from megarl.config import Config
from megarl.config.streaming import why_not_streamed
from megarl.controller.checkpoints import Checkpoints, Progress
from megarl.controller.folder import RunFolder
from megarl.controller.objective import scorers, without_idle
from megarl.controller.startup import Crew
from megarl.controller.timing import Timer, Work, timeline
from megarl.controller.trainers import Outputs, StreamedUpdate, Update
from megarl.errors import RunError

log = logging.getLogger(__name__)

_MAX_NON_FINITE_STEPS = 3  # in a row; after that, nothing suggests that the next will be better


class Loop:
    def __init__(
        self, config: Config, crew: Crew, folder: RunFolder, checkpoints: Checkpoints, progress: Progress
    ) -> None:
        self.config, self.crew, self.folder, self.checkpoints = config, crew, folder, checkpoints
        self.step, self.version = progress.step, progress.weight_version
        self.stopping = False  # set by SIGTERM: save after this step, and end
        self.stopped = False
        self.metrics: dict[str, float] = {}
        self._scorers = scorers(crew.actor, crew.critic, crew.frozen)
        self._timer = Timer()
        self._non_finite = 0

    def run_step(self) -> dict[str, float]:
        crew, version = self.crew, self.version
        self.step, self.metrics, self._timer = self.step + 1, {"rollout/weight_version": version}, Timer()
        with self._timer("step"):
            batch = self.train() if why_not_streamed(self.config) else self.train_streamed()
            crew.recorder.begin(batch, self.step)
            self.check_gradients()
            self.save()
            crew.source.refresh(self.version, self._timer, changed=self.version != version)
            with self._timer("record"):
                self.metrics = crew.recorder.metrics() | self.metrics
        self.metrics |= self._account()
        if self._is_due(self.config.validation.every):
            self.metrics |= self.validate()
        return without_idle(self.metrics, crew.objective)

    def train(self) -> Batch:
        [(batch, _)] = self.crew.source.draw(self.step, self.version, self._timer, whole=True)
        batch = self.prepare(batch)
        self.update_critic(batch)
        return self.update_actor(batch)

    def train_streamed(self) -> Batch:
        """The same step, on each part of the batch as it comes. The weights change only after the last."""
        stream, parts = StreamedUpdate(self.crew.actor, self.step), []
        for part, is_last in self.crew.source.draw(self.step, self.version, self._timer, whole=False):
            part = self.prepare(part)
            with self._timer("actor"):
                parts.append(_with_outputs(part, stream.add(part, is_last=is_last)))
        self._note(stream.update)
        batch = Batch.cat(parts)
        return batch.select(batch.group.argsort(stable=True))

    def prepare(self, batch: Batch) -> Batch:
        """Masks, scores and estimates."""
        if self.config.mask.max_logprob_gap and self.crew.objective.is_on_policy:
            batch = self.score(batch, "old_logprobs", batch.loss_multiplier > 0)
        batch = apply_mask(batch, self.config)
        for field, rows in self.crew.objective.needs(batch, self.step).items():
            batch = self.score(batch, field, rows)
        return self.crew.objective.add_targets(batch)

    def score(self, batch: Batch, field: str, rows: torch.Tensor) -> Batch:
        if field in batch:
            return batch
        with self._timer(self._scorers[field].phase):
            return self._scorers[field].score(batch, rows)

    def update_critic(self, batch: Batch) -> None:
        if self.crew.critic:
            with self._timer("critic"):
                self.metrics |= self.crew.critic.update(batch, self.step).metrics

    def update_actor(self, batch: Batch) -> Batch:
        actor = self.crew.actor
        if not self.crew.objective.trains_actor(self.step):
            self.metrics |= actor.update(batch.select([]), self.step).metrics
            return batch
        if self.crew.objective.is_on_policy and not actor.steps_once:
            batch = self.score(batch, "old_logprobs", has_gradient(batch, self.config))
        with self._timer("actor"):
            update = actor.update(batch, self.step)
        self._note(update)
        return _with_outputs(batch, update.outputs or Outputs.unknown(batch))

    def check_gradients(self) -> None:
        skipped = [t.role for t in self.crew.trainers if self.metrics[f"{t.role}/non_finite_steps"]]
        self._non_finite = self._non_finite + 1 if skipped else 0
        if self._non_finite >= _MAX_NON_FINITE_STEPS:
            raise RunError(f"the {skipped[0]}'s gradient was not finite in {self._non_finite} steps in a row")
        for role in skipped:
            log.warning("step %d: the %s's gradient was not finite, and was not applied", self.step, role)

    def save(self) -> None:
        every, self.stopped = self.config.checkpoint.every, self.stopping
        if self.stopped or (every and self._is_due(every)):
            with self._timer("checkpoint"):
                progress = Progress(self.step, self.version, self.crew.source.positions)
                self.checkpoints.begin(progress, self.crew.trainers, self.crew.recorder)

    def validate(self) -> dict[str, float]:
        if not self.crew.validator:
            return {}
        timer = Timer()
        with timer("validation"):
            metrics = self.crew.validator.validate(self.step)
        return without_idle(metrics, self.crew.objective) | timer.metrics

    def _note(self, update: Update) -> None:
        self.metrics |= update.metrics
        if update.steps:
            self.version += 1
        elif not update.non_finite:
            log.warning("step %d: no row has a gradient, so the optimizer did not step", self.step)

    def _account(self) -> dict[str, float]:
        metrics, spans = self._timer.metrics, list(self._timer.spans)
        metrics |= self.crew.source.metrics(metrics["time/step"])
        metrics["time/trainer_idle"] = max(0.0, metrics["time/step"] - self.crew.actor.work.seconds)
        for ranks in self.crew.megatron_models:
            work, ranks.work = ranks.work, Work(ranks.role)
            metrics |= work.metrics
            spans += work.spans
        self.folder.write_timeline(timeline(spans), self.step)
        return metrics

    def _is_due(self, every: int) -> bool:
        return self.step == self.config.run.steps or self.step % (every or math.inf) == 0


def _with_outputs(batch: Batch, outputs: Outputs) -> Batch:
    """With one optimizer step, its own forward pass gives the old log-probs."""
    if "old_logprobs" in batch:
        return batch
    return batch.replace(old_logprobs=outputs.per_token, logprob_gap=outputs.gaps)
