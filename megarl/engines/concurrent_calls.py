"""Waits for many blocking calls at once, and can give up on them."""

import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, wait

CHECK_SECONDS = 1.0  # of waiting, between two checks that the other side is still there


def call_concurrently[R](
    calls: Iterable[Callable[[], R]], check: Callable[[], None] = lambda: None
) -> list[R]:
    """The results, in order. The first call to fail ends the wait, as does an error from `check`.

    The others may then never return: an engine waits in NCCL for a peer that has died. So they run on daemon
    threads, and not in a `ThreadPoolExecutor`, whose threads Python would wait for before it exits.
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
    """For a wait that calls back much more often than `check` should run."""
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
