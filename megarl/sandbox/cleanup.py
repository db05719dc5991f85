"""Helpers for a program inside a sandbox process: stopping a job early, and checking what it left behind."""

import asyncio
import contextlib
import os
import signal
import threading
from collections.abc import Awaitable
from concurrent.futures import ThreadPoolExecutor

_WAIT_SECONDS = 0.05  # for tasks and threads that are about to end


async def cancel_on_sigint[T](work: Awaitable[T]) -> T:
    """Awaits `work`, and cancels it if the parent calls `SandboxProcess.interrupt`."""
    task = asyncio.current_task()
    assert task is not None
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGINT, task.cancel)
    try:
        return await work
    finally:
        loop.add_signal_handler(signal.SIGINT, lambda: None)
        while task.cancelling():  # the same task goes on to serve the next request
            task.uncancel()


async def is_process_clean() -> bool:
    """Says whether the last job left no task, thread or child process that could disturb the next one."""
    loop = asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor())  # the old executor's waiting threads end with it
    if tasks := asyncio.all_tasks() - {asyncio.current_task()}:
        await asyncio.wait(tasks, timeout=_WAIT_SECONDS)
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            with contextlib.suppress(RuntimeError, AssertionError):  # a thread that Python did not start
                thread.join(_WAIT_SECONDS)
            if thread.is_alive():
                return False
    return len(asyncio.all_tasks()) == 1 and not _has_children()


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True
