"""The controller's side of the SGLang servers: launching, health checks and control requests."""

import itertools
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import requests

from megarl.cluster.nodes import Nodes
from megarl.cluster.placement import Slot
from megarl.cluster.workers import log_tail
from megarl.config import Config
from megarl.errors import InputError, RunError
from megarl.rollout import server


class Engines:
    def __init__(self, config: Config, nodes: Nodes, first_step: int) -> None:
        """Launches the servers, unless the config names running ones. Does not wait for them."""
        self._config, self._nodes = config, nodes
        self._names: list[str] = []
        self.urls = [(url if "://" in url else f"http://{url}").rstrip("/") for url in config.rollout.urls]
        for index, slots in enumerate(nodes.placement.engines):
            # Each engine, and each resumed run, samples from a stream of its own.
            self.urls.append(self._launch(index, slots, hash((config.run.seed, index, first_step)) % 2**31))
        self._pool = ThreadPoolExecutor(len(self.urls))
        self.sizes: list[int] = []  # of each engine's tensor-parallel group
        self.capacity = 0  # the most tokens, prompt and response, that every engine grants a request

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._config.cluster.timeout
        for url in self.urls:
            while not self._is_healthy(url):
                if self._config.rollout.urls:
                    raise InputError(f"rollout.urls: no SGLang server answers at {url}")
                self.check_alive()
                if time.monotonic() > deadline:
                    name = f"engine-{self.urls.index(url)}"
                    raise RunError(f"{name} did not start within cluster.timeout. {self._tail(name)}")
                time.sleep(0.5)
        infos = [self._request("GET", url, "server_info").json() for url in self.urls]
        self.sizes = [info["tp_size"] for info in infos]
        # SGLang reports 4 less than it grants, and its cache wants a page to spare.
        self.capacity = min(
            min(info["max_req_input_len"] + 4, info["max_total_num_tokens"] - 2 * info["page_size"] - 1)
            for info in infos
        )

    def check_alive(self) -> None:
        for exited in self._nodes.hosts.call("exited") if self._names else ():
            for name, status in exited.items():
                raise RunError(f"{name} exited with status {status}. {self._tail(name)}")

    def post(self, path: str, **body: Any) -> None:
        self.post_each(path, [body] * len(self.urls))

    def post_each(self, path: str, bodies: Sequence[dict[str, Any]]) -> None:
        """Sends each engine its own request, all at once."""
        list(self._pool.map(lambda url, body: self._request("POST", url, path, body), self.urls, bodies))

    def stop(self) -> None:
        self._pool.shutdown(wait=False)
        with suppress(RunError):  # a dead host has taken its engines with it
            self._nodes.hosts.call("kill", self._names)

    def _request(self, method: str, url: str, path: str, body: Any = None) -> requests.Response:
        with requests.Session() as session:
            session.trust_env = False  # engines are never behind the user's proxy
            try:
                reply = session.request(
                    method, f"{url}/{path}", json=body, timeout=self._config.cluster.timeout
                )
            except requests.RequestException as error:
                raise RunError(
                    f"the engine at {url} did not answer /{path}: {type(error).__name__}"
                ) from None
        if not reply.ok:
            raise RunError(f"the engine at {url} refused /{path}: {reply.text[:500]}")
        return reply

    def _is_healthy(self, url: str) -> bool:
        try:
            return self._request("GET", url, "health").ok
        except RunError:
            return False

    def _tail(self, name: str) -> str:
        return log_tail(self._nodes.logs / f"{name}.log")

    def _launch(self, index: int, slots: list[Slot], seed: int) -> str:
        nodes, on_gpu = self._nodes, self._nodes.placement.gpus_per_node > 0
        parts = [next(group) for _, group in itertools.groupby(slots, lambda slot: slot.node)]
        head = nodes.nodes[parts[0].node].address
        ports = [nodes.hosts.call_one(slot.node, "free_port") for slot in parts]
        common = {"random_seed": seed} | server.server_options(self._config, on_gpu=on_gpu)
        common["nccl_port"] = nodes.hosts.call_one(parts[0].node, "free_port")
        if len(parts) > 1:
            rendezvous = nodes.hosts.call_one(parts[0].node, "free_port")
            common |= {"nnodes": len(parts), "dist_init_addr": f"{head}:{rendezvous}"}
        for rank, (slot, port) in enumerate(zip(parts, ports, strict=True)):
            name, address = f"engine-{index}" + f"-node{rank}" * (rank > 0), nodes.nodes[slot.node].address
            own = {"host": address, "port": port, "node_rank": rank, "base_gpu_id": slot.index * on_gpu}
            args = server.server_args(nodes.model_folders[slot.node], common | own)
            env = server.server_env(address, on_gpu=on_gpu)
            env |= nodes.device_env(slot.node, list(itertools.chain(*nodes.placement.engines)))
            self._names.append(name)
            nodes.hosts.call_one(
                slot.node, "launch", name, server.MODULE, args, env, nodes.logs / f"{name}.log"
            )
        return f"http://{head}:{ports[0]}"
