"""The format of messages between a sandbox process and its caller: a length, followed by a pickle."""

import asyncio
import pickle
from typing import Any, BinaryIO

_HEADER_BYTES = 8


def encode(message: Any) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(_HEADER_BYTES) + body


def read(stream: BinaryIO) -> Any:
    """Blocks until the next message arrives. Raises EOFError if the other side has gone."""
    size = int.from_bytes(stream.read(_HEADER_BYTES))
    return pickle.loads(stream.read(size))


async def receive(stream: asyncio.StreamReader) -> Any:
    """Awaits the next message. Raises EOFError if the other side has gone."""
    size = int.from_bytes(await stream.readexactly(_HEADER_BYTES))
    return pickle.loads(await stream.readexactly(size))
