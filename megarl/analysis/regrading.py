"""Grades stored responses again, with another reward function and no model."""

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
from megarl.rewards.functions import BUILTIN_REWARDS
from megarl.rewards.grader_pool import GraderPool
from megarl.rewards.info import info_text
from megarl.rewards.score import Score
from megarl.rollout import plugin_checks
from megarl.utils.env_references import resolve_references

log = logging.getLogger(__name__)

_SEVERAL_TURNS = "reward.function: episodes of several turns cannot be graded again from their text"


class Regrader:
    """Uses the graders' own processes, so that time-outs and crashes are handled as in a run."""

    def __init__(self) -> None:
        self._runner = asyncio.Runner()
        self._graders: dict[str, GraderPool] = {}  # by their settings
        self.graded = 0
        self._failed, self._first_error = 0, ""
        self._lacked_answers = False
        self._rewards: set[float] = set()

    def regrade(self, batch: Batch, configs: dict[str, Config]) -> Batch:
        """The rows of these tasks get their config's reward. The others keep theirs."""
        lengths, multipliers = batch.response_ids.lengths.tolist(), batch.loss_multiplier.tolist()
        generated = [row for row in range(len(batch)) if lengths[row] or multipliers[row]]
        scores: dict[int, Score] = {}
        for task, config in configs.items():
            if rows := [row for row in generated if batch.task[row] == task]:
                with naming_task(task):
                    scores.update(zip(rows, self._grade(batch.select(rows), config), strict=True))
        self._rewards.update(score.reward for score in scores.values() if not score.error)
        errors = [score.error for score in scores.values() if score.error]
        self.graded, self._failed = self.graded + len(scores), self._failed + len(errors)
        self._first_error = self._first_error or next(iter(errors), "")
        return _with_scores(batch, scores)

    def check(self) -> None:
        """After the last batch."""
        if self._lacked_answers:  # which is fine for a function that does not read it
            problem = "some rollouts hold no ground_truth, so the reward function got None"
            if len(self._rewards) == 1 and max(self._rewards) <= 0:
                raise InputError(f"reward.function: {problem}, and it found every sample wrong")
            log.warning("%s", problem)
        summary = f"{self._failed} of {self.graded} gradings failed. The first: {self._first_error}"
        if self._failed and self._failed == self.graded:
            raise InputError(f"reward.function: {summary}")
        if self._failed:
            log.warning("%s", summary)

    def close(self) -> None:
        with closing(self._runner):
            for graders in self._graders.values():
                self._runner.run(graders.close())

    def _grade(self, batch: Batch, config: Config) -> list[Score]:
        has_observations = (batch.response_mask.sum() < batch.response_ids.lengths).any()
        if config.rollout.has_turns or has_observations or not EpisodeIndex(batch).is_trivial:
            raise InputError(_SEVERAL_TURNS)
        if not any(batch.response_text) and (batch.response_ids.lengths > 1).any():
            raise InputError("reward.function: grading again needs response_text, which the rollouts lack")
        requests = _requests(batch, config)
        if any(request.ground_truth is None for request in requests):
            if plugin_checks.needs_answer(config):
                name = config.reward.function
                raise InputError(f"reward.function: {name} needs ground_truth, which the rollouts lack")
            self._lacked_answers = True

        async def grade_all() -> list[Score]:
            graders = self._graders_of(config)  # a pool is built on its event loop
            return await asyncio.gather(*(graders.grade(request) for request in requests))

        return self._runner.run(grade_all())

    def _graders_of(self, config: Config) -> GraderPool:
        reward, settings = config.reward, config.reward.model_dump_json()
        if settings not in self._graders:
            refuse_placeholders(config, under="reward.")
            resolve_references(reward.kwargs, "reward.kwargs")  # the graders inherit this environment
            plugin_checks.check_plugins(config)
            self._graders[settings] = GraderPool.from_config(config)
        return self._graders[settings]


def _requests(batch: Batch, config: Config) -> list[RewardRequest]:
    is_built_in = config.reward.function in BUILTIN_REWARDS
    answers, extras = _by_row(batch, batch.ground_truth), _by_row(batch, batch.extra_info)
    if config.data.answers_as_text:
        answers = [None if answer is None else as_ground_truth(answer, as_text=True) for answer in answers]
    prompts, responses, requests = batch.prompt_ids.tolist(), batch.response_ids.tolist(), []
    for row, (prompt, text) in enumerate(zip(batch.prompt_text, batch.response_text, strict=True)):
        length = len(responses[row])
        facts = {"truncated": bool(batch.truncated[row]), "response_tokens": length}
        messages, tokens = [{"role": "user", "content": prompt}], prompts[row] + responses[row]
        request = RewardRequest(
            data_source=batch.data_source[row],
            solution_str=opened_thinking(prompt) + text if is_built_in else text,
            ground_truth=answers[row],
            extra_info=(extras[row] or {}) | facts,
            messages=messages,
            prompt_text=prompt,
            tokens=tokens,
            response_mask=[True] * length,
            prompt_index=int(batch.prompt_index[row]),
        )
        requests.append(request)
    return requests


def _by_row(batch: Batch, texts: list[str]) -> list[Any]:
    """A row that lacks the value has its group's: a large one is stored only once."""
    groups = batch.group.tolist()
    of_group = {group: text for group, text in zip(groups, texts, strict=True) if text}
    return [
        json.loads(text or of_group.get(group, "null")) for group, text in zip(groups, texts, strict=True)
    ]


def _with_scores(batch: Batch, scores: dict[int, Score]) -> Batch:
    reward, mask_sample = batch.reward.tolist(), batch.mask_sample.tolist()
    components = {name: column.tolist() for name, column in batch.components.items()}
    for name in {name for score in scores.values() for name in score.components} - components.keys():
        components[name] = [math.nan] * len(batch)
    error, info = list(batch.error), list(batch.info)
    for row, score in scores.items():
        reward[row], mask_sample[row] = score.reward, score.mask_sample
        error[row], info[row] = score.error, info_text(score.info)
        for name, column in components.items():
            column[row] = score.components.get(name, math.nan)
    return batch.replace(
        reward=reward, components=components, mask_sample=mask_sample, error=error, info=info
    )
