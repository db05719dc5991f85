"""Samples a group: runs all episodes of one prompt, and collects their rows in a `Batch`."""

import asyncio
import math
from pathlib import Path
from typing import Any

from megarl.batch import Batch
from megarl.batch.mask_reasons import ends_in_a_loop
from megarl.batch.rollout_rows import to_json
from megarl.chat.messages import text_of
from megarl.chat.stop_tokens import read_stop_tokens
from megarl.config import Config
from megarl.config.schema.tasks import naming_task
from megarl.data.prompt import Prompt
from megarl.engines.completion import Generate
from megarl.rewards.info import info_text
from megarl.rollout.agents.runner import AgentRunner
from megarl.rollout.context import RolloutContext
from megarl.rollout.episode import EpisodeResult, EpisodeRunner
from megarl.rollout.grading import EpisodeGrader
from megarl.rollout.stored_turn import StoredTurn
from megarl.rollout.turns import EnvironmentRunner, SingleTurnRunner

_EXCERPT_CHARACTERS = 200  # stored of a prompt that is too long to sample
_MAX_REPEATED_CHARACTERS = 2**14


class GroupSampler:
    """Samples and grades the groups of one task. It must be built on the event loop that it runs on."""

    def __init__(self, config: Config, max_prompt_tokens: int) -> None:
        self._context = RolloutContext(config, max_prompt_tokens)
        stops = read_stop_tokens(Path(str(config.model.path)), self._context.chat, config.model.overrides)
        self.stop_token_ids = sorted(stops.ids)
        self._runner = _choose_runner(self._context)
        self._grader = EpisodeGrader(self._context)

    def set_token_limits(self, max_prompt_tokens: int, max_input_tokens: int) -> None:
        """Sets the longest prompt that is sampled, and the longest input that the engine takes in a turn."""
        self._context.max_prompt_tokens = max_prompt_tokens
        self._context.max_input_tokens = max_input_tokens

    async def wait_until_ready(self) -> None:
        """Raises if a process cannot start. Without this call, the first group raises that error."""
        await self._runner.wait_until_ready()
        await self._context.parser.wait_until_ready()

    async def run_group(
        self,
        prompt: Prompt,
        group: int,
        samples: int,
        generate: Generate,
        step: int = 0,
        is_validation: bool = False,
    ) -> Batch:
        """Runs `samples` episodes of the prompt, and returns their rows under the id `group`.

        A failure of the user's code goes into the `error` field of its episode. Only an engine's error or a
        mistake in the config is raised. `step` and `is_validation` are for the reward function.
        """
        context = self._context
        prompt_ids = context.chat.encode_prompt(
            prompt.messages, prompt.display_name, context.max_prompt_tokens, prompt.tools
        )
        if prompt.loss_multiplier == 0:
            skipped = EpisodeResult([context.row_of_prompt(prompt_ids, prompt.messages)], skipped=True)
            return self._to_batch(prompt, group, [skipped] * samples)

        async def grade(episode: EpisodeResult) -> EpisodeResult:
            if not await self._grader.takes_group():  # then grading overlaps the group's slower episodes
                [episode] = await self._grader.grade(prompt, [episode], step, is_validation)
            return episode

        tasks = [
            asyncio.create_task(self._runner.run_episode(prompt, prompt_ids, generate, grade))
            for _ in range(samples)
        ]
        try:
            with naming_task(prompt.task):
                episodes = await asyncio.gather(*tasks)
                if await self._grader.takes_group():
                    episodes = await self._grader.grade(prompt, episodes, step, is_validation)
                return self._to_batch(prompt, group, episodes)
        except BaseException:
            for task in tasks:
                if not task.cancelling():  # cancelling it twice would interrupt its clean-up
                    task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            raise

    async def close(self) -> None:
        await self._runner.close()
        await self._grader.close()
        await self._context.close()

    def _to_batch(self, prompt: Prompt, group: int, results: list[EpisodeResult]) -> Batch:
        config = self._context.config
        decode = self._context.chat.decode
        # These four lists have an entry for each row: an episode's values are repeated on all of its rows.
        rows = [row for result in results for row in result.rows]
        episode_numbers = [number for number, result in enumerate(results) for _ in result.rows]
        episodes = [results[number] for number in episode_numbers]
        scores = [episode.score for episode in episodes]

        names = {name for score in scores for name in score.components}
        row_prompts = [tuple(row.prompt_ids) for row in rows]
        prompt_texts = {ids: decode(list(ids)) if ids else _excerpt(prompt) for ids in set(row_prompts)}
        is_looping = [_is_looping(result) for result in results]
        batch = Batch(
            group=[group] * len(rows),
            prompt_ids=[row.prompt_ids for row in rows],
            response_ids=[row.response_ids for row in rows],
            images=[[image.path for image in row.images] for row in rows],
            image_spans=[[(image.start, image.stop) for image in row.images] for row in rows],
            response_mask=[row.response_mask for row in rows],
            logprobs=[row.logprobs for row in rows],
            truncated=[episode.truncated for episode in episodes],
            out_of_turns=[episode.out_of_turns for episode in episodes],
            looping=[is_looping[number] for number in episode_numbers],
            weight_version=[min(row.weight_versions, default=0) for row in rows],
            reward=[score.reward for score in scores],
            components={name: [score.components.get(name, math.nan) for score in scores] for name in names},
            mask_sample=[score.mask_sample for score in scores],
            error=[score.error for score in scores],
            info=[info_text(score.info) for score in scores],
            loss_multiplier=[0.0 if episode.skipped else prompt.loss_multiplier for episode in episodes],
            prompt_text=[prompt_texts[ids] for ids in row_prompts],
            response_text=[
                decode(row.response_ids) if episode.text is None else episode.text
                for row, episode in zip(rows, episodes, strict=True)
            ],
            ground_truth=_json_column(prompt.ground_truth, len(rows)),
            extra_info=_json_column(prompt.extra_info or None, len(rows)),
            prompt_index=[prompt.index] * len(rows),
            data_source=[prompt.data_source] * len(rows),
            task=[prompt.task] * len(rows),
        )
        if config.rollout.agent:
            batch = batch.replace(episode=episode_numbers)
        if config.rollout.has_turns:
            batch = batch.replace(
                turns=[episode.turns for episode in episodes],
                cut_turns=[episode.cut_turns for episode in episodes],
                tool_calls=[sum(row.tool_calls for row in episode.rows) for episode in episodes],
                broken_calls=[sum(row.broken_calls for row in episode.rows) for episode in episodes],
                messages=[to_json(row.messages) if row.messages else "" for row in rows],
                graded_turn=[text for result in results for text in self._graded_turn_column(result)],
            )
        if config.actor.replay_experts:
            batch = batch.replace(routed_experts=[row.routed_experts() for row in rows])
        return batch

    def _graded_turn_column(self, episode: EpisodeResult) -> list[str]:
        """Returns a text for each of the episode's rows. Only the row with the graded turn has one."""
        turn = episode.graded_turn
        if turn is None:
            return [""] * len(episode.rows)
        context = self._context
        stored = StoredTurn(
            context.turn_text(turn.completion), context.text_with_tags(turn), episode.own_score
        )
        return [stored.to_json() if row is turn.row else "" for row in episode.rows]


def _choose_runner(context: RolloutContext) -> EpisodeRunner:
    if context.config.rollout.agent:
        return AgentRunner(context)
    if context.config.rollout.environment:
        return EnvironmentRunner(context)
    return SingleTurnRunner(context)


def _is_looping(episode: EpisodeResult) -> bool:
    return episode.truncated and any(ends_in_a_loop(row.response_ids) for row in episode.rows)


def _json_column(value: Any, rows: int) -> list[str]:
    """Repeats the value as JSON on each row. A long one, such as test cases, is only on the first."""
    text = "" if value is None else to_json(value)
    repeated = text if len(text) <= _MAX_REPEATED_CHARACTERS else ""
    return [text] + [repeated] * (rows - 1)


def _excerpt(prompt: Prompt) -> str:
    return f"{text_of(prompt.messages[-1])[:_EXCERPT_CHARACTERS]} [...]"
