"""Checks the versions, devices, shared memory and sandbox of every node, and an all-reduce across them."""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from megarl.checks.doctor.probe import Probe
from megarl.checks.finding import Finding
from megarl.cluster.nodes import Nodes, count_gpus_per_node, gpu_counts
from megarl.cluster.placement import Placement, Slot
from megarl.cluster.runtime import ray_session
from megarl.cluster.worker_group import WorkerGroup
from megarl.config import Config
from megarl.errors import RunError

_NETWORK_HINT = "set NCCL_SOCKET_IFNAME to a network that all nodes share; NCCL_DEBUG=INFO logs more detail"


def examine_cluster(
    config: Config, logs: Path, wait_seconds: float, run: Config | None = None
) -> Iterator[Finding]:
    """Waits up to `wait_seconds` for the cluster's nodes to join. `run` is the recipe to be checked."""
    count = config.cluster.nodes
    with ray_session(config.cluster.address):
        deadline = time.monotonic() + wait_seconds
        while len(gpu_counts()) < count and time.monotonic() < deadline:
            time.sleep(1)
        gpus = count_gpus_per_node(config)
        ranks_per_node = gpus or (2 if count == 1 else 1)  # a collective needs two ranks
        slots = [Slot(node, index) for node in range(count) for index in range(ranks_per_node)]
        nodes = Nodes(config, Placement(count, gpus, {"doctor": slots}, []), logs)
        try:
            yield from _check_nodes(nodes, slots, config.cluster.timeout, run or config)
        except RunError as error:
            yield Finding("FAILED", "all-reduce", str(error), _NETWORK_HINT)
        finally:
            nodes.stop()


def _check_nodes(nodes: Nodes, slots: list[Slot], timeout: float, run: Config) -> Iterator[Finding]:
    nodes.start()
    ranks: WorkerGroup[Probe] = nodes.start_workers("doctor", slots, uses_devices=True)
    ranks.wait([ranks.build(rank, Probe, slot.index) for rank, slot in enumerate(slots)])
    first_of_each_node = [rank for rank, slot in enumerate(slots) if slot.index == 0]
    reports = ranks.wait([ranks.submit(rank, Probe.inspect, run) for rank in first_of_each_node])
    for node, (_, findings) in zip(nodes.nodes, reports, strict=True):
        for finding in findings:
            yield replace(finding, subject=f"{node.address} {finding.subject}")
    if len({versions for versions, _ in reports}) > 1:
        yield Finding("FAILED", "versions", "the nodes have different versions", "use one image on all nodes")
    store = ranks.call_one(0, Probe.open_store)
    size = len(slots)
    ranks.wait(
        [ranks.submit(rank, Probe.init_process_group, rank, size, store, timeout) for rank in range(size)]
    )
    yield max(ranks.call(Probe.all_reduce), key=lambda finding: finding.failed)  # a failure, if any
