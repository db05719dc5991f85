"""`python -m megarl.checks.doctor.child FUNCTION ANSWER_FILE`: runs one check. Its config is on stdin."""

import faulthandler
import pickle
import pkgutil
import signal
import sys
from pathlib import Path

from megarl.errors import RunError


def main(function: str, answer: Path) -> None:
    faulthandler.enable()
    faulthandler.register(signal.SIGUSR2, all_threads=False, chain=True)  # shows where a check hangs
    config = pickle.load(sys.stdin.buffer)
    try:
        text = pkgutil.resolve_name(function)(config, answer.parent)
    except Exception as error:
        text = str(error) if isinstance(error, RunError) else f"{type(error).__name__}: {error}"
        answer.write_text(text.strip(), encoding="utf-8")
        raise
    answer.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
