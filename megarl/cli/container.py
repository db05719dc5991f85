"""Keeps results off a container's own file system, which is deleted with the job."""

import os
from pathlib import Path

import psutil

from megarl.errors import InputError


def check_outlives_container(key: str, path: str | Path) -> None:
    """The launch files set MEGARL_CONTAINER where a job's container is thrown away."""
    if not os.environ.get("MEGARL_CONTAINER"):
        return
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    target = Path(path).resolve()
    mount = next((folder for folder in (target, *target.parents) if folder in kinds), Path("/"))
    if mount == Path("/") or kinds[mount] == "tmpfs":
        raise InputError(
            f"{key}: {path} is inside the container, and would be lost when the job ends; "
            "choose a mounted folder, or mount this one (under Slurm, with MEGARL_MOUNTS)"
        )
