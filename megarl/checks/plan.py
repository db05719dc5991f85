"""`megarl plan` checks a recipe without weights or GPUs, and works out where its roles run and their memory.

The estimates themselves are in `megarl/planning`.
"""

import dataclasses
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.algorithms import check_plugins, load_objective, warn_of_ignored_keys
from megarl.algorithms.roles import frozen_models, trainer_configs
from megarl.algorithms.streaming import why_not_streamed
from megarl.cluster.placement import Slot
from megarl.config import Config
from megarl.controller.inputs import adjust_trainer_layouts, read_inputs
from megarl.controller.learning_summary import describe_learning
from megarl.controller.sources import choose_source
from megarl.engines.lora_serving import describe_lora_sync
from megarl.engines.sharding import Sharding
from megarl.errors import InputError, RunError
from megarl.models.architecture import Architecture
from megarl.planning.planner import Plan, Planner, configured_architecture
from megarl.runs.pruning import check_keep_best
from megarl.runs.resuming import find_checkpoint, find_start, with_stored_defaults

# For a recipe that does not describe its nodes.
_ASSUMED_GPUS_PER_NODE = 8
_ASSUMED_GPU_MEMORY_GB = 80


@dataclass(frozen=True)
class PlanSummary:
    """What `megarl plan` reports. Its fields are the keys of `--json`."""

    parameters: int
    fits: bool
    problems: list[str]
    suggestions: list[str]  # overrides with which it would fit
    cluster: dict[str, Any]
    roles: dict[str, Any]  # each role's ranks, nodes, layout and memory
    host_memory: dict[str, int]  # in bytes
    data: list[str]
    learning: list[str]  # the settings that decide what it learns
    start: list[str]  # the checkpoint that the run would start from, and what has changed since
    adjusted: list[str]  # settings that the model's architecture overrules
    not_streamed: str | None  # why the update is not streamed
    lora_sync: str | None
    rehearsed: dict[str, list[int]]  # each role's pipeline stages that were built


def make_plan(config: Config, run: Path, *, rehearse: bool = False) -> PlanSummary:
    """Plans a run in the folder `run`. A layout that does not fit is reported, and other bad input raises."""
    if config.model.path is None:
        raise InputError("model.path: is required")
    load_objective(config).check()
    warn_of_ignored_keys(config)
    model = configured_architecture(config.model)
    config, adjusted = adjust_trainer_layouts(config, model)
    check_plugins(config)

    config = with_stored_defaults(config, run)
    config, data = choose_source(config).describe_data(config)
    start = []
    if find_checkpoint(config, run):
        # A new run's data may be elsewhere, but a resume needs all of them, to compare with the checkpoint.
        inputs = read_inputs(config.updated({"run.dir": str(run)}))
        config = inputs.config
        start = find_start(config, run, inputs.data.fingerprint, inputs.data.validation).describe()
    check_keep_best(config)

    gpus = planned_gpus_per_node(config)
    gpu_memory_gb = (config.cluster.gpu_memory_gb or _ASSUMED_GPU_MEMORY_GB) if gpus else None
    _check_megatron_keys(config, model, on_gpus=gpus > 0)
    planner = Planner(model, gpus, gpu_memory_gb)
    plan = planner.plan(config)
    return PlanSummary(
        parameters=plan.parameters,
        fits=not plan.problems,
        problems=plan.problems,
        suggestions=planner.suggest(config, plan.problems) if plan.problems else [],
        cluster={"nodes": config.cluster.nodes, "gpus_per_node": gpus, "gpu_memory_gb": gpu_memory_gb},
        roles=_summarize_roles(config, plan),
        host_memory=plan.host_bytes(),
        data=data,
        learning=describe_learning(config),
        start=start,
        adjusted=adjusted,
        not_streamed=why_not_streamed(config),
        lora_sync=describe_lora_sync(config, model),
        rehearsed=_rehearse(config, model, plan) if rehearse else {},
    )


def planned_gpus_per_node(config: Config) -> int:
    """A plan is for the cluster, so this never counts the GPUs of this machine."""
    gpus = config.cluster.gpus_per_node
    return _ASSUMED_GPUS_PER_NODE if gpus is None else gpus


def _check_megatron_keys(config: Config, model: Architecture, *, on_gpus: bool) -> None:
    roles = [role for role, trainer in trainer_configs(config).items() if trainer.megatron]
    if not roles:
        return
    with warnings.catch_warnings(action="ignore"):  # Megatron warns of missing GPU libraries
        from megarl.training.mcore.dry_run import check_settings  # only if needed, as it takes seconds

        for role in roles:
            check_settings(config, role, model, on_gpus=on_gpus)


def _summarize_roles(config: Config, plan: Plan) -> dict[str, Any]:
    if plan.placement is None:
        return {}
    frozen_layouts = {role: model.layout.as_trainer() for role, model in frozen_models(config).items()}
    layouts = trainer_configs(config) | plan.layouts | frozen_layouts
    stages = plan.stages | plan.frozen
    roles: dict[str, Any] = {}
    for role, slots in (plan.placement.trainers | plan.placement.frozen).items():
        trainer = layouts[role]
        sizes = {key: getattr(trainer, key) for key in ("tp", "pp", "vpp", "cp", "ep", "etp")}
        roles[role] = _ranks_and_nodes(slots) | {
            "layout": sizes | {"dp": len(slots) // trainer.replica_size},
            "recompute": trainer.recompute,
            "recompute_layers": trainer.recompute_layers if trainer.recompute == "layers" else None,
            "stages": [dataclasses.asdict(stage) for stage in stages.get(role, ())],
        }
    if engines := plan.placement.engines:
        sharding = Sharding.of(config)
        sizes = {"engines": len(engines), "tp": sharding.tp, "attn_dp": sharding.attn_dp, "ep": sharding.ep}
        roles["engines"] = _ranks_and_nodes([slot for slots in engines for slot in slots]) | {"layout": sizes}
        if plan.engine:
            roles["engines"] |= dataclasses.asdict(plan.engine)
    return roles


def _ranks_and_nodes(slots: Sequence[Slot]) -> dict[str, Any]:
    return {"ranks": len(slots), "nodes": sorted({slot.node for slot in slots})}


def _rehearse(config: Config, model: Architecture, plan: Plan) -> dict[str, list[int]]:
    """Builds each role's first, middle and last pipeline stage on the meta device, and returns which."""
    built = {}
    with warnings.catch_warnings(action="ignore"):  # Megatron warns of missing GPU libraries
        from megarl.training.mcore.dry_run import build_on_meta_device

        for role, stages in plan.stages.items():
            assert plan.placement
            ranks = len(plan.placement.trainers[role])
            built[role] = sorted({0, len(stages) // 2, len(stages) - 1})
            for stage in built[role]:
                count = build_on_meta_device(config, role, model, ranks, stage)
                if count != stages[stage].parameters:
                    raise RunError(
                        f"{role}, stage {stage}: Megatron built {count} parameters, "
                        f"but the plan has {stages[stage].parameters}"
                    )
    return built
