"""The rollout buffer decides which prompts are sampled when, and which groups make a step's batch.

A group is the samples of one prompt. Its staleness is how many versions the weights that sampled it are
behind the weights that train on it. A step raises the version by at most one. So the buffer bounds staleness
with a deadline: a group that is submitted during step `k` is used by step `k + rollout.max_staleness`.

Take 4 prompts a step, `max_staleness=1`, and engines with GPUs of their own:

    step   weights     trains on    sampled by   staleness   the engines work ahead on
    1      version 0   groups 0-3   version 0    0           groups 4-7, due at step 2
    2      version 1   groups 4-7   version 0    1           groups 8-11, due at step 3

With `max_staleness=0` the engines never work ahead, and groups 4-7 are submitted when step 2 begins.

That is `rollout.order=prompt`, where a step waits for the next groups in the order of their prompts. With
`order=ready`, a step waits only for the groups that are due, and fills the rest of its batch with those that
finish first. Step 1 then submits 6 groups: 0 and 1 are due at once, and 2-5 at step 2. If 2 and 3 are slow,
step 1 trains on 0, 1, 4 and 5, and step 2 waits for 2 and 3.

Dynamic sampling drops groups that give no signal, so the buffer submits more than a batch holds. Only this
surplus can miss its deadline. It is then cancelled, and its prompts are sampled again, so none is skipped.
"""

from collections.abc import Mapping

import numpy as np

from megarl.algorithms import apply_mask
from megarl.batch import Batch
from megarl.config import Config
from megarl.config.schema.tasks import task_prefix
from megarl.data import Position, PromptCursor, TaskMix
from megarl.errors import RunError
from megarl.metrics.group_outcomes import group_outcomes, tasks_without_correctness
from megarl.rollout.schedule.dispatcher import Dispatcher
from megarl.rollout.schedule.task_queue import TaskQueue


class Buffer:
    """Fills each step's batch. A step calls `begin`, and then `take` until `is_complete`.

    Each task has a queue that fills its own share of the batch, so a task whose groups finish sooner, or are
    dropped less often, cannot crowd the others out.
    """

    def __init__(
        self,
        config: Config,
        cursors: Mapping[str, PromptCursor],
        dispatcher: Dispatcher,
        start: Mapping[str, Position],
    ) -> None:
        """`cursors` and `start` are keyed by task. A task that `start` lacks begins at its first prompt."""
        self._config = config
        self._dispatcher = dispatcher
        mix = TaskMix(config.task_weights, config.rollout.prompts_per_step)
        self._queues = {
            task: TaskQueue(config, task, cursors[task], mix, start.get(task, Position()))
            for task in config.task_weights
        }
        self._ready: list[Batch] = []  # groups of the batch that `take` has not returned yet
        self.used: list[Batch] = []  # every group that this step has consumed, dropped or not
        self.dropped: list[Batch] = []  # the used groups that dynamic sampling dropped
        self._retiring_tasks = {task for task in self._queues if config.for_task(task).data.retire_above}
        # An error that waits until the trainers have finished their step.
        self._failure: Exception | None = None

    @property
    def is_complete(self) -> bool:
        """Whether all groups of the step's batch have been chosen."""
        return all(queue.is_complete for queue in self._queues.values())

    @property
    def positions(self) -> dict[str, Position]:
        """Where each task is in its prompts. A checkpoint stores this."""
        return {task: queue.position for task, queue in self._queues.items()}

    def begin(self, step: int) -> None:
        """Submits the groups that the step needs. The engines must already have the step's weights."""
        self._raise_failure()
        self.used = []
        self.dropped = []
        for queue in self._queues.values():
            queue.begin(step)
        self._submit(at_start=True)
        self._dispatcher.poll()
        self._advance()

    def take(self, *, whole: bool) -> list[Batch]:
        """Returns the batch's groups that no earlier call has returned.

        With `whole` it waits for the rest of the batch. Otherwise it waits only until there is one group.
        """
        self.poll()
        self._raise_failure()
        while not self.is_complete and (whole or not self._ready):
            self._dispatcher.wait()
            self._advance()
        groups = self._ready
        self._ready = []
        return groups

    def poll(self) -> None:
        """Collects finished groups and replaces dropped ones, without waiting.

        The controller calls this while it waits for the trainers. An error is kept for the next `begin` or
        `take` to raise, so that the trainers can finish their step and save a checkpoint.
        """
        try:
            if not self._failure and self._dispatcher.poll():
                self._advance()
        except Exception as error:
            self._failure = error

    def record_outcomes(self, batch: Batch) -> dict[str, float]:
        """Adds the step's masked batch, and the dropped groups, to the prompts' history.

        Returns the curriculum's metrics.
        """
        parts = [batch, apply_mask(Batch.cat(self.dropped), self._config)] if self.dropped else [batch]
        of_parts = [group_outcomes(part) for part in parts]
        outcomes = {name: np.concatenate([each[name] for each in of_parts]) for name in of_parts[0]}
        for part in parts:
            self._check_can_retire(part)
        metrics: dict[str, float] = {}
        for task, queue in self._queues.items():
            queue.record_outcomes(outcomes)
            for name, value in queue.curriculum_metrics().items():
                metrics[name] = metrics.get(name, 0) + value
                if task:
                    metrics[f"task/{task}/{name}"] = value
        return metrics

    def _check_can_retire(self, batch: Batch) -> None:
        if self._retiring_tasks and (tasks := self._retiring_tasks & tasks_without_correctness(batch)):
            self._failure = self._failure or RunError(
                f"{task_prefix(min(tasks))}data.retire_above: needs to know which samples are right, but the "
                "rewards are not just -1, 0 and 1; return an `accuracy` component too"
            )

    def _raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _advance(self) -> None:
        """Moves finished groups into the batch, and submits more if they are needed."""
        was_complete = self.is_complete
        for queue in self._queues.values():
            queue.filter_finished()
            for group, is_kept in queue.pop_usable():
                self.used.append(group)
                if is_kept:
                    self._ready.append(group)
                else:
                    self.dropped.append(group)
        # Cancel only once every task is done: at `max_staleness=0`, cancelling aborts all requests.
        if self.is_complete and not was_complete:
            expired = [ticket for queue in self._queues.values() for ticket in queue.pop_expired()]
            self._dispatcher.cancel(expired)
        self._submit(at_start=False)

    def _submit(self, *, at_start: bool) -> None:
        jobs_by_queue = {
            queue: queue.next_jobs(at_start=at_start, batch_is_complete=self.is_complete)
            for queue in self._queues.values()
        }
        # Interleave the tasks, so that one task's first group does not wait behind all of another's.
        ranked = [
            (index / len(jobs), job) for jobs in jobs_by_queue.values() for index, job in enumerate(jobs)
        ]
        ranked.sort(key=lambda pair: pair[0])
        tickets = self._dispatcher.submit([job for _, job in ranked])
        ticket_of_group = {ticket.job.group: ticket for ticket in tickets}
        for queue, jobs in jobs_by_queue.items():
            queue.add_submitted([ticket_of_group[job.group] for job in jobs])
