"""Whether a layout divides its model and fits its GPUs, and which layouts would."""

import itertools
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
from megarl.planning.engine_memory import Engine, colocated_sync_bytes, engine_memory
from megarl.planning.recomputation import resolve_recompute
from megarl.planning.trainer_memory import GIB, USABLE, Stage, frozen_memory, longest_row, trainer_memory
from megarl.training.layout import check_layout

_SUGGESTIONS = 3

type _Change = dict[str, Any]  # by dotted key


@dataclass
class Plan:
    parameters: int
    problems: list[str] = field(default_factory=list)  # each starts with a key or a role
    placement: Placement | None = None
    stages: dict[str, list[Stage]] = field(default_factory=dict)  # by role
    layouts: dict[str, TrainerConfig] = field(default_factory=dict)  # likewise, with `recompute` settled
    engine: Engine | None = None
    frozen: dict[str, list[Stage]] = field(default_factory=dict)  # the teacher's and the reference's

    def host_bytes(self) -> dict[str, int]:
        """Of the node that needs most: what its ranks keep there, and what a checkpoint adds."""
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
        """Without GPUs, or without their memory, only the layout is checked."""
        self._model, self._gpus = model, gpus_per_node
        self._memory = gpu_memory_gb * GIB if gpu_memory_gb and gpus_per_node else None
        self._frozen: dict[str, Architecture] = {}  # by role, read once: no suggestion changes a model

    def plan(self, config: Config) -> Plan:
        plan = Plan(self._model.parameters)
        for role, trainer in trainer_configs(config).items():
            with _noting(plan):
                check_layout(role, trainer, self._model)
        for role, frozen in frozen_models(config).items():
            if role not in self._frozen:
                with naming_model(role):
                    self._frozen[role] = configured_architecture(frozen.model)
            with _noting(plan):
                check_layout(role, frozen.layout.as_trainer(), self._frozen[role])
        if uses_engines(config):
            with _noting(plan):
                check_engine(config, self._model)
        with _noting(plan):
            plan.placement = place(config, self._gpus)
        if plan.problems or plan.placement is None:
            return plan
        for role, slots in plan.placement.trainers.items():
            settled = resolve_recompute(config, role, self._model, len(slots), self._memory)
            plan.layouts[role] = settled.trainer(role)
            plan.stages[role] = trainer_memory(settled, role, self._model, len(slots))
        for role, frozen in frozen_models(config).items():
            plan.frozen[role] = frozen_memory(config, role, frozen, self._frozen[role])
        has, needs = config.cluster.host_memory_gb, sum(plan.host_bytes().values()) / GIB
        if has and config.cluster.check_memory and needs > USABLE * has:
            usable = f"{USABLE * has:.0f} GiB are usable"
            plan.problems.append(f"cluster.host_memory_gb: a node needs {needs:.0f} GiB, and {usable}")
        if self._memory:
            if plan.placement.engines:
                plan.engine = engine_memory(config, self._model, self._memory, len(plan.placement.engines))
            plan.problems += _overflows(config, self._model, plan, USABLE * self._memory)
        return plan

    def suggest(self, config: Config, problems: Sequence[str]) -> list[str]:
        """Overrides that solve the problems: on as few nodes, and with as few changes, as possible."""
        blamed = {problem.replace(":", ".").partition(".")[0] for problem in problems}
        roles = [role for role in trainer_configs(config) if role in blamed or "cluster" in blamed]
        layouts = list(self._layouts(config, roles))
        for role in frozen_models(config).keys() & blamed:
            own = list(_frozen_layouts(role, self._frozen[role]))
            layouts = [change | other for change, other in itertools.product(layouts, own)]
        engines = list(_engine_layouts(config)) if "rollout" in blamed else [{}]
        if "cluster" in blamed and not (config.cluster.colocate or config.rollout.max_staleness):
            engines.append({"cluster.colocate": True})
        for factor in (1, 2, 4, 8) if self._gpus else (1,):
            nodes: _Change = {"cluster.nodes": config.cluster.nodes * factor}
            if factor > 1:
                nodes["cluster.address"] = config.cluster.address or "auto"
            changes = (_differing(config, a | b | nodes) for a, b in itertools.product(layouts, engines))
            ordered = sorted({tuple(change.items()): change for change in changes}.values(), key=len)
            fitting = (change for change in ordered if not self.plan(_apply(config, change)).problems)
            if best := list(itertools.islice(fitting, _SUGGESTIONS)):
                return [" ".join(f"{key}={_spell(value)}" for key, value in c.items()) for c in best]
        return []

    def _layouts(self, config: Config, roles: list[str]) -> Iterator[_Change]:
        yield {}
        if not roles:
            return
        own, model = config.trainer(roles[0]), self._model
        experts = [2**power for power in range(model.experts.count.bit_length())] if model.experts else [1]
        for tp, pp, cp, ep, recompute in itertools.product(
            (1, 2, 4, 8), sorted({own.pp, 1, 2, 4, 8, 16}), (1, 2, 4), experts, (own.recompute, "auto")
        ):
            first, last = _end_layers(len(model.layers), pp)
            layout: _Change = {"tp": tp, "pp": pp, "cp": cp, "ep": ep, "etp": 1, "vpp": 1, "dp": None}
            layout |= {"first_stage_layers": first, "last_stage_layers": last, "recompute": recompute}
            yield {f"{role}.{key}": value for role in roles for key, value in layout.items()}


