import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOL = ROOT / "tools" / "gpu_lines.py"
SOURCE = """\
class Reader:
    def read(self, path):
        "Ran."
        try:
            check(path)
        except OSError:
            log(path)
        if not path:
            raise ValueError(path)
        if fast():
            launch(path)

def on_device(x):
    if x.is_cuda:
        raise ValueError(x)

def never_called(x):
    raise ValueError(x)

def reviewed(x):
    return x
"""


def test_a_line_counts_unless_there_is_a_reason():
    tool = runpy.run_path(str(TOOL))
    lines = tool["classify"]("a.py", SOURCE, {6, 7, 9, 11, 15, 18, 21}, {"a.py:reviewed"})
    assert {(line.function, line.number): line.kind for line in lines} == {
        ("a.py:Reader.read", 6): tool["ERRORS"],
        ("a.py:Reader.read", 7): tool["ERRORS"],
        ("a.py:Reader.read", 9): tool["ERRORS"],
        ("a.py:Reader.read", 11): tool["GPU"],
        ("a.py:on_device", 15): tool["GPU"],
        ("a.py:never_called", 18): tool["GPU"],
        ("a.py:reviewed", 21): tool["LISTED"],
    }


@pytest.mark.slow
def test_the_last_lines_of_a_killed_process_are_measured(tmp_path):
    env = os.environ | {"MEGARL_COVERAGE": str(tmp_path), "PYTHONPATH": str(ROOT)}
    program = "import os; from megarl.checks.doctor import finding; finding.require_below(1, {})"
    program += "; os.kill(os.getpid(), 9)"
    measured = env | {"COVERAGE_PROCESS_START": str(ROOT / ".coveragerc")}
    assert subprocess.run([sys.executable, "-c", program], env=measured).returncode == -signal.SIGKILL

    env.pop("COVERAGE_PROCESS_START", None)
    report = subprocess.run([sys.executable, TOOL, "report"], env=env, capture_output=True, text=True)
    assert report.returncode == 1, report.stderr
    assert 'raise RunError(f"wrong result: {described}' in report.stdout
    assert "return described\n" not in report.stdout
    assert "megarl/controller/loop.py:<module>" in report.stdout  # never imported
