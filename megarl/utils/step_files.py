"""Names the files and folders that a run keeps for a step, and finds them again."""

import re
from pathlib import Path


def step_name(step: int) -> str:
    return f"step_{step:06}"


def by_step(folder: Path, suffix: str = "", *, prefix: str = "") -> dict[int, Path]:
    """The folder's entries named `step_N`, in order. Others, such as `step_000050_best`, are the user's."""
    pattern = re.compile(f"{re.escape(prefix)}step_([0-9]+){re.escape(suffix)}")
    found = {int(match[1]): path for path in folder.glob("*") if (match := pattern.fullmatch(path.name))}
    return dict(sorted(found.items()))
