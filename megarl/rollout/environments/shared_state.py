"""Notices an environment that counts on sharing variables, which in a process of its own it cannot."""

import asyncio
import inspect
import itertools
import sys
import threading
from collections import deque
from typing import Any

_COORDINATORS = (
    *(asyncio.Lock, asyncio.Semaphore, asyncio.Queue, asyncio.Event, asyncio.Condition, asyncio.Barrier),
    *(threading.Semaphore, threading.Barrier),
)
_MOST_ITEMS = 1000  # of a larger container, only the length is compared


class SharedState:
    """The variables of a class and of its module, one level deep."""

    def __init__(self, cls: Any) -> None:
        self._owners = [
            sys.modules.get(cls.__module__),
            *(inspect.getmro(cls) if inspect.isclass(cls) else ()),
        ]
        self._before = self._read()

    def in_use(self) -> list[str]:
        """The names of those that have changed, or that hold a lock or the like."""
        return sorted(
            name
            for name, (value, summary, items) in self._read().items()
            if isinstance(value, _COORDINATORS) or not self._is_unchanged(name, value, summary, items)
        )

    def _is_unchanged(self, name: str, value: Any, summary: Any, items: list[Any]) -> bool:
        if name not in self._before:
            return False
        old_value, old_summary, old_items = self._before[name]
        same_items = all(a is b for a, b in zip(items, old_items, strict=False))
        return value is old_value and summary == old_summary and same_items

    def _read(self) -> dict[str, tuple[Any, Any, list[Any]]]:
        variables = (item for owner in self._owners if owner for item in list(vars(owner).items()))
        return {name: (value, *_contents(value)) for name, value in variables if not name.startswith("__")}


def _contents(value: Any) -> tuple[Any, list[Any]]:
    if isinstance(value, itertools.count):
        return repr(value), []
    if isinstance(value, dict | list | set | deque):
        items = value.values() if isinstance(value, dict) else value
        return len(value), list(itertools.islice(items, _MOST_ITEMS))
    return None, []
