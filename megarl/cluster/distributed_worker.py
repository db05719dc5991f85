"""The base class of workers that are ranks of a `torch.distributed` process group."""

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
        """Opens a rendezvous store, and returns its address and port.

        The socket is made here, so that no other process can take the port, and so that it listens only on
        the node's own address.
        """
        import ray

        address = ray.util.get_node_ip_address()
        listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
        port = listener.getsockname()[1]
        self._store = dist.TCPStore(
            address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
        )
        return address, port

    def init_process_group(
        self, rank: int, ranks: int, store_address: tuple[str, int], seconds: float
    ) -> None:
        """Joins the process group. Rank 0 must have called `open_store`, which returned `store_address`."""
        # Longer than the controller's own timeout, whose error is better: it names the rank that is stuck.
        timeout = timedelta(seconds=seconds + 60)
        store = self._store if rank == 0 else dist.TCPStore(*store_address, timeout=timeout)
        dist.init_process_group(backend(), store=store, rank=rank, world_size=ranks, timeout=timeout)
