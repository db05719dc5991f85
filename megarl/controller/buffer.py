"""Decides which prompts are sampled when, and which groups make a step's batch."""

import math
from dataclasses import dataclass

from megarl.algorithms import apply_mask, informative_groups
from megarl.batch import Batch
from megarl.config import Config
from megarl.controller.dispatcher import Dispatcher, Ticket
from megarl.data import PromptCursor
from megarl.engines.client import Sampling
from megarl.workers.rollout import Job


@dataclass(frozen=True)
class Position:
    """How far a run is in its stream of prompts: it has used the first `prompts`, but for those `pending`."""

    prompts: int = 0
    pending: tuple[int, ...] = ()


@dataclass(eq=False)
class _Entry:
    """A prompt that has been sent off, and that no step has used yet."""

    place: int  # in the stream, and so its group's id, also in a resumed run
    deadline: int  # the last step that may train it
    ticket: Ticket
    trains: bool | None = None  # known once it has finished; false if dynamic sampling drops it


class Buffer:
    """A group that is sent off during step `k` trains by step `k + max_staleness`, or is sampled anew.

    A step raises the weights' version by at most one, so no sample is older than the bound. Only the
    surplus of dynamic sampling can miss its deadline.
    """

    def __init__(self, config: Config, cursor: PromptCursor, dispatcher: Dispatcher, start: Position) -> None:
        self._config, self._cursor, self._dispatcher = config, cursor, dispatcher
        self._size = config.rollout.prompts_per_step
        self._rounds = 1 + config.algorithm.max_refills if config.algorithm.dynamic_sampling else 1
        self._next, self._again = start.prompts, sorted(start.pending)
        self._entries: list[_Entry] = []
        self._step = 0
        self._room = 0  # for groups in the step's batch
        self._allowance = 0  # of groups that the step may still use, dropped ones included
        self._chosen: list[Batch] = []
        self.used: list[Batch] = []  # by this step so far, dropped or not
        self._judged = self._kept = 0.0  # recent groups, from which the share that trains is foreseen

    @property
    def is_complete(self) -> bool:
        """Whether all groups of the step's batch have been chosen."""
        return not self._room

    @property
    def position(self) -> Position:
        prompts, pending = self._next, sorted([*self._again, *(entry.place for entry in self._entries)])
        while pending and pending[-1] == prompts - 1:
            prompts = pending.pop()
        return Position(prompts, tuple(pending))

    def begin(self, step: int) -> None:
        """The engines must have the step's weights."""
        self._step, self._room, self._allowance = step, self._size, self._size * self._rounds
        self.used = []
        self._judged, self._kept = self._judged / 2, self._kept / 2
        self._send(max(len(self._again), self._shortfall()))
        self._dispatcher.poll()
        self._advance()

    def take(self, *, whole: bool) -> list[Batch]:
        """The batch's groups that were not taken yet: all, or those that are sure so far, once one is."""
        self.tend()
        while not self.is_complete and (whole or not self._chosen):
            self._dispatcher.wait()
            self._advance()
        chosen, self._chosen = self._chosen, []
        return chosen

    def tend(self) -> None:
        """Replaces dropped groups, without waiting. The loop calls it while the trainers work."""
        if self._dispatcher.poll():
            self._advance()

    def _advance(self) -> None:
        for entry in self._entries:
            if entry.trains is None and entry.ticket.group is not None:
                entry.trains = self._trains(entry.ticket.group)
                self._judged += 1
                self._kept += entry.trains
        if not self.is_complete:
            self._choose()
            if not self._room or not self._allowance:
                self._room = self._allowance = 0
                self._expire()
        self._send(self._shortfall())

    def _trains(self, group: Batch) -> bool:
        if not self._config.algorithm.dynamic_sampling:
            return True
        return bool(informative_groups(apply_mask(group, self._config)).any())

    def _choose(self) -> None:
        """Uses each finished group for which there is room, whatever becomes of those that go before it."""
        reserved, used = 0, set()
        for entry in sorted(self._entries, key=lambda entry: (not self._is_awaited(entry), entry.place)):
            if reserved >= min(self._room, self._allowance):
                break
            if entry.trains is None:
                reserved += self._is_awaited(entry)
                continue
            assert entry.ticket.group is not None
            used.add(entry)
            self.used.append(entry.ticket.group)
            self._allowance -= 1
            if entry.trains:
                self._chosen.append(entry.ticket.group)
                self._room -= 1
        self._entries = [entry for entry in self._entries if entry not in used]

    def _is_awaited(self, entry: _Entry) -> bool:
        """Whether it keeps its place in the batch while it is being sampled."""
        return self._config.rollout.order == "prompt" or entry.deadline <= self._step

    def _expire(self) -> None:
        """Gives up the work that no later step may train on. Its prompts are the next to be sent off."""
        is_last = self._step >= self._config.run.steps
        late = [entry for entry in self._entries if is_last or entry.deadline <= self._step]
        self._dispatcher.cancel([entry.ticket for entry in late])
        self._again = sorted([*self._again, *(entry.place for entry in late)])
        self._entries = [entry for entry in self._entries if entry not in late]

    @property
    def _share_kept(self) -> float:
        return max((self._kept + 1) / (self._judged + 1), 1 / self._rounds)

    def _lookahead(self) -> int:
        """How many groups to have under way for later steps."""
        rollout, steps_left = self._config.rollout, self._config.run.steps - self._step
        ahead = rollout.max_staleness * self._size
        if rollout.order == "ready":
            # With all that the bound allows, every step would be filled by groups at their deadline.
            ahead -= self._size // 2
        elif not self.is_complete and not self._config.cluster.colocate:
            ahead = 0  # they would slow this step's groups, and can run while it trains
        return max(0, min(ahead, steps_left * self._size))

    def _shortfall(self) -> int:
        """How many more groups it takes, if the usual share of them is dropped."""
        share, ahead = self._share_kept, self._lookahead()
        expected = sum(share if entry.trains is None else entry.trains for entry in self._entries)
        needed = math.ceil(round((self._room + ahead - expected) / share, 6))
        return max(0, min(needed, self._allowance + ahead * self._rounds - len(self._entries)))

    def _send(self, count: int) -> None:
        rollout = self._config.rollout
        fresh = range(self._next, self._next + max(0, count - len(self._again)))
        places = [*self._again[:count], *fresh]
        self._again, self._next = self._again[count:], fresh.stop
        sampling = Sampling(
            rollout.temperature, rollout.top_p, rollout.stop, self._config.actor.replay_experts, rollout.top_k
        )
        jobs = [Job(place, self._cursor.at(place), rollout.samples_per_prompt, sampling) for place in places]
        for index, ticket in enumerate(self._dispatcher.submit(jobs)):
            self._entries.append(_Entry(ticket.job.group, self._deadline(count - 1 - index), ticket))

    def _deadline(self, followers: int) -> int:
        """For a group that is sent off together with so many later ones."""
        last = self._step + self._config.rollout.max_staleness
        if self._config.rollout.order == "prompt":
            return last
        # No more may fall due in one step than fit into it.
        first = self._step + 1 if self.is_complete else self._step
        return max(first, last - int(followers * self._share_kept) // self._size)
