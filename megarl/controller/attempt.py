"""An attempt at a run: it starts the workers, and trains until the run ends or a worker is lost."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from megarl.algorithms import load_objective
from megarl.config import Config
from megarl.controller.checkpoint_saver import CheckpointSaver
from megarl.controller.components import Components
from megarl.controller.display import Display
from megarl.controller.loop import Loop
from megarl.controller.recorder import Recorder
from megarl.controller.signals import StopSignals
from megarl.controller.sources import Inputs, choose_source
from megarl.controller.startup import Startup
from megarl.controller.validation import lacks_validation
from megarl.metrics.diagnoses import TrainingMonitor
from megarl.metrics.loggers import MetricsLog
from megarl.runs.checkpoints import clean_up_partial_saves
from megarl.runs.pruning import Pruner
from megarl.runs.resuming import find_start, record_start
from megarl.runs.run_folder import RunFolder

log = logging.getLogger(__name__)


class Attempt:
    def __init__(self, config: Config, inputs: Inputs, folder: RunFolder, display: Display) -> None:
        """Finds the newest checkpoint, and raises an InputError if the config cannot resume from it."""
        self.config = config
        self._inputs = inputs
        self._folder = folder
        self._display = display
        self._pruner = Pruner(config.checkpoint, folder.path)
        clean_up_partial_saves(folder.path)  # a controller that was killed may have left an unfinished save
        self.start = find_start(config, folder.path, inputs.data.fingerprint, inputs.data.validation)
        step = self.start.progress.step
        if step:  # the run may have stopped between that step's save and its validation
            self._validates_first = not self.start.is_fork and lacks_validation(config, step)
        else:
            self._validates_first = config.validation.before_training
        self.signals = StopSignals()
        self.loop: Loop | None = None  # once the workers have started

    def restarted(self) -> "Attempt":
        """The next attempt, which starts from the checkpoint that is the newest by now."""
        return Attempt(self.config, self._inputs, self._folder, self._display)

    @property
    def has_work(self) -> bool:
        return self._validates_first or self.start.progress.step < self.config.run.steps

    def run(self) -> int:
        """Trains, and returns the last step."""
        config, folder, start = self.config, self._folder, self.start
        with ExitStack() as workers:
            workers.callback(clean_up_partial_saves, folder.path)  # frees the disk of an unfinished save
            metrics_log = MetricsLog(config)
            workers.push(lambda error, *_: metrics_log.close(finished=error is None and self._reached_end))
            # The engines stop before the last save, because colocated ones hold the memory that it needs.
            with self._saving_at_the_end(), ExitStack() as engines:
                components = self._start_workers(Startup(config, workers, engines, self._display.status))
                self._begin_run_folder()
                saver = CheckpointSaver(config, self._inputs, start, components.trainers)
                self.loop = Loop(config, components, folder, start.progress, saver, metrics_log, self.signals)
                workers.enter_context(self.signals.handled())
                self._train(self.loop, saver)
            self._pruner.prune()
        return self.loop.step

    def _start_workers(self, startup: Startup) -> Components:
        source = choose_source(self.config).start(startup, self._inputs, self._folder, self.start)
        frozen_models = startup.build_frozen_models(self._inputs.model.files)
        startup.wait_for_token_worker()
        return Components(
            source=source,
            objective=load_objective(self.config),
            trainers=startup.trainers,
            token_worker=startup.token_worker,
            recorder=Recorder(startup.token_worker),
            frozen_models=frozen_models,
        )

    @property
    def _reached_end(self) -> bool:
        return self.loop is not None and self.loop.step >= self.config.run.steps

    def _begin_run_folder(self) -> None:
        start, step = self.start, self.start.progress.step
        if backup := self._folder.prepare_to_start(step, start.previous_config, fork=start.is_fork):
            log.warning("steps after %d are run again; the earlier attempt's are in %s", step, backup)
        record_start(self._folder.path, start)

    def _train(self, loop: Loop, saver: CheckpointSaver) -> None:
        display, steps, monitor = self._display, self.config.run.steps, TrainingMonitor(self.config)
        if self._validates_first:
            display.working_on("validating")
            display.validation(loop.step, loop.validate())
        while loop.step < steps and not self.signals.terminated:
            display.working_on(f"step {loop.step + 1} of {steps}")
            metrics = loop.run_step()
            display.step(loop.step, metrics)
            for warning in monitor.observe(metrics):
                log.warning("step %d: %s", loop.step, warning)
            if self.config.validation.is_due(loop.step, steps):
                display.working_on("validating")
                display.validation(loop.step, loop.validate())
            saver.commit(wait=False)
            self._pruner.prune()
        display.working_on("saving and stopping")

    @contextmanager
    def _saving_at_the_end(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self.loop and not self.signals.must_stop_at_once:
                self.signals.stop_deferring()
                self._save_after_error(self.loop)
            raise
        assert self.loop
        if self._reached_end:
            self.loop.saver.commit(wait=True)
        else:
            self.loop.save_and_commit()

    def _save_after_error(self, loop: Loop) -> None:
        """Stores what can still be stored. The error that is ending the run stays the one to report."""
        step = loop.progress.step
        with _warning_on_failure(f"the rollouts of step {step} could not be written"):
            loop.wait_for_rollout_file()
        with _warning_on_failure(f"the metrics of step {step} could not be written"):
            loop.write_metrics()
        with _warning_on_failure(f"step {step} could not be saved"):
            if not all(trainer.workers.is_healthy() for trainer in loop.components.trainers):
                loop.saver.wait_while_ranks_write()
            elif loop.has_unsaved_step:
                self._display.status(f"saving step {step} before stopping; Ctrl-C stops at once")
                loop.save_and_commit()
            else:
                loop.saver.commit(wait=True)


@contextmanager
def _warning_on_failure(problem: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        log.warning("%s: %s", problem, error)
