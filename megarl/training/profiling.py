"""Profiles one rank for a step: torch's trace and, on a GPU, a snapshot of its memory."""

from pathlib import Path

import torch

from megarl.training.device import on_gpu

_MEMORY_EVENTS = 200_000  # the snapshot keeps this many of the latest allocations and frees


class RankProfile:
    """Building it starts the profile."""

    def __init__(self) -> None:
        activities = [torch.profiler.ProfilerActivity.CPU]
        if on_gpu():
            activities.append(torch.profiler.ProfilerActivity.CUDA)
            torch.cuda.memory._record_memory_history(max_entries=_MEMORY_EVENTS)
        self._profiler = torch.profiler.profile(activities=activities)
        self._profiler.start()

    def stop_and_write(self, folder: Path, name: str) -> None:
        self._profiler.stop()
        folder.mkdir(parents=True, exist_ok=True)
        self._profiler.export_chrome_trace(str(folder / f"{name}.json.gz"))
        if on_gpu():
            torch.cuda.memory._dump_snapshot(str(folder / f"{name}-memory.pickle"))
            torch.cuda.memory._record_memory_history(enabled=None)
