"""The training loop. There is only this one, for every objective, algorithm and schedule.

Start reading at `Loop.run_step`, then `Loop.run_whole`.
"""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megarl.algorithms import apply_mask, has_gradient
from megarl.algorithms.streaming import why_not_streamed
from megarl.batch import Batch
from megarl.config import Config
from megarl.controller.checkpoint_saver import CheckpointSaver
from megarl.controller.components import Components
from megarl.controller.signals import StopSignals
from megarl.controller.timing import ComputeStats, Timer, timeline
from megarl.controller.trainer_group import ForwardOutputs, StreamedUpdate, UpdateResult
from megarl.errors import LossError, RunError
from megarl.metrics.loggers import MetricsLog
from megarl.runs.checkpoints import Progress
from megarl.runs.run_folder import RunFolder
from megarl.workers.token_worker import TokenWorker

log = logging.getLogger(__name__)

_MAX_NON_FINITE_STEPS = 3  # in a row; after that, nothing suggests that the next will be better


class Loop:
    def __init__(
        self,
        config: Config,
        components: Components,
        folder: RunFolder,
        progress: Progress,
        saver: CheckpointSaver,
        metrics_log: MetricsLog,
        signals: StopSignals,
    ) -> None:
        self.config = config
        self.components = components
        self.source = components.source
        self.objective = components.objective
        self.folder = folder
        self.saver = saver
        self._metrics_log = metrics_log
        self._signals = signals
        self._is_streamed = why_not_streamed(config) is None

        # The step that is under way.
        self.step = progress.step
        self.weight_version = progress.weight_version  # counts the steps that have changed the weights
        self._timer = Timer()
        self._step_metrics: dict[str, float] = {}
        self._is_updating = False  # while true, the trainers may hold half-updated weights

        # The last step whose update is complete. This is what a checkpoint would hold.
        self.progress = progress
        self.metrics: dict[str, float] = {}
        self._saved_step = progress.step
        self._non_finite_steps = 0

    def run_step(self) -> dict[str, float]:
        self.step += 1
        self._timer = Timer()
        self._step_metrics = {"rollout/weight_version": self.weight_version}
        version_before = self.weight_version
        with self.components.actor.profiling(self.step), self._timer("step"):
            with self._noting_loss_errors():
                batch = self.run_streamed() if self._is_streamed else self.run_whole()
            self.finish_update(batch)
            self.check_gradients()
            self.save_if_due()
            self.update_engine_weights(changed=self.weight_version != version_before)
            self.wait_for_rollout_file()
        self.metrics |= self._performance_metrics()
        self.write_metrics()
        return dict(self.metrics)

    def run_whole(self) -> Batch:
        """Generates the whole batch, and then trains on it."""
        [(batch, _)] = self.generate(whole=True)
        batch = self.mask(batch)
        batch = self.compute_required_fields(batch)
        batch = self.compute_targets(batch)
        self._is_updating = True
        self.update_critic(batch)
        return self.update_actor(batch)

    def run_streamed(self) -> Batch:
        """The same step, on each part of the batch as it finishes. The weights change after the last."""
        update = StreamedUpdate(self.components.actor, self.step)
        parts = []
        for part, is_last in self.generate(whole=False):
            part = self.mask(part)
            part = self.compute_required_fields(part)
            part = self.compute_targets(part)
            self._is_updating = is_last
            with self._timer("actor"):
                parts.append(_with_old_logprobs(part, update.add(part, is_last=is_last)))
        self._count_update(update.result)
        batch = Batch.cat(parts)
        return batch.select(batch.group.argsort(stable=True))

    def generate(self, *, whole: bool) -> Iterator[tuple[Batch, bool]]:
        """Yields the step's graded samples, whole or in parts, each with whether it is the last part."""
        parts = self.source.generate(self.step, self.weight_version, self._timer, whole=whole)
        is_last = False
        while not is_last:
            with self._signals.interruptible():
                part, is_last = next(parts)
            yield part, is_last

    def mask(self, batch: Batch) -> Batch:
        if self.config.mask.max_logprob_gap and self.objective.needs_old_logprobs:
            # This mask compares the trainer's log-probs with the engine's, so it needs them first.
            batch = self.compute_field(batch, "old_logprobs", batch.loss_multiplier > 0)
        return apply_mask(batch, self.config)

    def compute_required_fields(self, batch: Batch) -> Batch:
        """Runs the forward passes that the objective asks for: of the reference, the critic and so on."""
        for field, rows in self.objective.required_fields(batch, self.step).items():
            batch = self.compute_field(batch, field, rows)
        return batch

    def compute_field(self, batch: Batch, field: str, rows: torch.Tensor) -> Batch:
        if field in batch:
            return batch
        forward_pass = self.components.forward_pass(field)
        with self._timer(forward_pass.timer_name):
            return forward_pass.run(batch, rows)

    def compute_targets(self, batch: Batch) -> Batch:
        """Adds what the loss trains towards. For RL, these are the advantages."""
        if self.objective.targets_read_tokens:
            return self.components.token_worker.call_one(0, TokenWorker.add_targets, batch)
        return self.objective.add_targets(batch)

    def update_critic(self, batch: Batch) -> None:
        if critic := self.components.critic:
            with self._timer("critic"):
                self._step_metrics |= critic.update(batch, self.step).metrics

    def update_actor(self, batch: Batch) -> Batch:
        actor = self.components.actor
        if not self.objective.trains_actor(self.step):
            self._step_metrics |= actor.update(batch.select([]), self.step).metrics
            return batch
        if self.objective.needs_old_logprobs and not actor.steps_once_per_batch:
            batch = self.compute_field(batch, "old_logprobs", has_gradient(batch, self.config))
        with self._timer("actor"):
            result = actor.update(batch, self.step)
        self._count_update(result)
        return _with_old_logprobs(batch, result.outputs or ForwardOutputs.unknown(batch))

    def finish_update(self, batch: Batch) -> None:
        """From here on the step counts: however the run ends, it is recorded and, if possible, saved."""
        self.source.finish_step(batch)
        positions = {**self.progress.positions, **self.source.positions}  # a task of weight 0 keeps its own
        self.progress = Progress(self.step, self.weight_version, positions)
        self._is_updating = False
        self.metrics = self._step_metrics | self.source.sampling_metrics
        self.components.recorder.begin(batch, self.step)

    def check_gradients(self) -> None:
        roles = [trainer.role for trainer in self.components.trainers]
        skipped = [role for role in roles if self.metrics[f"{role}/non_finite_steps"]]
        self._non_finite_steps = self._non_finite_steps + 1 if skipped else 0
        if self._has_diverged:
            raise RunError(
                f"the {skipped[0]}'s gradient was not finite in {self._non_finite_steps} steps in a row"
            )
        for role in skipped:
            log.warning("step %d: the %s's gradient was not finite, and was not applied", self.step, role)

    def save_if_due(self) -> None:
        if self._signals.terminated or self.config.checkpoint.is_due(self.step, self.config.run.steps):
            # A resume starts after this step, so its rollouts and metrics must be on disk first.
            self.wait_for_rollout_file()
            self.write_metrics()
            self.begin_save()

    def update_engine_weights(self, *, changed: bool) -> None:
        """The weight sync. A run that samples nothing has no engines."""
        if self.source.weight_sync:
            with self._timer("sync"):
                self.source.weight_sync.update_weights(self.weight_version, changed=changed)

    def wait_for_rollout_file(self) -> None:
        """The worker that writes the file also computes the batch's metrics, which arrive here."""
        with self._timer("record"):
            self.metrics = self.components.recorder.finish() | self.metrics

    def write_metrics(self) -> None:
        """Writes what is known so far of the last complete step."""
        if self.metrics:
            self.saver.add_metrics(self.progress.step, self.metrics)
            self._metrics_log.write(self.progress.step, dict(self.metrics))

    def validate(self) -> dict[str, float]:
        if not self.source.validator:
            return {}
        timer = Timer()
        with timer("validation"), self._signals.interruptible():
            metrics = self.source.validator.validate(self.step)
        self.metrics |= metrics | timer.metrics
        self.write_metrics()
        return metrics

    @property
    def has_unsaved_step(self) -> bool:
        """False for a run that has diverged, as its weights must not replace the last checkpoint's."""
        return self.progress.step > self._saved_step and not self._is_updating and not self._has_diverged

    def begin_save(self) -> None:
        with self._timer("checkpoint"):
            self.saver.commit(wait=True)
            self.saver.begin(self.progress, self.metrics)
            self._saved_step = self.progress.step
            if self.progress.step == self.config.run.steps:  # the result is safe before anything else runs
                self.saver.commit(wait=True)

    def save_and_commit(self) -> None:
        if self.has_unsaved_step:
            self.begin_save()
        self.saver.commit(wait=True)

    @property
    def _has_diverged(self) -> bool:
        return self._non_finite_steps >= _MAX_NON_FINITE_STEPS

    @contextmanager
    def _noting_loss_errors(self) -> Iterator[None]:
        """After a user's loss has failed, the last step can still be saved if no weight has changed since."""
        try:
            yield
        except LossError as error:
            self._is_updating = error.after_optimizer_step or self.components.critic is not None
            raise

    def _count_update(self, result: UpdateResult) -> None:
        self._step_metrics |= result.metrics
        if result.optimizer_steps:
            self.weight_version += 1
        elif not result.non_finite_steps:
            log.warning("step %d: no row has a gradient, so the optimizer did not step", self.step)

    def _performance_metrics(self) -> dict[str, float]:
        """Times and throughputs of the step that has just ended. Also writes its timeline."""
        metrics = self._timer.metrics
        spans = list(self._timer.spans)
        metrics |= self.source.performance_metrics(metrics["time/step"])
        metrics["time/trainer_idle"] = max(0.0, metrics["time/step"] - self.components.actor.stats.seconds)
        for model in self.components.megatron_models:
            metrics |= model.stats.metrics
            spans += model.stats.spans
            model.stats = ComputeStats(model.role)
        self.folder.write_timeline(timeline(spans), self.step)
        return metrics


def _with_old_logprobs(batch: Batch, outputs: ForwardOutputs) -> Batch:
    """With one optimizer step for each batch, that step's own forward pass gives the old log-probs."""
    if "old_logprobs" in batch:
        return batch
    return batch.replace(old_logprobs=outputs.per_token, logprob_gap=outputs.logprob_gaps)
