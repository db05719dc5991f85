"""The run folder."""

import os
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from megarl.batch import Batch
from megarl.batch.rollout_files import write_rollouts
from megarl.config import Config
from megarl.config.loading import dump_config
from megarl.errors import InputError
from megarl.metrics.loggers import drop_steps
from megarl.runs.history import earlier_settings, settings_file
from megarl.runs.lock import lock_run
from megarl.utils.files import by_step, name_file_on_error, step_name, write_atomically


class RunFolder:
    def __init__(self, config: Config) -> None:
        if config.run.dir is None:
            raise InputError("run.dir: is required")
        self._config, self.path = config, Path(config.run.dir)
        self.logs, self.rollouts = self.path / "logs", self.path / "rollouts"
        self.validation = self.path / "validation"

    @contextmanager
    def locked(self) -> Iterator[None]:
        with lock_run(self.path):
            for folder in (self.rollouts, self.path / "checkpoints"):
                folder.mkdir(exist_ok=True)
            yield

    def begin_after(self, step: int, replaced: Config | None = None, *, fork: bool = False) -> Path | None:
        """Records the config, and the one that it has `replaced`, which held until `step`.

        Moves an earlier attempt's later steps aside, and says where to.
        """
        last_kept = 0 if fork else step
        later = [path for own, path in _step_files(self.rollouts) if own > last_kept]
        later += [path for own, path in _step_files(self.validation) if own > last_kept or not last_kept]
        outdated = [path for last, path in earlier_settings(self.path).items() if last >= last_kept]
        metrics, config, aside = self.path / "metrics.jsonl", self.path / "config.yaml", None
        if later or (metrics.exists() and (not last_kept or self._config.checkpoint.keep_rollouts == 0)):
            aside = self.logs / time.strftime(f"superseded-%Y%m%d-%H%M%S-{os.getpid()}")
            aside.mkdir(exist_ok=True)
            for path in filter(Path.exists, (metrics, config, *outdated)):
                shutil.copy(path, aside)
        if metrics.exists():  # before the rollouts go, so that no logged step is without them
            drop_steps(self.path, last_kept + 1 if last_kept else 0)
        for path in later:
            assert aside
            path.rename(aside / (path.name if path.parent == self.rollouts else f"validation_{path.name}"))
        for path in outdated:
            path.unlink()
        if replaced:
            settings_file(self.path, step).parent.mkdir(exist_ok=True)
            write_atomically(settings_file(self.path, step), dump_config(replaced).encode())
        write_atomically(config, dump_config(self._config).encode())
        return aside

    def write_rollouts(self, batch: Batch, step: int) -> None:
        keep = self._config.checkpoint.keep_rollouts
        if not self._config.rollout.store_experts:
            batch = batch.without("routed_experts")
        if keep != 0:
            path = self.rollouts / f"{step_name(step)}.parquet"
            with name_file_on_error(path):
                write_rollouts(path, batch, step)
        if keep is not None:
            for own, path in _step_files(self.rollouts):
                if own <= step - keep:
                    path.unlink()

    def write_validation(self, batch: Batch, step: int) -> None:
        if self._config.checkpoint.keep_rollouts != 0:
            path = self.validation / f"{step_name(step)}.parquet"
            with name_file_on_error(path):
                write_rollouts(path, batch, step)

    def write_timeline(self, trace: str, step: int) -> None:
        (self.logs / "timelines").mkdir(exist_ok=True)
        write_atomically(self.logs / "timelines" / f"{step_name(step)}.json", trace.encode())


def _step_files(folder: Path) -> Iterable[tuple[int, Path]]:
    return by_step(folder, ".parquet").items()
