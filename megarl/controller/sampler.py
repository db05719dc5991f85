"""Hands prompts to the rollout workers and collects their groups, in the order of the prompts."""

import dataclasses
import itertools
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence

import torch

from megarl.algorithms import apply_mask, informative_groups
from megarl.batch import Batch
from megarl.cluster.nodes import Nodes
from megarl.cluster.placement import Slot
from megarl.cluster.store import get_groups
from megarl.cluster.workers import WorkerGroup
from megarl.config import Config
from megarl.controller.inputs import Inputs
from megarl.data import Prompt, PromptCursor
from megarl.engines.client import Sampling
from megarl.engines.fleet import Engines
from megarl.engines.server import prompt_limit
from megarl.errors import RunError, WorkerLost
from megarl.metrics.batches import reward_metrics, validation_metrics
from megarl.workers.rollout import Job, RolloutWorker

log = logging.getLogger(__name__)

_HEALTH_CHECK_SECONDS = 15  # of waiting for rollouts between two checks of the engines


class Sampler:
    """With staleness, the next steps' groups are already running while this step trains.

    Groups leave the queue in the order in which they joined it, and it never holds more than
    `max_staleness` steps' worth, so no sample is older than the bound.
    """

    def __init__(self, config: Config, inputs: Inputs, nodes: Nodes, engines: Engines, position: int) -> None:
        self._config, self._inputs, self._engines = config, inputs, engines
        self.position = position  # prompts consumed; those in flight are drawn again after a resume
        self._cursor = (
            PromptCursor(inputs.train, config.run.seed, config.data.shuffle, position)
            if inputs.train
            else None
        )
        self.heal: Callable[[], object] = self._replace_lost  # a weight sync has its own
        self._ids = itertools.count()
        self._queue: deque[int] = deque()
        slots = [slots[0] for slots in nodes.placement.engines] or [Slot(0, 0)] * len(engines.urls)
        self._workers: WorkerGroup[RolloutWorker] = nodes.workers("rollout", slots, compute=False)
        folders = [nodes.model_folders[slot.node] for slot in slots]
        self._starting = [
            self._workers.build(rank, RolloutWorker, config, folders[rank], url, engines.key)
            for rank, url in enumerate(engines.urls)
        ]

    def wait_until_ready(self) -> None:
        self._workers.wait(self._starting)
        self._engines.wait_until_ready()
        limit = prompt_limit(self._config, self._engines.capacity, "the engine's context and cache")
        self._workers.call(RolloutWorker.limit_prompts, limit)

    def sample(self, step: int) -> tuple[Batch, dict[str, float]]:
        """The step's batch, and reward metrics over all that was sampled for it."""
        config, wanted = self._config, self._config.rollout.prompts_per_step
        batch = sampled = self._draw(wanted, step)
        self._check_grading(sampled)
        if not config.algorithm.dynamic_sampling:
            return batch, reward_metrics(sampled)
        for refills_left in reversed(range(config.algorithm.max_refills + 1)):
            kept = sampled.group[informative_groups(apply_mask(sampled, config))].unique()
            drawn = len(sampled.group.unique())
            if len(kept) >= wanted or not refills_left:
                break
            expected = math.ceil((wanted - len(kept)) * drawn / max(1, len(kept)))
            sampled = Batch.cat([sampled, self._draw(min(wanted, expected), step)])
        counts = {"rollout/num_groups_sampled": drawn, "rollout/num_groups_dropped": drawn - len(kept)}
        return sampled.select(torch.isin(sampled.group, kept[:wanted])), reward_metrics(sampled) | counts

    def validate(self) -> dict[str, float]:
        rollout, validation = self._config.rollout, self._config.validation
        temperature = rollout.temperature if validation.temperature is None else validation.temperature
        sampling = Sampling(temperature, validation.top_p or rollout.top_p, rollout.stop, top_k=rollout.top_k)
        prompts = [dataclasses.replace(prompt, loss_multiplier=1.0) for prompt in self._inputs.validation]
        batch = self._collect(self._submit(prompts, validation.samples_per_prompt, sampling))
        self._check_grading(batch)
        if too_long := len(batch.group[batch.loss_multiplier == 0].unique()):
            log.warning("%d validation prompts are over data.max_prompt_tokens and were not scored", too_long)
        return validation_metrics(batch)

    def _draw(self, count: int, step: int) -> Batch:
        assert self._cursor
        rollout = self._config.rollout
        sampling = Sampling(
            rollout.temperature, rollout.top_p, rollout.stop, self._config.actor.replay_experts, rollout.top_k
        )

        def fill(size: int) -> None:
            assert self._cursor
            prompts = self._cursor.take(max(0, size - len(self._queue)))
            self._queue += self._submit(prompts, rollout.samples_per_prompt, sampling)

        fill(count)
        batch = self._collect([self._queue.popleft() for _ in range(count)])
        fill(min(rollout.max_staleness, self._config.run.steps - step) * rollout.prompts_per_step)
        # A group's id is its prompt's place in the stream, so it is the same in a resumed run.
        groups = batch.group.unique(return_inverse=True)[1] + self.position
        self.position += count
        return batch.replace(group=groups)

    def _submit(self, prompts: Sequence[Prompt], samples: int, sampling: Sampling) -> list[int]:
        """A group goes to one engine, whole, so that its samples share the prefix cache."""
        jobs = [Job(next(self._ids), prompt, samples, sampling) for prompt in prompts]
        by_worker = defaultdict(list)
        for job in jobs:
            by_worker[job.id % len(self._workers)].append(job)
        self._workers.wait(
            [self._workers.submit(rank, RolloutWorker.submit, own) for rank, own in by_worker.items()]
        )
        return [job.id for job in jobs]

    def _collect(self, ids: list[int]) -> Batch:
        by_worker = defaultdict(list)
        for job in ids:
            by_worker[job % len(self._workers)].append(job)
        groups: dict[int, object] = {}
        waited, timeout = 0.0, self._config.cluster.timeout
        while True:
            start, urls = time.monotonic(), self._engines.urls
            calls = [
                self._workers.submit(rank, RolloutWorker.collect, own, urls[rank], _HEALTH_CHECK_SECONDS)
                for rank, own in by_worker.items()
            ]
            for rank, done in zip(list(by_worker), self._workers.wait(calls), strict=True):
                if done is not None:
                    groups.update(zip(by_worker.pop(rank), done, strict=True))
            if not by_worker:
                self._engines.replacements = 0
                return get_groups([groups[job] for job in ids])
            if (waited := waited + time.monotonic() - start) > timeout:
                rank = min(by_worker)
                raise WorkerLost(
                    f"rollout rank {rank} took over cluster.timeout, {timeout:g} s. "
                    + self._workers.log_tail(rank)
                )
            self.heal()

    def _replace_lost(self) -> None:
        if lost := self._engines.lost():
            self._engines.replace(lost)

    def _check_grading(self, batch: Batch) -> None:
        graded = batch.loss_multiplier > 0
        failed = (graded & ~batch.reward.isfinite()).nonzero().flatten().tolist()
        if not failed:
            return
        summary = f"{len(failed)} of {int(graded.sum())} gradings failed. The first: {batch.error[failed[0]]}"
        if len(failed) > self._config.reward.max_error_fraction * graded.sum():
            raise RunError(f"reward.max_error_fraction is exceeded: {summary}")
        log.warning("%s", summary)
