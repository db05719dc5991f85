"""Decides which prompts are sampled when, and which groups make a step's batch."""

from collections.abc import Mapping

from megarl.batch import Batch
from megarl.config import Config
from megarl.data import Position, PromptCursor, TaskMix
from megarl.rollout.schedule.dispatcher import Dispatcher
from megarl.rollout.schedule.task_queue import Lane


class Buffer:
    """A group that is sent off during step `k` trains by step `k + max_staleness`, or is sampled anew.

    A step raises the weights' version by at most one, so no sample is older than the bound. Only the
    surplus of dynamic sampling can miss its deadline. Each task fills its own places in the batch, so a
    quick or an informative one cannot crowd the others out.
    """

    def __init__(
        self,
        config: Config,
        cursors: Mapping[str, PromptCursor],
        dispatcher: Dispatcher,
        start: Mapping[str, Position],
    ) -> None:
        """The mappings are by task. One that has no position starts at its first prompt."""
        self._dispatcher = dispatcher
        mix = TaskMix(config.task_weights, config.rollout.prompts_per_step)
        self._lanes = {
            task: Lane(config, task, cursors[task], mix, start.get(task, Position()))
            for task in config.task_weights
        }
        self._chosen: list[Batch] = []
        self.used: list[Batch] = []  # by this step so far, dropped or not
        self.dropped: list[Batch] = []
        self._failure: Exception | None = None  # from `poll`

    @property
    def is_complete(self) -> bool:
        """Whether all groups of the step's batch have been chosen."""
        return all(lane.is_complete for lane in self._lanes.values())

    @property
    def positions(self) -> dict[str, Position]:
        return {task: lane.position for task, lane in self._lanes.items()}

    def begin(self, step: int) -> None:
        """The engines must have the step's weights."""
        self._raise_failure()
        self.used, self.dropped = [], []
        for lane in self._lanes.values():
            lane.begin(step)
        self._send(at_start=True)
        self._dispatcher.poll()
        self._advance()

    def take(self, *, whole: bool) -> list[Batch]:
        """The batch's groups that were not taken yet: all, or those that are sure so far, once one is."""
        self.poll()
        self._raise_failure()
        while not self.is_complete and (whole or not self._chosen):
            self._dispatcher.wait()
            self._advance()
        chosen, self._chosen = self._chosen, []
        return chosen

    def poll(self) -> None:
        """Replaces dropped groups, without waiting. The loop calls it while the trainers work.

        A failure is kept for the next `begin` or `take`, so that the trainers finish and can still save.
        """
        try:
            if not self._failure and self._dispatcher.poll():
                self._advance()
        except Exception as error:
            self._failure = error

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _advance(self) -> None:
        was_complete = self.is_complete
        for lane in self._lanes.values():
            lane.judge()
            for group, trains in lane.choose():
                self.used.append(group)
                (self._chosen if trains else self.dropped).append(group)
        # Not before the last task is done: without staleness, to cancel is to abort all that an engine has.
        if self.is_complete and not was_complete:
            self._dispatcher.cancel([ticket for lane in self._lanes.values() for ticket in lane.expire()])
        self._send(at_start=False)

    def _send(self, *, at_start: bool) -> None:
        jobs = {
            lane: lane.next_jobs(at_start=at_start, batch_is_complete=self.is_complete)
            for lane in self._lanes.values()
        }
        # Interleaved, so that no task's later groups stand in the queue before another's first.
        turns = {job.group: index / len(own) for own in jobs.values() for index, job in enumerate(own)}
        ordered = sorted((job for own in jobs.values() for job in own), key=lambda job: turns[job.group])
        tickets = {ticket.job.group: ticket for ticket in self._dispatcher.submit(ordered)}
        for lane, own in jobs.items():
            lane.note_sent([tickets[job.group] for job in own])
