"""What the command `export` does."""

import logging
import shutil
import tempfile
from pathlib import Path

from safetensors import SafetensorError

from megarl.config.model import ModelConfig
from megarl.config.trainer import ActorConfig
from megarl.controller.checkpoints import MODEL_FILES, list_checkpoints, read_state
from megarl.controller.folder import step_of
from megarl.errors import InputError, RunError
from megarl.models.adapters import Lora
from megarl.models.reading import read_architecture
from megarl.writing import writing

log = logging.getLogger(__name__)


def export(
    run: Path, out: Path, step: int | None = None, shard_bytes: int = 5 * 10**9, *, adapter: bool = False
) -> Path:
    """Writes the newest or the chosen checkpoint as a Hugging Face folder. Returns that checkpoint.

    LoRA's adapters are merged into the model; with `adapter`, they are written alone, as PEFT reads them.
    """
    from megarl.training.export import export_adapter, export_weights

    checkpoints = {step_of(path): path for path in list_checkpoints(run)}
    if not checkpoints:
        raise InputError(f"{run} has no checkpoint")
    if step is not None and step not in checkpoints:
        raise InputError(f"--step: {run} has checkpoints of the steps {list(checkpoints)}, not of {step}")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder")
    checkpoint = checkpoints[max(checkpoints) if step is None else step]
    stored = read_state(checkpoint)["config"]
    settings, actor = ModelConfig(**stored["model"]), ActorConfig(**stored["actor"])
    lora = Lora.of(actor, read_architecture(checkpoint / MODEL_FILES, settings))
    if adapter and lora is None:
        raise InputError(f"--adapter: {run} trained all weights, as its actor.lora_rank is 0")
    if adapter and settings.overrides:
        log.warning("an adapter does not hold model.overrides; load its model with %s", settings.overrides)
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    with writing(out), tempfile.TemporaryDirectory(dir=out.absolute().parent, prefix=".export-") as scratch:
        partial = shutil.copytree(checkpoint / MODEL_FILES, Path(scratch) / "model")
        try:
            if adapter and lora:
                (partial / "config.json").unlink()  # else the folder would pass for a whole model
                export_adapter(checkpoint / "actor", partial, lora, settings)
            else:
                export_weights(checkpoint / "actor", partial, shard_bytes, settings, actor)
        except SafetensorError as error:  # its report of a full disk
            raise RunError(f"{out}: cannot be written: {error}") from None
        partial.rename(out.absolute())
    return checkpoint
