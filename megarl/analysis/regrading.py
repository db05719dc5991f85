"""Grades stored samples again, for a replay that overrides the reward function.

Each sample gets what a live run with that function would have given it. So the function grades an episode's
last turn, and an environment's rewards are added. It is not asked about an episode whose agent returned a
score, or whose agent or environment failed: those keep what they have.
"""

import asyncio
import json
import logging
import math
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

from megarl.batch import Batch
from megarl.batch.episodes import EpisodeIndex
from megarl.chat.messages import Message, as_content, image_part, with_images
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
from megarl.rewards.settings import check_node, read_settings
from megarl.rollout import plugin_checks
from megarl.rollout.stored_turn import StoredTurn
from megarl.utils.env_references import resolve_references

log = logging.getLogger(__name__)


class Regrader:
    """Calls reward functions in the same process pool as a run, so timeouts and crashes are handled alike."""

    def __init__(self) -> None:
        self.num_graded = 0
        self._runner = asyncio.Runner()
        self._pools: dict[str, GraderPool] = {}  # by the `reward` section, as JSON
        self._num_kept = 0  # episodes that are not for the function to grade
        self._num_failed = 0
        self._first_error = ""
        self._lacked_ground_truth = False
        self._distinct_rewards: set[float] = set()

    def regrade(
        self, batch: Batch, task_configs: dict[str, Config], step: int = 0, is_validation: bool = False
    ) -> Batch:
        """Grades the rows of these tasks with their configs. The rows of other tasks keep their rewards."""
        generated = (batch.response_ids.lengths > 0) | (batch.loss_multiplier != 0)
        scores: dict[int, Score] = {}
        for task, config in task_configs.items():
            rows = [row for row in generated.nonzero().flatten().tolist() if batch.task[row] == task]
            if rows:
                with naming_task(task):
                    graded = self._grade(batch.select(rows), config, step, is_validation)
                scores |= {rows[index]: score for index, score in graded.items()}
        return _with_scores(batch, scores)

    def report_problems(self) -> None:
        """Warns of problems in all the batches so far, and raises if they make the result meaningless."""
        if self._num_kept:
            cause = "their agent returned its own score, or their agent or environment failed"
            if not self.num_graded:
                raise InputError(f"reward.function: no episode can be graded again, as {cause}")
            log.warning("%d episodes keep their stored reward, as %s", self._num_kept, cause)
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

    def _grade(self, batch: Batch, config: Config, step: int, is_validation: bool) -> dict[int, Score]:
        """Returns the new scores by row. An episode is graded once, and all its rows get that score."""
        episodes = EpisodeIndex(batch)
        episode_of_row = episodes.of_row.tolist()
        turns = _turns_to_grade(batch, config)
        self._num_kept += len(episodes) - len(turns)
        groups: dict[int, dict[int, RewardRequest]] = defaultdict(dict)
        for row, request in zip(turns, _reward_requests(batch, turns, config), strict=True):
            groups[int(batch.group[row])][row] = replace(request, step=step, is_validation=is_validation)
        results = self._call_function([list(group.values()) for group in groups.values()], config)
        scores = {
            episode_of_row[row]: turns[row].own_score + result
            for row, result in zip(chain(*groups.values()), results, strict=True)
        }
        return {row: scores[episode] for row, episode in enumerate(episode_of_row) if episode in scores}

    def _call_function(self, groups: list[list[RewardRequest]], config: Config) -> list[Score]:
        """Returns the scores of all groups, one after another."""
        if any(request.ground_truth is None for request in chain(*groups)):
            if plugin_checks.needs_answer(config):
                name = config.reward.function
                raise InputError(f"reward.function: {name} needs ground_truth, which the rollouts lack")
            self._lacked_ground_truth = True

        async def grade_all() -> list[Score]:
            pool = self._pool_for(config)  # a pool must be created on the event loop that uses it
            return list(chain(*await asyncio.gather(*map(pool.grade_group, groups))))

        scores = self._runner.run(grade_all())
        for score in scores:
            self.num_graded += 1
            if score.error:
                self._num_failed += 1
                self._first_error = self._first_error or score.error
            else:
                self._distinct_rewards.add(score.reward)
        return scores

    def _pool_for(self, config: Config) -> GraderPool:
        settings = config.reward.model_dump_json()
        if settings not in self._pools:
            refuse_placeholders(config, under="reward.")
            # This fails now if a variable is unset. The pool's processes inherit this environment.
            resolve_references(config.reward.kwargs, "reward.kwargs")
            plugin_checks.check_plugins(config)
            read_settings(config.reward.function, config.reward.kwargs).check_node(config)
            check_node(config.updated({"cluster.env": {}}))  # those variables were for the run's workers
            self._pools[settings] = GraderPool.from_config(config)
        return self._pools[settings]


