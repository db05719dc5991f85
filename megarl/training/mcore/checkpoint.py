"""Saves and loads a model and its optimizer with Megatron's distributed checkpoints."""

import dataclasses
import queue
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from megatron.core import dist_checkpointing
from megatron.core.dist_checkpointing.strategies import filesystem_async
from megatron.core.models.gpt import GPTModel

from megarl.training.mcore.optimizer import Optimizer
from megarl.training.mcore.weights import sharded_parameters

# One data-parallel rank, not each, assembles the optimizer's state in host memory.
_METADATA = {"distrib_optim_fully_reshardable_mem_efficient": True}


class Checkpointer:
    """Stores tensors and an update count alone, so that layout, layer spec and Adam's kind may all change."""

    def __init__(self, chunks: list[GPTModel], optimizer: Optimizer) -> None:
        self._chunks, self._optimizer = chunks, optimizer
        # A thread writes, where Megatron would fork a process that is full of other threads' locks.
        # So its results need no queue between processes, which would cost each rank another one.
        self._writer = ThreadPoolExecutor(1)
        filesystem_async._results_queue = queue.Queue()
        self._pending: tuple[Any, Future[None]] | None = None

    def _state(self, *, loading: bool) -> dict[str, Any]:
        model = {str(index): sharded_parameters(chunk) for index, chunk in enumerate(self._chunks)}
        parts = [
            part.sharded_param_state_fully_reshardable(model, loading, _METADATA)
            for part in self._optimizer.parts
        ]
        return {"model": model, "optimizer": {index: part for index, part in enumerate(parts) if part}}

    def begin_save(self, folder: Path) -> None:
        """Copies the state to the host, and writes it while training goes on."""
        with self._optimizer.state_on_device():
            state = self._state(loading=False)
        for shards in state["model"].values():
            for name, shard in shards.items():
                shards[name] = dataclasses.replace(shard, data=shard.data.detach().to("cpu", copy=True))
        state["updates"] = self._optimizer.updates
        request = dist_checkpointing.save(state, str(folder), async_sharded_save=True, async_strategy="mcore")

        def write() -> None:
            if request.async_fn:  # a rank that holds only replicas has nothing to write
                rank, _, results = request.async_fn_args
                request.async_fn(rank, request.preload_fn(), results, **request.async_fn_kwargs)

        self._pending = request, self._writer.submit(write)

    def is_written(self) -> bool:
        return self._pending is None or self._pending[1].done()

    def finish_save(self) -> None:
        assert self._pending
        (request, written), self._pending = self._pending, None
        written.result()
        for finalize in request.finalize_fns:
            finalize()

    def load(self, folder: Path) -> None:
        with self._optimizer.state_on_device():
            state = dist_checkpointing.load(self._state(loading=True), str(folder))
            for index, chunk in enumerate(self._chunks):
                chunk.load_state_dict(state["model"][str(index)], strict=False)  # strict wants _extra_state
            for index, part in enumerate(self._optimizer.parts):
                self._optimizer.load_part(part, state["optimizer"][index])
        self._optimizer.set_updates(state["updates"])
