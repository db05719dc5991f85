"""Episodes whose turns a user's agent takes, through the endpoint."""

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
from megarl.rollout.context import EpisodeResult, RolloutContext
from megarl.sandbox.pool import INTERRUPT_SECONDS, ProcessDied, ProcessPool, SandboxProcess

_CHECK_SECONDS = 1  # between two looks at how long an agent has been silent


class AgentRunner:
    def __init__(self, stage: RolloutContext) -> None:
        self._stage, rollout = stage, stage.config.rollout
        self._reward = stage.config.reward
        self._endpoint = AgentEndpoint(stage)
        self._listening = asyncio.create_task(self._endpoint.start())
        arguments = (rollout.agent, rollout.agent_args)
        self._processes = ProcessPool(
            "rollout.agent",
            "megarl.rollout.agents.host:AgentHost",
            arguments,
            rollout.max_episodes,
            limit_key="rollout.max_episodes",
        )

    async def started(self) -> None:
        await self._processes.started()

    async def close(self) -> None:
        await self._processes.close()
        await self._listening
        await self._endpoint.close()

    async def play(self, prompt: Prompt, ids: list[int], generate: Generate) -> EpisodeResult:
        conversation = Conversation(self._stage, generate)
        async with self._processes.acquire() as process:
            try:
                score = await self._run(process, prompt, AgentSession(self._stage, conversation))
            finally:
                await process.interrupt(min(self._reward.turn_timeout, INTERRUPT_SECONDS))  # it may clean up
        if conversation.rows:
            score = await self._grade(prompt, conversation, score)
            return EpisodeResult(
                conversation.rows,
                score,
                conversation.truncated,
                turns=conversation.turns,
                cut_turns=conversation.cut_turns,
            )
        # Its opening was too long, or the prompt is: a row that fails needs one.
        if conversation.out_of_tokens or not ids:
            return EpisodeResult([self._stage.transcript([])], skipped=True)
        if not (score and score.error):
            score = failure("the agent ended without a turn of the model; does it use base_url and api_key?")
        return EpisodeResult([self._stage.transcript(ids)], score)

    async def _run(self, process: SandboxProcess, prompt: Prompt, session: AgentSession) -> Score | None:
        """What the agent returns, or how it failed."""
        with self._endpoint.key_for(session) as key:
            process.send({"prompt": prompt, "base_url": self._endpoint.url, "api_key": key})
            result = asyncio.create_task(self._result(process))
            endings: list[asyncio.Future[Any]] = [result, session.broken]
            try:
                while not (result.done() or session.broken.done()):
                    if session.silent_seconds > self._reward.turn_timeout:
                        late = f"reward.timeout ({self._reward.turn_timeout:g} s)"
                        return failure(f"the agent neither made a request nor returned within {late}")
                    await asyncio.wait(endings, timeout=_CHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            finally:
                result.cancel()
                await session.close()
        if not session.broken.done():
            return result.result()
        if isinstance(cause := session.broken.result(), TooManyRequests):
            return failure(str(cause))
        raise cause

    async def _result(self, process: SandboxProcess) -> Score | None:
        try:
            score, process.reusable = await process.reply()
        except ProcessDied as error:
            return failure(f"the agent's process died ({error})")
        return score

    async def _grade(self, prompt: Prompt, conversation: Conversation, score: Score | None) -> Score:
        assert conversation.last_turn is not None
        info = {}
        if score is None and not self._stage.config.reward.function:
            return failure("the agent returned None, and there is no reward.function to grade its episode")
        if score and score.error and (conversation.truncated or conversation.out_of_turns):
            # Few agents expect a refusal or half a reply. Masking them would hide the cost of a limit.
            info, score = {"agent_error": score.error}, None
        if score is None:
            turn, tokens = conversation.last_turn, conversation.response_tokens
            score = await self._stage.grade(prompt, turn, tokens, conversation.truncated)
        return replace(score, info=fit_info(score.info | info))
