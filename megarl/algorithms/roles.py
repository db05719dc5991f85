"""The models that a run starts, as they follow from its objective and its config.

A role is one model of a run: the `actor` and the `critic` train, and the `reference` and the `teacher`
are frozen, which means that they only compute log-probs.
"""

from megarl.algorithms.objectives import load_objective
from megarl.config import Config
from megarl.config.schema.frozen_models import FrozenModel
from megarl.config.schema.trainer import TrainerConfig


def trainer_configs(config: Config) -> dict[str, TrainerConfig]:
    """The models that train, by role."""
    trainers: dict[str, TrainerConfig] = {"actor": config.actor}
    if load_objective(config).uses_critic:
        trainers["critic"] = config.critic
    return trainers


def frozen_models(config: Config) -> dict[str, FrozenModel]:
    """The frozen models that have Megatron ranks of their own, by role."""
    objective, algorithm = load_objective(config), config.algorithm
    models = {}
    if objective.uses_teacher and algorithm.teacher and not algorithm.teacher_url:
        models["teacher"] = FrozenModel.of("teacher", algorithm.teacher, config.teacher, config.model)
    if objective.uses_reference and not actor_holds_reference(config):
        path = algorithm.reference or config.model.path
        models["reference"] = FrozenModel.of("reference", path, config.reference, config.model)
    return models


def actor_holds_reference(config: Config) -> bool:
    """The actor's ranks compute the reference's log-probs, unless it has a path or a layout of its own."""
    stands_alone = config.algorithm.reference or config.reference.model_dump(exclude_defaults=True)
    return load_objective(config).uses_reference and not stands_alone


def teacher_server(config: Config) -> str | None:
    """The URL of the teacher, if the run has one and it is a running SGLang server."""
    return config.algorithm.teacher_url if load_objective(config).uses_teacher else None


def uses_engines(config: Config) -> bool:
    return load_objective(config).samples_responses and not config.rollout.from_file


def logprob_temperature(config: Config) -> float:
    """Megatron's models compute log-probs at the temperature at which the responses were sampled."""
    return config.rollout.temperature if load_objective(config).samples_responses else 1.0