def _turns_to_grade(batch: Batch, config: Config) -> dict[int, StoredTurn]:
    """Returns the turns that the reward function grades, each by the row that ends with it."""
    lengths = batch.response_ids.lengths
    has_observations = (batch.response_mask.sum() < lengths).any()
    if (
        config.rollout.has_turns
        or batch.turns.any()
        or has_observations
        or not EpisodeIndex(batch).is_trivial
    ):
        if any(length and not text for length, text in zip(lengths.tolist(), batch.messages, strict=True)):
            raise InputError(
                "reward.function: grading episodes of several turns again needs their messages, which these "
                "rollouts lack, as earlier releases did not store them. Leave the reward overrides out"
            )
        return {row: StoredTurn.from_json(text) for row, text in enumerate(batch.graded_turn) if text}
    if not any(batch.response_text) and (lengths > 1).any():
        raise InputError("reward.function: grading again needs response_text, which the rollouts lack")
    texts = enumerate(zip(batch.prompt_text, batch.response_text, strict=True))
    return {row: StoredTurn(text, opened_thinking(prompt) + text, Score()) for row, (prompt, text) in texts}


def _reward_requests(batch: Batch, turns: dict[int, StoredTurn], config: Config) -> list[RewardRequest]:
    is_built_in = config.reward.function in BUILTIN_REWARDS
    answers = _parse_json_column(batch, batch.ground_truth)
    if config.data.answers_as_text:
        answers = [None if answer is None else as_ground_truth(answer, as_text=True) for answer in answers]
    extra_infos = _parse_json_column(batch, batch.extra_info)
    prompt_ids = batch.prompt_ids.tolist()
    response_ids = batch.response_ids.tolist()
    response_masks = batch.response_mask.tolist()
    episodes = EpisodeIndex(batch)
    episode_tokens = episodes.sum(batch.response_ids.lengths)[episodes.of_row].tolist()
    requests = []
    for row, turn in turns.items():
        response_info = {"truncated": bool(batch.truncated[row]), "response_tokens": episode_tokens[row]}
        request = RewardRequest(
            data_source=batch.data_source[row],
            solution_str=turn.text_with_tags if is_built_in else turn.text,
            ground_truth=answers[row],
            extra_info=(extra_infos[row] or {}) | response_info,
            messages=_messages_before_turn(batch, row),
            prompt_text=batch.prompt_text[row],
            tokens=prompt_ids[row] + response_ids[row],
            response_mask=response_masks[row],
            prompt_index=int(batch.prompt_index[row]),
        )
        requests.append(request)
    return requests


def _messages_before_turn(batch: Batch, row: int) -> list[Message]:
    images = batch.images[row]
    if not batch.messages[row]:
        content = as_content([*map(image_part, images), {"type": "text", "text": batch.prompt_text[row]}])
        return [{"role": "user", "content": content}]
    messages = json.loads(batch.messages[row])[:-1]  # the last one is the graded turn
    # They name each image where it was then, and the run may have moved since.
    by_name = {Path(path).name: path for path in images}
    return with_images(messages, lambda path: by_name.get(Path(path).name, path)) if images else messages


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
