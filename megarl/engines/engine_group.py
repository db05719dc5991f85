"""The controller's handle on all of a run's engines: health checks, replacement and control requests."""

import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import requests

from megarl.cluster.host import Host
from megarl.cluster.nodes import Nodes
from megarl.config import Config
from megarl.engines import external_servers
from megarl.engines.concurrent_calls import call_concurrently
from megarl.engines.delta_support import sync_mode
from megarl.engines.engine_processes import EngineProcesses
from megarl.engines.launcher import KEY_VARIABLE
from megarl.engines.length_limits import cache_capacity
from megarl.engines.served_model import ServedModel
from megarl.engines.speculation import verified_tokens
from megarl.errors import InputError, RunError, WorkerLost
from megarl.models import peft

log = logging.getLogger(__name__)

_ADAPTER_NAME = "actor"
_BEST_EFFORT_SECONDS = 30  # for a request that is answered at once, unless the engine is stuck in NCCL


class EngineGroup:
    def __init__(self, config: Config, nodes: Nodes, first_step: int) -> None:
        """Launches the engines, unless `rollout.urls` names running ones. Does not wait for them."""
        self._config = config
        self._nodes = nodes
        self.sync_mode = sync_mode(config)
        self.key = os.environ.get(KEY_VARIABLE) or secrets.token_hex(24)
        self.records_experts = config.actor.replay_experts
        self.restarts_in_a_row = 0  # the source resets this whenever a batch of rollouts comes through

        hf_config = nodes.hosts.call_one(0, Host.model_config, nodes.model_folders[0])
        has_processor = nodes.hosts.call_one(0, Host.has_processor, nodes.model_folders[0])
        self._model = ServedModel(config, hf_config, bool(nodes.placement.trainers), has_processor)
        self.adapter = _ADAPTER_NAME if self._model.lora else None  # which every request must name
        self._urls_with_adapter: set[str] = set()

        self._processes = EngineProcesses(config, nodes, self._model, self.key, first_step)
        self.urls = [external_servers.full_url(url) for url in config.rollout.urls]
        self.urls += [self._processes.launch(index) for index in range(len(nodes.placement.engines))]

        # `wait_until_ready` fills these in.
        self.tp_sizes: list[int] = []
        self.attn_dp_sizes: list[int] = []
        self.max_request_tokens = 0  # the longest prompt plus response that every engine accepts

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._config.cluster.timeout
        for index, url in enumerate(self.urls):
            while not self._answers(url, "health"):
                if self._config.rollout.urls:
                    raise InputError(f"rollout.urls: no SGLang server answers at {url}")
                self.check_alive()
                if time.monotonic() > deadline:
                    name = f"engine-{index}"
                    tail = self._processes.log_tail(name)
                    raise WorkerLost(f"{name} did not start within cluster.timeout. {tail}")
                time.sleep(0.1)
        infos = [self._request("GET", url, "server_info").json() for url in self.urls]
        if self._config.rollout.urls:
            self._check_external_servers(infos)
        self.tp_sizes = [info["tp_size"] for info in infos]
        self.attn_dp_sizes = [info.get("attn_dp_size", 1) for info in infos]
        self.max_request_tokens = min(map(_max_request_tokens, infos))

    def check_alive(self) -> None:
        """Raises if an engine's process has exited."""
        self._processes.check_alive()

    def check_responsive(self) -> None:
        """Raises if an engine has died or frozen. One whose scheduler is busy, or waits in NCCL, passes."""
        self.check_alive()
        calls = [partial(self._request, "GET", url, "model_info") for url in self.urls]
        call_concurrently(calls, self.check_alive)

    def find_dead(self) -> list[int]:
        """Returns the indices of the dead or hung engines, which the caller is to replace.

        Raises if they cannot be replaced: they are the user's own, or `cluster.max_restarts` is used up.
        """
        # Unlike /health, this request goes through the scheduler.
        answers = call_concurrently(partial(self._answers, url, "server_info") for url in self.urls)
        dead = [index for index, answered in enumerate(answers) if not answered]
        if dead:
            self.restarts_in_a_row += 1
        for index in dead:
            if self._config.rollout.urls:
                raise RunError(f"rollout.urls: the engine at {self.urls[index]} no longer answers")
            name = f"engine-{index}"
            tail = self._processes.log_tail(name)
            if self.restarts_in_a_row > self._config.cluster.max_restarts:
                raise RunError(f"{name} is dead or hung, and cluster.max_restarts is used up. {tail}")
            log.warning("%s is dead or hung, and is being replaced. %s", name, tail)
        return dead

    def kill(self, indices: Iterable[int]) -> None:
        self._processes.kill(indices)

    def replace(self, indices: Sequence[int]) -> None:
        """Restarts these engines under new URLs, so that no request reaches one before the weights do."""
        self.kill(indices)
        for index in indices:
            self.urls[index] = self._processes.launch(index)
        self.wait_until_ready()

    def load_adapter(self, weights: Sequence[Any]) -> None:
        """Replaces the engines' LoRA adapter. `weights` refer to safetensors files in Ray's object store.

        They go to the engines' nodes as files. Sent as tensors, a request would hold a copy for each rank.
        """
        assert self._model.lora
        hosts = self._nodes.hosts
        folder = hosts.call_one(0, Host.scratch_file)
        files = {f"{number}-{peft.WEIGHTS}": file for number, file in enumerate(weights)}
        files[peft.CONFIG] = json.dumps(peft.peft_config(self._model.lora, None)).encode()
        nodes = {slot.node for slots in self._nodes.placement.engines for slot in slots}
        hosts.wait([hosts.submit(node, Host.write_files, folder, files) for node in nodes])

        def load(url: str) -> None:
            if url in self._urls_with_adapter:
                self._request("POST", url, "unload_lora_adapter", {"lora_name": self.adapter})
            self._request(
                "POST", url, "load_lora_adapter", {"lora_name": self.adapter, "lora_path": str(folder)}
            )

        try:
            call_concurrently((partial(load, url) for url in self.urls), self.check_responsive)
        finally:
            hosts.wait([hosts.submit(node, Host.remove_folder, folder) for node in nodes])
        self._urls_with_adapter = set(self.urls)

    def post(self, path: str, **body: Any) -> None:
        """Sends all engines the same request, and waits for their answers."""
        self.post_each(path, [body] * len(self.urls))

    def post_each(
        self, path: str, bodies: Sequence[dict[str, Any]], check_peers: Callable[[], None] = lambda: None
    ) -> None:
        """Sends each engine its own request, all at once. The first failure or death ends the wait.

        `check_peers` is called every second of the wait. It should raise if a process that the engines are
        waiting for has failed.
        """

        def check() -> None:
            check_peers()
            self.check_responsive()

        pairs = zip(self.urls, bodies, strict=True)
        call_concurrently((partial(self._request, "POST", url, path, body) for url, body in pairs), check)

    def post_best_effort(
        self, indices: Iterable[int], paths_and_bodies: Sequence[tuple[str, dict[str, Any]]]
    ) -> list[int]:
        """Sends these engines the requests in order, and ignores refusals. Returns those that got stuck."""
        timeout = min(_BEST_EFFORT_SECONDS, self._config.cluster.engine_timeout)

        def gets_stuck(index: int) -> bool:
            for path, body in paths_and_bodies:
                try:
                    self._request("POST", self.urls[index], path, body, timeout)
                except WorkerLost:
                    return True
                except RunError:
                    continue
            return False

        indices = list(indices)
        stuck = call_concurrently(partial(gets_stuck, index) for index in indices)
        return [index for index, is_stuck in zip(indices, stuck, strict=True) if is_stuck]

    def abort_and_pause(self) -> None:
        """Aborts all requests, and waits until the engines are idle. They stay paused afterwards."""
        self.post("pause_generation", mode="abort")
        # That waits only for requests whose clients are still there. This waits for the scheduler itself.
        self.post(f"flush_cache?timeout={self._config.cluster.engine_timeout:g}")

    def stop(self) -> None:
        self._processes.kill_all()

    def _check_external_servers(self, server_infos: list[dict[str, Any]]) -> None:
        for url, info in zip(self.urls, server_infos, strict=True):
            external_servers.check_speculation(url, info, self._config)
            if self._nodes.placement.trainers:
                external_servers.check_can_train(url, info, self._model)
                self.sync_mode = external_servers.usable_sync_mode(self.sync_mode, url, info)
            else:  # an evaluation uses the weights that the server already holds
                external_servers.check_weights_complete(url, self._request("GET", url, "model_info").json())

    def _request(
        self, method: str, url: str, path: str, body: Any = None, timeout: float | None = None
    ) -> requests.Response:
        cluster = self._config.cluster
        headers = {"Authorization": f"Bearer {self.key}"}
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
            is_peer_lost = "Failed to receive weights" in reply.text and "out of memory" not in reply.text
            error_type = WorkerLost if is_peer_lost else RunError
            raise error_type(f"the engine at {url} refused /{path}: {reply.text[:500]}")
        return reply

    def _answers(self, url: str, path: str) -> bool:
        try:
            return self._request("GET", url, path).ok
        except RunError:
            return False


def _max_request_tokens(server_info: dict[str, Any]) -> int:
    context_limit = server_info["max_req_input_len"] + 4  # SGLang reports 4 fewer than it accepts
    cache_limit = cache_capacity(server_info["max_total_num_tokens"], server_info["page_size"])
    return min(context_limit, cache_limit) - verified_tokens(server_info)
