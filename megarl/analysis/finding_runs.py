"""Finds the runs in a sweep's folder, and the run that a rollout file belongs to.

A sweep has a folder for each *arm*, or choice of settings. That holds a run for each seed, in `seed-N`.
"""

from collections.abc import Sequence
from pathlib import Path

from megarl.utils.files import write_atomically

_ARMS_FILE = "arms.txt"  # the names of a sweep's folders, in the order of its recipe


def is_run(path: Path) -> bool:
    """A folder counts as a run from its first moment, even before it has a config or a step."""
    return (path / "logs").is_dir() or (path / "metrics.jsonl").exists()


def record_arms(folders: Sequence[Path]) -> None:
    """Notes the order of a sweep's arms, because the first is a report's baseline."""
    sweep = folders[0].parent
    sweep.mkdir(parents=True, exist_ok=True)
    write_atomically(sweep / _ARMS_FILE, "".join(f"{folder.name}\n" for folder in folders).encode())


def arms_in(sweep: Path) -> list[Path]:
    """Returns the arms in the order of the sweep's recipe. Any others follow, by name."""
    file = sweep / _ARMS_FILE
    listed = file.read_text(encoding="utf-8", errors="replace").splitlines() if file.is_file() else []
    place = {name: index for index, name in enumerate(listed)}
    arms = [folder for folder in sweep.glob("*/") if _seeds_in(folder)]
    return sorted(arms, key=lambda arm: (place.get(arm.name, len(listed)), arm))


def runs_in(path: Path) -> list[Path]:
    """Returns the runs of a sweep or of one arm. Any other path is returned as the only item."""
    if (path / "metrics.jsonl").exists():
        return [path]
    return [run for arm in (path, *arms_in(path)) for run in _seeds_in(arm)] or [path]


def run_of(path: Path) -> Path | None:
    """Returns the run folder that holds these rollouts, or None for a file that belongs to no run."""
    path = path.resolve()
    folder = path if path.is_dir() else path.parent
    candidates = [path, folder.parent] if folder.name == "rollouts" else [path]
    return next((run for run in candidates if (run / "config.yaml").is_file()), None)


def _seeds_in(arm: Path) -> list[Path]:
    # Sorting by length first puts seed-2 before seed-10.
    return sorted(filter(is_run, arm.glob("seed-*")), key=lambda run: (len(run.name), run.name))
