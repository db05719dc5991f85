"""Checks and stores the images of a stream of prompts, on several threads. Few rows are in memory at once."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from megarl.chat.images import ImageError, ImageStore
from megarl.chat.messages import images_of, with_images
from megarl.data.formats.rows import BadRow, Location
from megarl.data.prompt import Prompt

_MAX_THREADS = 32
_ROWS_PER_THREAD = 4

type _Row = tuple[Location, Prompt]


def with_stored_images(rows: Iterator[_Row], store: ImageStore, folder: Path) -> Iterator[_Row]:
    """Yields the rows in order, each image replaced by its path. A relative path starts at `folder`."""

    def store_images(location: Location, prompt: Prompt) -> _Row:
        try:
            messages = with_images(prompt.messages, lambda source: store.add(source, base=folder))
        except ImageError as error:
            raise BadRow(location, str(error)) from None
        return location, replace(prompt, messages=messages)

    threads = min(len(os.sched_getaffinity(0)), _MAX_THREADS)
    pending: deque[Future[_Row]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for location, prompt in rows:
            if not pending and not images_of(prompt.messages):
                yield location, prompt
                continue
            pending.append(pool.submit(store_images, location, prompt))
            if len(pending) > threads * _ROWS_PER_THREAD:
                yield pending.popleft().result()
        for future in pending:
            yield future.result()
