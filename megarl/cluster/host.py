"""The worker that represents a node: it reserves the GPUs, downloads the model and runs the engines."""

import itertools
import os
import random
import shutil
import signal
import socket
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from megarl.chat.processor import has_processor
from megarl.cluster.role_variables import role_env
from megarl.config import Config
from megarl.models.model_folder import model_folder, read_config
from megarl.rewards.settings import check_node
from megarl.utils.env_references import with_variables

# These lie below the ports that the kernel hands to outgoing connections, one of which could otherwise take
# a port before its engine does. Under DP attention SGLang also takes the ports 1 to 13 above the rendezvous
# port, or 233 to 239 above the HTTP port. None of those is a multiple of 16.
_PORTS = range(20000, 32000, 16)


@dataclass(frozen=True)
class Node:
    address: str
    gpus: list[str]
    cores: int
    network_env: dict[str, str]  # variables that keep collectives on the network that Ray uses
    gpu_bytes: int | None = None  # of one GPU
    capability: tuple[int, int] | None = None  # CUDA's compute capability


@dataclass(frozen=True)
class DownloadProgress:
    bytes_so_far: int
    folder: Path | None  # None until the download is complete


class Download:
    """Downloads a model from the Hugging Face hub on a thread. A local folder is used as it is."""

    def __init__(self, path: str, weights: bool) -> None:
        self._bars: list[Any] = []
        self._folder = ThreadPoolExecutor(1).submit(self._download, path, weights)

    def wait(self, seconds: float) -> DownloadProgress:
        done, _ = wait([self._folder], seconds)
        # The hub has one progress bar for the bytes received and one for those written.
        size = max((int(bar.n) for bar in self._bars if bar.unit == "B"), default=0)
        return DownloadProgress(size, self._folder.result() if done else None)

    def _download(self, path: str, weights: bool) -> Path:
        if Path(path).is_dir():
            return Path(path)
        from tqdm import tqdm

        bars = self._bars

        class SilentBar(tqdm):
            def __init__(self, *args: Any, **kwargs: Any) -> None:
                super().__init__(*args, **kwargs | {"disable": False})
                bars.append(self)

            def display(self, *_: Any, **__: Any) -> None:
                """Shows nothing, because the controller reports the progress of all nodes."""

        return model_folder(path, weights=weights, progress_bar=SilentBar)


class Host:
    def __init__(self) -> None:
        import ray

        gpus = sorted(map(str, ray.get_gpu_ids()), key=lambda gpu: (len(gpu), gpu))
        address = ray.util.get_node_ip_address()
        network_env = {
            variable: os.environ.get(variable, interface)
            for interface, entries in psutil.net_if_addrs().items()
            if any(entry.address == address for entry in entries)
            for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
        }
        allowed_cores = len(os.sched_getaffinity(0))
        cores = min(allowed_cores, psutil.cpu_count(logical=False) or allowed_cores)
        gpu_bytes, capability = _describe_gpu() if gpus else (None, None)
        self._node = Node(address, gpus, cores, network_env, gpu_bytes, capability)
        self._ports = itertools.cycle(random.SystemRandom().sample(_PORTS, len(_PORTS)))
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def describe(self) -> Node:
        return self._node

    def check_references(self, cluster_env: dict[str, str]) -> None:
        """Refuses a `${oc.env:NAME}` in `cluster.env` whose variable is not set on this node.

        Ray would pass the workers an empty string in its place.
        """
        with_variables(os.environ, cluster_env, "cluster.env")

    def check_rewards(self, config: Config) -> None:
        check_node(config)

    def role_env(self, config: Config, role: str) -> dict[str, str]:
        return role_env(config, role, os.environ, on_gpu=bool(self._node.gpus))

    def begin_download(self, path: str, weights: bool) -> None:
        self._download = Download(path, weights)

    def wait_for_download(self, seconds: float) -> DownloadProgress:
        return self._download.wait(seconds)

    def model_config(self, folder: Path) -> dict[str, Any]:
        return read_config(folder)

    def has_processor(self, folder: Path) -> bool:
        return has_processor(folder)

    def free_port(self) -> int:
        """Returns a port that nothing listens on, and that this host has not given out lately."""
        while True:
            port = next(self._ports)
            with suppress(OSError), socket.create_server((self._node.address, port)):
                return port

    def scratch_file(self) -> Path:
        """Returns an unused path in Ray's session folder on this node."""
        import ray

        return Path(
            ray._private.worker.global_worker.node.get_session_dir_path(), f"megarl-{uuid.uuid4().hex}"
        )

    def write_files(self, folder: Path, files: dict[str, Any]) -> None:
        """Writes files by name. The contents are bytes, or references to bytes in Ray's object store."""
        import ray

        folder.mkdir(parents=True, exist_ok=True)  # nodes may share a disk
        for name, contents in files.items():
            (folder / name).write_bytes(contents if isinstance(contents, bytes) else ray.get(contents))

    def remove_folder(self, folder: Path) -> None:
        shutil.rmtree(folder, ignore_errors=True)

    def launch(self, name: str, module: str, args: list[str], env: dict[str, str], log: Path) -> None:
        """Runs a Python module in a process that dies with this one."""
        with log.open("ab") as output:
            self._processes[name] = subprocess.Popen(
                [sys.executable, "-m", "megarl.cluster.die_with_parent", str(os.getpid()), module, *args],
                env=with_variables(os.environ, env, "rollout.env"),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def exited(self) -> dict[str, int]:
        """Returns, by name, the exit status of each launched process that has ended."""
        return {name: p.returncode for name, p in self._processes.items() if p.poll() is not None}

    def kill(self, names: list[str]) -> None:
        for name in names:
            if process := self._processes.pop(name, None):
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _describe_gpu() -> tuple[int | None, tuple[int, int] | None]:
    """Returns the memory and compute capability of this node's first GPU, without creating a CUDA context."""
    import torch

    if not torch.cuda.is_available():
        return None, None
    gpu = torch.cuda.get_device_properties(0)
    return gpu.total_memory, (gpu.major, gpu.minor)
