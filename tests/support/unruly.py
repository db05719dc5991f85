"""Agents and environments as users write them. A prompt's data source says what goes wrong."""

import asyncio
import base64
import contextlib
import ctypes
import json
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy.random
import openai

from megarl.envs import Step

PNG = base64.b64encode(b"\x89PNG\r\n\x1a\n" + bytes(60)).decode()
PNG_URL = f"data:image/png;base64,{PNG}"
OBSERVATIONS = {
    "5 KB": "word " * 1000,
    "half a character": "\ud800",
    "10 MB": "word " * 2_000_000,
    "a number": [{"role": "tool", "content": 42}],
    "none": [{"role": "tool", "content": None}],
    "a dict": [{"role": "tool", "content": {"x": numpy.int64(1)}}],
    "no messages": [42],
    "an image": [{"role": "tool", "content": [{"type": "image_url", "image_url": {"url": PNG_URL}}]}],
}


def misbehave(prompt):
    match prompt.data_source:
        case "blocks":
            time.sleep(600)
        case "spins":
            sum(range(10**18))  # holds the GIL, and heeds no signal
        case "raises":
            raise KeyError("no good \ud800")
        case "exits":
            sys.exit(5)
        case "dies":
            os._exit(3)
        case "segfaults":
            ctypes.string_at(0)
        case "leaves a thread":
            threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
        case "leaves a process":
            Path(prompt.extra_info["note"]).write_text(str(subprocess.Popen(["sleep", "600"]).pid))


def facts():
    return {
        "pid": os.getpid(),
        "server": os.getppid(),
        "random": random.random(),
        "numpy": numpy.random.rand(),
    }


class Environment:
    async def reset(self, prompt):
        self.prompt = prompt
        if "declares" in prompt.extra_info:
            self.tools = prompt.extra_info["declares"]
        return prompt.messages

    async def step(self, turn):
        if turn.last:
            return Step(reward=1, components=facts())
        misbehave(self.prompt)
        if self.prompt.data_source == "hangs":
            await asyncio.Event().wait()
        if turn.tool_calls:
            seen = {"calls": [(call.name, call.arguments) for call in turn.tool_calls], "ids": turn.token_ids}
            return Step(
                [{"role": "tool", "tool_call_id": c.id, "content": "35"} for c in turn.tool_calls], 0, seen
            )
        return Step(OBSERVATIONS.get(self.prompt.data_source, "o"))

    async def close(self):
        if self.prompt.data_source == "hangs":
            Path(self.prompt.extra_info["note"]).write_text("closed")


def agent(prompt, base_url, api_key):
    client, messages = openai.OpenAI(base_url=base_url, api_key=api_key), prompt.messages
    if prompt.data_source == "is silent":
        return 1
    if "max_tokens" in prompt.extra_info:
        return _limited_turns(client, prompt)
    messages.append(client.chat.completions.create(model="any", messages=messages).choices[0].message)
    misbehave(prompt)
    while prompt.data_source == "floods":
        with contextlib.suppress(openai.BadRequestError):
            client.chat.completions.create(model="any", messages=messages, logit_bias={"5": 1})
    if prompt.data_source == "asks another model":
        with contextlib.suppress(openai.BadRequestError):
            client.chat.completions.create(model="other", messages=messages[:1])
    if prompt.data_source == "sends half a character":
        function = {"name": "f", "arguments": '{"a": "\\ud83d"}'}
        messages[-1] = {"role": "assistant", "tool_calls": [{"function": function}]}
    if prompt.data_source == "summarises":
        messages.clear()
    messages.append({"role": "user", "content": OBSERVATIONS.get(prompt.data_source, "o")})
    client.chat.completions.create(model="any", messages=messages)
    return prompt.extra_info.get("returns", {"score": 1, **facts()})


def _limited_turns(client, prompt):
    """Each in a row of its own."""
    for turn, limit in enumerate(prompt.extra_info["max_tokens"]):
        messages = [{"role": "user", "content": str(turn)}]
        reply = client.chat.completions.create(model="any", messages=messages, max_tokens=limit)
    if prompt.data_source == "wants JSON":
        json.loads(reply.choices[0].message.content)
    return float(reply.choices[0].finish_reason == "stop")


async def async_agent(prompt, reward):
    """Leaves it to the client to find the endpoint."""
    async with openai.AsyncOpenAI() as client:
        try:
            await client.chat.completions.create(model="any", messages=prompt.messages)
            if prompt.data_source == "hangs":
                await asyncio.Event().wait()
        finally:
            Path(prompt.extra_info["note"]).write_text("closed")
    return reward


def reward(solution_str, messages, extra_info):
    return {"score": len(solution_str), "messages": len(messages), "tokens": extra_info["response_tokens"]}
