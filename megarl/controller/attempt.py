"""One stretch of training: from starting the workers to the run's end, or to the loss of one."""

import logging
from contextlib import ExitStack

from megarl.config import Config
from megarl.controller.checkpoints import Checkpoints
from megarl.controller.display import Display
from megarl.controller.folder import RunFolder
from megarl.controller.inputs import Inputs
from megarl.controller.loop import Loop
from megarl.controller.resuming import find_start
from megarl.controller.signals import on_sigterm
from megarl.controller.startup import Startup
from megarl.metrics.loggers import MetricsLog
from megarl.metrics.warnings import Watch

log = logging.getLogger(__name__)


class Attempt:
    def __init__(self, config: Config, inputs: Inputs, folder: RunFolder, display: Display) -> None:
        """Finds the newest checkpoint, and refuses a config that contradicts it."""
        self._config, self._inputs, self._folder, self._display = config, inputs, folder, display
        self._checkpoints = Checkpoints(config, folder.path, inputs.model_files, inputs.fingerprint)
        self.start = find_start(config, folder.path, inputs.fingerprint)
        self.loop: Loop | None = None  # once the workers have started

    def run(self) -> int:
        """Returns the last step."""
        config, folder, display, start = self._config, self._folder, self._display, self.start
        step = start.progress.step
        with ExitStack() as stack:
            stack.callback(self._checkpoints.discard_partial)  # it may be what has filled the disk
            metrics_log = MetricsLog(config)
            stack.push(lambda error, *_: metrics_log.close(finished=error is None and self._reached_end))
            startup = Startup(config, self._inputs, stack, display.status)
            crew = startup.for_training(folder, start.progress, start.checkpoint)
            if aside := folder.begin_after(step, start.replaced, fork=start.is_fork):
                log.warning("steps after %d are run again; the earlier attempt's are in %s", step, aside)
            self.loop = Loop(config, crew, folder, self._checkpoints, start.progress)
            stack.enter_context(on_sigterm(lambda: setattr(self.loop, "stopping", True)))
            self._train(self.loop, metrics_log)
        return self.loop.step

    @property
    def _reached_end(self) -> bool:
        return self.loop is not None and self.loop.step >= self._config.run.steps

    def _train(self, loop: Loop, metrics_log: MetricsLog) -> None:
        display, checkpoints, steps = self._display, self._checkpoints, self._config.run.steps
        watch = Watch(self._config)

        def report(metrics: dict[str, float]) -> None:
            metrics_log.write(loop.step, metrics)
            checkpoints.note_metrics(loop.step, metrics)
            display.step(loop.step, metrics)

        if loop.step == 0 and self._config.validation.before_training:
            display.working_on("validating")
            if metrics := loop.validate():
                report(metrics)
        while loop.step < steps and not loop.stopped:
            display.working_on(f"step {loop.step + 1} of {steps}")
            report(metrics := loop.run_step())
            for warning in watch.observe(metrics):
                log.warning("step %d: %s", loop.step, warning)
            checkpoints.commit(wait=False)
        display.working_on("saving and stopping")
        checkpoints.commit(wait=True)
