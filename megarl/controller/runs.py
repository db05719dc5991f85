"""What the commands `train`, `eval` and `export` do."""

import hashlib
import logging
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from megarl.analysis.loggers import MetricsLog
from megarl.cluster.nodes import count_gpus_per_node
from megarl.cluster.placement import place
from megarl.config import Config
from megarl.controller.checkpoints import MODEL_FILES, Checkpoints, Progress, list_checkpoints, read_state
from megarl.controller.display import Display
from megarl.controller.folder import RunFolder, step_of
from megarl.controller.inputs import Inputs, read_inputs
from megarl.controller.loop import Loop
from megarl.controller.roles import Roles
from megarl.data import fingerprint
from megarl.errors import InputError

log = logging.getLogger(__name__)


def train(config: Config) -> int:
    """Trains, or continues from the newest checkpoint. Returns the last step, an early one after SIGTERM."""
    display, folder = Display(), RunFolder(config)
    inputs = _checked_inputs(config, train=True)
    with ExitStack() as stack:
        stack.enter_context(folder.locked())
        checkpoints = Checkpoints(config, folder.path, inputs.model_files, _fingerprint(config, inputs))
        progress, checkpoint = checkpoints.resume_point()
        if progress.step >= config.run.steps:
            display.status(f"{folder.path} is already at step {progress.step}; raise run.steps to go on")
            return progress.step
        stack.enter_context(display.live())
        display.status(
            f"continuing {folder.path} after step {progress.step}"
            if checkpoint
            else f"run folder {folder.path}"
        )
        metrics_log = stack.enter_context(closing(MetricsLog(config)))
        roles = Roles(config, inputs, stack, display.status)
        roles.start(folder.logs, progress, checkpoint)
        for role, backend in roles.backends.items():
            display.status(f"the {role} runs on {backend}")
        if aside := folder.begin_after(progress.step):
            log.warning("steps after %d are run again; the earlier attempt's are in %s", progress.step, aside)

        def report(metrics: dict[str, float]) -> None:
            if metrics:
                metrics_log.write(loop.step, metrics)
                checkpoints.note_metrics(loop.step, metrics)
                display.step(loop.step, metrics)

        loop = Loop(config, roles, folder, checkpoints, progress)
        stack.enter_context(_stopping_on_sigterm(loop))
        if loop.step == 0:
            display.working_on("validating")
            report(loop.validate())
        while loop.step < config.run.steps and not loop.stopped:
            display.working_on(f"step {loop.step + 1} of {config.run.steps}")
            report(loop.run_step())
            checkpoints.commit(wait=False)
        display.working_on("saving and stopping")
        checkpoints.commit(wait=True)
    display.status(f"stopped after step {loop.step}" if loop.step < config.run.steps else "done")
    return loop.step


def evaluate(config: Config) -> dict[str, float]:
    """The validation metrics of `model.path`, or of whatever the engines in `rollout.urls` hold."""
    display, inputs = Display(), _checked_inputs(config, train=False)
    with ExitStack() as stack:
        stack.enter_context(display.live())
        logs = Path(config.run.dir or tempfile.mkdtemp(prefix="megarl-")) / "logs" / "eval"
        roles = Roles(config, inputs, stack, display.status)
        roles.start(logs, Progress(), None, train=False)
        assert roles.sampler
        display.status(f"scoring {len(inputs.validation)} prompts")
        return roles.sampler.validate()


def export(run: Path, out: Path, step: int | None = None, shard_bytes: int = 5 * 10**9) -> Path:
    """Writes the newest or the chosen checkpoint as a Hugging Face folder. Returns that checkpoint."""
    from megarl.training.export import export_weights

    checkpoints = {step_of(path): path for path in list_checkpoints(run)}
    if not checkpoints:
        raise InputError(f"{run} has no checkpoint")
    if step is not None and step not in checkpoints:
        raise InputError(f"--step: {run} has checkpoints of the steps {list(checkpoints)}, not of {step}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder")
    checkpoint = checkpoints[max(checkpoints) if step is None else step]
    read_state(checkpoint)
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.absolute().parent, prefix=".export-") as scratch:
        partial = shutil.copytree(checkpoint / MODEL_FILES, Path(scratch) / "model")
        export_weights(checkpoint / "actor", partial, shard_bytes)
        partial.rename(out.absolute())
    return checkpoint


def _checked_inputs(config: Config, *, train: bool) -> Inputs:
    inputs = read_inputs(config, train=train)
    if config.cluster.address is None or config.cluster.gpus_per_node is not None:
        place(config, count_gpus_per_node(config), train=train)
    return inputs


def _fingerprint(config: Config, inputs: Inputs) -> str:
    if inputs.recorded is None:
        return fingerprint(inputs.train)
    batch, digest = inputs.recorded, hashlib.sha256()
    for tensor in (
        batch.group,
        batch.prompt_ids.values,
        batch.response_ids.values,
        batch.reward.nan_to_num(),
    ):
        digest.update(tensor.contiguous().numpy())
    return digest.hexdigest()


@contextmanager
def _stopping_on_sigterm(loop: Loop) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda *_: setattr(loop, "stopping", True))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
