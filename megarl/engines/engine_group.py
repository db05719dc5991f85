"""The controller's side of the SGLang servers: launching, health checks and control requests."""

import ipaddress
import itertools
import json
import logging
import os
import secrets
import socket
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import psutil
import requests

from megarl.cluster.host import Host
from megarl.cluster.nodes import Nodes
from megarl.cluster.worker_group import log_tail
from megarl.config import Config
from megarl.engines import delta_support, lora_serving, server_args
from megarl.engines.concurrent_calls import call_concurrently
from megarl.engines.launcher import KEY_VARIABLE
from megarl.engines.served_model import ServedModel
from megarl.errors import InputError, RunError, WorkerLost
from megarl.models import peft

log = logging.getLogger(__name__)

# The weight version of an engine that outlives a run which stopped in the middle of a sync.
INCOMPLETE_VERSION = "incomplete"
_CLEANUP_SECONDS = 30  # for a request that is answered at once, unless the engine is stuck in NCCL


def check_within_reach(urls: Sequence[str], own_address: str) -> None:
    """For a sync the engines connect to the actor, which those of other hosts cannot do on loopback."""
    if not urls or not ipaddress.ip_address(own_address).is_loopback:
        return
    own = {entry.address for entries in psutil.net_if_addrs().values() for entry in entries}
    for url in urls:
        try:
            found = {str(info[4][0]) for info in socket.getaddrinfo(urlsplit(_full_url(url)).hostname, None)}
        except (OSError, ValueError) as error:
            raise InputError(f"rollout.urls: cannot find the host of {url}: {error}") from None
        if not any(address in own or ipaddress.ip_address(address).is_loopback for address in found):
            raise InputError(
                f"rollout.urls: {url} is on another host, and cannot fetch weights from a run that listens "
                "on loopback alone; start the run under `megarl-node head`, with cluster.address=auto"
            )


def _full_url(url: str) -> str:
    return (url if "://" in url else f"http://{url}").rstrip("/")


