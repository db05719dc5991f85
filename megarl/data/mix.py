"""How many of each step's prompts come from each task."""

import math
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction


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
