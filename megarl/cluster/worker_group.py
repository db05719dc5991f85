"""Groups of Ray actors that each host one object. A failure is reported with its rank and last log lines."""

import faulthandler
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Concatenate

from megarl.errors import InputError, RunError, WorkerLost
from megarl.utils.fast_imports import speed_up_imports
from megarl.utils.files import allow_many_open_files

_GRACE_SECONDS = 1.0  # in which the cause of a failure may still surface after its effects
_STUCK_SECONDS = 60  # when a run stops, a worker that is still busy after this long counts as stuck
_POLL_SECONDS = 0.05  # between two calls of `while_waiting`
# Torch's errors for a failed link or device.
_HARDWARE_ERRORS = ("AcceleratorError", "DistBackendError", "DistNetworkError", "DistStoreError")
_TAIL_BYTES = 2**16
# A warning as Python prints it: a message of a few lines, and then the line of source, indented by two.
_PYTHON_WARNING = re.compile(
    r"^.*?\S:\d+: \w*Warning: .*\n(?:(?:(?!Traceback|Fatal|\S*Error).*\n){0,8}?  (?!File )\S.*\n)?",
    re.MULTILINE,
)


def log_tail(path: Path, lines: int = 15) -> str:
    """Returns the end of a log for an error message, without Python's warnings, which would fill it."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - _TAIL_BYTES))
            tail = _PYTHON_WARNING.sub("", file.read().decode(errors="replace")).splitlines()[-lines:]
    except OSError:
        return f"Its log, {path}, cannot be read."
    if not tail:
        return f"Its log, {path}, holds no error."
    return "\n".join([f"The end of {path}:", *(f"  {line[:300]}" for line in tail)])


def _prepare_process() -> None:
    """Raises the limit on open files and restores HOME, for this worker and the engines that it starts."""
    allow_many_open_files()
    # Ray runs under a throwaway HOME, where compiled kernels would be lost with each job.
    if home := os.environ.get("MEGARL_HOME"):
        os.environ["HOME"] = home


class _RayActor:
    """Hosts one object, and sends everything that its process prints to a log file."""

    def __init__(self, log: Path) -> None:
        log.parent.mkdir(parents=True, exist_ok=True)
        sys.stdout = sys.stderr = log.open("a", buffering=1, errors="backslashreplace")
        for descriptor in (1, 2):
            os.dup2(sys.stdout.fileno(), descriptor)
        faulthandler.enable()
        _prepare_process()
        speed_up_imports()
        threading.Thread(target=self._touch_log_forever, args=(log,), daemon=True).start()
        self._hosted: Any = None

    @staticmethod
    def _touch_log_forever(log: Path) -> None:
        """Updates the log's time. Among ranks stuck in a collective, the frozen one has the oldest log."""
        while True:
            with suppress(OSError):
                os.utime(log)
            time.sleep(1)

    def build(self, factory: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        with _logging_errors():
            self._hosted = factory(*args, **kwargs)

    def call(self, method: str, /, *args: Any, **kwargs: Any) -> Any:
        with _logging_errors():
            return getattr(self._hosted, method)(*args, **kwargs)


@contextmanager
def _logging_errors() -> Iterator[None]:
    try:
        yield
    except BaseException:
        traceback.print_exc()
        raise


@dataclass(frozen=True)
class Call[R]:
    """A call that has been submitted to a worker, and will return an `R`."""

    rank: int
    reference: Any  # a `ray.ObjectRef`


class WorkerGroup[T]:
    """Workers that each host a `T`. A call names the method itself, as in `group.call(Host.describe)`."""

    def __init__(self, role: str, specs: Sequence[dict[str, Any]], logs: Path, timeout: float) -> None:
        """Starts a worker for each of `specs`, which are Ray's actor options."""
        import ray

        self.role, self._timeout = role, timeout
        self._has_failed = False
        self._logs = [logs / f"{role}-{rank}.log" for rank in range(len(specs))]
        actor = ray.remote(_RayActor)
        self._actors = [
            actor.options(**{"num_cpus": 0} | spec).remote(log)
            for spec, log in zip(specs, self._logs, strict=True)
        ]

    def __len__(self) -> int:
        return len(self._actors)

    def build[**P](
        self, rank: int, factory: Callable[P, object], /, *args: P.args, **kwargs: P.kwargs
    ) -> Call[None]:
        """Starts constructing `factory(*args, **kwargs)`, the object that this rank hosts."""
        return Call(rank, self._actors[rank].build.remote(factory, *args, **kwargs))

    def submit[**P, R](
        self, rank: int, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> Call[R]:
        return Call(rank, self._actors[rank].call.remote(method.__name__, *args, **kwargs))

    def submit_all[**P, R](
        self, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[Call[R]]:
        return [self.submit(rank, method, *args, **kwargs) for rank in range(len(self))]

    def call[**P, R](
        self, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> list[R]:
        return self.wait(self.submit_all(method, *args, **kwargs))

    def call_one[**P, R](
        self, rank: int, method: Callable[Concatenate[T, P], R], /, *args: P.args, **kwargs: P.kwargs
    ) -> R:
        return self.wait([self.submit(rank, method, *args, **kwargs)])[0]

    def ready[R](self, calls: Sequence[Call[R]], seconds: float) -> list[Call[R]]:
        """Returns the calls that have ended, after waiting up to `seconds` for the first."""
        import ray

        references = [call.reference for call in calls]
        if seconds:
            ray.wait(references, timeout=seconds)
        done = set(ray.wait(references, num_returns=len(references), timeout=0)[0])
        return [call for call in calls if call.reference in done]

    def wait[R](self, calls: Sequence[Call[R]], while_waiting: Callable[[], None] | None = None) -> list[R]:
        """Returns the results in the order of `calls`. Raises as soon as one rank fails or times out.

        `while_waiting` is called about twenty times a second until then.
        """
        import ray

        deadline = time.monotonic() + self._timeout
        pending = [call.reference for call in calls]
        results = {}
        while pending:
            left = max(0, deadline - time.monotonic())
            done, pending = ray.wait(pending, timeout=min(left, _POLL_SECONDS) if while_waiting else left)
            if not done and while_waiting and left:
                while_waiting()
                continue
            if not done:
                self._has_failed = True
                raise self._timeout_error([call.rank for call in calls if call.reference not in results])
            try:
                results[done[0]] = ray.get(done[0])
            except ray.exceptions.RayError as error:
                self._has_failed = True
                raise self._diagnose_failure(calls, done[0], error) from None
        return [results[call.reference] for call in calls]

    def check_alive(self) -> None:
        """Raises if a worker has died. One that is busy is not waited for."""
        import ray

        pings = self._ping()
        ray.wait([ping.reference for ping in pings], num_returns=len(pings), timeout=_GRACE_SECONDS)
        self.wait(self.ready(pings, 0))

    def is_healthy(self) -> bool:
        """Returns whether no call has failed so far, and every worker is alive and not stuck in a call."""
        import ray

        if self._has_failed:
            return False
        try:
            ray.get([ping.reference for ping in self._ping()], timeout=_STUCK_SECONDS)
        except ray.exceptions.RayError:
            return False
        return True

    def stop(self) -> None:
        import ray

        for actor in self._actors:
            ray.kill(actor)

    def log_tail(self, rank: int) -> str:
        return log_tail(self._logs[rank])

    def _ping(self) -> list[Call[bool]]:
        """Submits an empty call to each worker, which is answered after the calls that it already has."""
        return [Call(rank, actor.__ray_ready__.remote()) for rank, actor in enumerate(self._actors)]

    def _timeout_error(self, ranks: list[int]) -> RunError:
        def last_sign_of_life(rank: int) -> float:
            return self._logs[rank].stat().st_mtime if self._logs[rank].exists() else 0

        rank = min(ranks, key=last_sign_of_life)
        waiting = f" (nor did {len(ranks) - 1} other ranks)" if len(ranks) > 1 else ""
        return WorkerLost(
            f"{self.role} rank {rank} did not answer within cluster.timeout, {self._timeout:g} s{waiting}. "
            + log_tail(self._logs[rank])
        )

    def _diagnose_failure(self, calls: Sequence[Call[Any]], first: Any, error: Any) -> Exception:
        """Returns the error to raise for the failed call `first`. A dead rank is blamed before any other."""
        import ray

        rank = next(call.rank for call in calls if call.reference == first)
        cause = getattr(error, "cause", error)
        if isinstance(cause, InputError):
            return InputError(str(cause))
        # When a rank dies its peers lose their connections, and may say so first.
        ray.wait([call.reference for call in calls], num_returns=len(calls), timeout=_GRACE_SECONDS)
        for other in calls:
            try:
                ray.get(other.reference, timeout=0)
            except (ray.exceptions.RayActorError, ray.exceptions.OutOfMemoryError) as death:
                how = "ran out of host memory" if "memory" in type(death).__name__.lower() else "died"
                if "ping timeout" in str(death):  # Ray gives up on a silent process after a minute
                    how = "did not answer Ray: it is frozen or out of reach"
                return WorkerLost(f"{self.role} rank {other.rank} {how}. {self.log_tail(other.rank)}")
            except ray.exceptions.RayError:
                continue
        what = str(cause) if isinstance(cause, RunError) else f"{type(cause).__name__}: {cause}"
        error_type = WorkerLost if type(cause).__name__ in _HARDWARE_ERRORS else RunError
        return error_type(f"{self.role} rank {rank} failed: {what}\n{log_tail(self._logs[rank])}")
