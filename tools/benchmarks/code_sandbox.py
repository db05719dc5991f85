"""Measures what one test of the `code` reward costs, beside the start of a Python that does nothing."""

import statistics
import subprocess
import time
from collections.abc import Callable

from megarl.rewards.code.reward import CodeReward, CodeSettings
from megarl.sandbox.untrusted.mounts import PYTHON

ROUNDS = 100


def main() -> None:
    reward = CodeReward(CodeSettings())

    def grade(program: str, tests: object) -> None:
        assert reward(program, tests, {}, timeout=60)["score"] == 1

    function = "def same(x): return x"
    parts: dict[str, Callable[[], object]] = {
        "Python alone": lambda: subprocess.run([PYTHON, "-S", "-c", "pass"], env={}, check=True),
        "stdin": lambda: grade("print(input())", {"inputs": ["1"], "outputs": ["1"]}),
        "fn_name": lambda: grade(function, {"fn_name": "same", "inputs": [[1]], "outputs": [1]}),
        "asserts": lambda: grade(function, "assert same(1) == 1"),
    }
    milliseconds: dict[str, list[float]] = {name: [] for name in parts}
    for _ in range(ROUNDS):  # in turns, so that other load weighs on all alike
        for name, part in parts.items():
            start = time.perf_counter()
            part()
            milliseconds[name].append((time.perf_counter() - start) * 1000)
    for name, times in milliseconds.items():
        print(f"{name}: {statistics.median(times):.1f} ms ({min(times):.1f} to {max(times):.1f})")


if __name__ == "__main__":
    main()
