"""Has the reward function grade a group's episodes.

A function that takes whole groups is called once every environment or agent has given back its process. So
episodes that wait for the rest of their group hold nothing that the others need.
"""

from dataclasses import replace

from megarl.data.prompt import Prompt
from megarl.rewards import RewardRequest
from megarl.rewards.builtin import BUILTIN_REWARDS
from megarl.rewards.grader_pool import GraderPool
from megarl.rollout.context import RolloutContext
from megarl.rollout.episode import EpisodeResult


class EpisodeGrader:
    """Calls a task's `reward.function`, if it has one. It must be built on the event loop that it runs on."""

    def __init__(self, context: RolloutContext) -> None:
        self._context = context
        self._pool = GraderPool.from_config(context.config) if context.config.reward.function else None

    async def close(self) -> None:
        if self._pool:
            await self._pool.close()

    async def takes_group(self) -> bool:
        """Says whether `grade` must get a whole group at once."""
        return self._pool is not None and await self._pool.takes_group()

    async def grade(
        self, prompt: Prompt, episodes: list[EpisodeResult], step: int, is_validation: bool
    ) -> list[EpisodeResult]:
        """Adds the function's score to each episode that has a `graded_turn`. It never sees the others."""
        if self._pool is None:
            return episodes
        requests = {
            number: self._request(prompt, episode, step, is_validation)
            for number, episode in enumerate(episodes)
            if episode.graded_turn
        }
        scores = await self._pool.grade_group(list(requests.values()))
        graded = list(episodes)
        for number, score in zip(requests, scores, strict=True):
            graded[number] = replace(episodes[number], score=episodes[number].own_score + score)
        return graded

    def _request(
        self, prompt: Prompt, episode: EpisodeResult, step: int, is_validation: bool
    ) -> RewardRequest:
        context, turn = self._context, episode.graded_turn
        assert turn is not None
        is_built_in = context.config.reward.function in BUILTIN_REWARDS
        response_tokens = sum(len(row.response_ids) for row in episode.rows)
        response_info = {"truncated": episode.truncated, "response_tokens": response_tokens}
        return RewardRequest(
            data_source=prompt.data_source,
            solution_str=context.text_with_tags(turn) if is_built_in else context.turn_text(turn.completion),
            ground_truth=prompt.ground_truth,
            extra_info=prompt.extra_info | response_info,
            messages=turn.messages,
            step=step,
            is_validation=is_validation,
            prompt_text=context.chat.decode(turn.row.prompt_ids, special=True),
            tokens=turn.row.ids,
            response_mask=turn.row.response_mask,
            prompt_index=prompt.index,
        )
