"""The weight sync for engines on the actor's GPUs, where the two take turns in memory."""

import itertools
from typing import Any

from megarl.engines.engine_group import EngineGroup
from megarl.sync.sending_rank import SendingRank
from megarl.sync.weight_sync import WeightSync

# SGLang's tags for the kinds of memory that an engine can release and resume.
_WEIGHTS = ["weights"]
_CACHES = ["kv_cache", "cuda_graph"]


def release_memory_occupation(engines: EngineGroup) -> None:
    """Has the engines free their weights, KV cache and CUDA graphs."""
    # SGLang's scheduler dies if a request is still running, even one that its client has abandoned.
    # Clients that are still there keep their tokens, and continue from them after the next sync.
    engines.abort_and_pause()
    engines.post("release_memory_occupation", tags=_WEIGHTS + _CACHES)


class ColocatedSync(WeightSync):
    """Of the actor's and the engines' memory, only the two sets of weights are ever on a GPU together."""

    def connect(self) -> None:
        engine_slots = set(itertools.chain(*self._placement.engines))
        calls = [
            self._actor.submit(rank, SendingRank.open_handles, has_engine=slot in engine_slots)
            for rank, slot in enumerate(self._placement.trainers["actor"])
        ]
        self._actor.wait(calls)

    def release_engine_memory(self) -> None:
        release_memory_occupation(self._engines)
        self._actor.call(SendingRank.wake)

    def _update_engines(self, changed: bool) -> None:
        # The engines have released their weights, so these are sent even if they have not changed.
        self._actor.call(SendingRank.offload, weights=False)
        self._engines.post("resume_memory_occupation", tags=_WEIGHTS)
        self._engines.post("begin_weight_update")
        self._send_all_weights(self._deliver_handles)
        self._engines.post("end_weight_update")
        self._actor.call(SendingRank.offload, weights=True)
        self._engines.post("resume_memory_occupation", tags=_CACHES)
        self._engines.post("continue_generation")

    def _deliver_handles(self, messages: list[list[Any]], fields: dict[str, Any]) -> None:
        """Gives each engine rank the handles of the actor rank on its own GPU, one bucket at a time."""
        handles = dict(zip(self._placement.trainers["actor"], messages, strict=True))
        first_slot = self._placement.engines[0][0]
        for bucket in range(len(handles[first_slot])):
            bodies = [
                fields | {"serialized_named_tensors": [handles[slot][bucket] for slot in slots]}
                for slots in self._placement.engines
            ]
            self._engines.post_each("update_weights_from_tensor", bodies, self._check_ranks)

    def _restart_engines(self, dead: list[int]) -> None:
        # All engines restart, so that all are in the same state. The actor leaves the GPUs first, because
        # an engine sizes its KV cache by the memory that is free.
        self._actor.call(SendingRank.offload, weights=True)
        self._engines.replace(range(len(self._engines.urls)))
        self.release_engine_memory()
