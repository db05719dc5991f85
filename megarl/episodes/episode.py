"""From a prompt to a graded group of samples."""

import asyncio
import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from megarl.batch import Batch
from megarl.config import Config
from megarl.data.prompt import Message, Prompt
from megarl.engines.completion import Completion, Generate
from megarl.envs import BUILTIN_REWARDS, Turn
from megarl.envs.graders import Graders
from megarl.envs.guard import GuardedEnvironment
from megarl.envs.info import info_text
from megarl.envs.judge_settings import calls_per_engine
from megarl.envs.loading import load_environment
from megarl.envs.request import Context
from megarl.envs.score import Score
from megarl.envs.thinking import opened_thinking
from megarl.episodes.chat import Chat
from megarl.episodes.transcript import Transcript
from megarl.errors import InputError

_UNGRADED = Score(math.nan)
_EXCERPT_CHARACTERS = 200  # of a prompt that is too long to keep
_TAG_TOKENS = 16  # enough for a tag at the end of a prompt, however it is split


@dataclass(frozen=True)
class _Sample:
    transcript: Transcript
    score: Score = _UNGRADED
    text: str = ""
    skipped: bool = False  # for the prompt's sake


class Episodes:
    def __init__(self, config: Config, max_prompt_tokens: int) -> None:
        assert config.model.path
        self._config, self.max_prompt_tokens = config, max_prompt_tokens
        rollout = config.rollout
        self._chat = Chat(Path(config.model.path), config.data)
        keep = rollout.keep_stop_tokens
        self._keep_stop_tokens = bool(rollout.environment) if keep is None else keep
        if rollout.stop and not self._keep_stop_tokens and self._chat.eos is None:
            raise InputError("rollout.keep_stop_tokens: must be on, as the tokenizer has no EOS")
        spec = rollout.environment
        self._make_environment = load_environment(spec, rollout.environment_args) if spec else None
        self._graders = _start_graders(config)

    async def run_group(self, prompt: Prompt, group: int, samples: int, generate: Generate) -> Batch:
        """Only `generate` and bad input raise: a grader's or an environment's fault is in its row."""
        ids = self._chat.prompt(prompt.messages, _name(prompt), self.max_prompt_tokens)
        tasks = [asyncio.create_task(self._sample(prompt, ids, generate)) for _ in range(samples)]
        try:
            return self._batch(prompt, group, await asyncio.gather(*tasks))
        except BaseException:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            raise

    async def close(self) -> None:
        if self._graders:
            await self._graders.close()

    async def _sample(self, prompt: Prompt, ids: list[int], generate: Generate) -> _Sample:
        if prompt.loss_multiplier == 0:
            return _Sample(self._transcript(ids), skipped=True)
        if self._make_environment is None:
            return await self._play(prompt, prompt.messages, ids, generate, None)
        environment = GuardedEnvironment(self._make_environment, self._config.reward.timeout)
        try:
            if opening := await environment.reset(prompt):
                name = f"{_name(prompt)}, as rollout.environment opens it"
                ids = self._chat.prompt(opening, name, self.max_prompt_tokens)
                sample = await self._play(prompt, opening, ids, generate, environment)
            else:
                sample = _Sample(self._transcript(ids), skipped=not ids)  # a row that fails needs its prompt
        finally:
            await environment.close()
        if sample.skipped:
            return sample
        text = self._chat.decode(sample.transcript.response_ids)
        return _Sample(sample.transcript, environment.score + sample.score, text)

    async def _play(
        self,
        prompt: Prompt,
        messages: list[Message],
        ids: list[int],
        generate: Generate,
        environment: GuardedEnvironment | None,
    ) -> _Sample:
        """Generates the turns. The score is the reward function's alone."""
        transcript = self._transcript(ids)
        if not ids:  # the prompt is too long
            return _Sample(transcript, skipped=True)
        for turns_left in reversed(range(self._config.rollout.max_turns)):
            before = transcript.ids
            completion = await generate(before, transcript.room)
            text = transcript.add_turn(completion)
            if self._config.reward.special_tokens:
                text = _turn_text(completion, functools.partial(self._chat.decode, special=True))
            if environment is None:
                break
            last = completion.truncated or turns_left == 0
            observation = await environment.step(
                Turn(text, completion.stop_string, completion.truncated, last)
            )
            if last or observation is None:
                break
            transcript.add_observation(observation)
            if transcript.truncated:
                break
            messages = [*messages, {"role": "assistant", "content": text}, *observation]
        if environment and environment.score.error:
            return _Sample(transcript, Score(), text)
        is_builtin = self._config.reward.function in BUILTIN_REWARDS
        solution = self._with_thinking_tags(before, completion) if is_builtin else text
        return _Sample(transcript, await self._grade(prompt, messages, transcript, solution), text)

    def _with_thinking_tags(self, before: list[int], completion: Completion) -> str:
        """A turn's text with the tags that decoding hides, and the one that the template wrote."""
        opening = opened_thinking(self._chat.decode(before[-_TAG_TOKENS:], special=True))
        return opening + _turn_text(completion, self._chat.decode_with_tags)

    async def _grade(
        self, prompt: Prompt, messages: list[Message], transcript: Transcript, solution: str
    ) -> Score:
        if self._graders is None:
            return Score()
        facts = {"truncated": transcript.truncated, "response_tokens": len(transcript.response_ids)}
        prompt_text = self._chat.decode(transcript.prompt_ids, special=True)
        context = Context(messages, prompt_text, transcript.ids, transcript.response_mask, prompt.index)
        return await self._graders.grade(
            prompt.data_source, solution, prompt.ground_truth, prompt.extra_info | facts, context
        )

    def _transcript(self, ids: list[int]) -> Transcript:
        return Transcript(self._chat, ids, self._config.rollout.max_new_tokens, self._keep_stop_tokens)

    def _batch(self, prompt: Prompt, group: int, samples: list[_Sample]) -> Batch:
        transcripts, scores = [sample.transcript for sample in samples], [sample.score for sample in samples]
        names = {name for score in scores for name in score.components}
        openings = [tuple(transcript.prompt_ids) for transcript in transcripts]
        texts = {ids: self._chat.decode(list(ids)) if ids else _excerpt(prompt) for ids in set(openings)}
        batch = Batch(
            group=[group] * len(samples),
            prompt_ids=[transcript.prompt_ids for transcript in transcripts],
            response_ids=[transcript.response_ids for transcript in transcripts],
            response_mask=[transcript.response_mask for transcript in transcripts],
            logprobs=[transcript.logprobs for transcript in transcripts],
            truncated=[transcript.truncated for transcript in transcripts],
            weight_version=[min(transcript.weight_versions, default=0) for transcript in transcripts],
            reward=[score.reward for score in scores],
            components={name: [score.components.get(name, math.nan) for score in scores] for name in names},
            mask_sample=[score.mask_sample for score in scores],
            error=[score.error for score in scores],
            info=[info_text(score.info) for score in scores],
            loss_multiplier=[0.0 if sample.skipped else prompt.loss_multiplier for sample in samples],
            prompt_text=[texts[ids] for ids in openings],
            response_text=[sample.text for sample in samples],
            prompt_index=[prompt.index] * len(samples),
            task=[prompt.task] * len(samples),
            data_source=[prompt.data_source] * len(samples),
        )
        if self._config.actor.replay_experts:
            return batch.replace(routed_experts=[transcript.routed_experts() for transcript in transcripts])
        return batch


def _start_graders(config: Config) -> Graders | None:
    reward = config.reward
    if not reward.function:
        return None
    max_jobs = calls_per_engine(config) if reward.function == "judge" else None
    return Graders(reward.function, reward.workers, reward.timeout, reward.kwargs, max_jobs)


def _turn_text(completion: Completion, decode: Callable[[list[int]], str]) -> str:
    """What the model said before the EOS or the stop string that ended its turn."""
    if completion.stop_string:
        return decode(completion.token_ids).partition(completion.stop_string)[0]
    return decode(completion.token_ids if completion.truncated else completion.token_ids[:-1])


def _excerpt(prompt: Prompt) -> str:
    return f"{prompt.messages[-1]['content'][:_EXCERPT_CHARACTERS]} [...]"


def _name(prompt: Prompt) -> str:
    return f"prompt {prompt.index}" + (f" of {prompt.data_source}" if prompt.data_source else "")
