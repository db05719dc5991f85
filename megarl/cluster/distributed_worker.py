"""A worker that takes part in collectives."""

import socket
from datetime import timedelta

import torch
import torch.distributed as dist

from megarl.training.device import backend


class DistributedWorker:
    def __init__(self, gpu: int) -> None:
        if torch.cuda.is_available():
            torch.cuda.set_device(gpu)

    def open_store(self) -> tuple[str, int]:
        """A rendezvous on a port that is ours from the start, and on the node's own address alone."""
        import ray

        address = ray.util.get_node_ip_address()
        listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return address, port

    def init_process_group(self, rank: int, ranks: int, at: tuple[str, int], seconds: float) -> None:
        """Rank 0 has opened the store `at`."""
        timeout = timedelta(seconds=seconds + 60)  # the controller's deadline comes first, and names the rank
        store = self._store if rank == 0 else dist.TCPStore(*at, timeout=timeout)
        dist.init_process_group(backend(), store=store, rank=rank, world_size=ranks, timeout=timeout)
