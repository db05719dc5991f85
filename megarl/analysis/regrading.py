"""Grades stored responses again, for a replay that overrides the reward function."""

import asyncio
import json
import logging
import math
from contextlib import closing
from typing import Any

from megarl.batch import Batch
from megarl.batch.episodes import EpisodeIndex
from megarl.chat.thinking import opened_thinking
from megarl.config import Config
from megarl.config.schema.tasks import naming_task
from megarl.config.secrets import refuse_placeholders
from megarl.data.values import as_ground_truth
from megarl.errors import InputError
from megarl.rewards import RewardRequest
from megarl.rewards.builtin import BUILTIN_REWARDS
from megarl.rewards.grader_pool import GraderPool
from megarl.rewards.info import info_text
from megarl.rewards.score import Score
from megarl.rollout import plugin_checks
from megarl.utils.env_references import resolve_references

log = logging.getLogger(__name__)


class Regrader:
    """Calls reward functions in the same process pool as a run, so timeouts and crashes are handled alike."""

    def __init__(self) -> None:
        self.num_graded = 0
        self._runner = asyncio.Runner()
        self._pools: dict[str, GraderPool] = {}  # by the `reward` section, as JSON
        self._num_failed = 0
        self._first_error = ""
        self._lacked_ground_truth = False
        self._distinct_rewards: set[float] = set()

    def regrade(self, batch: Batch, task_configs: dict[str, Config]) -> Batch:
        """Grades the rows of these tasks with their configs. The rows of other tasks keep their rewards."""
        generated = (batch.response_ids.lengths > 0) | (batch.loss_multiplier != 0)
        scores: dict[int, Score] = {}
        for task, config in task_configs.items():
            rows = [row for row in generated.nonzero().flatten().tolist() if batch.task[row] == task]
            if rows:
                with naming_task(task):
                    scores.update(zip(rows, self._grade(batch.select(rows), config), strict=True))
        for score in scores.values():
            self.num_graded += 1
            if score.error:
                self._num_failed += 1
                self._first_error = self._first_error or score.error
            else:
                self._distinct_rewards.add(score.reward)
        return _with_scores(batch, scores)

    def report_problems(self) -> None:
        """Warns of problems in all the batches so far, and raises if they make the result meaningless."""
        if self._lacked_ground_truth:  # this is harmless if the function does not read it
            problem = "some rollouts hold no ground_truth, so the reward function got None"
            if len(self._distinct_rewards) == 1 and max(self._distinct_rewards) <= 0:
                raise InputError(f"reward.function: {problem}, and it found every sample wrong")
            log.warning("%s", problem)
        if self._num_failed:
            problem = (
                f"{self._num_failed} of {self.num_graded} gradings failed. The first: {self._first_error}"
            )
            if self._num_failed == self.num_graded:
                raise InputError(f"reward.function: {problem}")
            log.warning("%s", problem)

    def close(self) -> None:
        with closing(self._runner):
            for pool in self._pools.values():
                self._runner.run(pool.close())

    def _grade(self, batch: Batch, config: Config) -> list[Score]:
        has_observations = (batch.response_mask.sum() < batch.response_ids.lengths).any()
        if config.rollout.has_turns or has_observations or not EpisodeIndex(batch).is_trivial:
            raise InputError(
                "reward.function: these rollouts are episodes of several turns, and a replay can grade only "
                "single responses again. Leave the reward overrides out"
            )
        if not any(batch.response_text) and (batch.response_ids.lengths > 1).any():
            raise InputError("reward.function: grading again needs response_text, which the rollouts lack")
        requests = _reward_requests(batch, config)
        if any(request.ground_truth is None for request in requests):
            if plugin_checks.needs_answer(config):
                name = config.reward.function
                raise InputError(f"reward.function: {name} needs ground_truth, which the rollouts lack")
            self._lacked_ground_truth = True

        async def grade_all() -> list[Score]:
            pool = self._pool_for(config)  # a pool must be created on the event loop that uses it
            return await asyncio.gather(*(pool.grade(request) for request in requests))

        return self._runner.run(grade_all())

    def _pool_for(self, config: Config) -> GraderPool:
        settings = config.reward.model_dump_json()
        if settings not in self._pools:
            refuse_placeholders(config, under="reward.")
            # This fails now if a variable is unset. The pool's processes inherit this environment.
            resolve_references(config.reward.kwargs, "reward.kwargs")
            plugin_checks.check_plugins(config)
            self._pools[settings] = GraderPool.from_config(config)
        return self._pools[settings]


def _reward_requests(batch: Batch, config: Config) -> list[RewardRequest]:
    is_built_in = config.reward.function in BUILTIN_REWARDS
    answers = _parse_json_column(batch, batch.ground_truth)
    if config.data.answers_as_text:
        answers = [None if answer is None else as_ground_truth(answer, as_text=True) for answer in answers]
    extra_infos = _parse_json_column(batch, batch.extra_info)
    prompt_ids = batch.prompt_ids.tolist()
    response_ids = batch.response_ids.tolist()
    requests = []
    for row, (prompt, response) in enumerate(zip(batch.prompt_text, batch.response_text, strict=True)):
        length = len(response_ids[row])
        response_info = {"truncated": bool(batch.truncated[row]), "response_tokens": length}
        request = RewardRequest(
            data_source=batch.data_source[row],
            solution_str=opened_thinking(prompt) + response if is_built_in else response,
            ground_truth=answers[row],
            extra_info=(extra_infos[row] or {}) | response_info,
            messages=[{"role": "user", "content": prompt}],
            prompt_text=prompt,
            tokens=prompt_ids[row] + response_ids[row],
            response_mask=[True] * length,
            prompt_index=int(batch.prompt_index[row]),
        )
        requests.append(request)
    return requests


def _parse_json_column(batch: Batch, texts: list[str]) -> list[Any]:
    """A row without a value gets its group's, since a large value is stored on only one row of a group."""
    rows = list(zip(batch.group.tolist(), texts, strict=True))
    text_of_group = {group: text for group, text in rows if text}
    return [json.loads(text or text_of_group.get(group, "null")) for group, text in rows]


def _with_scores(batch: Batch, scores: dict[int, Score]) -> Batch:
    reward = batch.reward.tolist()
    mask_sample = batch.mask_sample.tolist()
    error = list(batch.error)
    info = list(batch.info)
    components = {name: column.tolist() for name, column in batch.components.items()}
    for name in {name for score in scores.values() for name in score.components} - components.keys():
        components[name] = [math.nan] * len(batch)
    for row, score in scores.items():
        reward[row] = score.reward
        mask_sample[row] = score.mask_sample
        error[row] = score.error
        info[row] = info_text(score.info)
        for name, column in components.items():
            column[row] = score.components.get(name, math.nan)
    return batch.replace(
        reward=reward, components=components, mask_sample=mask_sample, error=error, info=info
    )
