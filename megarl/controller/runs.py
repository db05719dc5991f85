"""`train`, `evaluate` and `export`: the Python interface, which the commands of those names call."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

from megarl.algorithms import load_objective, warn_of_ignored_keys
from megarl.batch.rollout_files import write_rollouts
from megarl.cluster.nodes import count_gpus_per_node
from megarl.cluster.placement import place
from megarl.cluster.runtime import ray_session
from megarl.config import Config
from megarl.controller.attempt import Attempt
from megarl.controller.display import Display
from megarl.controller.grading_failures import GradingCheck
from megarl.controller.inputs import read_evaluation_inputs, read_inputs
from megarl.controller.learning_summary import describe_learning
from megarl.controller.sources import Inputs
from megarl.controller.sources.live import start_evaluation
from megarl.controller.startup import Startup
from megarl.errors import InputError, RunError, WorkerLost
from megarl.metrics.validation_metrics import validation_metrics
from megarl.planning.planner import check_plan
from megarl.rollout.image_support import images_folder
from megarl.runs.checkpoints import checkpoints_by_step
from megarl.runs.export import export_checkpoint
from megarl.runs.pruning import check_keep_best
from megarl.runs.resuming import record_fork_step
from megarl.runs.run_folder import RunFolder
from megarl.runs.stored_images import with_images_copied
from megarl.utils.files import name_file_on_error

log = logging.getLogger(__name__)


def check(config: Config) -> Inputs:
    """Reads the inputs, and raises every InputError that can be known before Ray starts."""
    warn_of_ignored_keys(config)
    inputs = read_inputs(config)
    config = inputs.config
    check_keep_best(config)
    if config.cluster.address is None or config.cluster.gpus_per_node is not None:
        _check_plan(config, inputs)
    return inputs


def train(config: Config) -> int:
    """Trains, or continues from the newest checkpoint. Returns the last step, an early one after SIGTERM."""
    if config.run.dir is None:
        raise InputError("run.dir: is required")
    return train_checked(check(config))


def train_checked(inputs: Inputs) -> int:
    """Does the rest of `train`, for a caller that has called `check` and needs the resolved config."""
    config = inputs.config
    display = Display(load_objective(config))
    folder = RunFolder(config)
    with folder.locked():
        attempt = Attempt(config, inputs, folder, display)
        record_fork_step(config, attempt.start.checkpoint)
        step = attempt.start.progress.step
        if not attempt.has_work:
            length = "run.epochs" if config.run.epochs else "run.steps"
            display.status(f"{folder.path} is already at step {step}; raise {length} to go on")
            folder.prune_images()
            return step
        if not step or attempt.start.is_fork:
            display.status(f"run folder {folder.path}")
        for line in [*describe_learning(config), *attempt.start.describe()]:
            display.status(line)
        with _cluster(config, display):
            _check_plan(config, inputs)  # a cluster's GPUs may be known only now
            step = _run_with_restarts(attempt, display)
        if step >= config.run.steps:
            folder.prune_images()
    display.status(f"stopped after step {step}" if step < config.run.steps else "done")
    return step


def evaluate(config: Config, out: Path | None = None) -> dict[str, float]:
    """Returns the validation metrics of `model.path`, or of the model that `rollout.urls` serve.

    The graded samples go to `out`, as a rollout file, and their images into a folder beside it.
    """
    if out:
        _check_out(out)
    if config.run.dir or config.cluster.address:  # other nodes could not read a temporary folder
        return _evaluate(config, out)
    folder = Path(tempfile.mkdtemp(prefix="megarl-"))
    try:
        return _evaluate(config.updated({"run.dir": str(folder)}), out)
    finally:
        shutil.rmtree(images_folder(folder), ignore_errors=True)
        with suppress(OSError):  # it stays if it holds logs, which an error may point to
            folder.rmdir()


def _evaluate(config: Config, out: Path | None) -> dict[str, float]:
    display = Display()
    inputs = read_evaluation_inputs(config)
    if config.cluster.address is None:
        place(config, count_gpus_per_node(config), train=False)
    with _cluster(config, display), ExitStack() as stack:
        logs = Path(config.run.dir or tempfile.mkdtemp(prefix="megarl-")) / "logs" / "eval"
        validator = start_evaluation(Startup(config, stack, stack, display.status), inputs, logs)
        display.status(f"scoring {len(inputs.data.validation)} prompts")
        batch = validator.sample()
        if out:
            with name_file_on_error(out):
                write_rollouts(out, with_images_copied(batch, out.with_name(f"{out.stem}_images")), 0)
        GradingCheck(config).check(batch)
        return validation_metrics(batch)


def export(
    run: Path,
    out: Path,
    step: int | None = None,
    shard_bytes: int = 5 * 10**9,
    *,
    adapter: bool = False,
    base: str | None = None,
) -> Path:
    """Writes the newest or the chosen checkpoint as a Hugging Face folder. Returns that checkpoint.

    LoRA's adapters are merged into the model; with `adapter`, they are written alone, as PEFT reads them.
    `base` then names the model that they are to be loaded on, in place of the run's `model.path`.
    """
    checkpoints = checkpoints_by_step(run)
    if not checkpoints:
        raise InputError(f"{run} has no checkpoint")
    if step is not None and step not in checkpoints:
        raise InputError(f"--step: {run} has checkpoints of the steps {list(checkpoints)}, not of {step}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder")
    checkpoint = checkpoints[max(checkpoints) if step is None else step]
    export_checkpoint(checkpoint, out, shard_bytes, adapter=adapter, base=base)
    return checkpoint


def _run_with_restarts(attempt: Attempt, display: Display) -> int:
    """When a worker is lost, starts all workers again from the newest checkpoint."""
    restarts, limit = 0, attempt.config.cluster.max_restarts
    while True:
        try:
            return attempt.run()
        except InputError as error:
            if restarts:  # the input was good before, so it is the cluster that has changed
                raise RunError(f"the run cannot restart: {error}") from None
            raise
        except WorkerLost as error:
            never_started = attempt.loop is None and not restarts  # it would fail the same way again
            if restarts == limit or never_started or attempt.signals.terminated:
                raise
            restarts += 1
            attempt = attempt.restarted()
            log.warning("%s", error)
            display.status(f"restart {restarts} of {limit}, after step {attempt.start.progress.step}")


def _check_out(out: Path) -> None:
    """Fails early, so that no sampling is wasted on a file that cannot be written."""
    if out.suffix.lower() != ".parquet" or out.is_dir():
        raise InputError(f"--out: {out} must be a file whose name ends in .parquet")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InputError(f"--out: cannot write to {out.parent}: {error.strerror}") from None


def _check_plan(config: Config, inputs: Inputs) -> None:
    cluster, gpus = config.cluster, count_gpus_per_node(config)
    memory = cluster.gpu_memory_gb
    if memory is None and gpus and torch.cuda.device_count():
        memory = torch.cuda.get_device_properties(0).total_memory / 2**30
    check_plan(config, inputs.model.architecture, gpus, memory if cluster.check_memory else None)


@contextmanager
def _cluster(config: Config, display: Display) -> Iterator[None]:
    with display.live():
        display.status("starting Ray" if config.cluster.address is None else "joining the Ray cluster")
        with ray_session(config.cluster.address):
            yield
