"""Launches, watches and kills the engines' processes, through the host worker on each node."""

import itertools
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from megarl.cluster.host import Host
from megarl.cluster.nodes import Nodes
from megarl.cluster.placement import Slot
from megarl.cluster.worker_group import log_tail
from megarl.config import Config
from megarl.engines.served_model import ServedModel
from megarl.engines.server_args import server_args, server_env, server_options
from megarl.errors import RunError, WorkerLost

_LAUNCHER = "megarl.engines.launcher"


class EngineProcesses:
    """An engine has one process on each of its nodes. A process and its log file have the same name."""

    def __init__(self, config: Config, nodes: Nodes, model: ServedModel, key: str, first_step: int) -> None:
        self._config = config
        self._nodes = nodes
        self._model = model
        self._key = key
        self._on_gpu = bool(nodes.placement.gpus_per_node)
        # Each launch gets its own seed, so that no engine repeats another's samples, even after a resume.
        self._seeds = (hash((config.run.seed, launch, first_step)) % 2**31 for launch in itertools.count())
        self._names: dict[int, list[str]] = {}  # of each engine's processes

    def launch(self, index: int) -> str:
        """Starts the engine's processes, and returns its URL without waiting for it."""
        nodes = self._nodes
        by_node = itertools.groupby(nodes.placement.engines[index], lambda slot: slot.node)
        first_slots = [next(slots) for _, slots in by_node]
        ports = [self._free_port(slot.node) for slot in first_slots]
        shared_options = self._shared_options(first_slots)
        self._names[index] = []
        for node_rank, (slot, port) in enumerate(zip(first_slots, ports, strict=True)):
            name = f"engine-{index}-node{node_rank}" if node_rank else f"engine-{index}"
            self._names[index].append(name)
            node_options = {
                "host": nodes.nodes[slot.node].address,
                "port": port,
                "node_rank": node_rank,
                "base_gpu_id": slot.index if self._on_gpu else 0,
            }
            args = server_args(nodes.model_folders[slot.node], shared_options | node_options)
            env = self._env(slot.node, is_single_node=len(first_slots) == 1)
            log_file = nodes.logs / f"{name}.log"
            nodes.hosts.call_one(slot.node, Host.launch, name, _LAUNCHER, args, env, log_file)
        return f"http://{nodes.nodes[first_slots[0].node].address}:{ports[0]}"

    def check_alive(self) -> None:
        """Raises if a process has exited."""
        if not self._names:
            return
        for exited in self._nodes.hosts.call(Host.exited):
            for name, status in exited.items():
                raise WorkerLost(f"{name} exited with status {status}. {self.log_tail(name)}")

    def kill(self, indices: Iterable[int]) -> None:
        self._nodes.hosts.call(Host.kill, [name for index in indices for name in self._names[index]])

    def kill_all(self) -> None:
        with suppress(RunError):  # a dead host has taken its engines with it
            self.kill(self._names)

    def log_tail(self, name: str) -> str:
        return log_tail(self._nodes.logs / f"{name}.log")

    def _shared_options(self, first_slots: list[Slot]) -> dict[str, Any]:
        """Returns the SGLang options that are the same on all of an engine's nodes."""
        head_node = first_slots[0].node
        head = self._nodes.nodes[head_node]
        options: dict[str, Any] = {"random_seed": next(self._seeds)}
        options |= server_options(
            self._config,
            on_gpu=self._on_gpu,
            model=self._model,
            gpu_bytes=head.gpu_bytes,
            capability=head.capability,
        )
        if self._nodes.engines_start_empty:
            options["load_format"] = "dummy"
        options["nccl_port"] = self._free_port(head_node)
        if len(first_slots) > 1:
            options["nnodes"] = len(first_slots)
            options["dist_init_addr"] = f"{head.address}:{self._free_port(head_node)}"
        return options

    def _env(self, node: int, *, is_single_node: bool) -> dict[str, str]:
        nodes = self._nodes
        env = server_env(self._config, nodes.nodes[node].address, self._key, on_gpu=self._on_gpu)
        env |= self._model.env()
        if is_single_node:
            # The ranks rendezvous through a file, because torch's TCP store would listen on every address.
            rendezvous = nodes.hosts.call_one(node, Host.scratch_file)
            env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{rendezvous}"
        engine_slots = list(itertools.chain(*nodes.placement.engines))
        return nodes.device_env("rollout", node, engine_slots) | env

    def _free_port(self, node: int) -> int:
        return self._nodes.hosts.call_one(node, Host.free_port)
