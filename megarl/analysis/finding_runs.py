"""Finds the runs in a folder, and the run that a file belongs to."""

from pathlib import Path


def is_run(path: Path) -> bool:
    """True from its start, before it has a config or a step."""
    return (path / "logs").is_dir() or (path / "metrics.jsonl").exists()


def seeds_in(arm: Path) -> list[Path]:
    return sorted(filter(is_run, arm.glob("seed-*")), key=lambda run: (len(run.name), run.name))


def arms_in(sweep: Path) -> list[Path]:
    return sorted(folder for folder in sweep.glob("*/") if seeds_in(folder))


def runs_in(path: Path) -> list[Path]:
    """Those of a sweep, or of one of its arms. Any other path stands for itself."""
    if (path / "metrics.jsonl").exists():
        return [path]
    return [run for arm in (path, *arms_in(path)) for run in seeds_in(arm)] or [path]


def run_of(path: Path) -> Path | None:
    """The folder whose settings these rollouts were trained under; None for a bare file."""
    path = path.resolve()
    folder = path if path.is_dir() else path.parent
    runs = [path] + ([folder.parent] if folder.name == "rollouts" else [])
    return next((run for run in runs if (run / "config.yaml").is_file()), None)
