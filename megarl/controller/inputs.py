"""Reads and checks everything that a run needs, before any worker starts."""

import logging
from pathlib import Path

from megarl.algorithms import check_plugins, load_objective
from megarl.algorithms.roles import frozen_models, trainer_configs
from megarl.config import Config
from megarl.config.env_variables import check_references
from megarl.config.epochs import resolve_epochs
from megarl.controller.frozen_checks import check_frozen_models
from megarl.controller.sources import Inputs, ModelInfo, choose_source
from megarl.controller.sources.live import read_evaluation_data
from megarl.errors import InputError
from megarl.metrics.loggers import check_loggers
from megarl.models.file_checks import check_weights
from megarl.models.hf_config import read_architecture
from megarl.models.model_folder import model_folder
from megarl.runs.resuming import keep_stored_defaults
from megarl.training.layout import adjust_layout, check_layout

log = logging.getLogger(__name__)


def read_inputs(config: Config) -> Inputs:
    """For training. Under `run.epochs`, this also sets the config's `run.steps`."""
    _check_model_key(config)
    source = choose_source(config)
    load_objective(config).check()
    if config.run.dir:
        keep_stored_defaults(config, Path(config.run.dir))
    model = _read_model(config)
    for role, trainer in trainer_configs(config).items():
        check_layout(role, trainer, model.architecture)
        for reason in adjust_layout(role, trainer, model.architecture):
            log.warning("%s", reason)
    check_plugins(config)
    check_loggers(config)
    frozen_context = check_frozen_models(config, model.files, model.architecture)
    model = ModelInfo(model.files, model.architecture, frozen_context)
    data = source.read_data(config, model)
    resolve_epochs(config, data.steps_per_epoch)
    return Inputs(model, data)


def read_evaluation_inputs(config: Config) -> Inputs:
    _check_model_key(config)
    if not load_objective(config).samples_responses:
        raise InputError(
            f"algorithm.objective: eval grades sampled answers, and {config.algorithm.objective} has no "
            "reward; set algorithm.objective=rl and reward.function"
        )
    model = _read_model(config)
    return Inputs(model, read_evaluation_data(config, model))


def _check_model_key(config: Config) -> None:
    if config.model.path is None:
        raise InputError("model.path: is required")
    check_references(config, [*trainer_configs(config), *frozen_models(config)])


def _read_model(config: Config) -> ModelInfo:
    path = str(config.model.path)
    folder = model_folder(path, weights=False)
    architecture = read_architecture(folder, config.model)
    if Path(path).is_dir():
        check_weights(folder, architecture)
    return ModelInfo(folder, architecture)
