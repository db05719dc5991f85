"""The bytes that each rank of a Megatron model holds on its GPU and its host, from the dimensions alone."""

import math
from dataclasses import dataclass, replace

from megarl.algorithms import load_objective
from megarl.algorithms.roles import actor_holds_reference, uses_engines
from megarl.config import Config
from megarl.config.schema.trainer import FrozenModel, TrainerConfig
from megarl.engines.delta_support import sync_mode
from megarl.engines.lora_serving import served_lora
from megarl.engines.memory_fraction import left_by_engine
from megarl.engines.server_args import frees_graphs
from megarl.models.adapters import Lora
from megarl.models.architecture import Architecture, Layer
from megarl.models.parts.experts import Experts
from megarl.training.layout import stage_chunks

GIB = 2**30
USABLE = 0.9  # of a GPU's memory; the rest is for CUDA's context, NCCL's buffers and fragmentation
WIDTHS = {"bfloat16": 2, "float32": 4}
_SLICE_LOGITS = 2**28  # logits that the head computes at a time
# Two moments; and master weights and gradients, which are pinned, and so half as large again on average.
_CPU_ADAM_BYTES = 8 + 12
# Routers are not balanced, and RL does not balance them. So under expert parallelism, a rank's experts are
# planned to get this many times their even share of a micro-batch's tokens.
_EXPERT_LOAD = 2


@dataclass(frozen=True)
class Stage:
    """One rank of a pipeline stage. All but `layers` and `parameters` are bytes."""

    layers: int
    parameters: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    reference: int
    peak: int
    host: int  # what waits in host memory, or lives there
    checkpoint: int  # more host memory, while one is written or read


def longest_row(config: Config) -> int:
    tasks = config.task_configs.values()
    if not load_objective(config).samples_responses:
        return max(own.data.max_prompt_tokens or config.actor.max_tokens_per_microbatch for own in tasks)
    return max((own.data.max_prompt_tokens or 0) + own.rollout.max_new_tokens for own in tasks)


def trainer_memory(config: Config, role: str, model: Architecture, ranks: int) -> list[Stage]:
    trainer, width = config.trainer(role), _width(config)
    replicas, expert_replicas = (
        ranks // trainer.pp // trainer.tp,
        ranks // trainer.pp // (trainer.ep * trainer.etp),
    )
    footprints, lora = _footprints(trainer, model), Lora.of(trainer, model)
    embedding = model.padded_vocab(trainer.tp) * model.hidden // trainer.tp
    tokens = _microbatch_tokens(config, trainer)
    sends_deltas = role == "actor" and _sends_deltas(config, model)
    stages = []
    for index, chunks in enumerate(stage_chunks(role, trainer, len(model.layers))):
        last = index == trainer.pp - 1
        dense, experts = _stage_parameters(trainer, model, chunks, critic=role == "critic")
        frozen = 0
        if lora:  # which every tensor-parallel rank holds whole
            head = model.hidden + 1 if last and role == "critic" else 0
            frozen = dense + experts - head
            in_dense, in_experts = lora.parameters([number for chunk in chunks for number in chunk])
            dense, experts = in_dense + head, in_experts // trainer.ep
        weights, gradients = width * (frozen + dense + experts), 4 * (dense + experts)
        share = dense / replicas + experts / expert_replicas  # the parameters that this rank optimizes
        on_host = float(trainer.megatron.get("optimizer_offload_fraction", 1)) if trainer.cpu_adam else 0
        optimizer = round(_state_bytes(trainer, width) * share * (1 - on_host))
        activations = round(tokens * width * _activations_per_token(trainer, footprints, chunks, index))
        if last and role == "actor":
            # The hidden states, gathered and picked, with their gradients; a slice of logits; and the
            # placeholder that autograd gets for the output layer's gradient.
            activations += tokens * model.hidden * (3 * width + 4) + width * (_SLICE_LOGITS + embedding)
        reference = weights if role == "actor" and actor_holds_reference(config) and not lora else 0
        passing = max(activations, reference)  # the reference is on the device only for a pass of its own
        changing = max(passing, optimizer) if trainer.optimizer_offload else passing + optimizer
        takes_turns = config.cluster.colocate and uses_engines(config) and role == "actor"
        host = reference + round(_CPU_ADAM_BYTES * share * on_host)
        host += optimizer if trainer.optimizer_offload or takes_turns else 0
        # Colocated, the weights wait there; for a delta sync, a copy of those last sent does.
        host += weights if takes_turns or sends_deltas else 0
        engine = left_by_engine(config) + resident_graph_bytes(config) if takes_turns else 0
        stage = Stage(
            layers=sum(map(len, chunks)),
            parameters=frozen + dense + experts,
            weights=weights,
            gradients=gradients,
            optimizer=optimizer,
            activations=activations,
            reference=reference,
            peak=weights + gradients + changing + engine,
            host=host,
            checkpoint=round((width + 12) * share),  # its share of the weights, and of the state in float32
        )
        stages.append(stage)
    return stages


