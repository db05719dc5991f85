"""The training loop: the only one, for every algorithm and schedule."""

import logging
import math

import torch

from megarl.algorithms import add_advantages, apply_mask, has_gradient
from megarl.batch import Batch
from megarl.config import Config
from megarl.controller.checkpoints import Checkpoints, Progress
from megarl.controller.folder import RunFolder
from megarl.controller.roles import Roles
from megarl.controller.timing import Timer, Work, timeline
from megarl.errors import RunError
from megarl.metrics.batches import batch_metrics
from megarl.metrics.gap import gap_metrics, row_gaps

log = logging.getLogger(__name__)

_MAX_NON_FINITE_STEPS = 3  # in a row; after that, nothing suggests that the next will be better


class Loop:
    def __init__(
        self, config: Config, roles: Roles, folder: RunFolder, checkpoints: Checkpoints, progress: Progress
    ) -> None:
        self.config, self.roles, self.folder, self.checkpoints = config, roles, folder, checkpoints
        self.step, self.version = progress.step, progress.weight_version
        self.stopping = False  # set by SIGTERM: save after this step, and end
        self.stopped = False
        self.metrics: dict[str, float] = {}
        self._timer = Timer()
        self._non_finite = 0

    def run_step(self) -> dict[str, float]:
        self.step, self.metrics, self._timer = self.step + 1, {}, Timer()
        version = self.version
        with self._timer("step"):
            batch = self.rollout()
            batch = self.mask(batch)
            batch = self.score(batch)
            batch = add_advantages(batch, self.config)
            self.update_critic(batch)
            batch = self.update_actor(batch)
            self.record(batch)
            self.save()
            self.sync_weights(changed=self.version != version)
        if self._is_due(self.config.validation.every):
            self.metrics |= self.validate()
        return self.metrics | self._account()

    def rollout(self) -> Batch:
        with self._timer("rollout"):
            batch, metrics = self.roles.next_batch(self.step)
        self.metrics |= metrics | {"rollout/weight_version": self.version}
        lag = self.version - batch.weight_version[batch.response_ids.lengths > 0]
        if self.roles.sampler and len(lag):
            self.metrics["rollout/staleness"] = int(lag.max())
            if lag.max() > self.config.rollout.max_staleness or lag.min() < 0:
                raise RunError("an engine sampled with other weights than it was given; is it shared?")
        return batch

    def mask(self, batch: Batch) -> Batch:
        if self.config.mask.max_logprob_gap:
            batch = self._with_old_logprobs(batch, batch.loss_multiplier > 0)
        return apply_mask(batch, self.config)

    def score(self, batch: Batch) -> Batch:
        """The forward passes that this algorithm needs, on the rows that need them."""
        config, actor, critic = self.config, self.roles.actor, self.roles.critic
        kl_in_reward = config.uses_reference and config.algorithm.kl_in == "reward"
        if kl_in_reward and "old_logprobs" not in batch:
            batch = self._with_old_logprobs(batch, batch.votes)
        if kl_in_reward or (config.uses_reference and self._actor_trains):
            with self._timer("reference"):
                rows = batch.votes if kl_in_reward else batch.sample_mask > 0
                batch = batch.replace(ref_logprobs=actor.logprobs(batch, rows, reference=True))
        if critic:
            with self._timer("values"):
                values, next_value = critic.values(batch, batch.votes)
            batch = batch.replace(values=values, next_value=next_value)
        return batch

    def update_critic(self, batch: Batch) -> None:
        if self.roles.critic:
            with self._timer("critic"):
                self.metrics |= self.roles.critic.update(batch, self.step).metrics

    def update_actor(self, batch: Batch) -> Batch:
        actor = self.roles.actor
        if not self._actor_trains:
            self.metrics |= actor.update(batch.select([]), self.step).metrics
            return batch
        # With one optimizer step, its own forward pass gives the old log-probs.
        if not actor.steps_once and "old_logprobs" not in batch:
            batch = self._with_old_logprobs(batch, has_gradient(batch, self.config))
        with self._timer("actor"):
            update = actor.update(batch, self.step)
        self.metrics |= update.metrics
        self.version += update.steps > 0
        if not update.steps and not update.metrics["actor/non_finite_steps"]:
            log.warning("step %d: no row has a gradient, so the optimizer did not step", self.step)
        if "old_logprobs" in batch:
            return batch
        return batch.replace(old_logprobs=update.outputs, logprob_gap=row_gaps(batch, update.outputs))

    def record(self, batch: Batch) -> None:
        self.metrics = batch_metrics(batch, self.config) | gap_metrics(batch) | self.metrics
        with self._timer("record"):
            self.folder.write_rollouts(batch, self.step)
        skipped = [t.role for t in self.roles.trainers if self.metrics[f"{t.role}/non_finite_steps"]]
        self._non_finite = self._non_finite + 1 if skipped else 0
        if self._non_finite >= _MAX_NON_FINITE_STEPS:
            raise RunError(f"the {skipped[0]}'s gradient was not finite in {self._non_finite} steps in a row")
        for role in skipped:
            log.warning("step %d: the %s's gradient was not finite, and was not applied", self.step, role)

    def save(self) -> None:
        every, self.stopped = self.config.checkpoint.every, self.stopping
        if self.stopped or (every and self._is_due(every)):
            with self._timer("checkpoint"):
                position = self.roles.sampler.position if self.roles.sampler else 0
                self.checkpoints.begin(Progress(self.step, self.version, position), self.roles.trainers)

    def sync_weights(self, *, changed: bool) -> None:
        if self.roles.sync:
            with self._timer("sync"):
                self.roles.sync.push(self.version, changed=changed)
            self.metrics["sync/bytes"] = self.roles.sync.bytes_sent

    def validate(self) -> dict[str, float]:
        if not (self.roles.sampler and self.config.data.validation):
            return {}
        timer = Timer()
        with timer("validation"):
            metrics = self.roles.sampler.validate()
        return metrics | timer.metrics

    def _account(self) -> dict[str, float]:
        metrics, spans = self._timer.metrics, list(self._timer.spans)
        for trainer in self.roles.trainers:
            work, trainer.work = trainer.work, Work(trainer.role)
            metrics |= work.metrics
            spans += work.spans
        self.folder.write_timeline(timeline(spans), self.step)
        return metrics

    @property
    def _actor_trains(self) -> bool:
        return not self.config.uses_critic or self.step > self.config.critic.warmup_steps

    def _is_due(self, every: int) -> bool:
        return self.step == self.config.run.steps or self.step % (every or math.inf) == 0

    def _with_old_logprobs(self, batch: Batch, rows: torch.Tensor) -> Batch:
        with self._timer("logprobs"):
            logprobs = self.roles.actor.logprobs(batch, rows)
        return batch.replace(old_logprobs=logprobs, logprob_gap=row_gaps(batch, logprobs))
