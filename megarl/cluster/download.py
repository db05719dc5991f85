"""Fetches the model to every node, for as long as bytes keep arriving."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.cluster.workers import WorkerGroup
from megarl.errors import RunError

_REPORT_SECONDS = 30.0


@dataclass(frozen=True)
class Fetched:
    size: int  # in bytes, so far
    folder: Path | None  # once all is there


class Download:
    """One node's, on a thread of its host."""

    def __init__(self, path: str, weights: bool) -> None:
        self._bars: list[Any] = []
        self._folder = ThreadPoolExecutor(1).submit(self._fetch, path, weights)

    def wait(self, seconds: float) -> Fetched:
        done, _ = wait([self._folder], seconds)
        # The hub has a bar for the bytes received and one for those written.
        size = max((int(bar.n) for bar in self._bars if bar.unit == "B"), default=0)
        return Fetched(size, self._folder.result() if done else None)

    def _fetch(self, path: str, weights: bool) -> Path:
        if Path(path).is_dir():
            return Path(path)
        from tqdm import tqdm

        from megarl.training.huggingface import model_folder

        bars = self._bars

        class Bar(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"disable": False})
                bars.append(self)

            def display(self, *_: Any, **__: Any) -> None:
                """The controller does."""

        return model_folder(path, weights=weights, progress_bar=Bar)


def fetch_model(
    hosts: WorkerGroup, path: str, weights: Sequence[bool], patience: float, status: Callable[[str], None]
) -> list[Path]:
    """Each host's folder, with weights where `weights` says so. Gives up after `patience` idle seconds."""
    hosts.wait(hosts.submit("begin_download", {node: (path, wanted) for node, wanted in enumerate(weights)}))
    total, last_progress = 0, time.monotonic()
    while True:
        nodes: list[Fetched] = hosts.call("wait_for_download", min(_REPORT_SECONDS, patience / 2))
        folders = [node.folder for node in nodes if node.folder]
        if len(folders) == len(nodes):
            return folders
        # All nodes together, since those that share a cache wait for the one that is downloading.
        if (size := sum(node.size for node in nodes)) > total:
            total, last_progress = size, time.monotonic()
        elif time.monotonic() - last_progress > patience:
            raise RunError(f"model.path: nothing of {path} has arrived for cluster.timeout, {patience:g} s")
        status(
            f"fetching the model: {total / 1e9:.1f} GB so far; {len(folders)} of {len(nodes)} nodes have it"
        )
