"""The conversation of `framework_agent`, through clients that are told nothing of the endpoint.

A prompt's data source says which client.
"""

import asyncio
import functools
import os
from types import SimpleNamespace

import agents
import anthropic
import openai

from tests.support import framework_agent
from tests.support.protocol_chats import CHATS


def new_clients(**options):
    return SimpleNamespace(
        client=openai.AsyncOpenAI(**options), anthropic=anthropic.AsyncAnthropic(**options)
    )


IMPORTED_CLIENTS = new_clients()
IMPORTED_KEY = os.environ["OPENAI_API_KEY"]
CLIENTS = {
    "new": new_clients,
    "imported": lambda: IMPORTED_CLIENTS,
    "cached": functools.cache(new_clients),
    "with the imported key": lambda: new_clients(api_key=IMPORTED_KEY),
}


def run(prompt, max_tokens=8):
    if prompt.data_source == "openai-agents on its own loop":
        return asyncio.run(converse(prompt, max_tokens))
    return converse(prompt, max_tokens)


async def converse(prompt, max_tokens):
    if prompt.data_source.startswith("openai-agents"):
        await framework_agent.run(prompt, max_tokens, stream="streamed" in prompt.data_source)
    else:
        clients = CLIENTS[prompt.extra_info.get("clients", "new")]()
        chat = CHATS[prompt.data_source](clients, system="w9", tools=True)
        chat.history += prompt.messages
        for _ in range(3):
            if not (await chat.turn(max_tokens=max_tokens)).calls:
                break
            chat.add_results("w6")
    return {"score": 1, "pid": os.getpid(), "traces": type(agents.trace("any")).__name__ != "NoOpTrace"}
