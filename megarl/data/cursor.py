"""The order in which a run visits its prompts, and what a checkpoint needs to resume it."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from megarl.data.prompt import Prompt


@dataclass(frozen=True)
class Position:
    """How far a task is in its stream: it has used the first `prompts`, but for those `pending`."""

    prompts: int = 0
    pending: tuple[int, ...] = ()


class PromptCursor:
    """An endless stream of prompts, each once an epoch. `position`, the count taken, is all its state."""

    def __init__(self, prompts: Sequence[Prompt], seed: int, shuffle: bool, position: int = 0) -> None:
        if not prompts:
            raise ValueError("a cursor needs at least one prompt")
        self.position = position
        self._prompts = prompts
        self._seed = seed
        self._shuffle = shuffle
        self._epoch = -1
        self._order = np.arange(0)

    def take(self, n: int) -> list[Prompt]:
        taken = [self.at(self.position + i) for i in range(n)]
        self.position += len(taken)
        return taken

    def at(self, position: int) -> Prompt:
        return self._prompts[self._index(position)]

    def _index(self, position: int) -> int:
        epoch, offset = divmod(position, len(self._prompts))
        if not self._shuffle:
            return offset
        if epoch != self._epoch:
            # Unlike Generator, RandomState keeps its streams, so a run resumes across a NumPy upgrade.
            random = np.random.RandomState(np.random.MT19937([self._seed, epoch]))
            self._epoch, self._order = epoch, random.permutation(len(self._prompts))
        return int(self._order[offset])


def fingerprint(prompts: Sequence[Prompt]) -> str:
    """A hash of the prompts, in order. It leaves out `data_source`, which is often just a file's name."""
    encode = json.JSONEncoder(sort_keys=True, default=str).encode
    digest = hashlib.sha256()
    for prompt in prompts:
        content = [prompt.messages, prompt.ground_truth, prompt.extra_info, prompt.loss_multiplier]
        digest.update(encode(content).encode())
    return digest.hexdigest()


def fingerprint_of_tasks(prompts: Mapping[str, Sequence[Prompt]]) -> str | dict[str, str]:
    """A hash for each task; a bare one for a run without tasks."""
    return (
        fingerprint(prompts[""]) if "" in prompts else {task: fingerprint(prompts[task]) for task in prompts}
    )
