"""Reads and checks everything that a run needs, before any worker starts."""

import logging
from pathlib import Path

from megarl.algorithms import check_plugins, load_objective
from megarl.algorithms.roles import frozen_models, trainer_configs
from megarl.config import Config
from megarl.config.env_variables import check_references
from megarl.controller.frozen_checks import check_frozen_models
from megarl.controller.sources import Inputs, ModelInfo, choose_source
from megarl.controller.sources.live import read_evaluation_data
from megarl.errors import InputError
from megarl.metrics.trackers import check_loggers
from megarl.models.architecture import Architecture
from megarl.models.file_checks import check_weights
from megarl.models.hf_config import read_architecture
from megarl.models.model_folder import model_folder
from megarl.models.role_architecture import role_architecture
from megarl.runs.resuming import with_stored_defaults
from megarl.training.layout import adjust_layout, check_layout

log = logging.getLogger(__name__)


def read_inputs(config: Config) -> Inputs:
    """Reads and checks the inputs of a training run.

    Some settings depend on the model, the data or the checkpoint, such as `run.steps` under `run.epochs`. The
    result's `config` has them resolved, so go on with that one.
    """
    _check_model_key(config)
    source = choose_source(config)
    load_objective(config).check()
    if config.run.dir:
        config = with_stored_defaults(config, Path(config.run.dir))
    model = _read_model(config)
    for role, trainer in trainer_configs(config).items():
        check_layout(role, trainer, model.architecture)
    config, reasons = adjust_trainer_layouts(config, model.architecture)
    for reason in reasons:
        log.warning("%s", reason)
    check_plugins(config)
    check_loggers(config)
    config, frozen_context = check_frozen_models(config, model.files, model.architecture)
    model = ModelInfo(model.files, model.architecture, frozen_context)
    data = source.read_data(config, model)
    return Inputs(config.with_epochs_resolved(data.steps_per_epoch), model, data)


def read_evaluation_inputs(config: Config) -> Inputs:
    _check_model_key(config)
    if not load_objective(config).samples_responses:
        raise InputError(
            f"algorithm.objective: eval grades sampled answers, and {config.algorithm.objective} has no "
            "reward; set algorithm.objective=rl and reward.function"
        )
    model = _read_model(config)
    return Inputs(config, model, read_evaluation_data(config, model))


def adjust_trainer_layouts(config: Config, model: Architecture) -> tuple[Config, list[str]]:
    """Applies `adjust_layout` to the actor and the critic."""
    all_reasons = []
    for role, trainer in trainer_configs(config).items():
        adjusted, reasons = adjust_layout(role, trainer, model)
        config = config.updated({role: adjusted})
        all_reasons += reasons
    return config, all_reasons


def _check_model_key(config: Config) -> None:
    if config.model.path is None:
        raise InputError("model.path: is required")
    check_references(config, [*trainer_configs(config), *frozen_models(config)])


def _read_model(config: Config) -> ModelInfo:
    path = str(config.model.path)
    folder = model_folder(path, weights=False)
    architecture = read_architecture(folder, config.model)
    with_mtp_if_used = role_architecture(config, "actor", architecture)
    if Path(path).is_dir():
        check_weights(folder, with_mtp_if_used)
    return ModelInfo(folder, architecture)
