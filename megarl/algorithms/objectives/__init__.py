"""What is trained. To add an objective, write a file like `sft.py` and name its class in `OBJECTIVES`."""

from megarl.algorithms.objectives.distill import Distillation
from megarl.algorithms.objectives.objective import MetricGroup, Objective
from megarl.algorithms.objectives.rl import ReinforcementLearning
from megarl.algorithms.objectives.sft import SupervisedFineTuning
from megarl.config import Config
from megarl.errors import InputError
from megarl.utils.plugins import load_plugin

__all__ = ["OBJECTIVES", "MetricGroup", "Objective", "load_objective"]

OBJECTIVES = {
    "rl": ReinforcementLearning,
    "sft": SupervisedFineTuning,
    "distill": Distillation,
}


def load_objective(config: Config) -> Objective:
    """The objective that `algorithm.objective` names: a built-in one, or a class in the user's file."""
    name = config.algorithm.objective
    objective_class = load_plugin("algorithm.objective", name, OBJECTIVES)
    if not (isinstance(objective_class, type) and issubclass(objective_class, Objective)):
        raise InputError(f"algorithm.objective: {name} must be a subclass of Objective")
    if missing := sorted(objective_class.__abstractmethods__):
        raise InputError(f"algorithm.objective: {name} must define {', '.join(missing)}")
    return objective_class(config)
