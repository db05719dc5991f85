"""The agents' endpoint in front of a scripted engine, with real clients. SGLang's parsers are real."""

import asyncio
import contextlib
import functools

import anthropic
import openai

from megarl.config import Config
from megarl.rollout.agents.conversation import Conversation
from megarl.rollout.agents.endpoint import AgentEndpoint
from megarl.rollout.agents.session import AgentSession
from megarl.rollout.context import RolloutContext
from tests.support.scripted_model import ScriptedEngine, decode, decode_with_mask

_STRICT = {"_strict_response_validation": True}  # every reply and event must fit the client's own schema


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def on_loop(test):
    """Runs an async test on the event loop of its `server`."""

    @functools.wraps(test)
    def run(server, **arguments):
        server.run(test(server, **arguments))

    return run


class Server:
    def __init__(self, folder, runner, **sections):
        self.run = runner.run
        self.run(self._start(folder, sections))

    async def _start(self, folder, sections):
        self.context = RolloutContext(
            Config(model={"path": str(folder)}, rollout={"agent": "unused:run"}, **sections), 200
        )
        self.endpoint = AgentEndpoint(self.context)
        await self.endpoint.start()
        await self.context.parser.wait_until_ready()
        self.client = openai.AsyncOpenAI(base_url=self.endpoint.url, api_key="none")
        self.anthropic = anthropic.AsyncAnthropic(base_url=self.endpoint.url, api_key="none")

    async def close(self):
        for part in (self.client, self.anthropic, self.endpoint, self.context):
            await part.close()

    @contextlib.asynccontextmanager
    async def episode(self, *script, cap=1000, turns=8, models=None):
        self.context.config = self.context.config.updated(
            {"rollout.max_new_tokens": cap, "rollout.max_turns": turns, "rollout.agent_models": models or {}}
        )
        episode = Episode(self.context, ScriptedEngine(*script))
        with self.endpoint.key_for(episode.session) as key:
            episode.client = self.client.with_options(api_key=key, _extra_kwargs=_STRICT)
            episode.anthropic = self.anthropic.with_options(api_key=key, _extra_kwargs=_STRICT)
            yield episode
            await episode.session.close()


class Episode:
    def __init__(self, context, engine):
        self.engine = engine
        self.conversation = Conversation(context, engine)
        self.session = AgentSession(context, self.conversation)

    async def ask(self, *messages, model="any", **options):
        return await self.client.chat.completions.create(model=model, messages=messages, **options)

    async def say(self, *messages, **options):
        return (await self.ask(*messages, **options)).choices[0].message

    async def read(self, *messages, stream, **options):
        """Returns the text of the reply."""
        if not stream:
            return (await self.say(*messages, **options)).content
        chunks = await self.ask(*messages, stream=True, **options)
        return "".join([chunk.choices[0].delta.content or "" async for chunk in chunks])

    async def hang_up(self, asking):
        """Returns once the endpoint has noticed."""
        asking.cancel()
        while not any(request.awaits_retry for request in self.session._requests):
            await asyncio.sleep(0.005)

    @property
    def rows(self):
        return [
            decode(r.prompt_ids) + "|" + decode_with_mask(r.response_ids, r.response_mask)
            for r in self.conversation.rows
        ]
