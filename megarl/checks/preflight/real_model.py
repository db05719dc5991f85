"""Checks the real model's config and tokenizer, and the names and shapes of its weights if they are local."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.algorithms.roles import frozen_models, teacher_server
from megarl.checks.finding import Finding
from megarl.config import Config
from megarl.controller.frozen_checks import check_frozen_models
from megarl.errors import InputError
from megarl.metrics.trackers import check_loggers
from megarl.models.file_checks import check_tokenizer, check_weights
from megarl.models.hf_config import as_in_folder, parse_architecture, read_config
from megarl.models.model_folder import WEIGHTS, model_folder
from megarl.models.role_architecture import role_architecture
from megarl.planning.planner import check_plan


@dataclass(frozen=True)
class RealModel:
    config_json: dict[str, Any]
    tokenizer: Path  # a folder
    findings: list[Finding]


def read_real_model(config: Config, gpus_per_node: int, tokenizer: Path | None) -> RealModel:
    """Makes those of the real run's checks that a run of the tiny model would miss."""
    path = str(config.model.path)
    findings = []
    if tokenizer and not tokenizer.is_dir():
        raise InputError(f"--tokenizer: {tokenizer} is not a folder")
    if tokenizer and path in config.model.dimensions:
        config_json = config.model.dimensions[path]
        where = f"model.dimensions.{path}"
    else:
        folder = _folder(config)
        config_json = read_config(folder)
        where = f"model.path: {folder / 'config.json'}"
    if tokenizer:
        findings.append(Finding("skipped", "the model's tokenizer", f"used the one in {tokenizer} instead"))
    has_real_tokenizer = tokenizer is None
    tokenizer = tokenizer or folder

    model = parse_architecture(config_json, where, config.model)
    model = as_in_folder(model, tokenizer, config.model)
    check_plan(config, model, gpus_per_node, None)  # `megarl plan` may have read model.dimensions instead
    check_tokenizer(tokenizer, model)
    check_loggers(config)
    roles = list(frozen_models(config))
    if teacher_server(config):
        roles.append("teacher")
    if roles:
        subject = f"the files of the {' and the '.join(roles)}"
        if has_real_tokenizer:
            check_frozen_models(config, tokenizer, model)
            findings.append(Finding("ok", subject, "they match the model; the trial uses the tiny one"))
        else:
            findings.append(Finding("skipped", subject, "checking them needs the model's real tokenizer"))
    if any(Path(path).glob(WEIGHTS)):
        check_weights(Path(path), role_architecture(config, "actor", model))
        findings.append(Finding("ok", "the model's weights", "their names and shapes agree with its config"))
    else:
        findings.append(Finding("skipped", "the model's weights", "they are not in a folder on this machine"))
    return RealModel(config_json, tokenizer, findings)


def _folder(config: Config) -> Path:
    try:
        return model_folder(str(config.model.path), weights=False)
    except InputError as error:
        if config.model.path not in config.model.dimensions:
            raise
        raise InputError(f"{error}. With --tokenizer FOLDER, preflight needs no hub") from None
