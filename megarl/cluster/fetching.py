"""Fetches the model to every node, for as long as bytes keep arriving."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

from megarl.cluster.host import Host
from megarl.cluster.worker_group import WorkerGroup
from megarl.errors import RunError

_REPORT_SECONDS = 30.0


def fetch_model(
    hosts: WorkerGroup[Host],
    path: str,
    weights: Sequence[bool],
    patience: float,
    status: Callable[[str], None],
) -> list[Path]:
    """Each host's folder, with weights where `weights` says so. Gives up after `patience` idle seconds."""
    hosts.wait([hosts.submit(node, Host.begin_download, path, wanted) for node, wanted in enumerate(weights)])
    total, last_progress = 0, time.monotonic()
    while True:
        nodes = hosts.call(Host.wait_for_download, min(_REPORT_SECONDS, patience / 2))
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
