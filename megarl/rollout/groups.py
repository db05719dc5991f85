"""From a prompt to a graded group of samples."""

import asyncio
import math
from typing import Any, Protocol

from megarl.batch import Batch
from megarl.batch.mask_reasons import ends_in_a_loop
from megarl.batch.rollout_rows import to_json
from megarl.config import Config
from megarl.config.schema.tasks import naming_task
from megarl.data.prompt import Prompt
from megarl.engines.completion import Generate
from megarl.rewards.info import info_text
from megarl.rollout.agents.runner import AgentRunner
from megarl.rollout.context import EpisodeResult, RolloutContext
from megarl.rollout.turns import EnvironmentRunner, SingleTurnRunner

_EXCERPT_CHARACTERS = 200  # of a prompt that is too long to keep
_REPEATED_CHARACTERS = 2**14  # a longer answer or `extra_info`, such as test cases, is kept once a group


class EpisodeRunner(Protocol):
    async def play(self, prompt: Prompt, ids: list[int], generate: Generate) -> EpisodeResult:
        """`ids` are the prompt's own tokens; none if they are too many."""

    async def started(self) -> None: ...

    async def close(self) -> None: ...


class GroupSampler:
    """Plays one task. It is built on the event loop that it then runs on."""

    def __init__(self, config: Config, max_prompt_tokens: int) -> None:
        self._config, self._stage = config, RolloutContext(config, max_prompt_tokens)
        if config.rollout.agent:
            self._player: EpisodeRunner = AgentRunner(self._stage)
        elif config.rollout.environment:
            self._player = EnvironmentRunner(self._stage)
        else:
            self._player = SingleTurnRunner(self._stage)

    def set_token_limits(self, prompt_tokens: int, input_tokens: int) -> None:
        """The longest prompt that is sampled, and the longest input that the engine takes at any turn."""
        self._stage.max_prompt_tokens, self._stage.max_input_tokens = prompt_tokens, input_tokens

    async def started(self) -> None:
        """Optional: raises now what the first group would, if a process cannot start."""
        await self._player.started()
        await self._stage.parser.started()

    async def run_group(self, prompt: Prompt, group: int, samples: int, generate: Generate) -> Batch:
        """Only `generate` and bad input raise: the fault of a user's code is in its rows."""
        stage = self._stage
        ids = stage.chat.encode_prompt(
            prompt.messages, prompt.display_name, stage.max_prompt_tokens, prompt.tools
        )
        if prompt.loss_multiplier == 0:
            return self._batch(
                prompt, group, [EpisodeResult([stage.transcript(ids)], skipped=True)] * samples
            )
        tasks = [asyncio.create_task(self._player.play(prompt, ids, generate)) for _ in range(samples)]
        try:
            with naming_task(prompt.task):
                return self._batch(prompt, group, await asyncio.gather(*tasks))
        except BaseException:
            for task in tasks:
                if not task.cancelling():  # a second time would cut its cleaning up short
                    task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            raise

    async def close(self) -> None:
        await self._player.close()
        await self._stage.close()

    def _batch(self, prompt: Prompt, group: int, episodes: list[EpisodeResult]) -> Batch:
        decode = self._stage.chat.decode
        rows = [row for episode in episodes for row in episode.rows]
        numbers = [number for number, episode in enumerate(episodes) for _ in episode.rows]
        samples = [episodes[number] for number in numbers]
        scores = [sample.score for sample in samples]
        names = {name for score in scores for name in score.components}
        openings = [tuple(row.prompt_ids) for row in rows]
        texts = {ids: decode(list(ids)) if ids else _excerpt(prompt) for ids in set(openings)}
        loops = [_is_looping(episode) for episode in episodes]
        batch = Batch(
            group=[group] * len(rows),
            prompt_ids=[row.prompt_ids for row in rows],
            response_ids=[row.response_ids for row in rows],
            response_mask=[row.response_mask for row in rows],
            logprobs=[row.logprobs for row in rows],
            truncated=[sample.truncated for sample in samples],
            looping=[loops[number] for number in numbers],
            weight_version=[min(row.weight_versions, default=0) for row in rows],
            reward=[score.reward for score in scores],
            components={name: [score.components.get(name, math.nan) for score in scores] for name in names},
            mask_sample=[score.mask_sample for score in scores],
            error=[score.error for score in scores],
            info=[info_text(score.info) for score in scores],
            loss_multiplier=[0.0 if sample.skipped else prompt.loss_multiplier for sample in samples],
            prompt_text=[texts[ids] for ids in openings],
            response_text=[
                decode(row.response_ids) if sample.text is None else sample.text
                for row, sample in zip(rows, samples, strict=True)
            ],
            ground_truth=_for_each_row(prompt.ground_truth, len(rows)),
            extra_info=_for_each_row(prompt.extra_info or None, len(rows)),
            prompt_index=[prompt.index] * len(rows),
            data_source=[prompt.data_source] * len(rows),
            task=[prompt.task] * len(rows),
        )
        if self._config.rollout.agent:
            batch = batch.replace(
                episode=numbers,
                turns=[sample.turns for sample in samples],
                cut_turns=[sample.cut_turns for sample in samples],
            )
        if self._config.actor.replay_experts:
            batch = batch.replace(routed_experts=[row.routed_experts() for row in rows])
        return batch


def _is_looping(episode: EpisodeResult) -> bool:
    return episode.truncated and any(ends_in_a_loop(row.response_ids) for row in episode.rows)


def _for_each_row(value: Any, rows: int) -> list[str]:
    text = "" if value is None else to_json(value)
    return [text] + [text if len(text) <= _REPEATED_CHARACTERS else ""] * (rows - 1)


def _excerpt(prompt: Prompt) -> str:
    return f"{prompt.messages[-1]['content'][:_EXCERPT_CHARACTERS]} [...]"
