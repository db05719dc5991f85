"""Runs a reward function inside a sandbox process, which is then called a grader.

The first request is empty, and has the process load the function. The reply is `(is_async, takes_group)`, or
an error message. Each later request is a job: `(job id, reward requests)`, which gets `(job id, scores)`. A
job is one call of the function, so it holds a whole group or a single sample.
"""

import asyncio
import contextlib
import importlib
import inspect
import signal
import socket
from typing import Any, BinaryIO

from megarl.errors import InputError
from megarl.rewards import RewardRequest
from megarl.rewards.builtin import BUILTIN_REWARDS
from megarl.rewards.functions import RewardFunction, load_reward
from megarl.rewards.score import Score, failure, read_group_results, read_result
from megarl.sandbox import wire
from megarl.utils.env_references import resolve_references


def timeout_failure(timeout: float) -> Score:
    return failure(f"the reward function took more than reward.timeout ({timeout:g} s)")


class GraderHost:
    """The sandbox program for reward functions.

    A user's file is imported in each process after the fork, because reward files often start threads, open
    connections or load a model onto a GPU on import, and none of those survive a fork.
    """

    def __init__(self, spec: str, kwargs: dict[str, Any], timeout: float) -> None:
        self._spec = spec
        self._kwargs = kwargs
        self._timeout = timeout
        if spec in BUILTIN_REWARDS:  # these are safe to fork, so all processes share one import
            with contextlib.suppress(ImportError):  # which `serve` reports
                importlib.import_module(BUILTIN_REWARDS[spec].function.partition(":")[0])

    def serve(self, channel: socket.socket) -> None:
        # Programs that the function starts would inherit the sandbox's ignoring of SIGINT.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stream = channel.makefile("rb")
        wire.read(stream)
        try:
            kwargs = resolve_references(self._kwargs, "reward.kwargs")
            function = load_reward(self._spec, kwargs, self._timeout)
        except InputError as error:
            channel.sendall(wire.encode(str(error)))
            signal.pause()  # the pool reads the message, and then ends this process
        channel.sendall(wire.encode((function.is_async, function.takes_group)))
        if function.is_async:
            asyncio.run(self._serve_concurrently(channel, function))
        else:
            self._serve_one_by_one(channel, stream, function)

    def _serve_one_by_one(self, channel: socket.socket, stream: BinaryIO, function: RewardFunction) -> None:
        # No event loop runs here, so the function is free to start its own.
        while True:
            job, requests = wire.read(stream)
            try:
                result = _call(function, requests)
                if inspect.iscoroutine(result):
                    result = asyncio.run(result)
                scores = _read(function, result, requests)
            except BaseException as error:
                scores = [failure(error)] * len(requests)
            channel.sendall(wire.encode((job, scores)))

    async def _serve_concurrently(self, channel: socket.socket, function: RewardFunction) -> None:
        reader, writer = await asyncio.open_connection(sock=channel)

        async def grade(requests: list[RewardRequest]) -> list[Score]:
            try:
                return _read(function, await _call(function, requests), requests)
            except BaseException as error:
                return [failure(error)] * len(requests)

        async def reply(job: int, requests: list[RewardRequest]) -> None:
            # Not `asyncio.timeout`: a retry loop that catches every exception would outlive that.
            grading = asyncio.create_task(grade(requests))
            done, _ = await asyncio.wait([grading], timeout=self._timeout)
            grading.cancel()
            scores = grading.result() if done else [timeout_failure(self._timeout)] * len(requests)
            writer.write(wire.encode((job, scores)))

        async with asyncio.TaskGroup() as tasks:
            while True:
                tasks.create_task(reply(*await wire.receive(reader)))


def _call(function: RewardFunction, requests: list[RewardRequest]) -> Any:
    return function.call(requests if function.takes_group else requests[0])


def _read(function: RewardFunction, result: Any, requests: list[RewardRequest]) -> list[Score]:
    return read_group_results(result, len(requests)) if function.takes_group else [read_result(result)]
