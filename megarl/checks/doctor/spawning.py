"""Further processes, for the checks that need more than one."""

from collections.abc import Callable
from typing import Any

import torch.multiprocessing

from megarl.errors import RunError


def in_new_processes[T](count: int, function: Callable[..., T], *args: Any) -> T:
    """Calls `function(rank, *args)` in each, and gives rank 0's result, which must be small."""
    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    try:
        torch.multiprocessing.spawn(_call, (results, function, args), nprocs=count)
    except torch.multiprocessing.ProcessRaisedException as error:
        # Its message is a whole traceback, which the log keeps.
        raise RunError(str(error).strip().splitlines()[-1]) from error
    return results.get()


def _call(rank: int, results: Any, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    result = function(rank, *args)
    if rank == 0:
        results.put(result)
