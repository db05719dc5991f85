"""Runs the episodes in which megarl asks for the model's turns: a single one, or several with an environment.

An agent asks for its turns itself; see `agents/`.
"""

from dataclasses import replace
from typing import Any

from megarl.chat.messages import Message
from megarl.chat.tools import Tool
from megarl.data.prompt import Prompt
from megarl.engines.completion import Generate
from megarl.envs import Turn
from megarl.errors import InputError
from megarl.rewards.score import Score, failure
from megarl.rollout.context import RolloutContext
from megarl.rollout.environments.client import EnvironmentClient
from megarl.rollout.episode import EpisodeResult, Grade, GradedTurn
from megarl.rollout.parser import ParsedTurn
from megarl.rollout.transcript import Transcript
from megarl.sandbox.pool import ProcessPool


class SingleTurnRunner:
    """Samples one response to the prompt."""

    def __init__(self, context: RolloutContext) -> None:
        self._context = context

    async def wait_until_ready(self) -> None:
        pass

    async def close(self) -> None:
        pass

    async def run_episode(
        self, prompt: Prompt, prompt_ids: list[int], generate: Generate, grade: Grade
    ) -> EpisodeResult:
        context = self._context
        row = context.row_of_prompt(prompt_ids, prompt.messages)
        if not prompt_ids:
            return EpisodeResult([row], skipped=True)
        completion = await generate(prompt_ids, context.config.rollout.max_new_tokens, images=row.images)
        row.add_turn(completion)
        turn = GradedTurn(prompt.messages, context.prompt_end(prompt_ids), completion, row)
        text = context.turn_text(completion)
        return await grade(EpisodeResult([row], Score(), completion.truncated, text, graded_turn=turn))


class EnvironmentRunner:
    """Alternates between the model's turns and the observations of the user's environment, in one row.

    An episode's score is the sum of the environment's rewards and the reward function's score.
    """

    def __init__(self, context: RolloutContext) -> None:
        self._context = context
        rollout = context.config.rollout
        program = "megarl.rollout.environments.environment_host:EnvironmentHost"
        arguments = (rollout.environment, rollout.environment_args, context.images)
        self._processes = ProcessPool(
            "rollout.environment", program, arguments, rollout.max_episodes, limit_key="rollout.max_episodes"
        )

    async def wait_until_ready(self) -> None:
        await self._processes.started()

    async def close(self) -> None:
        await self._processes.close()

    async def run_episode(
        self, prompt: Prompt, prompt_ids: list[int], generate: Generate, grade: Grade
    ) -> EpisodeResult:
        timeout = self._context.config.reward.turn_timeout
        async with self._processes.acquire() as process:
            environment = EnvironmentClient(process, timeout, self._context.max_message_bytes)
            try:
                result = await self._run(prompt, prompt_ids, generate, environment)
                if not environment.score.error:
                    result = await grade(result)  # the function may inspect what `close` tears down
            finally:
                await environment.close()
        if result.skipped:
            return result
        return replace(
            result,
            score=environment.score + result.score,
            graded_turn=None if environment.score.error else result.graded_turn,
            own_score=environment.score,
        )

    async def _run(
        self, prompt: Prompt, prompt_ids: list[int], generate: Generate, environment: EnvironmentClient
    ) -> EpisodeResult:
        """Returns the episode without the environment's score, which is final only once it is closed."""
        context = self._context
        # An episode that fails before its first turn still needs a row, so it gets the original prompt.
        failed = EpisodeResult([context.row_of_prompt(prompt_ids, prompt.messages)], skipped=not prompt_ids)
        too_long = EpisodeResult([context.new_row([])], skipped=True)

        opening = await environment.reset(prompt)
        if opening is None:
            return failed
        messages, tools = opening
        if not messages:  # they were too large to send
            return too_long
        context.check_tools("rollout.environment", messages, tools)
        description = f"the messages that rollout.environment's reset() gave for {prompt.display_name}"
        try:
            opening_ids = context.chat.encode_prompt(messages, description, context.max_prompt_tokens, tools)
        except InputError as error:
            return replace(failed, score=failure(str(error)))
        if not opening_ids:
            return too_long

        row = context.row_of_prompt(opening_ids, messages)
        return await self._take_turns(row, messages, tools, generate, environment)

    async def _take_turns(
        self,
        row: Transcript,
        opening: list[Message],
        tools: list[Tool],
        generate: Generate,
        environment: EnvironmentClient,
    ) -> EpisodeResult:
        """Appends turns and observations to `row`, and returns the episode with a score of 0."""
        context = self._context
        budget = context.new_budget()
        history: list[Any] = opening
        while True:
            input_ids = row.ids
            completion = await generate(input_ids, budget.tokens_left, images=row.images)
            row.add_turn(completion)
            budget.spend(turns=1, tokens=row.length - len(input_ids))
            turn = GradedTurn(history, context.prompt_end(input_ids), completion, row)
            text = context.turn_text(completion)
            parsed = ParsedTurn(text)
            if tools:
                parsed = await context.parser.parse(turn.prompt_end, completion, tools, row.tool_calls)
            reply = parsed.openai_message() if parsed.calls else {"role": "assistant", "content": text}
            row.describe_turn(history, reply, parsed)
            result = EpisodeResult([row], Score(), turns=budget.turns_taken, graded_turn=turn)

            is_last = completion.truncated or budget.turns_left == 0
            observation = await environment.step(
                Turn(
                    text=text,
                    stop_string=completion.stop_string,
                    truncated=completion.truncated,
                    last=is_last,
                    tool_calls=parsed.calls,
                    token_ids=completion.token_ids,
                )
            )
            if is_last or observation is None:
                out_of_turns = observation is not None and not completion.truncated
                return replace(result, truncated=completion.truncated, out_of_turns=out_of_turns)
            if not observation:  # it was too large to send
                return replace(result, truncated=True)

            try:
                observation_ids = context.chat.encode_observation(
                    observation,
                    row.end_token,
                    budget.observation_limit(row.length),
                    parsed.message().get("tool_calls", ()),
                )
            except InputError as error:
                environment.score += failure(str(error))
                return result
            if observation_ids is None:
                return replace(result, truncated=True)
            row.add_observation(observation_ids, context.chat.find_images(observation_ids, observation))
            budget.spend(tokens=len(observation_ids))
            history = [*row.messages, *observation]
