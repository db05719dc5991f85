"""Checks for `megarl doctor` that end in each way that a real one can."""

import ctypes
import os
import subprocess
import time

from megarl.checks.finding import require_below


def passes(config, folder):
    return f"colour {os.environ['COLOUR']}, {config.run.steps} steps"


def is_wrong(config, folder):
    return require_below(0.1, {"output error": 0.01, "gradient error": float("nan")})


def raises(config, folder):
    import no_such_library  # noqa: F401


def crashes(config, folder):
    ctypes.string_at(0)


def quits(config, folder):
    os._exit(0)


def hangs(config, folder):
    engine = subprocess.Popen(["sleep", "600"], start_new_session=True)
    (folder / "pid").write_text(str(engine.pid))
    time.sleep(600)
