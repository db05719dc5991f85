"""Runs one episode of the user's agent, in a sandbox process."""

import asyncio
from dataclasses import replace
from typing import Any

from megarl.data.prompt import Prompt
from megarl.engines.completion import Generate
from megarl.rewards.info import fit_info
from megarl.rewards.score import Score, failure
from megarl.rollout.agents.conversation import Conversation
from megarl.rollout.agents.endpoint import AgentEndpoint
from megarl.rollout.agents.session import AgentSession, TooManyRequests
from megarl.rollout.context import RolloutContext
from megarl.rollout.episode import EpisodeResult, Grade
from megarl.sandbox.pool import INTERRUPT_SECONDS, ProcessDied, ProcessPool, SandboxProcess

_TIMEOUT_CHECK_SECONDS = 1  # how often a silent agent is checked against `reward.timeout`


class AgentRunner:
    """The agent returns its episode's score, or None to have the reward function grade its last turn."""

    def __init__(self, context: RolloutContext) -> None:
        self._context = context
        self._endpoint = AgentEndpoint(context)
        self._endpoint_started = asyncio.create_task(self._endpoint.start())
        rollout = context.config.rollout
        program = "megarl.rollout.agents.agent_host:AgentHost"
        arguments = (rollout.agent, rollout.agent_args, self._endpoint.url)
        self._processes = ProcessPool(
            "rollout.agent", program, arguments, rollout.max_episodes, limit_key="rollout.max_episodes"
        )

    @property
    def _timeout(self) -> float:
        return self._context.config.reward.turn_timeout

    async def wait_until_ready(self) -> None:
        await self._processes.started()

    async def close(self) -> None:
        await self._processes.close()
        await self._endpoint_started
        await self._endpoint.close()

    async def run_episode(
        self, prompt: Prompt, prompt_ids: list[int], generate: Generate, grade: Grade
    ) -> EpisodeResult:
        context = self._context
        conversation = Conversation(context, generate)
        session = AgentSession(context, conversation)
        async with self._processes.acquire() as process:
            try:
                score = await self._run_agent(process, prompt, session)
            finally:
                await process.interrupt(min(self._timeout, INTERRUPT_SECONDS))  # lets the agent clean up
        if conversation.rows and (ambiguity := session.model_names.ambiguity):
            return replace(self._result(conversation, Score()), score=failure(ambiguity))
        if conversation.rows:
            return await grade(self._result(conversation, score))
        # The agent got no turn. That is a failure, unless its request or the prompt was too long.
        if conversation.out_of_tokens or not prompt_ids:
            return EpisodeResult([context.new_row([])], skipped=True)
        if not (score and score.error):
            score = failure("the agent ended without a turn of the model; does it use base_url and api_key?")
        return EpisodeResult([context.row_of_prompt(prompt_ids, prompt.messages)], score)

    async def _run_agent(
        self, process: SandboxProcess, prompt: Prompt, session: AgentSession
    ) -> Score | None:
        """Returns what the agent returned, or a score with the error if it failed."""
        with self._endpoint.key_for(session) as key:
            process.send({"prompt": prompt, "base_url": self._endpoint.url, "api_key": key})
            result = asyncio.create_task(self._receive_score(process))
            endings: list[asyncio.Future[Any]] = [result, session.fatal_error]
            try:
                while not (result.done() or session.fatal_error.done()):
                    if session.silent_seconds > self._timeout:
                        limit = f"reward.timeout ({self._timeout:g} s)"
                        return failure(f"the agent neither made a request nor returned within {limit}")
                    await asyncio.wait(
                        endings, timeout=_TIMEOUT_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED
                    )
            finally:
                result.cancel()
                await session.close()
        if not session.fatal_error.done():
            return result.result()
        error = session.fatal_error.result()
        if isinstance(error, TooManyRequests):
            return failure(str(error))
        raise error

    async def _receive_score(self, process: SandboxProcess) -> Score | None:
        try:
            score, process.reusable = await process.reply()
        except ProcessDied as error:
            return failure(f"the agent's process died ({error})")
        return score

    def _result(self, conversation: Conversation, score: Score | None) -> EpisodeResult:
        """`score` is what the agent returned."""
        result = EpisodeResult(
            conversation.rows,
            truncated=conversation.truncated,
            turns=conversation.turns,
            cut_turns=conversation.cut_turns,
            out_of_turns=conversation.out_of_turns,
        )
        own_score = Score()
        if score and score.error and (result.truncated or result.out_of_turns):
            # Most agents raise on a refused request or a cut reply. If that masked the episode, reaching a
            # limit would cost the model nothing. So it is graded as it stands.
            own_score = Score(info=fit_info({"agent_error": score.error}))
        elif score:
            return replace(result, score=score)
        result = replace(result, score=own_score, graded_turn=conversation.last_turn, own_score=own_score)
        if score is None and not self._context.config.reward.function:
            problem = "the agent returned None, and there is no reward.function to grade its episode"
            return replace(result, score=failure(problem))
        return result
