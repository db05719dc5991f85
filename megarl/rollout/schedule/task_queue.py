"""One task's part of the rollout buffer. `buffer.py` explains deadlines with an example.

A task's prompts form an endless stream, epoch after epoch. A prompt's position is its index in that stream.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from megarl.algorithms import apply_mask, informative_groups
from megarl.batch import Batch
from megarl.config import Config
from megarl.data import Position, PromptCursor, TaskMix
from megarl.data.curriculum import Curriculum
from megarl.engines.generation_client import SamplingParams
from megarl.rollout.schedule.dispatcher import RolloutJob, Ticket


@dataclass(eq=False)
class _PendingGroup:
    """A group that has been submitted, and that no step has used yet."""

    position: int  # of its prompt in the task's stream
    deadline: int  # the last step that may train on it
    ticket: Ticket
    is_kept: bool | None = None  # None until it has finished; False if dynamic sampling drops it


class TaskQueue:
    """Tracks one task's pending groups, and fills that task's slots in each step's batch."""

    def __init__(
        self, config: Config, task: str, cursor: PromptCursor, mix: TaskMix, start: Position
    ) -> None:
        self._config = config.for_task(task)
        self._task = task
        self._curriculum = Curriculum(cursor, self._config.data, task, start)
        self._mix = mix
        self._task_index = list(config.task_weights).index(task)
        self._num_tasks = len(config.task_weights)
        # Under dynamic sampling, a step gives up after it has used this many groups for each slot.
        self._tries_per_slot = 1 + config.algorithm.max_refills if config.algorithm.dynamic_sampling else 1

        self._next_position = start.prompts
        self._last_used = start.prompts - 1  # the highest position that a finished step has used
        self._to_resubmit = sorted(start.pending)  # positions whose groups expired, or were lost in a restart
        self._pending: list[_PendingGroup] = []

        self._step = 0
        self._free_slots = 0  # how many more groups the step's batch takes from this task
        self._tries_left = 0  # how many more groups the step may use, dropped ones included
        # These counts estimate the share of groups that is kept. They halve at each step, to stay recent.
        self._recently_finished = 0.0
        self._recently_kept = 0.0

    @property
    def is_complete(self) -> bool:
        return not self._free_slots

    @property
    def position(self) -> Position:
        """Where a resumed run would go on. Unused prompts at the end count as not yet reached."""
        end = self._next_position
        unused = sorted([*self._to_resubmit, *(pending.position for pending in self._pending)])
        while unused and unused[-1] == end - 1:
            end = unused.pop()
        return Position(end, tuple(unused), self._curriculum.history)

    def begin(self, step: int) -> None:
        self._step = step
        self._free_slots = self._slots_at(step)
        self._tries_left = self._free_slots * self._tries_per_slot
        self._recently_finished /= 2
        self._recently_kept /= 2

    def filter_finished(self) -> None:
        """Decides for each newly finished group whether dynamic sampling keeps it."""
        for pending in self._pending:
            if pending.is_kept is None and pending.ticket.group is not None:
                pending.is_kept = self._passes_filter(pending.ticket.group)
                self._recently_finished += 1
                self._recently_kept += pending.is_kept

    def pop_usable(self) -> list[tuple[Batch, bool]]:
        """Removes the finished groups that this step can use, and returns each with whether it is kept.

        An unfinished group that the step must wait for reserves a slot. A later group is used only if it has
        a slot even when all of those are kept, so the order in which they finish does not change the batch.
        """
        reserved_slots = 0
        groups = []
        used = set()
        by_priority = sorted(self._pending, key=lambda each: (not self._must_wait_for(each), each.position))
        for pending in by_priority:
            if reserved_slots >= min(self._free_slots, self._tries_left):
                break
            if pending.is_kept is None:
                reserved_slots += self._must_wait_for(pending)
                continue
            assert pending.ticket.group is not None
            used.add(pending)
            groups.append((pending.ticket.group, pending.is_kept))
            self._tries_left -= 1
            if pending.is_kept:
                self._free_slots -= 1
        self._pending = [pending for pending in self._pending if pending not in used]
        if not self._free_slots or not self._tries_left:
            self._free_slots = self._tries_left = 0
        return groups

    def pop_expired(self) -> list[Ticket]:
        """Removes the groups that no later step may train on. Their prompts are the next to be submitted."""
        is_last_step = self._step >= self._config.run.steps
        expired = [pending for pending in self._pending if is_last_step or pending.deadline <= self._step]
        self._to_resubmit = sorted([*self._to_resubmit, *(pending.position for pending in expired)])
        self._pending = [pending for pending in self._pending if pending not in expired]
        return [pending.ticket for pending in expired]

    def next_jobs(self, *, at_start: bool, batch_is_complete: bool) -> list[RolloutJob]:
        """Returns the jobs to submit now. The caller must then pass their tickets to `add_submitted`."""
        count = self._groups_needed(self._lookahead(batch_is_complete))
        if at_start and self._free_slots:
            count = max(count, len(self._to_resubmit))
        resubmitted = self._to_resubmit[:count]
        fresh = range(self._next_position, self._next_position + count - len(resubmitted))
        self._to_resubmit = self._to_resubmit[count:]
        self._next_position = fresh.stop
        rollout = self._config.rollout
        sampling = SamplingParams(
            rollout.temperature, rollout.top_p, rollout.stop, self._config.actor.replay_experts, rollout.top_k
        )
        kept = self._expected_kept
        return [
            RolloutJob(
                # The id follows from the task and the position, so it is the same in a resumed run.
                group=position * self._num_tasks + self._task_index,
                prompt=self._curriculum.at(position),
                samples=rollout.samples_per_prompt,
                sampling=sampling,
                step=self._expected_step(kept_before=kept + index * self._keep_rate),
            )
            for index, position in enumerate([*resubmitted, *fresh])
        ]

    def add_submitted(self, tickets: Sequence[Ticket]) -> None:
        for index, ticket in enumerate(tickets):
            position = ticket.job.group // self._num_tasks
            deadline = self._deadline(later_groups=len(tickets) - 1 - index)
            self._pending.append(_PendingGroup(position, deadline, ticket))

    def record_outcomes(self, outcomes: Mapping[str, np.ndarray]) -> None:
        """Takes the `group_outcomes` of all groups that a step used, and records those of this task."""
        positions, task_indices = np.divmod(outcomes["group"], self._num_tasks)
        own = np.flatnonzero(task_indices == self._task_index)
        own = own[positions[own].argsort()]
        self._curriculum.record(positions[own], {name: column[own] for name, column in outcomes.items()})
        self._last_used = int(positions[own].max(initial=self._last_used))
        in_flight = [pending.position for pending in self._pending]
        self._curriculum.keep_epochs(
            first=min([self._last_used, *in_flight, *self._to_resubmit]),
            last=max([self._last_used, *in_flight]),
        )

    def curriculum_metrics(self) -> dict[str, float]:
        """Describes the latest epoch that a step has trained on."""
        if not self._config.data.has_curriculum or self._last_used < 0:
            return {}
        epoch = self._curriculum.epoch_at(self._last_used)
        return {"data/epoch_prompts": epoch.size, "data/retired_prompts": epoch.retired}

    def _slots_at(self, step: int) -> int:
        return self._mix.prompts(self._task, step)

    def _passes_filter(self, group: Batch) -> bool:
        if not self._config.algorithm.dynamic_sampling:
            return True
        return bool(informative_groups(apply_mask(group, self._config)).any())

    def _must_wait_for(self, pending: _PendingGroup) -> bool:
        """Whether the group keeps its slot in this step's batch while it is still being sampled."""
        return self._config.rollout.order == "prompt" or pending.deadline <= self._step

    @property
    def _keep_rate(self) -> float:
        """The share of groups that dynamic sampling is expected to keep. Without it, this is 1."""
        return max((self._recently_kept + 1) / (self._recently_finished + 1), 1 / self._tries_per_slot)

    @property
    def _expected_kept(self) -> float:
        """How many of the pending groups dynamic sampling is expected to keep."""
        keep_rate = self._keep_rate
        return sum(keep_rate if each.is_kept is None else each.is_kept for each in self._pending)

    def _expected_step(self, kept_before: float) -> int:
        """Returns the step that trains on a group if so many kept groups come before it."""
        step, slots = self._step, self._free_slots
        while slots <= kept_before and step < self._step + self._config.rollout.max_staleness:
            step += 1
            slots += self._slots_at(step)
        return step

    def _lookahead(self, batch_is_complete: bool) -> int:
        """Returns how many slots of later steps the engines should already be working on."""
        rollout = self._config.rollout
        later_steps = range(self._step + 1, self._step + 1 + rollout.max_staleness)
        ahead = sum(map(self._slots_at, later_steps))
        if rollout.order == "ready":
            # Stay half a batch short of the bound. At the bound, every batch would be full of groups that
            # are due, and would have no slot for those that finish first.
            ahead -= self._mix.min_prompts[self._task] // 2
        elif not batch_is_complete and not self._config.cluster.colocate:
            ahead = 0  # later groups would slow this step's down, and can be sampled while it trains
        left_in_run = sum(self._slots_at(step) for step in later_steps if step <= self._config.run.steps)
        return max(0, min(ahead, left_in_run))

    def _groups_needed(self, ahead: int) -> int:
        """Returns how many more groups should fill the free slots and `ahead` later ones, despite drops."""
        needed = math.ceil(round((self._free_slots + ahead - self._expected_kept) / self._keep_rate, 6))
        allowed = self._tries_left + ahead * self._tries_per_slot - len(self._pending)
        return max(0, min(needed, allowed))

    def _deadline(self, later_groups: int) -> int:
        """Returns the deadline of a group that is submitted now, together with `later_groups` after it."""
        deadline = self._step + self._config.rollout.max_staleness
        if self._config.rollout.order == "prompt":
            return deadline
        # No more groups may be due at a step than it has slots. The later groups take the latest steps.
        earliest = self._step + 1 if self.is_complete else self._step
        slots_taken = int(later_groups * self._keep_rate)
        while deadline > earliest and slots_taken >= self._slots_at(deadline):
            slots_taken -= self._slots_at(deadline)
            deadline -= 1
        return max(earliest, deadline)
