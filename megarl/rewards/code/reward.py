"""The `code` reward function, and its settings."""

import json
import os
import re
import secrets
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from pydantic import Field, field_validator

from megarl.config import Config
from megarl.errors import InputError
from megarl.rewards.code import harness
from megarl.rewards.code.assert_scripts import AssertScript
from megarl.rewards.code.code_blocks import find_program, with_setup
from megarl.rewards.code.ground_truth import CallCase, Case, StdinCase, read_cases
from megarl.rewards.score import GradingError
from megarl.rewards.settings import RewardSettings
from megarl.sandbox import untrusted
from megarl.sandbox.untrusted.execution import OUT_OF_TIME
from megarl.sandbox.untrusted.fusion import GRACE_SECONDS
from megarl.sandbox.untrusted.mounts import package_paths
from megarl.utils.env_references import resolve_references, variable_of, with_variables

_HARNESS = Path(harness.__file__).read_text()
# The tests stop well before `reward.timeout`, which would mask a slow program where it should get 0.
_SHARE_OF_TIMEOUT = 0.8
_DECIMAL = re.compile(r"[-+]?[0-9]*+\.[0-9]++([eE][-+]?[0-9]++)?")
_MAX_QUOTED_CHARACTERS = 200


class CodeSettings(RewardSettings):
    test_timeout: float = Field(default=untrusted.DEFAULT_TIMEOUT, gt=0, le=86400)
    memory_mb: int = Field(default=untrusted.DEFAULT_MEMORY_MB, ge=64, le=2**24)
    packages: list[str] = Field(default=list(untrusted.DEFAULT_PACKAGES), strict=False)
    sandbox_fusion_url: str | None = None

    def check(self, config: Config) -> None:
        # With less time, a server that hangs could not be told from a program that does.
        needed = (self.test_timeout + GRACE_SECONDS) / _SHARE_OF_TIMEOUT
        if self.sandbox_fusion_url and self.timeout(config) <= needed:
            raise InputError(f"reward.timeout: must be above {needed:g} with a Sandbox Fusion server")

    def check_node(self, config: Config) -> None:
        variables = with_variables(os.environ, config.cluster.env, "cluster.env")
        url = resolve_references(self.sandbox_fusion_url, "reward.kwargs.sandbox_fusion_url", variables)
        if "packages" in self.model_fields_set and not url:
            for name in self.packages:
                if not package_paths(name):
                    raise InputError(f"reward.kwargs.packages: no package can be imported as {name!r}")
        try:
            untrusted.check_sandbox(self.memory_mb, self.packages, url)
        except untrusted.SandboxError as error:
            if url:
                raise InputError(f"reward.kwargs.sandbox_fusion_url: {error}") from None
            raise InputError(
                f"reward.function: code runs programs only in a sandbox, and {error}. "
                "Or name a Sandbox Fusion server in reward.kwargs.sandbox_fusion_url"
            ) from None

    def check_answer(self, answer: Any, extra_info: dict[str, Any]) -> None:
        read_cases(answer, extra_info, self.packages)

    def default_timeout(self) -> float:
        return 120.0  # a problem may have hundreds of tests

    @field_validator("sandbox_fusion_url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        parts = urlsplit(url)
        if not (variable_of(url) or (parts.scheme in ("http", "https") and parts.hostname)):
            raise ValueError("must be an address such as http://localhost:8080/run_code")
        return url


class CodeReward:
    """Stops at the first test that fails, so a program that hangs costs the time of one test."""

    def __init__(self, settings: CodeSettings) -> None:
        self._settings = settings

    def __call__(
        self, solution_str: str, ground_truth: Any, extra_info: dict[str, Any], timeout: float
    ) -> dict[str, Any]:
        deadline = time.monotonic() + timeout * _SHARE_OF_TIMEOUT
        try:
            cases = read_cases(ground_truth, extra_info, self._settings.packages)
        except ValueError as error:  # a replay's rows have not been checked
            raise GradingError(str(error)) from None
        truncated = bool(extra_info.get("truncated"))
        program = find_program(solution_str, truncated=truncated, names=_names_tested(cases[0]))
        if not program:
            return _result("the response has no program")
        program = with_setup(program)
        for number, case in enumerate(cases, 1):
            if failure := self._try(program, case, deadline):
                return _result(f"test {number} of {len(cases)}: {failure}", timed_out=failure == OUT_OF_TIME)
        return _result()

    def _try(self, program: str, case: Case, deadline: float) -> str:
        """Returns why the program fails this test, or "" if it passes."""
        if isinstance(case, StdinCase):
            execution = self._run(program, case.stdin, deadline)
            is_right = outputs_match(execution.stdout, case.expected)
        else:
            password = secrets.token_hex()
            job: dict[str, Any] = {"program": program, "names": _names_tested(case), "password": password}
            if isinstance(case, CallCase):
                job |= {"arguments": case.arguments, "accepted": case.accepted}
            else:
                job["script"] = case.source
            execution = self._run(_HARNESS, json.dumps(harness.encode(job)), deadline)
            is_right = password in execution.stdout
        if execution.failure.startswith("exit status"):
            last_line = execution.stderr.rstrip().rpartition("\n")[2]
            return f"{execution.failure}: {last_line[:_MAX_QUOTED_CHARACTERS]}".removesuffix(": ")
        return execution.failure or ("" if is_right else "wrong answer")

    def _run(self, code: str, stdin: str, deadline: float) -> untrusted.Execution:
        settings = self._settings
        try:
            return untrusted.run_python(
                code,
                stdin,
                timeout=settings.test_timeout,
                memory_mb=settings.memory_mb,
                packages=settings.packages,
                sandbox_fusion_url=settings.sandbox_fusion_url,
                deadline=deadline,
            )
        except untrusted.SandboxError as error:
            raise GradingError(str(error)) from None


def outputs_match(actual: str, expected: str) -> bool:
    """Compares word by word. Only an expected number with a decimal point has a tolerance."""
    expected_words = expected.split()
    actual_words = actual.split(maxsplit=len(expected_words))  # a flood is not split up
    return len(actual_words) == len(expected_words) and all(map(_words_match, actual_words, expected_words))


def _words_match(actual: str, expected: str) -> bool:
    if actual == expected:
        return True
    try:
        return bool(_DECIMAL.fullmatch(expected)) and harness.is_close(float(actual), float(expected))
    except ValueError:
        return False


def _names_tested(case: Case) -> list[str]:
    if isinstance(case, AssertScript):
        return case.names
    return [case.function] if isinstance(case, CallCase) else []


def _result(failure: str = "", *, timed_out: bool = False) -> dict[str, Any]:
    result = {"score": float(not failure), "accuracy": not failure, "timed_out": timed_out}
    return result | {"failure": failure} if failure else result
