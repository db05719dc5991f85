"""Starts a private Ray on this host, or joins a cluster."""

import logging
import os
import secrets
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import psutil

from megarl.errors import InputError, RunError

_OBJECT_STORE_SHARE = 0.1  # of the host's memory; only token ids and numbers a token go through it


@contextmanager
def ray_session(address: str | None) -> Iterator[None]:
    """Ray, for the length of the block. One that the caller has started is used as it is."""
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
    others = set(psutil.Process().children(recursive=True))
    with tempfile.TemporaryDirectory(prefix="megarl-ray-") as home:
        try:
            if address is None:
                _start_private(Path(home), options)
            else:
                try:
                    ray.init(address, **options)
                except ray.exceptions.AuthenticationError:
                    raise InputError(
                        f"cluster.address: to join {address}, set RAY_AUTH_TOKEN to that cluster's token; "
                        "or RAY_AUTH_MODE=disabled, if it has none"
                    ) from None
                except ConnectionError as error:
                    raise RunError(f"cluster.address: cannot join {address}: {error}") from None
            yield
        finally:
            started = set(psutil.Process().children(recursive=True)) - others
            ray.shutdown()
            _kill(started)


def _start_private(home: Path, options: dict[str, object]) -> None:
    import ray
    from ray._private import ray_constants

    if ray_constants.ENABLE_RAY_CLUSTER:
        raise RunError("Ray was imported before megarl could confine it to this host; import it later")
    # Ray's head asks cloud metadata addresses where it runs, even with usage statistics off, unless
    # its HOME has this file. Workers get the real HOME back.
    (home / "ray_bootstrap_config.yaml").write_text("{}\n")
    workers = {"env_vars": {"HOME": str(Path.home()), "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}}
    with mock.patch.dict(os.environ, HOME=str(home), RAY_process_group_cleanup_enabled="true"):
        ray.init(
            "local",
            include_dashboard=False,
            runtime_env=workers,
            object_store_memory=int(psutil.virtual_memory().total * _OBJECT_STORE_SHARE),
            **options,
        )


def _kill(processes: set[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, timeout=3)
