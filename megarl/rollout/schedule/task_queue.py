"""One task's part of the buffer: its place in its prompts, its groups under way, its room in the batch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from megarl.algorithms import apply_mask, informative_groups
from megarl.batch import Batch
from megarl.config import Config
from megarl.data import Position, PromptCursor, TaskMix
from megarl.engines.client import Sampling
from megarl.rollout.schedule.dispatcher import RolloutJob, Ticket


@dataclass(eq=False)
class _Entry:
    """A prompt that has been sent off, and that no step has used yet."""

    place: int  # in the task's stream of prompts
    deadline: int  # the last step that may train it
    ticket: Ticket
    trains: bool | None = None  # known once it has finished; false if dynamic sampling drops it


class Lane:
    def __init__(
        self, config: Config, task: str, cursor: PromptCursor, mix: TaskMix, start: Position
    ) -> None:
        self._config, self._task, self._cursor, self._mix = config.for_task(task), task, cursor, mix
        self._number, self._lanes = list(config.task_weights).index(task), len(config.task_weights)
        self._rounds = 1 + config.algorithm.max_refills if config.algorithm.dynamic_sampling else 1
        self._next, self._again = start.prompts, sorted(start.pending)
        self._entries: list[_Entry] = []
        self._step = 0
        self._room = 0  # for groups in the step's batch
        self._allowance = 0  # of groups that the step may still use, dropped ones included
        self._judged = self._kept = 0.0  # recent groups, from which the share that trains is foreseen

    @property
    def is_complete(self) -> bool:
        return not self._room

    @property
    def position(self) -> Position:
        prompts, pending = self._next, sorted([*self._again, *(entry.place for entry in self._entries)])
        while pending and pending[-1] == prompts - 1:
            prompts = pending.pop()
        return Position(prompts, tuple(pending))

    def begin(self, step: int) -> None:
        self._step, self._room = step, self._size(step)
        self._allowance = self._room * self._rounds
        self._judged, self._kept = self._judged / 2, self._kept / 2

    def judge(self) -> None:
        """Finds out which of the newly finished groups would train."""
        for entry in self._entries:
            if entry.trains is None and entry.ticket.group is not None:
                entry.trains = self._trains(entry.ticket.group)
                self._judged += 1
                self._kept += entry.trains

    def choose(self) -> list[tuple[Batch, bool]]:
        """Uses each finished group for which there is room, whatever becomes of those that go before it.

        Returns them, each with whether it trains.
        """
        reserved, groups, used = 0, [], set()
        for entry in sorted(self._entries, key=lambda entry: (not self._is_awaited(entry), entry.place)):
            if reserved >= min(self._room, self._allowance):
                break
            if entry.trains is None:
                reserved += self._is_awaited(entry)
                continue
            assert entry.ticket.group is not None
            used.add(entry)
            groups.append((entry.ticket.group, entry.trains))
            self._allowance -= 1
            if entry.trains:
                self._room -= 1
        self._entries = [entry for entry in self._entries if entry not in used]
        if not self._room or not self._allowance:
            self._room = self._allowance = 0
        return groups

    def expire(self) -> list[Ticket]:
        """Gives up the work that no later step may train on. Its prompts are the next to be sent off."""
        is_last = self._step >= self._config.run.steps
        late = [entry for entry in self._entries if is_last or entry.deadline <= self._step]
        self._again = sorted([*self._again, *(entry.place for entry in late)])
        self._entries = [entry for entry in self._entries if entry not in late]
        return [entry.ticket for entry in late]

    def next_jobs(self, *, at_start: bool, batch_is_complete: bool) -> list[RolloutJob]:
        """What to send off now. `note_sent` must follow."""
        count = self._shortfall(self._lookahead(batch_is_complete))
        if at_start and self._room:
            count = max(count, len(self._again))
        fresh = range(self._next, self._next + max(0, count - len(self._again)))
        places = [*self._again[:count], *fresh]
        self._again, self._next = self._again[count:], fresh.stop
        rollout = self._config.rollout
        sampling = Sampling(
            rollout.temperature, rollout.top_p, rollout.stop, self._config.actor.replay_experts, rollout.top_k
        )
        # A group's id follows from its task and its place, and so is the same in a resumed run.
        return [
            RolloutJob(
                place * self._lanes + self._number,
                self._cursor.at(place),
                rollout.samples_per_prompt,
                sampling,
            )
            for place in places
        ]

    def note_sent(self, tickets: Sequence[Ticket]) -> None:
        for index, ticket in enumerate(tickets):
            deadline = self._deadline(followers=len(tickets) - 1 - index)
            self._entries.append(_Entry(ticket.job.group // self._lanes, deadline, ticket))

    def _size(self, step: int) -> int:
        return self._mix.prompts(self._task, step)

    def _trains(self, group: Batch) -> bool:
        if not self._config.algorithm.dynamic_sampling:
            return True
        return bool(informative_groups(apply_mask(group, self._config)).any())

    def _is_awaited(self, entry: _Entry) -> bool:
        """Whether it keeps its place in the batch while it is being sampled."""
        return self._config.rollout.order == "prompt" or entry.deadline <= self._step

    @property
    def _share_kept(self) -> float:
        return max((self._kept + 1) / (self._judged + 1), 1 / self._rounds)

    def _lookahead(self, batch_is_complete: bool) -> int:
        """How many groups to have under way for later steps."""
        rollout = self._config.rollout
        later = range(self._step + 1, self._step + 1 + rollout.max_staleness)
        ahead = sum(map(self._size, later))
        if rollout.order == "ready":
            # With all that the bound allows, every step would be filled by groups at their deadline.
            ahead -= self._mix.fewest[self._task] // 2
        elif not batch_is_complete and not self._config.cluster.colocate:
            ahead = 0  # they would slow this step's groups, and can run while it trains
        return max(0, min(ahead, sum(self._size(step) for step in later if step <= self._config.run.steps)))

    def _shortfall(self, ahead: int) -> int:
        """How many more groups it takes, if the usual share of them is dropped."""
        share = self._share_kept
        expected = sum(share if entry.trains is None else entry.trains for entry in self._entries)
        needed = math.ceil(round((self._room + ahead - expected) / share, 6))
        return max(0, min(needed, self._allowance + ahead * self._rounds - len(self._entries)))

    def _deadline(self, followers: int) -> int:
        """For a group that is sent off together with so many later ones."""
        deadline = self._step + self._config.rollout.max_staleness
        if self._config.rollout.order == "prompt":
            return deadline
        # No more may fall due in one step than fit into it.
        first = self._step + 1 if self.is_complete else self._step
        places_taken = int(followers * self._share_kept)
        while deadline > first and places_taken >= self._size(deadline):
            places_taken -= self._size(deadline)
            deadline -= 1
        return max(first, deadline)
