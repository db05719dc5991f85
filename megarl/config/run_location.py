"""Which run folder a stored config stands for, now that it may have been copied, moved or extended."""

from pathlib import Path
from typing import Any

import yaml

# The folder that a config was stored in. A run.dir that differs from it has been edited on purpose.
STORED_IN = "stored_in"


def locate(tree: dict[str, Any], file: Path, *, is_extended: bool) -> None:
    """Sets `run.dir`, in place, in the settings that were read from a stored config.

    In a run folder, the file stands for that folder, wherever it has been copied or moved. A recipe that
    extends it, or a copy of it elsewhere, stands for a new run and gets a folder of its own.
    """
    stored_in, run = tree.pop(STORED_IN, None), tree.get("run")
    if not isinstance(run, dict) or not run.get("dir"):
        return
    folder = _run_folder(file)
    # Earlier releases wrote no `stored_in`. A copy of their file keeps its run.dir, unless it is extended.
    is_edited = run["dir"] != stored_in if stored_in else not is_extended
    if folder and not is_extended:
        run["dir"] = str(folder)
    elif folder or not is_edited:
        del run["dir"]


def origin_of(run: Path) -> Path | None:
    """The folder that a run was copied or moved from, if it has not trained since."""
    try:
        origin = Path(yaml.safe_load((run / "config.yaml").read_bytes())["run"]["dir"])
    except (OSError, yaml.YAMLError, LookupError, TypeError):
        return None
    return None if origin.resolve() == run.resolve() else origin


def _run_folder(file: Path) -> Path | None:
    folder = file.parent.resolve()
    if folder.name == "settings" and file.name.startswith("until_step_"):
        return folder.parent
    if folder.parent.name == "logs" and folder.name.startswith("superseded-"):
        return folder.parents[1]
    is_beside_a_run = (folder / "config.yaml").is_file() and (folder / "checkpoints").is_dir()
    return folder if file.name == "config.yaml" or is_beside_a_run else None
