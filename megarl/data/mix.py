"""How many of each step's prompts come from each task."""

import math
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction


class TaskMix:
    """Each step gives a task its share, rounded down or up, and the roundings even out over the steps.

    It follows from the step alone, so a resumed run needs no state.
    """

    def __init__(self, weights: Mapping[str, float], prompts_per_step: int) -> None:
        exact = {task: Fraction(str(weight)) for task, weight in weights.items()}
        shares = {task: prompts_per_step * weight / sum(exact.values()) for task, weight in exact.items()}
        self.fewest = {task: math.floor(share) for task, share in shares.items()}
        self._fractions = {task: share % 1 for task, share in shares.items() if share % 1}
        self._spare = prompts_per_step - sum(self.fewest.values())
        self._rounded_up: list[list[str]] = []  # the tasks, for each step so far
        self._times_rounded_up = Counter[str]()

    def prompts(self, task: str, step: int) -> int:
        """For `step`, which counts from 1."""
        if task not in self._fractions:
            return self.fewest[task]
        while len(self._rounded_up) < step:
            self._rounded_up.append(sorted(self._fractions, key=self._precedence)[: self._spare])
            self._times_rounded_up.update(self._rounded_up[-1])
        return self.fewest[task] + (task in self._rounded_up[step - 1])

    def _precedence(self, task: str) -> tuple[bool, Fraction]:
        """Of the tasks that are behind, the first is the one that would soonest be a whole prompt behind."""
        step, times, fraction = len(self._rounded_up) + 1, self._times_rounded_up[task], self._fractions[task]
        return times >= step * fraction, (times + 1) / fraction
