"""`megarl plan`."""

import contextlib
import dataclasses
import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megarl.cli.common import AsJson, Overrides, Recipe, default_folder, table
from megarl.errors import InputError, RunError

if TYPE_CHECKING:
    from megarl.cluster.placement import Slot
    from megarl.config import Config
    from megarl.models.architecture import Architecture
    from megarl.planning.planner import Plan

_ASSUMED_GPUS, _ASSUMED_MEMORY_GB = 8, 80
_BYTES = ("weights", "gradients", "optimizer", "activations", "reference", "peak")


def plan(
    recipe: Recipe,
    overrides: Overrides = None,
    rehearse: Annotated[
        bool, typer.Option("--rehearse", help="Also build Megatron's model for three stages, without memory.")
    ] = False,
    json: AsJson = False,
) -> None:
    """Check a recipe's layout and memory, without weights or GPUs."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    logging.getLogger("torch.utils.cpp_extension").disabled = True  # it would warn of just that
    from megarl.algorithms import check_plugins, load_objective, warn_of_ignored_keys
    from megarl.algorithms.streaming import why_not_streamed
    from megarl.config import load_config
    from megarl.controller.inputs import adjust_trainer_layouts, read_inputs
    from megarl.controller.sources import choose_source
    from megarl.engines.lora_serving import describe_lora_sync
    from megarl.planning.planner import Planner, configured_architecture
    from megarl.runs.pruning import check_keep_best
    from megarl.runs.resuming import find_checkpoint, find_start, with_stored_defaults

    config = load_config(recipe, overrides or [])
    if config.model.path is None:
        raise InputError("model.path: is required")
    cluster = config.cluster
    gpus = _ASSUMED_GPUS if cluster.gpus_per_node is None else cluster.gpus_per_node
    memory = (cluster.gpu_memory_gb or _ASSUMED_MEMORY_GB) if gpus else None
    with contextlib.redirect_stdout(sys.stderr):  # a user's files may print
        load_objective(config).check()
        warn_of_ignored_keys(config)
        model = configured_architecture(config.model)
        config, adjusted = adjust_trainer_layouts(config, model)
        check_plugins(config)
        run = Path(config.run.dir or default_folder(recipe))
        config = with_stored_defaults(config, run)
        config, data = choose_source(config).describe_data(config)
        start = []
        if find_checkpoint(config, run):  # then the data must be here, and be what the run trained on
            inputs = read_inputs(config)
            config = inputs.config
            start = find_start(config, run, inputs.data.fingerprint, inputs.data.validation).describe()
        check_keep_best(config)
        _check_megatron_keys(config, model, on_gpus=gpus > 0)
        planner = Planner(model, gpus, memory)
        result = planner.plan(config)
        summary = {
            "parameters": result.parameters,
            "fits": not result.problems,
            "problems": result.problems,
            "suggestions": planner.suggest(config, result.problems) if result.problems else [],
            "cluster": {"nodes": cluster.nodes, "gpus_per_node": gpus, "gpu_memory_gb": memory},
            "roles": _roles(config, result),
            "host_memory": result.host_bytes(),
            "data": data,
            "start": start,
            "adjusted": adjusted,
            "not_streamed": why_not_streamed(config),
            "lora_sync": describe_lora_sync(config, model),
            "rehearsed": _rehearse(config, model, result) if rehearse else {},
        }
    print(dumps(summary) if json else "\n".join(_describe(summary)))
    if result.problems:
        raise InputError(result.problems[0])


def _check_megatron_keys(config: "Config", model: "Architecture", *, on_gpus: bool) -> None:
    from megarl.algorithms.roles import trainer_configs

    roles = [role for role, trainer in trainer_configs(config).items() if trainer.megatron]
    if roles:  # only then, as Megatron takes seconds to import
        with warnings.catch_warnings(action="ignore"):  # it misses the libraries of a GPU
            from megarl.training.mcore.dry_run import check_settings

            for role in roles:
                check_settings(config, role, model, on_gpus=on_gpus)


def _roles(config: "Config", plan: "Plan") -> dict[str, Any]:
    from megarl.algorithms.roles import frozen_models, trainer_configs
    from megarl.engines.sharding import Sharding

    def where(slots: Sequence["Slot"]) -> dict[str, Any]:
        return {"ranks": len(slots), "nodes": sorted({slot.node for slot in slots})}

    roles: dict[str, Any] = {}
    if plan.placement is None:
        return roles
    frozen = {role: model.layout.as_trainer() for role, model in frozen_models(config).items()}
    for role, slots in (plan.placement.trainers | plan.placement.frozen).items():
        trainer = (trainer_configs(config) | plan.layouts | frozen)[role]
        layout = {key: getattr(trainer, key) for key in ("tp", "pp", "vpp", "cp", "ep", "etp")}
        roles[role] = where(slots) | {
            "layout": layout | {"dp": len(slots) // trainer.replica_size},
            "recompute": trainer.recompute,
            "recompute_layers": trainer.recompute_layers if trainer.recompute == "layers" else None,
            "stages": [dataclasses.asdict(stage) for stage in (plan.stages | plan.frozen).get(role, ())],
        }
    if engines := plan.placement.engines:
        sharding = Sharding.of(config)
        roles["engines"] = where([slot for slots in engines for slot in slots]) | {
            "layout": {
                "engines": len(engines),
                "tp": sharding.tp,
                "attn_dp": sharding.attn_dp,
                "ep": sharding.ep,
            },
            **(dataclasses.asdict(plan.engine) if plan.engine else {}),
        }
    return roles


def _rehearse(config: "Config", model: "Architecture", plan: "Plan") -> dict[str, list[int]]:
    """For each role, the stages that were built."""
    built = {role: sorted({0, len(stages) // 2, len(stages) - 1}) for role, stages in plan.stages.items()}
    with warnings.catch_warnings(action="ignore"):  # Megatron misses the libraries of a GPU
        from megarl.training.mcore.dry_run import build_on_meta_device

        for role, stage in ((role, stage) for role, stages in built.items() for stage in stages):
            assert plan.placement
            count = build_on_meta_device(config, role, model, len(plan.placement.trainers[role]), stage)
            if count != (planned := plan.stages[role][stage].parameters):
                raise RunError(f"{role}, stage {stage}: Megatron built {count} parameters, not {planned}")
    return built


def _describe(summary: dict[str, Any]) -> Iterator[str]:
    nodes, gpus, memory = summary["cluster"].values()
    devices = f"{gpus} GPU(s) of {memory:g} GiB" if gpus else "CPUs"
    yield f"{summary['parameters']:,} parameters on {nodes} node(s) with {devices}"
    for name, role in summary["roles"].items():
        layout = " ".join(f"{key}={size}" for key, size in role["layout"].items() if size > 1 or key == "tp")
        first, last = role["nodes"][0], role["nodes"][-1]
        place = f"node {first}" if first == last else f"nodes {first} to {last}"
        for key in ("recompute", "recompute_layers"):
            if role.get(key) not in (None, "none"):
                layout += f" {key}={role[key]}"
        yield f"\n{name}: {role['ranks']} rank(s) on {place}, {layout}"
        if rows := [
            [f"stage {index}", str(stage["layers"]), *(f"{stage[key] / 2**30:.1f}" for key in _BYTES)]
            for index, stage in enumerate(role.get("stages", ()))
        ]:
            yield from (f"  {line}" for line in table(["GiB a rank", "layers", *_BYTES], rows))
        if "kv_cache" in role:
            yield from (f"  {line}" for line in _describe_engine(role))
    yield ""
    kept, checkpoint = (size / 2**30 for size in summary["host_memory"].values())
    if checkpoint:
        yield f"host memory of a node: {kept:.1f} GiB, and {checkpoint:.1f} GiB more to save or resume"
    yield from summary["data"]
    yield from summary["start"]
    yield from summary["adjusted"]
    reason = summary["not_streamed"]
    yield f"the update is not streamed: {reason}" if reason else "the update is streamed"
    if summary["lora_sync"]:
        yield summary["lora_sync"]
    for role, stages in summary["rehearsed"].items():
        yield f"rehearsed the {role}'s stages {stages}: names, shapes and counts agree"
    yield "fits" if summary["fits"] else "does not fit:"
    yield from (f"  {problem}" for problem in summary["problems"])
    yield from (f"try: {suggestion}" for suggestion in summary["suggestions"])


def _describe_engine(engine: dict[str, Any]) -> Iterator[str]:
    names = {"weights": "weights", "kv_cache": "KV cache", "state_cache": "recurrent states"}
    sizes = ", ".join(f"{name} {engine[key] / 2**30:.1f}" for key, name in names.items() if engine[key])
    yield f"GiB a rank: {sizes}; mem_fraction_static={engine['mem_fraction_static']:g}"
    if engine["left_by_actor"]:
        yield f"that leaves room for {engine['left_by_actor'] / 2**30:.1f} GiB that the actor cannot offload"
    if engine["graphs"]:
        yield f"CUDA graphs {engine['graphs'] / 2**30:.1f} GiB, which stay, and are in the actor's peak"
    holds, needs = engine["kv_tokens"], engine["step_tokens"]
    yield f"an engine's cache holds {holds:,} tokens; its share of a step needs up to {needs:,}"
    if engine["state_samples"] is not None:
        holds, needs = engine["state_samples"], engine["step_samples"]
        yield f"its recurrent states serve {holds:,} samples at once; its share of a step has {needs:,}"