class EngineGroup:
    def __init__(self, config: Config, nodes: Nodes, first_step: int) -> None:
        """Launches the servers, unless the config names running ones. Does not wait for them."""
        self._config, self._nodes = config, nodes
        self.sync_mode = delta_support.sync_mode(config)
        self.key = os.environ.get(KEY_VARIABLE) or secrets.token_hex(24)
        # Each launch, also in a resumed run, samples from a stream of its own.
        self._seeds = (hash((config.run.seed, launch, first_step)) % 2**31 for launch in itertools.count())
        self._processes: dict[int, list[str]] = {}  # by engine, a name for each of its nodes
        stated = nodes.hosts.call_one(0, Host.model_config, nodes.model_folders[0])
        self._model = ServedModel(config, stated, synced=bool(nodes.placement.trainers))
        self.adapter = lora_serving.NAME if self._model.lora else None  # which every request must name
        self._with_adapter: set[str] = set()  # the URLs of the engines that hold one
        self.urls = [_full_url(url) for url in config.rollout.urls]
        self.urls += [self._launch(index) for index in range(len(nodes.placement.engines))]
        self.tp_sizes: list[int] = []  # of each engine's tensor-parallel group
        self.attn_dp_sizes: list[int] = []  # each engine's `attn_dp_size`
        self.max_request_tokens = (
            0  # the most tokens, prompt and response, that every engine grants a request
        )
        self.replacements = 0  # since rollouts last came through
        self.record_experts = config.actor.replay_experts

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._config.cluster.timeout
        for index, url in enumerate(self.urls):
            while not self._answers(url, "health"):
                if self._config.rollout.urls:
                    raise InputError(f"rollout.urls: no SGLang server answers at {url}")
                self.check_alive()
                if time.monotonic() > deadline:
                    name = f"engine-{index}"
                    raise WorkerLost(f"{name} did not start within cluster.timeout. {self._tail(name)}")
                time.sleep(0.5)
        infos = [self._request("GET", url, "server_info").json() for url in self.urls]
        if self._config.rollout.urls and self._nodes.placement.trainers:
            for url, info in zip(self.urls, infos, strict=True):
                self._check_given(url, info)
        elif self._config.rollout.urls:
            for url in self.urls:
                self._check_weights_whole(url)
        self.tp_sizes = [info["tp_size"] for info in infos]
        self.attn_dp_sizes = [info.get("attn_dp_size", 1) for info in infos]
        self.max_request_tokens = min(
            # SGLang reports 4 less than it grants.
            min(
                info["max_req_input_len"] + 4,
                server_args.cache_capacity(info["max_total_num_tokens"], info["page_size"]),
            )
            for info in infos
        )

    def check_alive(self) -> None:
        if not self._processes:
            return
        exited = {
            name: status
            for of_host in self._nodes.hosts.call(Host.exited)
            for name, status in of_host.items()
        }
        if exited:
            name = next(iter(exited))
            raise WorkerLost(f"{name} exited with status {exited[name]}. {self._tail(name)}")

    def check_responsive(self) -> None:
        """Raises if an engine has died or frozen. One whose scheduler is busy, or waits in NCCL, passes."""
        self.check_alive()
        call_concurrently(
            (partial(self._request, "GET", url, "model_info") for url in self.urls), self.check_alive
        )

    def find_dead(self) -> list[int]:
        """The engines that are dead or hung, if they may be replaced."""
        # Unlike /health, this request goes through the scheduler.
        answers = call_concurrently(partial(self._answers, url, "server_info") for url in self.urls)
        lost = [index for index, answered in enumerate(answers) if not answered]
        self.replacements += bool(lost)
        for index in lost:
            if self._config.rollout.urls:
                raise RunError(f"rollout.urls: the engine at {self.urls[index]} no longer answers")
            name = f"engine-{index}"
            if self.replacements > self._config.cluster.max_restarts:
                raise RunError(
                    f"{name} is dead or hung, and cluster.max_restarts is used up. {self._tail(name)}"
                )
            log.warning("%s is dead or hung, and is being replaced. %s", name, self._tail(name))
        return lost

    def kill(self, indices: Iterable[int]) -> None:
        self._nodes.hosts.call(Host.kill, [name for index in indices for name in self._processes[index]])

    def replace(self, indices: Sequence[int]) -> None:
        """The new servers have new URLs, so that no request reaches one before the current weights do."""
        self.kill(indices)
        for index in indices:
            self.urls[index] = self._launch(index)
        self.wait_until_ready()

    def load_adapter(self, weights: Sequence[Any]) -> None:
        """In the last one's place. `weights` refer to safetensors files in Ray's store.

        They go to the engines' nodes as files. As tensors, a request would hold a copy for each rank.
        """
        assert self._model.lora
        hosts = self._nodes.hosts
        folder = hosts.call_one(0, Host.scratch_file)
        files = {f"{number}-{peft.WEIGHTS}": file for number, file in enumerate(weights)}
        files[peft.CONFIG] = json.dumps(peft.peft_config(self._model.lora, None)).encode()
        nodes = {slot.node for slots in self._nodes.placement.engines for slot in slots}
        hosts.wait([hosts.submit(node, Host.write_files, folder, files) for node in nodes])

        def load(url: str) -> None:
            if url in self._with_adapter:
                self._request("POST", url, "unload_lora_adapter", {"lora_name": self.adapter})
            self._request(
                "POST", url, "load_lora_adapter", {"lora_name": self.adapter, "lora_path": str(folder)}
            )

        try:
            call_concurrently((partial(load, url) for url in self.urls), self.check_responsive)
        finally:
            hosts.wait([hosts.submit(node, Host.remove_folder, folder) for node in nodes])
        self._with_adapter = set(self.urls)

    def post(self, path: str, **body: Any) -> None:
        self.post_each(path, [body] * len(self.urls))

    def post_each(
        self, path: str, bodies: Sequence[dict[str, Any]], check_peers: Callable[[], None] = lambda: None
    ) -> None:
        """Sends each engine its own request, all at once. The first failure or death ends the wait.

        `check_peers` is called while they take long. It raises if a process that they wait for has failed.
        """

        def check() -> None:
            check_peers()
            self.check_responsive()

        pairs = zip(self.urls, bodies, strict=True)
        call_concurrently((partial(self._request, "POST", url, path, body) for url, body in pairs), check)

    def clean_up(self, indices: Iterable[int], steps: Sequence[tuple[str, dict[str, Any]]]) -> list[int]:
        """Posts each path and body to these engines, and ignores refusals. Returns those that got stuck."""
        seconds = min(_CLEANUP_SECONDS, self._config.cluster.engine_timeout)

        def stuck(index: int) -> list[int]:
            for path, body in steps:
                try:
                    self._request("POST", self.urls[index], path, body, seconds)
                except WorkerLost:
                    return [index]
                except RunError:
                    continue
            return []

        return list(itertools.chain(*call_concurrently(partial(stuck, index) for index in indices)))

    def abort_and_pause(self) -> None:
        """Returns when the engines are idle. They hold new requests back until /continue_generation."""
        self.post("pause_generation", mode="abort")
        # That waits only for requests whose clients are still there. This waits for the scheduler itself.
        self.post(f"flush_cache?timeout={self._config.cluster.engine_timeout:g}")

    def stop(self) -> None:
        with suppress(RunError):  # a dead host has taken its engines with it
            self.kill(self._processes)

    def _check_weights_whole(self, url: str) -> None:
        if self._request("GET", url, "model_info").json()["weight_version"] == INCOMPLETE_VERSION:
            raise InputError(
                f"rollout.urls: the engine at {url} holds a mix of two steps' weights, because a run stopped "
                "in the middle of a weight sync; resume that run, or restart the engine"
            )

    def _check_given(self, url: str, info: dict[str, Any]) -> None:
        """Refuses a server of `rollout.urls` that a run cannot train with."""
        if info["dp_size"] > 1 or info["pp_size"] > 1:
            raise InputError(f"rollout.urls: the engine at {url} must have a dp_size and a pp_size of 1")
        if self.record_experts and not info["enable_return_routed_experts"]:
            raise InputError(
                f"actor.replay_experts: the engine at {url} needs --enable-return-routed-experts"
            )
        if self.record_experts and (problem := server_args.replay_problem_of_server(info)):
            raise InputError(f"rollout.urls: the engine at {url} cannot be trained with: {problem}")
        needed, given = self._model.changed_fields(), json.loads(info["json_model_override_args"])
        if any(name not in given or given[name] != value for name, value in needed.items()):
            flag = f"--json-model-override-args '{json.dumps(needed)}'"
            raise InputError(f"rollout.urls: to hold the actor's model, the engine at {url} needs {flag}")
        if self.sync_mode != "full" and (obstacle := delta_support.obstacle_in_server(info)):
            if self.sync_mode == "delta":
                raise InputError(f"rollout.sync: the engine at {url} cannot take a delta: {obstacle}")
            log.info("all weights are sent at each sync, for the engine at %s: %s", url, obstacle)
            self.sync_mode = "full"

    def _request(
        self, method: str, url: str, path: str, body: Any = None, timeout: float | None = None
    ) -> requests.Response:
        cluster, headers = self._config.cluster, {"Authorization": f"Bearer {self.key}"}
        # A server of `rollout.urls` that cannot reach the actor would keep trying for half an hour.
        is_quick = method == "GET" or (path == "init_weights_update_group" and self._config.rollout.urls)
        timeout = timeout or (cluster.engine_timeout if is_quick else cluster.timeout)
        with requests.Session() as session:
            session.trust_env = False  # engines are never behind the user's proxy
            try:
                reply = session.request(method, f"{url}/{path}", json=body, headers=headers, timeout=timeout)
            except requests.RequestException as error:
                problem = type(error).__name__
                raise WorkerLost(f"the engine at {url} did not answer /{path}: {problem}") from None
        if reply.status_code == 401:
            raise InputError(f"rollout.urls: the engine at {url} wants its API key in {KEY_VARIABLE}")
        if not reply.ok:
            # A broadcast breaks when a peer dies, and the engines that survive may be the first to say so.
            is_broken = "Failed to receive weights" in reply.text and "out of memory" not in reply.text
            kind = WorkerLost if is_broken else RunError
            raise kind(f"the engine at {url} refused /{path}: {reply.text[:500]}")
        return reply

    def _answers(self, url: str, path: str) -> bool:
        try:
            return self._request("GET", url, path).ok
        except RunError:
            return False

    def _tail(self, name: str) -> str:
        return log_tail(self._nodes.logs / f"{name}.log")

    def _launch(self, index: int) -> str:
        nodes, on_gpu = self._nodes, self._nodes.placement.gpus_per_node > 0
        slots = nodes.placement.engines[index]
        parts = [next(group) for _, group in itertools.groupby(slots, lambda slot: slot.node)]
        head = nodes.nodes[parts[0].node].address
        ports = [nodes.hosts.call_one(slot.node, Host.free_port) for slot in parts]
        common: dict[str, Any] = {"random_seed": next(self._seeds)}
        first = nodes.nodes[parts[0].node]
        common |= server_args.server_options(
            self._config,
            on_gpu=on_gpu,
            model=self._model,
            gpu_bytes=first.gpu_bytes,
            capability=first.capability,
        )
        if nodes.engines_start_empty:
            common["load_format"] = "dummy"
        common["nccl_port"] = nodes.hosts.call_one(parts[0].node, Host.free_port)
        if len(parts) > 1:
            rendezvous = nodes.hosts.call_one(parts[0].node, Host.free_port)
            common |= {"nnodes": len(parts), "dist_init_addr": f"{head}:{rendezvous}"}
        self._processes[index] = [
            f"engine-{index}",
            *(f"engine-{index}-node{n}" for n in range(1, len(parts))),
        ]
        for rank, (slot, port, name) in enumerate(zip(parts, ports, self._processes[index], strict=True)):
            address = nodes.nodes[slot.node].address
            own = {
                "host": address,
                "port": port,
                "node_rank": rank,
                "base_gpu_id": slot.index if on_gpu else 0,
            }
            args = server_args.server_args(nodes.model_folders[slot.node], common | own)
            env = server_args.server_env(self._config, address, self.key, on_gpu=on_gpu)
            if len(parts) == 1:
                # Its ranks meet in a file, as torch's TCP store would listen on every address.
                meeting = nodes.hosts.call_one(slot.node, Host.scratch_file)
                env["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{meeting}"
            env = (
                nodes.device_env("rollout", slot.node, list(itertools.chain(*nodes.placement.engines))) | env
            )
            log_file = nodes.logs / f"{name}.log"
            nodes.hosts.call_one(slot.node, Host.launch, name, server_args.MODULE, args, env, log_file)
        return f"http://{head}:{ports[0]}"
