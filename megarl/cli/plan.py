"""`megarl plan`."""

import contextlib
import dataclasses
import logging
import os
import sys
from collections.abc import Iterator
from json import dumps
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from megarl.cli.common import AsJson, Overrides, Recipe, default_folder, table
from megarl.errors import InputError

if TYPE_CHECKING:
    from megarl.checks.plan import PlanSummary

_GIB = 2**30
_MEMORY_COLUMNS = ("weights", "gradients", "optimizer", "activations", "reference", "peak")


def plan(
    recipe: Recipe,
    overrides: Overrides = None,
    rehearse: Annotated[
        bool,
        typer.Option(
            "--rehearse",
            help="Also build Megatron's model on the meta device, to check each tensor's name and shape.",
        ),
    ] = False,
    json: AsJson = False,
) -> None:
    """Check a recipe's parallelism, memory and data, without weights or GPUs."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    logging.getLogger("torch.utils.cpp_extension").disabled = True  # it would warn that there is no GPU
    from megarl.checks.plan import make_plan
    from megarl.config import load_config

    config = load_config(recipe, overrides or [])
    with contextlib.redirect_stdout(sys.stderr):  # a user's files may print
        summary = make_plan(config, Path(config.run.dir or default_folder(recipe)), rehearse=rehearse)
    print(dumps(dataclasses.asdict(summary)) if json else "\n".join(_describe(summary)))
    if summary.problems:
        raise InputError(summary.problems[0])


def _describe(summary: "PlanSummary") -> Iterator[str]:
    cluster = summary.cluster
    devices = "CPUs"
    if cluster["gpus_per_node"]:
        devices = f"{cluster['gpus_per_node']} GPU(s) of {cluster['gpu_memory_gb']:g} GiB"
    yield f"{summary.parameters:,} parameters on {cluster['nodes']} node(s) with {devices}"
    for name, role in summary.roles.items():
        yield f"\n{name}: {_describe_layout(role)}"
        if role.get("stages"):
            yield from (f"  {line}" for line in _describe_stages(role["stages"]))
        if "kv_cache" in role:
            yield from (f"  {line}" for line in _describe_engine(role))
    yield ""
    offloaded, checkpoint = (size / _GIB for size in summary.host_memory.values())
    if checkpoint:
        yield f"host memory per node: {offloaded:.1f} GiB, and {checkpoint:.1f} GiB more to save or resume"
    yield from summary.data
    yield from summary.learning
    yield from summary.start
    yield from summary.adjusted
    if summary.not_streamed:
        yield f"the update waits for the whole batch (it is not streamed): {summary.not_streamed}"
    else:
        yield "the update is streamed: it starts on the first groups while others are still being sampled"
    if summary.lora_sync:
        yield summary.lora_sync
    for role, stages in summary.rehearsed.items():
        yield f"built the {role}'s pipeline stages {stages}: tensor names, shapes and counts are as planned"
    yield "fits" if summary.fits else "does not fit:"
    yield from (f"  {problem}" for problem in summary.problems)
    yield from (f"try: {suggestion}" for suggestion in summary.suggestions)


def _describe_layout(role: dict[str, Any]) -> str:
    settings = [f"{key}={size}" for key, size in role["layout"].items() if size > 1 or key == "tp"]
    for key in ("recompute", "recompute_layers"):
        if role.get(key) not in (None, "none"):
            settings.append(f"{key}={role[key]}")
    first, last = role["nodes"][0], role["nodes"][-1]
    nodes = f"node {first}" if first == last else f"nodes {first} to {last}"
    return f"{role['ranks']} rank(s) on {nodes}, {' '.join(settings)}"


def _describe_stages(stages: list[dict[str, int]]) -> Iterator[str]:
    rows = [
        [f"stage {index}", str(stage["layers"]), *(f"{stage[key] / _GIB:.1f}" for key in _MEMORY_COLUMNS)]
        for index, stage in enumerate(stages)
    ]
    return table(["GiB per rank", "layers", *_MEMORY_COLUMNS], rows)


def _describe_engine(engine: dict[str, Any]) -> Iterator[str]:
    names = {"weights": "weights", "kv_cache": "KV cache", "state_cache": "recurrent states"}
    sizes = ", ".join(f"{name} {engine[key] / _GIB:.1f}" for key, name in names.items() if engine[key])
    yield f"GiB per rank: {sizes}; mem_fraction_static={engine['mem_fraction_static']:g}"
    if engine["left_by_actor"]:
        yield f"that leaves room for {engine['left_by_actor'] / _GIB:.1f} GiB that the actor cannot offload"
    if engine["graphs"]:
        yield f"CUDA graphs keep {engine['graphs'] / _GIB:.1f} GiB, which the actor's peak includes"
    yield (
        f"an engine's KV cache holds {engine['kv_tokens']:,} tokens; "
        f"its share of a step needs up to {engine['step_tokens']:,}"
    )
    if engine["state_samples"] is not None:
        yield (
            f"its recurrent states serve {engine['state_samples']:,} samples at once; "
            f"its share of a step has {engine['step_samples']:,}"
        )
