"""Episodes whose turns megarl takes: a single one, or several with an environment."""

from dataclasses import replace
from typing import Any

from megarl.chat.messages import Message
from megarl.chat.tools import Tool
from megarl.data.prompt import Prompt
from megarl.engines.completion import Generate
from megarl.envs import Turn
from megarl.errors import InputError
from megarl.rewards.score import Score, failure
from megarl.rollout.context import EpisodeResult, GradedTurn, RolloutContext
from megarl.rollout.environments.client import EnvironmentClient
from megarl.rollout.parser import ParsedTurn
from megarl.rollout.transcript import Transcript
from megarl.sandbox.pool import ProcessPool


class SingleTurnRunner:
    def __init__(self, stage: RolloutContext) -> None:
        self._stage = stage

    async def started(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def play(self, prompt: Prompt, ids: list[int], generate: Generate) -> EpisodeResult:
        stage, row = self._stage, self._stage.transcript(ids)
        if not ids:
            return EpisodeResult([row], skipped=True)
        completion = await generate(ids, stage.config.rollout.max_new_tokens)
        row.add_turn(completion)
        turn = GradedTurn(prompt.messages, stage.prompt_end(ids), completion, row)
        score = await stage.grade(prompt, turn, len(row.response_ids), completion.truncated)
        return EpisodeResult([row], score, completion.truncated, stage.text(completion))


class EnvironmentRunner:
    def __init__(self, stage: RolloutContext) -> None:
        self._stage, rollout = stage, stage.config.rollout
        program = "megarl.rollout.environments.host:EnvironmentHost"
        arguments = (rollout.environment, rollout.environment_args)
        self._processes = ProcessPool(
            "rollout.environment", program, arguments, rollout.max_episodes, limit_key="rollout.max_episodes"
        )

    async def started(self) -> None:
        await self._processes.started()

    async def close(self) -> None:
        await self._processes.close()

    async def play(self, prompt: Prompt, ids: list[int], generate: Generate) -> EpisodeResult:
        timeout = self._stage.config.reward.turn_timeout
        async with self._processes.acquire() as process:
            environment = EnvironmentClient(process, timeout, self._stage.most_bytes)
            try:
                sample = await self._open_and_play(prompt, ids, generate, environment)
            finally:
                await environment.close()
        return sample if sample.skipped else replace(sample, score=environment.score + sample.score)

    async def _open_and_play(
        self, prompt: Prompt, ids: list[int], generate: Generate, environment: EnvironmentClient
    ) -> EpisodeResult:
        """The score is the reward function's alone."""
        stage = self._stage
        failed = EpisodeResult([stage.transcript(ids)], skipped=not ids)  # a row that fails needs its prompt
        if not (opening := await environment.reset(prompt)):
            return failed
        messages, tools = opening
        if messages:  # else they were too large to send
            stage.check_tools("rollout.environment", messages, tools)
        name = f"{prompt.display_name}, as rollout.environment opens it"
        try:
            ids = stage.chat.encode_prompt(messages, name, stage.max_prompt_tokens, tools) if messages else []
        except InputError as error:
            return replace(failed, score=failure(str(error)))
        row = stage.transcript(ids)
        if not ids:
            return EpisodeResult([row], skipped=True)
        turn, truncated = await self._take_turns(row, messages, tools, generate, environment)
        if environment.score.error:
            return EpisodeResult([row], Score(), truncated)
        return EpisodeResult(
            [row], await stage.grade(prompt, turn, len(row.response_ids), truncated), truncated
        )

    async def _take_turns(
        self,
        row: Transcript,
        messages: list[Message],
        tools: list[Tool],
        generate: Generate,
        environment: EnvironmentClient,
    ) -> tuple[GradedTurn, bool]:
        """Returns the last, and whether the response ran out of tokens."""
        stage, rollout = self._stage, self._stage.config.rollout
        turns = calls = 0
        while True:
            before = row.ids
            completion = await generate(before, rollout.max_new_tokens - len(row.response_ids))
            row.add_turn(completion)
            turn, text = (
                GradedTurn(messages, stage.prompt_end(before), completion, row),
                stage.text(completion),
            )
            reply = (
                await stage.parser.parse(turn.prompt_end, completion, tools, calls)
                if tools
                else ParsedTurn(text)
            )
            turns, calls = turns + 1, calls + len(reply.calls)
            last = completion.truncated or turns == rollout.max_turns
            observation = await environment.step(
                Turn(
                    text,
                    completion.stop_string,
                    completion.truncated,
                    last,
                    reply.calls,
                    completion.token_ids,
                )
            )
            if last or observation is None:
                return turn, completion.truncated
            if not observation:  # it was too large to send
                return turn, True
            said: Any = reply.openai_message() if reply.calls else {"role": "assistant", "content": text}
            # The model must have room to answer.
            limit = min(
                rollout.max_new_tokens - len(row.response_ids) - 1, stage.max_input_tokens - row.length
            )
            try:
                ids = stage.chat.encode_observation(
                    observation, row.end_token, limit, said.get("tool_calls", ())
                )
            except InputError as error:
                environment.score += failure(str(error))
                return turn, False
            if ids is None:
                return turn, True
            row.add_observation(ids)
            messages = [*messages, said, *observation]
