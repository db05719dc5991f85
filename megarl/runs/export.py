"""Writes a checkpoint as a Hugging Face model, or as a PEFT adapter."""

import shutil
import tempfile
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError

from megarl.chat.processor import save_processor_settings
from megarl.chat.stop_tokens import add_stop_tokens, read_stop_tokens
from megarl.chat.tokenizer import ChatTokenizer
from megarl.config import Config
from megarl.config.schema.model import ModelConfig
from megarl.config.schema.trainer import ActorConfig
from megarl.errors import InputError, RunError
from megarl.models.adapters import Lora
from megarl.models.architecture import Architecture
from megarl.models.hf_config import read_architecture
from megarl.models.model_folder import model_folder
from megarl.runs.checkpoints import MODEL_FILES, read_state
from megarl.utils.files import name_file_on_error


def export_checkpoint(
    checkpoint: Path, out: Path, shard_bytes: int, *, adapter: bool, base: str | None
) -> None:
    """Writes to a temporary folder and renames it, so that `out` appears only once it is complete."""
    from megarl.training.hf_export import export_adapter, export_weights

    stored = read_state(checkpoint)["config"]
    settings = ModelConfig(**stored["model"])
    actor = ActorConfig(**stored["actor"])
    model = read_architecture(checkpoint / MODEL_FILES, settings)
    lora = Lora.of(actor, model)
    if adapter and lora is None:
        raise InputError(
            f"--adapter: {checkpoint.parent.parent} trained all weights, as its actor.lora_rank is 0"
        )
    if base is not None and not adapter:
        raise InputError("--base: needs --adapter")
    if adapter and lora:
        settings = _base_of_adapter(checkpoint, settings, lora.model, base)
    out.absolute().parent.mkdir(parents=True, exist_ok=True)
    with (
        name_file_on_error(out),
        tempfile.TemporaryDirectory(dir=out.absolute().parent, prefix=".export-") as scratch,
    ):
        partial = shutil.copytree(checkpoint / MODEL_FILES, Path(scratch) / "model")
        try:
            if adapter and lora:
                export_adapter(checkpoint / "actor", partial, lora, settings)
            else:
                export_weights(checkpoint / "actor", partial, shard_bytes, settings, actor)
        except SafetensorError as error:  # which is how safetensors reports a full disk
            raise RunError(f"{out}: cannot be written: {error}") from None
        if model.vision and settings.processor:
            save_processor_settings(partial, settings.processor)
        _list_stop_tokens(partial, Config.model_validate(stored))
        if adapter:
            (partial / "config.json").unlink()  # or loaders would take the folder for a whole model
        partial.rename(out.absolute())


def _list_stop_tokens(folder: Path, config: Config) -> None:
    """Makes the export stop at every token that ended a turn in training, whatever serves it."""
    for task_config in config.task_configs.values():
        try:
            chat = ChatTokenizer(folder, task_config.data)
        except InputError:  # a run on recorded rollouts needs no tokenizer or template
            continue
        add_stop_tokens(folder, read_stop_tokens(folder, chat, config.model.overrides).ids)


def _base_of_adapter(
    checkpoint: Path, settings: ModelConfig, trained: Architecture, base: str | None
) -> ModelConfig:
    """Checks that the base is the trained model without `model.overrides`, which no adapter can store."""
    plain = settings.updated({"overrides": {}, "path": base or settings.path})
    folder = model_folder(base, weights=False) if base else checkpoint / MODEL_FILES
    model = read_architecture(folder, plain)
    if model.context[1] == "max_position_embeddings":  # a different one alone changes no result
        model = replace(model, context=trained.context)
    if model == trained:
        return plain
    if base:
        raise InputError(
            f"--base: the config.json of {base} does not describe the model that was trained: "
            f"{settings.path} with model.overrides={settings.overrides}"
        )
    raise InputError(
        f"--adapter: an adapter cannot hold model.overrides={settings.overrides}, and would give wrong "
        f"results on {settings.path}. Export merged weights, or give --base a copy of that model "
        "whose config.json has these fields"
    )
