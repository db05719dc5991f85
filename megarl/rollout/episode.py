"""From a prompt to a graded group of samples."""

import asyncio
import math
from dataclasses import dataclass
from pathlib import Path

from megarl.batch import Batch
from megarl.config import Config
from megarl.data.prompt import Prompt
from megarl.envs import Turn
from megarl.envs.graders import Graders
from megarl.envs.guard import GuardedEnvironment
from megarl.envs.loading import load_environment
from megarl.envs.score import Score
from megarl.errors import InputError
from megarl.rollout.chat import Chat
from megarl.rollout.completion import Generate
from megarl.rollout.transcript import Transcript

_UNGRADED = Score(math.nan)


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
        rollout, reward = config.rollout, config.reward
        self._chat = Chat(Path(config.model.path), config.data)
        keep = rollout.keep_stop_tokens
        self._keep_stop_tokens = bool(rollout.environment) if keep is None else keep
        if rollout.stop and not self._keep_stop_tokens and self._chat.eos is None:
            raise InputError("rollout.keep_stop_tokens: must be on, as the tokenizer has no EOS")
        spec = rollout.environment
        self._make_environment = load_environment(spec, rollout.environment_args) if spec else None
        self._graders = Graders(reward.function, reward.workers, reward.timeout) if reward.function else None

    async def run_group(self, prompt: Prompt, group: int, samples: int, generate: Generate) -> Batch:
        """Only `generate` and bad input raise: a grader's or an environment's fault is in its row."""
        ids = self._chat.prompt(prompt.messages, _name(prompt))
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
            return await self._play(prompt, ids, generate, None)
        environment = GuardedEnvironment(self._make_environment, self._config.reward.timeout)
        try:
            if opening := await environment.reset(prompt):
                ids = self._chat.prompt(opening, f"{_name(prompt)}, as rollout.environment opens it")
                sample = await self._play(prompt, ids, generate, environment)
            else:
                sample = _Sample(self._transcript(ids))
        finally:
            await environment.close()
        if sample.skipped:
            return sample
        text = self._chat.decode(sample.transcript.response_ids)
        return _Sample(sample.transcript, environment.score + sample.score, text)

    async def _play(
        self, prompt: Prompt, ids: list[int], generate: Generate, environment: GuardedEnvironment | None
    ) -> _Sample:
        """Generates the turns. The score is the reward function's alone."""
        transcript = self._transcript(ids)
        if len(ids) > self.max_prompt_tokens:
            return _Sample(transcript, skipped=True)
        for turns_left in reversed(range(self._config.rollout.max_turns)):
            completion = await generate(transcript.ids, transcript.room)
            text = transcript.add_turn(completion)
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
        if self._graders is None or (environment and environment.score.error):
            return _Sample(transcript, Score(), text)
        facts = {"truncated": transcript.truncated, "response_tokens": len(transcript.response_ids)}
        score = await self._graders.grade(
            prompt.data_source, text, prompt.ground_truth, prompt.extra_info | facts
        )
        return _Sample(transcript, score, text)

    def _transcript(self, ids: list[int]) -> Transcript:
        return Transcript(self._chat, ids, self._config.rollout.max_new_tokens, self._keep_stop_tokens)

    def _batch(self, prompt: Prompt, group: int, samples: list[_Sample]) -> Batch:
        transcripts, scores = [sample.transcript for sample in samples], [sample.score for sample in samples]
        names = {name for score in scores for name in score.components}
        openings = [tuple(transcript.prompt_ids) for transcript in transcripts]
        texts = {ids: self._chat.decode(list(ids)) for ids in set(openings)}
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
            loss_multiplier=[0.0 if sample.skipped else prompt.loss_multiplier for sample in samples],
            prompt_text=[texts[ids] for ids in openings],
            response_text=[sample.text for sample in samples],
            prompt_index=[prompt.index] * len(samples),
            data_source=[prompt.data_source] * len(samples),
        )
        if self._config.actor.replay_experts:
            return batch.replace(routed_experts=[transcript.routed_experts() for transcript in transcripts])
        return batch


def _name(prompt: Prompt) -> str:
    return f"prompt {prompt.index}" + (f" of {prompt.data_source}" if prompt.data_source else "")
