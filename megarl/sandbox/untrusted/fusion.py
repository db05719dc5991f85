"""Runs a program on a Sandbox Fusion server, whose own setup decides how well it is confined."""

import time
from typing import Any

from megarl.sandbox.untrusted.execution import OUT_OF_TIME, Execution, Limits, SandboxError, exit_failure

GRACE_SECONDS = 30  # for the server's own work, beyond the program's time
_RETRY_PAUSES = (0.2, 1, 3)


def run(url: str, code: bytes, stdin: bytes, limits: Limits) -> Execution:
    url = url.rstrip("/").removesuffix("/run_code") + "/run_code"
    request = {
        "language": "python",
        "code": code.decode(),
        "stdin": stdin.decode(),
        "run_timeout": limits.seconds,
        "memory_limit_MB": limits.memory_mb,
    }
    for pause in _RETRY_PAUSES:
        try:
            return _try_once(url, request, limits)
        except SandboxError:
            if time.monotonic() + pause + limits.seconds >= limits.deadline:
                raise
        time.sleep(pause)
    return _try_once(url, request, limits)


def _try_once(url: str, request: dict[str, Any], limits: Limits) -> Execution:
    import requests  # most graders have no server to call

    seconds_left = limits.deadline - time.monotonic()
    if seconds_left <= 0:
        return Execution(failure=OUT_OF_TIME)
    patience = limits.seconds + GRACE_SECONDS
    try:
        response = requests.post(url, json=request, timeout=min(seconds_left, patience))
        response.raise_for_status()
        reply = response.json()
    except requests.RequestException as error:
        if isinstance(error, requests.Timeout) and seconds_left < patience:
            return Execution(failure=OUT_OF_TIME)  # earlier programs have used up the time
        raise SandboxError(f"the Sandbox Fusion server at {url} failed: {error}") from None
    match reply:
        case {"run_result": {"status": "TimeLimitExceeded"} as result}:
            failure = OUT_OF_TIME
        case {"run_result": {"status": "Finished", "return_code": int(status)} as result}:
            failure = exit_failure(status)
        case _:
            raise SandboxError(f"the Sandbox Fusion server at {url} ran no program: {reply!s:.300}")
    return Execution(result.get("stdout") or "", result.get("stderr") or "", failure)