def frozen_memory(config: Config, role: str, frozen: FrozenModel, model: Architecture) -> list[Stage]:
    """Of a model that only scores. Its passes hold one layer's activations at a time."""
    layout, width = frozen.layout.as_trainer(), WIDTHS[frozen.model.dtype]
    footprints, tokens = _footprints(layout, model), _microbatch_tokens(config, layout)
    stages = []
    for index, chunks in enumerate(stage_chunks(role, layout, len(model.layers))):
        parameters = sum(_stage_parameters(layout, model, chunks, critic=False))
        layers = [footprints[number] for chunk in chunks for number in chunk]
        numbers = tokens * max(layer.whole + layer.workspace for layer in layers)
        if index == layout.pp - 1:
            numbers += 2 * tokens * model.hidden + _SLICE_LOGITS
        weights, activations = width * parameters, round(width * numbers)
        stage = Stage(
            layers=sum(map(len, chunks)),
            parameters=parameters,
            weights=weights,
            gradients=0,
            optimizer=0,
            activations=activations,
            reference=0,
            peak=weights + activations,
            host=0,
            checkpoint=0,
        )
        stages.append(stage)
    return stages


def resident_graph_bytes(config: Config) -> int:
    """As SGLang sizes the pools on an 80 GB GPU, for decoding and for prefill."""
    if not config.cluster.colocate or frees_graphs(config):
        return 0
    decoding = 2 * (256 if config.rollout.tp < 4 else 512)  # MiB for each row of the largest batch
    prefill = 8 * 58 + 8192 * 3 // 2  # for each captured length, and for each token of a chunk
    return (decoding + prefill) * 2**20


def _stage_parameters(
    trainer: TrainerConfig, model: Architecture, chunks: list[range], *, critic: bool
) -> tuple[int, int]:
    """What a rank of the stage with these layers has outside the experts, and in them."""
    layers = [model.layer_parameters[number] for chunk in chunks for number in chunk]
    embedding = model.padded_vocab(trainer.tp) * model.hidden // trainer.tp
    dense = sum(layer.whole + layer.split // trainer.tp for layer in layers)
    if chunks[0].start == 0:
        dense += embedding
    if chunks[-1].stop == len(model.layers):
        dense += model.hidden  # the last norm
        if critic:
            dense += model.hidden + 1
        elif not model.tied or trainer.pp > 1:
            dense += embedding
    experts = sum(layer.experts_whole + layer.experts_split // trainer.etp for layer in layers)
    return dense, experts // trainer.ep


def _microbatch_tokens(config: Config, trainer: TrainerConfig) -> int:
    return math.ceil(max(trainer.max_tokens_per_microbatch, longest_row(config)) / trainer.cp)


def _sends_deltas(config: Config, model: Architecture) -> bool:
    return uses_engines(config) and sync_mode(config) != "full" and not served_lora(config, model)


def _width(config: Config) -> int:
    return WIDTHS[config.model.dtype]


def _state_bytes(trainer: TrainerConfig, width: int) -> int:
    """A parameter's: Adam's two moments and, in bfloat16, its master weight."""
    types = ["exp_avg_dtype", "exp_avg_sq_dtype"] + (["main_params_dtype"] if width == 2 else [])
    narrow = (
        [] if trainer.cpu_adam else [key for key in types if str(trainer.megatron.get(key)).endswith("16")]
    )
    return 4 * len(types) - 2 * len(narrow)


@dataclass(frozen=True)
class _Footprint:
    """The numbers that a rank holds of one layer, for each token."""

    input: float
    kept: float  # for the backward pass, unless the whole layer is recomputed
    whole: float
    workspace: float  # more, while the layer runs


def _footprints(trainer: TrainerConfig, model: Architecture) -> list[_Footprint]:
    residual = model.hidden / (trainer.tp if trainer.uses_sequence_parallel else 1)

    def footprint(layer: Layer) -> _Footprint:
        parts = list(layer)
        if trainer.ep > 1:
            routed = [replace(part, shared_width=0) for part in layer if isinstance(part, Experts)]
            parts += routed * (_EXPERT_LOAD - 1)
        whole = 4 * residual + sum(part.activations(model.hidden, trainer) for part in parts) / trainer.tp
        is_selective = trainer.recompute in ("attention", "selective")
        spared = sum(part.recomputed(trainer) for part in parts) / trainer.tp if is_selective else 0
        workspace = max(part.workspace(trainer) for part in parts) / trainer.tp
        return _Footprint(residual, whole - spared, whole, workspace)

    return model.for_each_layer(footprint)


def _activations_per_token(
    trainer: TrainerConfig, footprints: list[_Footprint], chunks: list[range], stage: int
) -> float:
    """How many numbers a rank holds at most, for each token of a micro-batch."""
    later = trainer.pp - stage - 1
    # The micro-batches that have gone forward but not yet back.
    in_flight = (
        later + 1 if trainer.vpp == 1 else (2 * later + (trainer.vpp - 1) * trainer.pp + 1) / trainer.vpp
    )
    # One layer's gradients, and the layer itself if it is being recomputed.
    largest = max(footprints[number].whole for chunk in chunks for number in chunk)
    working = largest * (2 if trainer.recompute in ("layers", "full") else 1)
    working += max(footprints[number].workspace for chunk in chunks for number in chunk)
    return in_flight * sum(_kept(trainer, footprints[chunk.start : chunk.stop]) for chunk in chunks) + working


def kept_per_token(trainer: TrainerConfig, model: Architecture) -> float:
    """How many numbers a forward pass through all layers, on one stage, keeps for its backward pass."""
    return _kept(trainer, _footprints(trainer, model))


def _kept(trainer: TrainerConfig, chunk: list[_Footprint]) -> float:
    recomputed = {"layers": trainer.recompute_layers, "full": len(chunk)}.get(trainer.recompute, 0)
    return sum(layer.input for layer in chunk[:recomputed]) + sum(layer.kept for layer in chunk[recomputed:])
