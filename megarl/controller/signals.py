"""Handles SIGTERM and Ctrl-C, so that a run can save before it stops."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager


class StopSignals:
    """SIGTERM lets the step finish. Ctrl-C acts at once, unless the trainers are computing.

    An interrupt in the middle of an update or a weight sync would leave ranks that cannot save.
    """

    sigterms_handled = 0  # by all runs of this process; a sweep starts no further run after one

    def __init__(self) -> None:
        self.terminated = False
        self.must_stop_at_once = False  # after a second Ctrl-C, while the first was waiting
        self._is_pending = self._interruptible = False

    @contextmanager
    def handled(self) -> Iterator[None]:
        with on_sigterm(self._terminate):
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                with _on_signal(signal.SIGINT, self._interrupt):
                    yield
            else:  # it is ignored, as in a background job, or the calling program handles it
                yield

    @contextmanager
    def interruptible(self) -> Iterator[None]:
        """In here, Ctrl-C raises KeyboardInterrupt at once; so does one that came earlier."""
        self._interruptible = True
        try:
            if self._is_pending:
                self._is_pending = False
                raise KeyboardInterrupt
            yield
        finally:
            self._interruptible = False

    def stop_deferring(self) -> None:
        """Lets the next Ctrl-C raise at once, wherever it comes. For a run that is already stopping."""
        self._is_pending, self._interruptible = False, True

    def _terminate(self) -> None:
        self.terminated = True
        StopSignals.sigterms_handled += 1

    def _interrupt(self) -> None:
        self.must_stop_at_once = self._is_pending
        if self._is_pending or self._interruptible:
            raise KeyboardInterrupt
        self._is_pending = True
        print("\nfinishing the update, then saving; Ctrl-C again stops at once", file=sys.stderr)


def on_sigterm(handle: Callable[[], None]) -> AbstractContextManager[None]:
    return _on_signal(signal.SIGTERM, handle)


@contextmanager
def _on_signal(number: int, handle: Callable[[], None]) -> Iterator[None]:
    """Only the main thread can handle a signal; in any other this does nothing."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(number, lambda *_: handle())
    try:
        yield
    finally:
        signal.signal(number, previous)
