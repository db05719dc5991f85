"""A teacher that is a running SGLang server. A worker on each node sends it rows to score."""

import torch
from torch import Tensor

from megarl.batch import Batch, Ragged
from megarl.batch.remote_fields import RemoteRagged, RowRef
from megarl.cluster.nodes import Nodes
from megarl.cluster.placement import Slot
from megarl.cluster.worker_group import WorkerGroup
from megarl.engines.teacher_client import TeacherServer
from megarl.workers.teacher_worker import TeacherWorker


class ServedTeacher:
    def __init__(self, url: str, timeout: float, nodes: Nodes, last_token: int) -> None:
        server = TeacherServer(url, timeout, retries=True)
        slots = [Slot(node, 0) for node in range(nodes.placement.nodes)]
        self._workers: WorkerGroup[TeacherWorker] = nodes.start_workers("teacher", slots, uses_devices=False)
        self._starting = [self._workers.build(s.node, TeacherWorker, server, last_token) for s in slots]

    def wait_until_ready(self) -> None:
        self._workers.wait(self._starting)

    def logprobs(self, batch: Batch, rows: Tensor) -> Ragged:
        """The teacher's log-probs of the sampled tokens, for the rows where `rows` is true."""
        wanted = (rows & (batch.response_mask.sum() > 0)).nonzero().flatten()
        shares = wanted.chunk(len(self._workers)) if len(wanted) else ()
        calls = [
            self._workers.submit(r, TeacherWorker.score, batch.select(share))
            for r, share in enumerate(shares)
        ]
        scored = [place for places in self._workers.wait(calls) for place in places]
        places: dict[int, RowRef] = dict(zip(wanted.tolist(), scored, strict=True))
        return RemoteRagged(
            list(map(places.get, range(len(batch)))), batch.response_ids.lengths, torch.float32
        )
