"""Decides which run folder a stored `config.yaml` refers to, after it has been copied, moved or extended."""

from pathlib import Path
from typing import Any

import yaml

# A stored config records the folder that it was written to. A run.dir that differs was edited on purpose.
STORED_IN = "stored_in"


def correct_run_dir(tree: dict[str, Any], file: Path, *, is_extended: bool) -> None:
    """Corrects `run.dir`, in place, in the settings that were read from the stored config `file`.

    A file in a run folder refers to that folder, wherever the folder has been copied or moved. A recipe that
    extends the file, or a copy of the file elsewhere, describes a new run, and so loses the old `run.dir`.
    """
    stored_in = tree.pop(STORED_IN, None)
    run = tree.get("run")
    if not isinstance(run, dict) or not run.get("dir"):
        return
    folder = _run_folder_of(file)
    # Earlier releases wrote no `stored_in`. A copy of their file keeps its run.dir, unless it is extended.
    is_edited = run["dir"] != stored_in if stored_in else not is_extended
    if folder and not is_extended:
        run["dir"] = str(folder)
    elif folder or not is_edited:
        del run["dir"]


def origin_of(run: Path) -> Path | None:
    """Returns the folder that a run was copied or moved from, if it has not trained since."""
    try:
        origin = Path(yaml.safe_load((run / "config.yaml").read_bytes())["run"]["dir"])
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return None
    return None if origin.resolve() == run.resolve() else origin


def _run_folder_of(file: Path) -> Path | None:
    """A run keeps its current config at its top, and earlier ones in `settings` and `logs/superseded-*`."""
    folder = file.parent.resolve()
    if folder.name == "settings" and file.name.startswith("until_step_"):
        return folder.parent
    if folder.parent.name == "logs" and folder.name.startswith("superseded-"):
        return folder.parents[1]
    is_run_folder = (folder / "config.yaml").is_file() and (folder / "checkpoints").is_dir()
    return folder if file.name == "config.yaml" or is_run_folder else None
