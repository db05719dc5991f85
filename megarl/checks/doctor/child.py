"""The process that runs one check, and the further processes that a check may start.

Usage: `python -m megarl.checks.doctor.child MODULE:FUNCTION RESULT_FILE`, with the pickled config on stdin.
"""

import faulthandler
import pickle
import pkgutil
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from megarl.errors import RunError


def main(function: str, result_file: Path) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2, all_threads=False, chain=True)  # shows where a check hangs
    config = pickle.load(sys.stdin.buffer)
    try:
        text = pkgutil.resolve_name(function)(config, result_file.parent)
    except Exception as error:
        text = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
        result_file.write_text(text.strip(), encoding="utf-8")
        raise
    result_file.write_text(text, encoding="utf-8")


def in_new_processes[T](count: int, function: Callable[..., T], *args: Any) -> T:
    """Calls `function(rank, *args)` in `count` processes. Returns rank 0's result, which must be small."""
    import torch.multiprocessing

    results = torch.multiprocessing.get_context("spawn").SimpleQueue()
    try:
        torch.multiprocessing.spawn(_run_rank, (results, function, args), nprocs=count)
    except torch.multiprocessing.ProcessRaisedException as error:
        # The message is a whole traceback, which the log already has.
        raise RunError(str(error).strip().splitlines()[-1]) from error
    return results.get()


def _run_rank(rank: int, results: Any, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    result = function(rank, *args)
    if rank == 0:
        results.put(result)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
