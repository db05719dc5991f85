import subprocess
import sys

import pytest

pytestmark = pytest.mark.workers

PROGRAM = """
import signal, time
from megarl.cli.main import app, main

class Interrupted:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

@app.command()
def wait():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    Interrupted()
    time.sleep(20)

main()
"""


def test_ctrl_c_inside_a_finalizer_still_ends_the_command():
    result = subprocess.run([sys.executable, "-c", PROGRAM, "wait"], capture_output=True, text=True)
    assert result.returncode == 130 and "Traceback" not in result.stderr
