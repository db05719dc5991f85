"""The weight sync for engines that have read the frozen model from its files, and get only LoRA adapters."""

from megarl.sync.sending_rank import SendingRank
from megarl.sync.weight_sync import WeightSync


class AdapterSync(WeightSync):
    """The adapters go through Ray's object store, so this mode needs no process group."""

    def _update_engines(self, changed: bool) -> None:
        if not changed:
            return
        self._actor.call(SendingRank.finish_step)
        senders = self._first_rank_of_each_stage()
        stored = self._actor.wait([self._actor.submit(rank, SendingRank.store_adapters) for rank in senders])
        files, sizes = zip(*stored, strict=True)
        # SGLang unloads no adapter that a request still uses. Aborted requests continue from their tokens.
        self._engines.post("pause_generation", mode="abort")
        self._engines.post("pause_generation", mode="retract")
        self._engines.post("flush_cache")
        self._engines.load_adapter(files)
        self._engines.post("update_weight_version", new_version=str(self._version), abort_all_requests=False)
        self._engines.post("continue_generation")
        self.bytes_sent += sum(sizes)

    def _restart_engines(self, dead: list[int]) -> None:
        self._engines.replace(dead)
