"""What the command `export` does."""

import shutil
import tempfile
from pathlib import Path

from safetensors import SafetensorError

from megarl.config.model import ModelConfig
from megarl.controller.checkpoints import MODEL_FILES, list_checkpoints, read_state
from megarl.controller.folder import step_of
from megarl.errors import InputError, RunError
from megarl.writing import writing


def export(run: Path, out: Path, step: int | None = None, shard_bytes: int = 5 * 10**9) -> Path:
    """Writes the newest or the chosen checkpoint as a Hugging Face folder. Returns that checkpoint."""
    from megarl.training.export import export_weights

    checkpoints = {step_of(path): path for path in list_checkpoints(run)}
    if not checkpoints:
        raise InputError(f"{run} has no checkpoint")
    if step is not None and step not in checkpoints:
        raise InputError(f"--step: {run} has checkpoints of the steps {list(checkpoints)}, not of {step}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder")
    checkpoint = checkpoints[max(checkpoints) if step is None else step]
    settings = ModelConfig(**read_state(checkpoint)["config"]["model"])
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    with writing(out), tempfile.TemporaryDirectory(dir=out.absolute().parent, prefix=".export-") as scratch:
        partial = shutil.copytree(checkpoint / MODEL_FILES, Path(scratch) / "model")
        try:
            export_weights(checkpoint / "actor", partial, shard_bytes, settings)
        except SafetensorError as error:  # its report of a full disk
            raise RunError(f"{out}: cannot be written: {error}") from None
        partial.rename(out.absolute())
    return checkpoint
