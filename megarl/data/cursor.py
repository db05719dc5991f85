"""The order in which a run visits its prompts, how it mixes tasks, and what it needs to resume."""

import hashlib
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from pathlib import Path

import numpy as np

from megarl.chat.messages import with_images
from megarl.data.prompt import Prompt
from megarl.data.prompt_history import PromptHistory


@dataclass(frozen=True)
class Position:
    """How far a task is in its stream of prompts. A checkpoint stores this.

    `Position(5, pending=(3,))` has used the prompts 0, 1, 2 and 4 of the stream, and goes on with 3 and 5.
    """

    prompts: int = 0
    pending: tuple[int, ...] = ()
    # Not a copy: it changes only as a step finishes, which is when the position to store changes too.
    history: PromptHistory | None = field(default=None, compare=False, repr=False)


class PromptCursor:
    """An endless stream of prompts, with each prompt once in every epoch.

    The order follows from the seed and the epoch, so `position`, the number taken, is its only state.
    """

    def __init__(self, prompts: Sequence[Prompt], seed: int, shuffle: bool, position: int = 0) -> None:
        if not prompts:
            raise ValueError("a cursor needs at least one prompt")
        self.position = position
        self.prompts = prompts
        self._seed = seed
        self._shuffle = shuffle
        self._epoch = -1
        self._order = np.arange(0)

    def take(self, n: int) -> list[Prompt]:
        taken = [self.at(self.position + i) for i in range(n)]
        self.position += len(taken)
        return taken

    def at(self, position: int) -> Prompt:
        epoch, offset = divmod(position, len(self.prompts))
        return self.prompts[int(self.order(epoch, len(self.prompts))[offset])]

    def order(self, epoch: int, count: int) -> np.ndarray:
        """Returns the order in which an epoch visits `count` prompts."""
        if (epoch, count) != (self._epoch, len(self._order)):
            # Unlike Generator, RandomState keeps its streams, so a run resumes across a NumPy upgrade.
            random = np.random.RandomState(np.random.MT19937([self._seed, epoch]))
            self._epoch = epoch
            self._order = random.permutation(count) if self._shuffle else np.arange(count)
        return self._order


class TaskMix:
    """Gives each task its share of a step's prompts, rounded down or up so that it evens out over the steps.

    Two tasks of equal weight and 5 prompts a step get 3 and 2, then 2 and 3, and so on. The counts depend
    only on the step's number, so a checkpoint stores nothing for them.
    """

    def __init__(self, weights: Mapping[str, float], prompts_per_step: int) -> None:
        exact = {task: Fraction(str(weight)) for task, weight in weights.items()}
        shares = {task: prompts_per_step * weight / sum(exact.values()) for task, weight in exact.items()}
        self.min_prompts = {task: math.floor(share) for task, share in shares.items()}
        self._remainders = {task: share % 1 for task, share in shares.items() if share % 1}
        self._spare_prompts = prompts_per_step - sum(self.min_prompts.values())
        self._rounded_up: list[list[str]] = []  # for each step so far, the tasks that got a spare prompt
        self._times_rounded_up = Counter[str]()

    def prompts(self, task: str, step: int) -> int:
        """Returns how many prompts the task has in `step`, which counts from 1."""
        if task not in self._remainders:
            return self.min_prompts[task]
        while len(self._rounded_up) < step:
            self._rounded_up.append(sorted(self._remainders, key=self._priority)[: self._spare_prompts])
            self._times_rounded_up.update(self._rounded_up[-1])
        return self.min_prompts[task] + (task in self._rounded_up[step - 1])

    def _priority(self, task: str) -> tuple[bool, Fraction]:
        """Sorts tasks that are behind their share first, and those by how soon they would lack a prompt."""
        step = len(self._rounded_up) + 1
        times = self._times_rounded_up[task]
        remainder = self._remainders[task]
        has_its_share = times >= step * remainder
        return has_its_share, (times + 1) / remainder


def fingerprint(prompts: Sequence[Prompt]) -> str:
    """Hashes the prompts in order, so that a resumed run can tell whether its data has changed.

    Checkpoints store the hash, so its definition must not change. It leaves out `data_source`, which is
    often just a file's name, and the folder of the images, whose names are hashes of their pixels.
    """
    encode = json.JSONEncoder(sort_keys=True, default=str).encode
    digest = hashlib.sha256()
    for prompt in prompts:
        messages = with_images(prompt.messages, lambda path: Path(path).name)
        content = [messages, prompt.ground_truth, prompt.extra_info, prompt.loss_multiplier]
        digest.update(encode(content).encode())
    return digest.hexdigest()


def fingerprint_of_tasks(prompts: Mapping[str, Sequence[Prompt]]) -> str | dict[str, str]:
    """Returns a hash for each task, or a single hash for a run without `tasks`."""
    if "" in prompts:
        return fingerprint(prompts[""])
    return {task: fingerprint(prompts[task]) for task in prompts}
