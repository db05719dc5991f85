"""Prints the simulated figures of docs/evidence.md.

python -m tools.simulation tail                       generation against its lower bound
python -m tools.simulation speculation                generation with and without drafts
python -m tools.simulation step RECIPE [KEY=VALUE ...]   a recipe's step time and idle shares
"""

import sys

from megarl.config import load_config
from tools.benchmarks.commands import median_and_range
from tools.simulation.recipes import RecipeSimulation

SEEDS = range(3)
_ROUTINGS = {
    "whole groups": {"spreads": False, "moves": False},
    "spread": {"spreads": True, "moves": False},
    "moved": {"spreads": False, "moves": True},
    "spread and moved": {"spreads": True, "moves": True},
}


def tail() -> None:
    for recipe in ("llama3.3-70b-grpo", "qwen3-235b-a22b-grpo"):
        config = load_config(f"cluster/{recipe}", ["rollout.max_new_tokens=32768"])
        for median_share in (1 / 8, 1 / 4):
            simulations = [RecipeSimulation(config, seed, median_share) for seed in SEEDS]
            print(f"{recipe}, median {32768 * median_share:.0f}")
            for name, routing in _ROUTINGS.items():
                runs = [simulation.generation(**routing) for simulation in simulations]
                print(
                    f"  {name}: {median_and_range((run.seconds for run in runs), '.0f')} s, "
                    f"{median_and_range(run.seconds / run.lower_bound for run in runs)} times the bound, "
                    f"last tenth {median_and_range((run.tail_fraction for run in runs), '.0%')}, "
                    f"{median_and_range((run.retractions for run in runs), '.0f')} retractions, "
                    f"{median_and_range((run.moves for run in runs), '.0f')} moves",
                    flush=True,
                )


def speculation() -> None:
    for recipe in ("glm4.5-air-dapo", "qwen3.5-35b-a3b-grpo"):
        print(recipe)
        for kind, acceptance in (("none", 0.0), ("mtp", 0.5), ("mtp", 0.8)):
            settings = [
                f"rollout.speculation={kind}",
                "algorithm.dynamic_sampling=false",
                "rollout.max_staleness=0",
            ]
            simulation = RecipeSimulation(
                load_config(f"cluster/{recipe}", settings), 0, acceptance=acceptance
            )
            run = simulation.generation(spreads=True, moves=True)
            print(
                f"  {kind}, acceptance {acceptance}: {run.seconds:.0f} s, last tenth {run.tail_fraction:.0%}",
                *simulation.problems,
                flush=True,
            )


def step(recipe: str, *overrides: str) -> None:
    config = load_config(recipe, list(overrides))
    simulation = RecipeSimulation(config, seed=0)
    if simulation.problems:
        sys.exit(simulation.problems[0])
    result = simulation.mean_step(warm_up=1 + config.rollout.max_staleness, steps=4)
    print(
        f"{result.seconds:.0f} s a step, engines idle {result.engines_idle:.0%}, "
        f"trainer idle {result.trainer_idle:.0%}"
    )


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["tail"]:
            tail()
        case ["speculation"]:
            speculation()
        case ["step", recipe, *overrides]:
            step(recipe, *overrides)
        case _:
            sys.exit(__doc__)
