"""Starts a private Ray instance on this host, or joins an existing cluster."""

import logging
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from megarl.errors import InputError, RunError

_OBJECT_STORE_SHARE = 0.1  # of the host's memory; the store holds mainly token ids and per-token numbers
_SMALL_OBJECT_STORE = 2**30  # if /dev/shm cannot even hold this, Ray keeps the store on disk
_PRIVATE_SETTINGS = {
    "RAY_process_group_cleanup_enabled": "true",
    # Ray would start an idle worker for each core, which is of no use to workers with their own variables.
    "RAY_enable_worker_prestart": "false",
    "RAY_prestart_worker_first_driver": "false",
}


@contextmanager
def ray_session(address: str | None) -> Iterator[None]:
    """Keeps Ray running for the length of the block. If the caller has started Ray, that one is used."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address is None:
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # despite its name: bind to loopback
        os.environ["RAY_AUTH_MODE"] = "token"
        os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    else:
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    import ray

    if ray.is_initialized():
        yield
        return
    options: dict[str, object] = {"log_to_driver": False, "logging_level": logging.ERROR}
    with tempfile.TemporaryDirectory(prefix="megarl-ray-") as home:
        earlier_children = set(psutil.Process().children())
        ray_processes: set[psutil.Process] = set()
        try:
            try:
                if address is None:
                    _start_private(Path(home), options)
                else:
                    _join(address, options)
            finally:
                # Children that come later, such as W&B's helper, are not Ray's and must outlive it.
                ray_processes = set(psutil.Process().children()) - earlier_children
            yield
        finally:
            started = _with_descendants(ray_processes)
            ray.shutdown()
            _kill(started)


def own_node_address() -> str:
    """Returns the address under which the running Ray knows this host."""
    import ray

    return ray.util.get_node_ip_address()


def object_store_bytes(memory: int, shared_memory: int) -> int:
    """Returns the size of Ray's object store. It leaves half of /dev/shm to NCCL and the engines."""
    return min(int(memory * _OBJECT_STORE_SHARE), max(shared_memory // 2, _SMALL_OBJECT_STORE))


def _join(address: str, options: dict[str, object]) -> None:
    import ray

    try:
        ray.init(address, **options)
    except ray.exceptions.AuthenticationError:
        raise InputError(
            f"cluster.address: to join {address}, set RAY_AUTH_TOKEN to that cluster's token; "
            "or RAY_AUTH_MODE=disabled, if it has none"
        ) from None
    except ConnectionError as error:
        raise RunError(f"cluster.address: cannot join {address}: {error}") from None


def _start_private(home: Path, options: dict[str, object]) -> None:
    import ray
    from ray._common.utils import get_system_memory  # within a cgroup's limit
    from ray._private import ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RunError(
            "Ray was imported before megarl could restrict it to this host's loopback address; "
            "do not import ray before the run has started"
        )
    # Ray's head asks cloud metadata addresses where it runs, even with usage statistics off, unless
    # its HOME has this file. Workers get the real HOME back.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    runtime_env = {
        "env_vars": {"HOME": str(Path.home()), "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    }
    with mock.patch.dict(os.environ, _PRIVATE_SETTINGS, HOME=str(home)):
        ray.init(
            "local",
            include_dashboard=False,
            runtime_env=runtime_env,
            object_store_memory=object_store_bytes(get_system_memory(), shutil.disk_usage("/dev/shm").free),
            **options,
        )


def _with_descendants(processes: set[psutil.Process]) -> set[psutil.Process]:
    found = set(processes)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found.update(process.children(recursive=True))
    return found


def _kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=3)
