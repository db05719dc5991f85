"""What preflight reads of the real model: its config, its tokenizer, and the headers of weights at hand."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.algorithms.roles import frozen_models, teacher_server
from megarl.checks.finding import Finding
from megarl.config import Config
from megarl.controller.frozen_checks import check_frozen_models
from megarl.errors import InputError
from megarl.metrics.loggers import check_loggers
from megarl.models.file_checks import check_tokenizer, check_weights
from megarl.models.hf_config import parse_architecture, read_config
from megarl.models.model_folder import WEIGHTS, model_folder
from megarl.planning.planner import check_plan


@dataclass(frozen=True)
class RealModel:
    stated: dict[str, Any]  # its config.json
    tokenizer: Path  # a folder
    findings: list[Finding]


def read_real_model(config: Config, gpus_per_node: int, tokenizer: Path | None) -> RealModel:
    """Refuses what the real run would, and the small one cannot."""
    path, findings = str(config.model.path), []
    if tokenizer and not tokenizer.is_dir():
        raise InputError(f"--tokenizer: {tokenizer} is not a folder")
    if tokenizer and path in config.model.dimensions:
        stated, where = config.model.dimensions[path], f"model.dimensions.{path}"
    else:
        folder = _folder(config)
        stated, where = read_config(folder), f"model.path: {folder / 'config.json'}"
    if tokenizer:
        findings.append(Finding("skipped", "the model's tokenizer", f"that in {tokenizer} stood in for it"))
    has_own_files, tokenizer = not tokenizer, tokenizer or folder

    model = parse_architecture(stated, where, config.model)
    check_plan(config, model, gpus_per_node, None)  # the printed plan may have gone by model.dimensions
    check_tokenizer(tokenizer, model)
    check_loggers(config)
    if roles := [*frozen_models(config), *(["teacher"] if teacher_server(config) else [])]:
        subject = f"the files of the {' and the '.join(roles)}"
        if has_own_files:
            check_frozen_models(config, tokenizer, model)
            findings.append(Finding("ok", subject, "they suit the model; in the run, the tiny one stands in"))
        else:
            findings.append(Finding("skipped", subject, "they are compared with the model's own tokenizer"))
    if any(Path(path).glob(WEIGHTS)):
        check_weights(Path(path), model)
        findings.append(Finding("ok", "the model's weights", "their names and shapes agree with its config"))
    else:
        findings.append(Finding("skipped", "the model's weights", "they are not in a folder on this machine"))
    return RealModel(stated, tokenizer, findings)


def _folder(config: Config) -> Path:
    try:
        return model_folder(str(config.model.path), weights=False)
    except InputError as error:
        if config.model.path not in config.model.dimensions:
            raise
        raise InputError(f"{error}. With --tokenizer FOLDER, preflight needs no hub") from None
