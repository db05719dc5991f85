"""The object that a trainer rank's worker hosts: its process group, its trainer and its weight sender."""

import gc
import socket
from collections.abc import Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch
import torch.distributed as dist

from megarl.cluster.store import fetch_rows
from megarl.config import Config
from megarl.sync.buckets import buckets
from megarl.sync.senders import BroadcastSender, HandleSender
from megarl.training.device import backend, device
from megarl.training.mcore.trainer import Trainer
from megarl.training.results import PassResult


class TrainerWorker:
    def __init__(self, gpu: int) -> None:
        if torch.cuda.is_available():
            torch.cuda.set_device(gpu)
        self._sender: BroadcastSender | HandleSender | None = None
        self._buckets: Iterator[dict[str, torch.Tensor]] = iter(())

    def open_store(self) -> tuple[str, int]:
        """A rendezvous on a port that is ours from the start, and on the node's own address alone."""
        address = ray.util.get_node_ip_address()
        listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return address, port

    def start(
        self, config: Config, role: str, folder: Path, rank: int, ranks: int, at: tuple[str, int]
    ) -> str:
        self._config, timeout = config, timedelta(seconds=config.cluster.timeout + 60)
        store = self._store if rank == 0 else dist.TCPStore(*at, timeout=timeout)
        dist.init_process_group(backend(), store=store, rank=rank, world_size=ranks, timeout=timeout)
        self.trainer = Trainer(config, role, folder)
        return self.trainer.describe()

    def infer(self, microbatches: list[dict[str, Any]], reference: bool) -> PassResult:
        return self.trainer.infer(fetch_rows(microbatches), reference)

    def update(self, microbatches: list[dict[str, Any]], lr: float) -> PassResult:
        return self.trainer.update(fetch_rows(microbatches), lr)

    def checkpoint(self, method: str, *args: Any) -> Any:
        return getattr(self.trainer.checkpointer, method)(*args)

    def offload(self, weights_too: bool) -> None:
        optimizer = self.trainer.optimizer
        for memory in (optimizer.gradients, optimizer.state, *[optimizer.weights] * weights_too):
            memory.park()
        if device().type == "cuda":
            gc.collect()
            torch.cuda.ipc_collect()
            torch.cuda.empty_cache()

    def wake(self) -> None:
        """Gradients and the optimizer's state come back when they are needed."""
        self.trainer.optimizer.weights.restore()

    def open_broadcast(self, name: str, world_size: int) -> tuple[str, int, str]:
        address, port = self.open_store()
        self._sender = BroadcastSender(self._store, name, world_size, self._config.cluster.timeout)
        return address, port, backend()

    def open_handles(self) -> None:
        self._sender = HandleSender(self.trainer.chunks[0].pg_collection.pp)

    def begin_sync(self) -> None:
        self._buckets = buckets(self.trainer.weights(), int(self._config.rollout.sync_bucket_mb * 2**20))

    def send_bucket(self) -> list[Any]:
        """Every rank takes part in the gathering, whether it sends or not."""
        bucket = next(self._buckets, None)
        return self._sender.send(bucket) if self._sender else []

    def finish_sync(self) -> None:
        if self._sender:
            self._sender.finish()
