"""Measures what the history and curriculum of a million prompts cost the controller.

python -m tools.benchmarks.curriculum
"""

import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow.compute as pc

from megarl.config.schema.data import DataConfig
from megarl.data import Position, Prompt, PromptCursor
from megarl.data.curriculum import Curriculum
from megarl.data.prompt_history import OUTCOMES, PromptHistory

PROMPTS = 1_000_000
PROMPTS_PER_STEP = 512


def hardest_first(epoch: int, history: Any) -> Any:
    return pc.array_sort_indices(history["pass_rate"])


def peak_megabytes() -> float:
    status = Path("/proc/self/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def main() -> None:
    cursor = PromptCursor([Prompt([], "")] * PROMPTS, seed=0, shuffle=True)
    rates = np.random.default_rng(0).integers(0, 17, PROMPTS) / 16
    PromptHistory.empty(1).table("")  # so that importing Arrow and pandas is not counted
    before = psutil.Process().memory_info().rss / 1e6
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    for config in (DataConfig(retire_above=0.9), DataConfig(sampler=f"{__file__}:hardest_first")):
        curriculum = Curriculum(cursor, config, "", Position())
        end = curriculum.epoch_at(0).end
        start = time.process_time()
        for first in range(0, end, PROMPTS_PER_STEP):
            positions = np.arange(first, min(first + PROMPTS_PER_STEP, end))
            curriculum.record(positions, dict.fromkeys(OUTCOMES, rates[positions]))
        recorded = time.process_time()
        curriculum.epoch_at(end)
        planned = time.process_time()
        with tempfile.TemporaryDirectory() as folder:
            curriculum.history.save(Path(folder, "prompts.npz"))
        print(
            f"{'sampler' if config.sampler else 'retire_above'}: CPU seconds to record an epoch "
            f"{recorded - start:.2f}, to plan the next {planned - recorded:.2f}, to save "
            f"{time.process_time() - planned:.2f}; peak {peak_megabytes() - before:.0f} MB"
        )
        del curriculum


if __name__ == "__main__":
    main()
