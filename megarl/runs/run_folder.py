"""Locks a run's folder, prepares it for a start or a resume, and writes each step's files into it."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from megarl.batch import Batch
from megarl.batch.rollout_files import move_rollouts, write_rollouts
from megarl.config import Config
from megarl.config.loading import dump_config
from megarl.errors import InputError
from megarl.metrics.loggers import drop_steps
from megarl.rollout.image_support import images_folder
from megarl.runs.history import earlier_settings, settings_file
from megarl.runs.stored_images import delete_unused_images
from megarl.utils.files import by_step, name_file_on_error, step_name, write_atomically

_LOCK_FILE = Path("logs", "lock")


class RunFolder:
    def __init__(self, config: Config) -> None:
        if config.run.dir is None:
            raise InputError("run.dir: is required")
        self._config = config
        self.path = Path(config.run.dir)
        self.logs = self.path / "logs"
        self.rollouts = self.path / "rollouts"
        self.validation = self.path / "validation"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other controllers out of the folder, and creates it if necessary."""
        with lock_run(self.path):
            for folder in (self.rollouts, self.path / "checkpoints"):
                folder.mkdir(exist_ok=True)
            yield

    def prepare_to_start(
        self, after_step: int, previous_config: Config | None = None, *, fork: bool = False
    ) -> Path | None:
        """Removes what an earlier attempt wrote after its checkpoint at `after_step`, and stores the config.

        `previous_config` is the checkpoint's, if the settings have changed since.
        Returns the folder with a backup of what was removed, if one was needed.
        """
        backup = self._rewind_to(0 if fork else after_step)  # a fork's earlier steps are in its source
        if previous_config:
            path = settings_file(self.path, after_step)
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, dump_config(previous_config).encode())
        write_atomically(self.path / "config.yaml", dump_config(self._config).encode())
        return backup

    def write_rollouts(self, batch: Batch, step: int) -> None:
        keep = self._config.checkpoint.keep_rollouts
        if not self._config.rollout.store_experts:
            batch = batch.without("routed_experts")
        if keep != 0:
            path = self.rollouts / f"{step_name(step)}.parquet"
            with name_file_on_error(path):
                write_rollouts(path, batch, step)
        if keep is not None:
            for file_step, path in _step_files(self.rollouts):
                if file_step <= step - keep:
                    path.unlink()

    def write_validation(self, batch: Batch, step: int) -> None:
        if self._config.checkpoint.keep_rollouts != 0:
            path = self.validation / f"{step_name(step)}.parquet"
            with name_file_on_error(path):
                write_rollouts(path, batch, step)

    def prune_images(self) -> None:
        """Call it once the run has ended. A resume stores the data's images again."""
        if self._config.checkpoint.keep_rollouts is not None and not self._config.rollout.from_file:
            files = [path for folder in (self.rollouts, self.validation) for _, path in _step_files(folder)]
            files += self.logs.glob("superseded-*/*.parquet")
            delete_unused_images(images_folder(self.path), files)

    def write_timeline(self, trace: str, step: int) -> None:
        (self.logs / "timelines").mkdir(exist_ok=True)
        write_atomically(self.logs / "timelines" / f"{step_name(step)}.json", trace.encode())

    def _rewind_to(self, last_kept: int) -> Path | None:
        """Drops the metrics, samples and settings of all later steps. Returns their backup folder, if any."""
        first_dropped = last_kept + 1 if last_kept else 0  # a fresh start also repeats step 0's validation
        samples = {path: path.name for step, path in _step_files(self.rollouts) if step > last_kept}
        for step, path in _step_files(self.validation):
            if step >= first_dropped:
                samples[path] = f"validation_{path.name}"
        settings = [path for last, path in earlier_settings(self.path).items() if last >= last_kept]
        metrics = self.path / "metrics.jsonl"

        # Without rollout files, nothing else shows whether the metrics have later steps.
        may_lose_metrics = metrics.exists() and (not last_kept or self._config.checkpoint.keep_rollouts == 0)
        needs_backup = bool(samples) or may_lose_metrics
        backup = self.logs / time.strftime(f"superseded-%Y%m%d-%H%M%S-{os.getpid()}")
        if needs_backup:
            backup.mkdir(exist_ok=True)
            for path in filter(Path.exists, (metrics, self.path / "config.yaml", *settings)):
                shutil.copy(path, backup)
        if metrics.exists():  # first, so that a kill leaves no logged step without its rollouts
            drop_steps(self.path, first_dropped)
        for path, name in samples.items():
            move_rollouts(path, backup / name)
        for path in settings:
            path.unlink()
        return backup if needs_backup else None


@contextmanager
def lock_run(run: Path) -> Iterator[None]:
    try:
        (run / _LOCK_FILE).parent.mkdir(parents=True, exist_ok=True)
        lock = (run / _LOCK_FILE).open("w")
    except OSError as error:
        raise InputError(f"run.dir: cannot write to {run}: {error.strerror}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise InputError(f"run.dir: another run is using {run}; stop it, or choose another") from None
        yield


def is_running(run: Path) -> bool:
    """Whether a controller holds the folder's lock."""
    try:
        with (run / _LOCK_FILE).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except (BlockingIOError, PermissionError):
        return True
    return False


def _step_files(folder: Path) -> Iterable[tuple[int, Path]]:
    return by_step(folder, ".parquet").items()
