"""Waits for many blocking calls at once, in a way that can be given up if one of them never returns."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, wait

CHECK_SECONDS = 1.0  # between two checks that the other side is still alive


def call_concurrently[R](
    calls: Iterable[Callable[[], R]], check: Callable[[], None] = lambda: None
) -> list[R]:
    """Runs the calls on threads and returns their results, in order. Calls `check` every `CHECK_SECONDS`.

    The first error, from a call or from `check`, ends the wait. The other calls may then never return, as
    when an engine waits in NCCL for a peer that has died. So they run on daemon threads, and not in a
    `ThreadPoolExecutor`, whose threads Python would wait for before it exits.
    """
    futures = [_on_daemon_thread(call) for call in calls]
    while True:
        done, pending = wait(futures, CHECK_SECONDS, FIRST_EXCEPTION)
        for future in futures:
            if future in done:
                future.result()
        if not pending:
            return [future.result() for future in futures]
        check()


def rate_limited(check: Callable[[], None]) -> Callable[[], None]:
    """Wraps `check` so that it runs at most once every `CHECK_SECONDS`, however often it is called."""
    due = time.monotonic() + CHECK_SECONDS

    def check_if_due() -> None:
        nonlocal due
        if time.monotonic() >= due:
            check()
            due = time.monotonic() + CHECK_SECONDS

    return check_if_due


def _on_daemon_thread[R](call: Callable[[], R]) -> Future[R]:
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
