"""The program of a grader process: `python -m megarl.rewards.grader_main SOCKET FUNCTION TIMEOUT`.

It reads the function's `reward.kwargs`, and says whether the function is async, or why it does not load.
Then it answers each `(job, request)` with `(job, score)`.
"""

import asyncio
import contextlib
import inspect
import socket
import sys

from megarl.errors import InputError
from megarl.rewards.functions import Reward, load_reward
from megarl.rewards.request import Request
from megarl.rewards.score import Score, failure, read_result
from megarl.sandbox import wire
from megarl.utils.env_references import resolve_references


def _serve_in_turn(channel: socket.socket, reward: Reward) -> None:
    # No event loop runs here, so the function is free to start its own.
    stream = channel.makefile("rb")
    while True:
        job, request = wire.read(stream)
        try:
            result = reward(*request)
            score = read_result(asyncio.run(result) if inspect.iscoroutine(result) else result)
        except BaseException as error:
            score = failure(error)
        channel.sendall(wire.encode((job, score)))


async def _serve_together(channel: socket.socket, reward: Reward, timeout: float) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)

    async def grade(request: Request) -> Score:
        try:
            return read_result(await reward(*request))
        except BaseException as error:
            return failure(error)

    async def answer(job: int, request: Request) -> None:
        # Not `asyncio.timeout`: a retry loop that catches everything would outlive that.
        grading = asyncio.create_task(grade(request))
        done, _ = await asyncio.wait([grading], timeout=timeout)
        grading.cancel()
        writer.write(wire.encode((job, grading.result() if done else None)))

    async with asyncio.TaskGroup() as tasks:
        while True:
            tasks.create_task(answer(*await wire.receive(reader)))


def main(descriptor: str, spec: str, timeout: str) -> None:
    channel = socket.socket(fileno=int(descriptor))
    channel.set_inheritable(False)  # or a program that the function starts would hide this one's death
    with channel.makefile("rb") as stream:  # no job follows before the reply, so none is lost in its buffer
        kwargs = wire.read(stream)
    try:
        reward = load_reward(spec, resolve_references(kwargs, "reward.kwargs"))
    except InputError as error:
        channel.sendall(wire.encode(str(error)))
        return
    channel.sendall(wire.encode(reward.is_async))
    with contextlib.suppress(EOFError, ConnectionError):
        if reward.is_async:
            asyncio.run(_serve_together(channel, reward, float(timeout)))
        else:
            _serve_in_turn(channel, reward)


if __name__ == "__main__":
    main(*sys.argv[1:])
