"""Messages between a process that runs a user's code and its parent: a length, then a pickle."""

import asyncio
import pickle
from typing import Any, BinaryIO

_HEADER_BYTES = 8


def encode(message: Any) -> bytes:
    body = pickle.dumps(message)
    return len(body).to_bytes(_HEADER_BYTES) + body


def read(stream: BinaryIO) -> Any:
    """Raises EOFError once the other side has gone."""
    return pickle.loads(stream.read(int.from_bytes(stream.read(_HEADER_BYTES))))


async def receive(stream: asyncio.StreamReader) -> Any:
    """Raises EOFError once the other side has gone."""
    return pickle.loads(await stream.readexactly(int.from_bytes(await stream.readexactly(_HEADER_BYTES))))
