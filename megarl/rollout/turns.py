"""Episodes whose turns megarl takes: a single one, or several with an environment."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from megarl.chat.messages import Message
from megarl.chat.tools import Tool
from megarl.data.prompt import Prompt
from megarl.engines.completion import Generate
from megarl.envs import Turn
from megarl.errors import InputError
from megarl.rewards.functions import load_environment
from megarl.rewards.score import Score, failure
from megarl.rollout.context import LastTurn, Sample, Stage
from megarl.rollout.environments.guard import GuardedEnvironment, IsolatedEnvironment, LocalEnvironment
from megarl.rollout.parser import Reply
from megarl.rollout.transcript import Transcript
from megarl.sandbox.pool import Processes
from megarl.utils.env_references import resolve_references


class SingleTurns:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage

    async def started(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def play(self, prompt: Prompt, ids: list[int], generate: Generate) -> Sample:
        stage, row = self._stage, self._stage.transcript(ids)
        if not ids:
            return Sample([row], skipped=True)
        completion = await generate(ids, stage.config.rollout.max_new_tokens)
        row.add_turn(completion)
        turn = LastTurn(prompt.messages, stage.prompt_end(ids), completion, row)
        score = await stage.grade(prompt, turn, len(row.response_ids), completion.truncated)
        return Sample([row], score, completion.truncated, stage.text(completion))


class Environments:
    def __init__(self, stage: Stage) -> None:
        self._stage, rollout = stage, stage.config.rollout
        spec, arguments = str(rollout.environment), rollout.environment_args
        self._processes: Processes | None = None
        if rollout.isolate:
            program = "megarl.rollout.environments.hosts:EnvironmentHost"
            self._processes = Processes(
                "rollout.environment", program, (spec, arguments), rollout.max_episodes
            )
        else:
            self._make = load_environment(spec, resolve_references(arguments, "rollout.environment_args"))

    async def started(self) -> None:
        if self._processes:
            await self._processes.started()

    async def close(self) -> None:
        if self._processes:
            await self._processes.close()

    async def play(self, prompt: Prompt, ids: list[int], generate: Generate) -> Sample:
        async with self._environment() as environment:
            try:
                sample = await self._open_and_play(prompt, ids, generate, environment)
            finally:
                await environment.close()
        return sample if sample.skipped else replace(sample, score=environment.score + sample.score)

    @contextlib.asynccontextmanager
    async def _environment(self) -> AsyncIterator[GuardedEnvironment]:
        config, most_bytes = self._stage.config, self._stage.most_bytes
        if self._processes is None:
            yield LocalEnvironment(self._make, config.reward.turn_timeout, most_bytes)
            return
        async with self._processes.one() as process:
            yield (environment := IsolatedEnvironment(process, config.reward.turn_timeout, most_bytes))
        if environment.shared_names and "isolate" not in config.rollout.model_fields_set:
            names = ", ".join(environment.shared_names)
            self._stage.warn_once(
                "isolate",
                f"rollout.environment keeps state in its module or class ({names}), "
                "but each episode has a process, and so a copy, of its own; set rollout.isolate=false if "
                "episodes must share it, or true if they need not",
            )

    async def _open_and_play(
        self, prompt: Prompt, ids: list[int], generate: Generate, environment: GuardedEnvironment
    ) -> Sample:
        """The score is the reward function's alone."""
        stage = self._stage
        failed = Sample([stage.transcript(ids)], skipped=not ids)  # a row that fails needs its prompt
        if not (opening := await environment.reset(prompt)):
            return failed
        messages, tools = opening
        if messages:  # else they were too large to send
            stage.check_tools("rollout.environment", messages, tools)
        name = f"{prompt.display_name}, as rollout.environment opens it"
        try:
            ids = stage.chat.prompt(messages, name, stage.max_prompt_tokens, tools) if messages else []
        except InputError as error:
            return replace(failed, score=failure(str(error)))
        row = stage.transcript(ids)
        if not ids:
            return Sample([row], skipped=True)
        turn, truncated = await self._take_turns(row, messages, tools, generate, environment)
        if environment.score.error:
            return Sample([row], Score(), truncated)
        return Sample([row], await stage.grade(prompt, turn, len(row.response_ids), truncated), truncated)

    async def _take_turns(
        self,
        row: Transcript,
        messages: list[Message],
        tools: list[Tool],
        generate: Generate,
        environment: GuardedEnvironment,
    ) -> tuple[LastTurn, bool]:
        """Returns the last, and whether the response ran out of tokens."""
        stage, rollout = self._stage, self._stage.config.rollout
        turns = calls = 0
        while True:
            before = row.ids
            completion = await generate(before, rollout.max_new_tokens - len(row.response_ids))
            row.add_turn(completion)
            turn, text = LastTurn(messages, stage.prompt_end(before), completion, row), stage.text(completion)
            reply = (
                await stage.parser.parse(turn.prompt_end, completion, tools, calls) if tools else Reply(text)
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
                ids = stage.chat.observation(observation, row.end_token, limit, said.get("tool_calls", ()))
            except InputError as error:
                environment.score += failure(str(error))
                return turn, False
            if ids is None:
                return turn, True
            row.add_observation(ids)
            messages = [*messages, said, *observation]
