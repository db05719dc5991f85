"""Checks that a layout divides its model and fits its GPUs, and suggests layouts that would."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from megarl.algorithms.roles import frozen_models, trainer_configs, uses_engines
from megarl.cluster.placement import Placement, place
from megarl.config import Config
from megarl.config.schema.frozen_models import naming_model
from megarl.config.schema.model import ModelConfig
from megarl.config.schema.trainer import TrainerConfig
from megarl.engines.engine_checks import check_engine
from megarl.engines.memory_fraction import left_by_engine
from megarl.engines.options import get_option
from megarl.engines.sharding import Sharding
from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.models.hf_config import parse_architecture, read_architecture
from megarl.models.model_folder import model_folder
from megarl.planning.engine_memory import EngineMemory, colocated_sync_bytes, engine_memory
from megarl.planning.recomputation import resolve_recompute
from megarl.planning.trainer_memory import (
    GIB,
    USABLE_FRACTION,
    StageMemory,
    frozen_memory,
    longest_row,
    trainer_memory,
)
from megarl.training.layout import check_layout

_MAX_SUGGESTIONS = 3

type _Overrides = dict[str, Any]  # config values, by dotted key


@dataclass
class Plan:
    parameters: int
    problems: list[str] = field(default_factory=list)  # each starts with a key or a role
    placement: Placement | None = None
    stages: dict[str, list[StageMemory]] = field(default_factory=dict)  # by role
    layouts: dict[str, TrainerConfig] = field(default_factory=dict)  # by role, with `recompute` resolved
    engine: EngineMemory | None = None
    frozen: dict[str, list[StageMemory]] = field(default_factory=dict)  # the teacher's and the reference's

    def host_bytes(self) -> dict[str, int]:
        """Returns the host memory of the node that needs most: what is always kept, and a checkpoint's."""
        kept, checkpoint = Counter[int](), Counter[int]()
        for role, stages in self.stages.items():
            assert self.placement
            slots = self.placement.trainers[role]
            for rank, slot in enumerate(slots):
                stage = stages[rank * len(stages) // len(slots)]
                kept[slot.node] += stage.host
                checkpoint[slot.node] += stage.checkpoint
        node = max(kept, key=lambda node: kept[node] + checkpoint[node], default=0)
        return {"kept": kept[node], "checkpoint": checkpoint[node]}


class Planner:
    def __init__(self, model: Architecture, gpus_per_node: int, gpu_memory_gb: float | None) -> None:
        """If there are no GPUs, or their memory is unknown, only the layout is checked."""
        self._model, self._gpus_per_node = model, gpus_per_node
        self._gpu_bytes = gpu_memory_gb * GIB if gpu_memory_gb and gpus_per_node else None
        self._frozen: dict[str, Architecture] = {}  # by role, read once: no suggestion changes a model

    def plan(self, config: Config) -> Plan:
        plan = Plan(self._model.parameters)
        for role, trainer in trainer_configs(config).items():
            with _recording_problems(plan):
                check_layout(role, trainer, self._model)
        for role, frozen in frozen_models(config).items():
            if role not in self._frozen:
                with naming_model(role):
                    self._frozen[role] = configured_architecture(frozen.model)
            with _recording_problems(plan):
                check_layout(role, frozen.layout.as_trainer(), self._frozen[role])
        if uses_engines(config):
            with _recording_problems(plan):
                check_engine(config, self._model)
        with _recording_problems(plan):
            plan.placement = place(config, self._gpus_per_node)
        if plan.problems or plan.placement is None:
            return plan
        for role, slots in plan.placement.trainers.items():
            resolved = resolve_recompute(config, role, self._model, len(slots), self._gpu_bytes)
            plan.layouts[role] = resolved.trainer(role)
            plan.stages[role] = trainer_memory(resolved, role, self._model, len(slots))
        for role, frozen in frozen_models(config).items():
            plan.frozen[role] = frozen_memory(config, role, frozen, self._frozen[role])
        host_gib = config.cluster.host_memory_gb
        needed_gib = sum(plan.host_bytes().values()) / GIB
        if host_gib and config.cluster.check_memory and needed_gib > USABLE_FRACTION * host_gib:
            usable = f"{USABLE_FRACTION * host_gib:.0f} GiB are usable"
            plan.problems.append(f"cluster.host_memory_gb: a node needs {needed_gib:.0f} GiB, and {usable}")
        if self._gpu_bytes:
            if plan.placement.engines:
                plan.engine = engine_memory(config, self._model, self._gpu_bytes, len(plan.placement.engines))
            plan.problems += _memory_problems(config, self._model, plan, USABLE_FRACTION * self._gpu_bytes)
        return plan

    def suggest(self, config: Config, problems: Sequence[str]) -> list[str]:
        """Returns command-line overrides that solve the problems, with the fewest nodes and changes."""
        # Each problem starts with the section of the config that is to blame for it.
        blamed = {problem.replace(":", ".").partition(".")[0] for problem in problems}
        roles = [role for role in trainer_configs(config) if role in blamed or "cluster" in blamed]
        layouts = list(self._trainer_layouts(config, roles))
        for role in frozen_models(config).keys() & blamed:
            frozen_layouts = _frozen_layouts(role, self._frozen[role])
            layouts = [change | other for change, other in itertools.product(layouts, frozen_layouts)]
        engines = list(_engine_layouts(config)) if "rollout" in blamed else [{}]
        if "cluster" in blamed and not (config.cluster.colocate or config.rollout.max_staleness):
            engines.append({"cluster.colocate": True})
        for factor in (1, 2, 4, 8) if self._gpus_per_node else (1,):
            nodes: _Overrides = {"cluster.nodes": config.cluster.nodes * factor}
            if factor > 1:
                nodes["cluster.address"] = config.cluster.address or "auto"
            changes = (
                _without_unchanged(config, a | b | nodes) for a, b in itertools.product(layouts, engines)
            )
            distinct = {tuple(change.items()): change for change in changes}
            ordered = sorted(distinct.values(), key=len)
            fitting = (change for change in ordered if not self.plan(config.updated(change)).problems)
            if best := list(itertools.islice(fitting, _MAX_SUGGESTIONS)):
                return [" ".join(f"{key}={_format_value(value)}" for key, value in c.items()) for c in best]
        return []

    def _trainer_layouts(self, config: Config, roles: list[str]) -> Iterator[_Overrides]:
        yield {}
        if not roles:
            return
        current, model = config.trainer(roles[0]), self._model
        experts = [2**power for power in range(model.experts.count.bit_length())] if model.experts else [1]
        for tp, pp, cp, ep, recompute in itertools.product(
            (1, 2, 4, 8),
            sorted({current.pp, 1, 2, 4, 8, 16}),
            (1, 2, 4),
            experts,
            (current.recompute, "auto"),
        ):
            first, last = _end_layers(len(model.layers), pp)
            layout: _Overrides = {"tp": tp, "pp": pp, "cp": cp, "ep": ep, "etp": 1, "vpp": 1, "dp": None}
            layout |= {"first_stage_layers": first, "last_stage_layers": last, "recompute": recompute}
            yield {f"{role}.{key}": value for role in roles for key, value in layout.items()}


def configured_architecture(settings: ModelConfig) -> Architecture:
    """Returns the model's architecture: from `model.dimensions` if it is listed, so that no hub is needed."""
    path = str(settings.path)
    if path in settings.dimensions:
        return parse_architecture(settings.dimensions[path], f"model.dimensions.{path}", settings)
    return read_architecture(model_folder(path, weights=False), settings)


def check_plan(config: Config, model: Architecture, gpus_per_node: int, gpu_memory_gb: float | None) -> None:
    """Refuses a config whose plan has problems. The error gives the first, and a way to solve it."""
    planner = Planner(model, gpus_per_node, gpu_memory_gb)
    plan = planner.plan(config)
    if not plan.problems:
        return
    message = plan.problems[0]
    if suggestions := planner.suggest(config, plan.problems):
        message += f". This would work: {suggestions[0]}"
    if plan.stages:  # the layout is valid, so the problem is an estimate of memory
        message += ". cluster.check_memory=false overrules the estimate"
    raise InputError(message)


@contextmanager
def _recording_problems(plan: Plan) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        plan.problems.append(str(error))


def _memory_problems(config: Config, model: Architecture, plan: Plan, usable: float) -> Iterator[str]:
    def too_much(needed: float) -> str:
        return f"{needed / GIB:.1f} GiB per GPU, and only {usable / GIB:.1f} GiB are usable"

    for role, stages in (plan.stages | plan.frozen).items():
        peaks = [stage.peak for stage in stages]
        if max(peaks) > usable:
            yield f"{role}: stage {peaks.index(max(peaks))} needs {too_much(max(peaks))}"
    engine = plan.engine
    if engine is None:
        return
    cache_holds = (
        f"rollout.tp: beside {engine.weights / GIB:.1f} GiB of weights per GPU, an engine's cache holds"
    )
    # Under DP attention, a sample must fit the cache of one rank.
    tokens = engine.kv_tokens // Sharding.of(config).attn_dp
    if tokens < longest_row(config):
        yield f"{cache_holds} {tokens} tokens, and one sample may take {longest_row(config)}"
    elif engine.state_samples == 0:
        yield f"{cache_holds} not even one sample's recurrent states"
    if not config.cluster.colocate:
        return
    generating = engine.weights + engine.kv_cache + engine.state_cache + engine.left_by_actor
    if get_option(config.rollout.sglang_options, "mem_fraction_static") and generating > usable:
        yield (
            "rollout.sglang.mem_fraction_static: with what the actor cannot offload, the engine's "
            f"weights and cache need {too_much(generating)}; leave it unset, and megarl chooses it"
        )
    weights = engine.weights + max(stage.weights for stage in plan.stages["actor"])
    syncing = weights + left_by_engine(config) + colocated_sync_bytes(config, model)
    if syncing > usable:
        yield f"rollout.tp: in a sync, engine weights, actor weights and buckets need {too_much(syncing)}"


def _frozen_layouts(role: str, model: Architecture) -> Iterator[_Overrides]:
    """Yields layouts for a teacher or reference, smallest first. Experts are spread over a whole stage."""
    for pp, tp in itertools.product((1, 2, 4, 8), (1, 2, 4, 8)):
        first, last = _end_layers(len(model.layers), pp)
        layout: _Overrides = {"tp": tp, "pp": pp, "ep": tp if model.experts else 1}
        layout |= {"first_stage_layers": first, "last_stage_layers": last}
        yield {f"{role}.{key}": value for key, value in layout.items()}


def _engine_layouts(config: Config) -> Iterator[_Overrides]:
    """Yields engine sizes, with as many engines as fit on their present GPUs, and at least one."""
    gpus = (config.rollout.engines or 1) * config.rollout.tp
    fills_gpus = config.cluster.colocate and config.rollout.engines is None
    for tp in (1, 2, 4, 8, 16, 32):
        yield {"rollout.tp": tp, "rollout.engines": None if fills_gpus else max(1, gpus // tp)}


def _end_layers(layers: int, stages: int) -> tuple[int | None, int | None]:
    """Returns the layers of the first and last pipeline stage, or None for both if the split is even.

    These stages get fewer layers, because they also hold the embedding and the output layer.
    """
    if layers % stages == 0 or stages == 1:
        return None, None
    ends = layers - (stages - 2) * math.ceil(layers / stages)
    return (ends - ends // 2, ends // 2) if ends >= 2 else (None, None)


def _without_unchanged(config: Config, change: _Overrides) -> _Overrides:
    def current(key: str) -> Any:
        section, name = key.split(".")
        return getattr(getattr(config, section), name)

    return {key: value for key, value in change.items() if value != current(key)}


def _format_value(value: Any) -> str:
    return "null" if value is None else str(value).lower()
