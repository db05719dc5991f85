"""Checks an installation on every node: versions, devices, shared memory, and a collective across them."""

import importlib.metadata
import shutil
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from megarl.cluster.nodes import Nodes, count_gpus_per_node, gpu_counts
from megarl.cluster.placement import Placement, Slot
from megarl.cluster.runtime import ray_session
from megarl.config import Config

_SHOWN = ("megarl", "torch", "transformers", "transformer-engine", "apex")
_MIN_SHARED_BYTES = 2**30  # Docker's default of 64 MB is too little for NCCL and for Ray's object store


@dataclass(frozen=True)
class Finding:
    ok: bool
    subject: str
    detail: str


def examine(config: Config, wait_seconds: float) -> Iterator[Finding]:
    """Waits up to `wait_seconds` for the cluster's nodes to join."""
    count, logs = config.cluster.nodes, Path(config.run.dir or tempfile.mkdtemp(prefix="megarl-"), "logs")
    with ray_session(config.cluster.address):
        deadline = time.monotonic() + wait_seconds
        while len(gpu_counts()) < count and time.monotonic() < deadline:
            time.sleep(1)
        gpus = count_gpus_per_node(config)
        each = gpus or (2 if count == 1 else 1)  # a collective needs two ranks
        slots = [Slot(node, index) for node in range(count) for index in range(each)]
        nodes = Nodes(config, Placement(count, gpus, {"doctor": slots}, []), logs)
        try:
            nodes.start()
            ranks = nodes.workers("doctor", slots, compute=True)
            own = {rank: (slot.index,) for rank, slot in enumerate(slots)}
            ranks.wait(ranks.submit("megarl.cluster.probe:Probe", own))
            reports = ranks.call("inspect")[::each]
            for node, (_, findings) in zip(nodes.nodes, reports, strict=True):
                yield from (Finding(f.ok, f"{node.address} {f.subject}", f.detail) for f in findings)
            if any(versions != reports[0][0] for versions, _ in reports):
                yield Finding(False, "versions", "differ between the nodes")
            at, size = ranks.call_one(0, "open_store"), len(slots)
            ranks.wait(ranks.submit("join", {r: (r, size, at, config.cluster.timeout) for r in range(size)}))
            yield min(ranks.call("all_reduce"), key=lambda finding: finding.ok)
        finally:
            nodes.stop()


def check_versions() -> Finding:
    requirements = importlib.metadata.requires("megarl") or []
    pins = dict(line.split("==") for line in requirements if "==" in line and ";" not in line)
    found = {name: _version(name) for name in (*pins, *_SHOWN)}
    wrong = {name: f" (megarl needs {pin})" for name, pin in pins.items() if found[name] != pin}
    detail = ", ".join(f"{name} {version}{wrong.get(name, '')}" for name, version in found.items())
    return Finding(not wrong, "versions", detail)


def check_shared_memory() -> Finding:
    free = shutil.disk_usage("/dev/shm").free
    advice = "" if free >= _MIN_SHARED_BYTES else "; start the container with --shm-size or --ipc=host"
    return Finding(not advice, "shared memory", f"{free / 2**30:.1f} GiB free{advice}")


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "absent"
