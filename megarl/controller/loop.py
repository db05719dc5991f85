"""The training loop: the only one, for every algorithm and schedule."""

import logging
from collections.abc import Iterator

import torch

from megarl.algorithms import apply_mask, has_gradient
from megarl.batch import Batch
from megarl.config import Config
from megarl.config.streaming import why_not_streamed
from megarl.controller.checkpoint_saver import CheckpointSaver
from megarl.controller.forward_passes import scorers, without_idle
from megarl.controller.signals import StopSignals
from megarl.controller.startup import Crew
from megarl.controller.timing import Timer, Work, timeline
from megarl.controller.trainer_group import Outputs, StreamedUpdate, Update
from megarl.errors import RunError
from megarl.metrics.loggers import MetricsLog
from megarl.runs.checkpoints import Progress
from megarl.runs.run_folder import RunFolder

log = logging.getLogger(__name__)

_MAX_NON_FINITE_STEPS = 3  # in a row; after that, nothing suggests that the next will be better


class Loop:
    def __init__(
        self,
        config: Config,
        crew: Crew,
        folder: RunFolder,
        progress: Progress,
        saver: CheckpointSaver,
        metrics_log: MetricsLog,
        signals: StopSignals,
    ) -> None:
        self.config, self.crew, self.folder, self.saver = config, crew, folder, saver
        self._metrics_log, self._signals = metrics_log, signals
        self._scorers = scorers(crew.actor, crew.critic, crew.frozen)
        # The step under way.
        self.step, self.version, self._positions = progress.step, progress.weight_version, progress.positions
        self._timer = Timer()
        self._step_metrics: dict[str, float] = {}
        # The last step whose update is complete.
        self.progress = progress
        self.metrics: dict[str, float] = {}
        self._saved_step = progress.step
        self._is_updating = False  # then the trainers hold neither that step's weights nor the next one's
        self._non_finite = 0

    def run_step(self) -> dict[str, float]:
        version, self._timer = self.version, Timer()
        self.step, self._step_metrics = self.step + 1, {"rollout/weight_version": version}
        with self._timer("step"):
            batch = self.train() if why_not_streamed(self.config) else self.train_streamed()
            self.finish_update(batch)
            self.check_gradients()
            if self._signals.terminated or self.config.checkpoint.is_due(self.step, self.config.run.steps):
                # A resume goes on after the checkpoint, so its step's rollouts and metrics come first.
                self.collect_record()
                self.write_metrics()
                self.begin_save()
            self.crew.source.refresh(self.version, self._timer, changed=self.version != version)
            self.collect_record()
        self.metrics |= self._account()
        self.write_metrics()
        return without_idle(self.metrics, self.crew.objective)

    def draw(self, *, whole: bool) -> Iterator[tuple[Batch, bool]]:
        """The step's batch, whole or in parts, each with whether it is the last."""
        parts, is_last = self.crew.source.draw(self.step, self.version, self._timer, whole=whole), False
        while not is_last:
            with self._signals.interruptible():
                part, is_last = next(parts)
            self._positions = self.crew.source.positions
            yield part, is_last

    def train(self) -> Batch:
        [(batch, _)] = self.draw(whole=True)
        batch = self.prepare(batch)
        self._is_updating = True
        self.update_critic(batch)
        return self.update_actor(batch)

    def train_streamed(self) -> Batch:
        """The same step, on each part of the batch as it comes. The weights change only after the last."""
        stream, parts = StreamedUpdate(self.crew.actor, self.step), []
        for part, is_last in self.draw(whole=False):
            part = self.prepare(part)
            self._is_updating = is_last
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
                self._step_metrics |= self.crew.critic.update(batch, self.step).metrics

    def update_actor(self, batch: Batch) -> Batch:
        actor = self.crew.actor
        if not self.crew.objective.trains_actor(self.step):
            self._step_metrics |= actor.update(batch.select([]), self.step).metrics
            return batch
        if self.crew.objective.is_on_policy and not actor.steps_once:
            batch = self.score(batch, "old_logprobs", has_gradient(batch, self.config))
        with self._timer("actor"):
            update = actor.update(batch, self.step)
        self._note(update)
        return _with_outputs(batch, update.outputs or Outputs.unknown(batch))

    def finish_update(self, batch: Batch) -> None:
        """From here on the step counts: however the run ends, it is recorded and, if possible, saved."""
        self.progress, self._is_updating = Progress(self.step, self.version, self._positions), False
        self.metrics = self._step_metrics | self.crew.source.sampling_metrics
        self.crew.recorder.begin(batch, self.step)

    def check_gradients(self) -> None:
        skipped = [t.role for t in self.crew.trainers if self.metrics[f"{t.role}/non_finite_steps"]]
        self._non_finite = self._non_finite + 1 if skipped else 0
        if self._non_finite >= _MAX_NON_FINITE_STEPS:
            raise RunError(f"the {skipped[0]}'s gradient was not finite in {self._non_finite} steps in a row")
        for role in skipped:
            log.warning("step %d: the %s's gradient was not finite, and was not applied", self.step, role)

    def collect_record(self) -> None:
        """Waits for the step's rollout file, and takes the metrics that follow from its batch."""
        with self._timer("record"):
            self.metrics = self.crew.recorder.finish() | self.metrics

    def write_metrics(self) -> None:
        """Those of the last complete step that are known by now."""
        metrics = without_idle(self.metrics, self.crew.objective)
        if metrics:
            self.saver.add_metrics(self.progress.step, metrics)
            self._metrics_log.write(self.progress.step, metrics)

    @property
    def has_unsaved_step(self) -> bool:
        """Not if the run has diverged: its weights must not take the place of the last checkpoint's."""
        has_diverged = self._non_finite >= _MAX_NON_FINITE_STEPS
        return self.progress.step > self._saved_step and not self._is_updating and not has_diverged

    def begin_save(self) -> None:
        with self._timer("checkpoint"):
            self.saver.commit(wait=True)
            self.saver.begin(self.progress, without_idle(self.metrics, self.crew.objective))
            self._saved_step = self.progress.step
            if self.progress.step == self.config.run.steps:  # the result is safe before anything else runs
                self.saver.commit(wait=True)

    def save_and_commit(self) -> None:
        if self.has_unsaved_step:
            self.begin_save()
        self.saver.commit(wait=True)

    def validate(self) -> dict[str, float]:
        if not self.crew.validator:
            return {}
        timer = Timer()
        with timer("validation"), self._signals.interruptible():
            metrics = self.crew.validator.validate(self.step)
        self.metrics |= metrics | timer.metrics
        self.write_metrics()
        return without_idle(metrics, self.crew.objective)

    def _note(self, update: Update) -> None:
        self._step_metrics |= update.metrics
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


def _with_outputs(batch: Batch, outputs: Outputs) -> Batch:
    """With one optimizer step, its own forward pass gives the old log-probs."""
    if "old_logprobs" in batch:
        return batch
    return batch.replace(old_logprobs=outputs.per_token, logprob_gap=outputs.gaps)
