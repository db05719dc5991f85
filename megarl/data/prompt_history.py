"""What a run remembers of one task's prompts. A checkpoint stores it, and a curriculum decides by it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    import pyarrow as pa

# These describe a prompt's last group. NaN means that it has had none, or that the group did not show it.
# The pass rate is compared with thresholds, and 0.7 in float32 is below 0.7.
OUTCOMES = {"pass_rate": np.float64, "response_length": np.float32, "truncated_fraction": np.float32}


@dataclass(frozen=True)
class Epoch:
    """A stretch of a task's stream of prompts. Under a curriculum, epochs differ in size."""

    number: int  # counted from 0
    start: int  # the position of its first prompt in the stream
    size: int
    retired: int = 0  # how many prompts sit it out
    order: np.ndarray | None = None  # the prompts' indices; None if it is all of them, in the seed's order

    @property
    def end(self) -> int:
        return self.start + self.size


@dataclass(eq=False)
class PromptHistory:
    visits: np.ndarray  # for each prompt, the groups of it that steps have used
    outcomes: dict[str, np.ndarray]  # for each of `OUTCOMES`, a value for each prompt
    epochs: list[Epoch] = field(default_factory=list)  # those that are planned and still needed, in order

    @classmethod
    def empty(cls, prompts: int) -> Self:
        outcomes = {name: np.full(prompts, np.nan, dtype) for name, dtype in OUTCOMES.items()}
        return cls(np.zeros(prompts, np.int32), outcomes)

    def table(self, task: str) -> "pa.Table":
        """Returns a row for each prompt. Unknown outcomes are null, and later steps do not change it."""
        import pyarrow as pa

        count = len(self.visits)
        columns = {
            "task": pa.repeat(task, count),
            "prompt_index": np.arange(count, dtype=np.int32),
            "visits": self.visits.copy(),
        }
        for name, values in self.outcomes.items():
            columns[name] = pa.array(values.copy(), mask=np.isnan(values))
        return pa.table(columns)

    def save(self, path: Path) -> None:
        epochs = [(epoch.number, epoch.start, epoch.size, epoch.retired) for epoch in self.epochs]
        arrays = {"visits": self.visits, "epochs": np.array(epochs, np.int64), **self.outcomes}
        arrays |= {f"order_{epoch.number}": epoch.order for epoch in self.epochs if epoch.order is not None}
        np.savez(path, allow_pickle=False, **arrays)

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            epochs = [
                Epoch(number, start, size, retired, arrays.get(f"order_{number}"))
                for number, start, size, retired in arrays["epochs"].tolist()
            ]
            return cls(arrays["visits"], {name: arrays[name] for name in OUTCOMES}, epochs)