def configured_architecture(settings: ModelConfig) -> Architecture:
    """By `model.dimensions` if they have it, so that no hub is needed."""
    path = str(settings.path)
    if path in settings.dimensions:
        return parse_architecture(settings.dimensions[path], f"model.dimensions.{path}", settings)
    return read_architecture(model_folder(path, weights=False), settings)


def check_plan(config: Config, model: Architecture, gpus_per_node: int, gpu_memory_gb: float | None) -> None:
    planner = Planner(model, gpus_per_node, gpu_memory_gb)
    if problems := (plan := planner.plan(config)).problems:
        advice = "".join(f". This would work: {way}" for way in planner.suggest(config, problems)[:1])
        way_out = ". cluster.check_memory=false overrules the estimate" if plan.stages else ""
        raise InputError(problems[0] + advice + way_out)


@contextmanager
def _noting(plan: Plan) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        plan.problems.append(str(error))


def _overflows(config: Config, model: Architecture, plan: Plan, usable: float) -> Iterator[str]:
    def too_much(needed: float) -> str:
        return f"{needed / GIB:.1f} GiB a GPU, and {usable / GIB:.1f} GiB are usable"

    for role, stages in (plan.stages | plan.frozen).items():
        peaks = [stage.peak for stage in stages]
        if max(peaks) > usable:
            yield f"{role}: stage {peaks.index(max(peaks))} needs {too_much(max(peaks))}"
    engine = plan.engine
    if engine is None:
        return
    beside = f"rollout.tp: beside {engine.weights / GIB:.1f} GiB of weights a GPU, an engine's cache holds"
    # Under DP attention, a sample must fit the cache of one rank.
    if (tokens := engine.kv_tokens // Sharding.of(config).attn_dp) < longest_row(config):
        yield f"{beside} {tokens} tokens, and one sample may take {longest_row(config)}"
    elif engine.state_samples == 0:
        yield f"{beside} the recurrent states of no sample"
    if not config.cluster.colocate:
        return
    generating = engine.weights + engine.kv_cache + engine.state_cache + engine.left_by_actor
    if get_option(config.rollout.sglang_options, "mem_fraction_static") and generating > usable:
        yield (
            "rollout.sglang.mem_fraction_static: with what the actor cannot offload, the engine's "
            f"weights and cache need {too_much(generating)}; if it is unset, the plan chooses it"
        )
    weights = engine.weights + max(stage.weights for stage in plan.stages["actor"])
    syncing = weights + left_by_engine(config) + colocated_sync_bytes(config, model)
    if syncing > usable:
        yield f"rollout.tp: in a sync, engine weights, actor weights and buckets need {too_much(syncing)}"


def _frozen_layouts(role: str, model: Architecture) -> Iterator[_Change]:
    """Smallest first. Its experts are spread over a whole stage."""
    for pp, tp in itertools.product((1, 2, 4, 8), (1, 2, 4, 8)):
        first, last = _end_layers(len(model.layers), pp)
        layout: _Change = {"tp": tp, "pp": pp, "ep": tp if model.experts else 1}
        layout |= {"first_stage_layers": first, "last_stage_layers": last}
        yield {f"{role}.{key}": value for key, value in layout.items()}


def _engine_layouts(config: Config) -> Iterator[_Change]:
    """On no more GPUs than the engines have now, if one engine fits on those."""
    gpus = (config.rollout.engines or 1) * config.rollout.tp
    fills_gpus = config.cluster.colocate and config.rollout.engines is None
    for tp in (1, 2, 4, 8, 16, 32):
        yield {"rollout.tp": tp, "rollout.engines": None if fills_gpus else max(1, gpus // tp)}


def _end_layers(layers: int, stages: int) -> tuple[int | None, int | None]:
    """For an uneven split. The ends get fewer layers, as they also hold the embedding and the head."""
    if layers % stages == 0 or stages == 1:
        return None, None
    ends = layers - (stages - 2) * -(-layers // stages)
    return (ends - ends // 2, ends // 2) if ends >= 2 else (None, None)


def _differing(config: Config, change: _Change) -> _Change:
    def current(key: str) -> Any:
        section, name = key.split(".")
        return getattr(getattr(config, section), name)

    return {key: value for key, value in change.items() if value != current(key)}


def _apply(config: Config, change: _Change) -> Config:
    sections = {key.partition(".")[0] for key in change}
    changed = config.model_copy(update={name: getattr(config, name).model_copy() for name in sections})
    for key, value in change.items():
        section, name = key.split(".")
        setattr(getattr(changed, section), name, value)
    return changed


def _spell(value: Any) -> str:
    return "null" if value is None else str(value).lower()
