"""The bytes that each GPU of a layout holds, from the model's dimensions alone."""

import math
from collections import Counter
from dataclasses import dataclass

from megarl.config import Config
from megarl.config.trainer import TrainerConfig
from megarl.rollout.server import server_options
from megarl.training.architecture import Architecture
from megarl.training.layout import stage_layers

_LOGITS_BYTES = 3 * 2**27  # a chunk of the fused log-probs, with its two temporaries
_ENGINE_SHARE = 0.8  # about what SGLang takes for weights and cache when it is not told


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


@dataclass(frozen=True)
class Engine:
    """One rank of an engine."""

    weights: int
    kv_cache: int
    kv_tokens: int  # how many fit the cache


def longest_row(config: Config) -> int:
    return (config.data.max_prompt_tokens or 0) + config.rollout.max_new_tokens


def trainer_memory(config: Config, role: str, model: Architecture, ranks: int) -> list[Stage]:
    layout, width = config.trainers[role], _width(config)
    replicas, expert_replicas = (
        ranks // layout.pp // layout.tp,
        ranks // layout.pp // (layout.ep * layout.etp),
    )
    layer = _layer_parameters(model)
    embedding = model.padded_vocab(layout.tp) * model.hidden // layout.tp
    head = model.hidden + 1 if role == "critic" else 0 if model.tied and layout.pp == 1 else embedding
    tokens = math.ceil(max(layout.max_tokens_per_microbatch, longest_row(config)) / layout.cp)
    stages = []
    for index, layers in enumerate(stage_layers(role, layout, model.layers)):
        last = index == layout.pp - 1
        dense = layers * (layer["whole"] + layer["split"] // layout.tp)
        dense += embedding * (index == 0) + (model.hidden + head) * last
        experts = layers * model.experts // layout.ep * layer["expert"] // layout.etp
        weights, gradients = width * (dense + experts), 4 * (dense + experts)
        # Adam's two moments and, in bfloat16, the master weights.
        optimizer = round((8 if width == 4 else 12) * (dense / replicas + experts / expert_replicas))
        activations = round(tokens * width * _kept_per_token(layout, model, layers, index))
        if last and role == "actor":  # the gathered hidden states, and the output layer's own gradient
            activations += 2 * tokens * model.hidden * width + (4 + width) * embedding + _LOGITS_BYTES
        reference = weights if role == "actor" and config.uses_reference else 0
        passing = max(activations, reference)  # the reference is on the device only for a pass of its own
        changing = max(passing, optimizer) if layout.optimizer_offload else passing + optimizer
        peak = weights + gradients + changing
        stages.append(
            Stage(layers, dense + experts, weights, gradients, optimizer, activations, reference, peak)
        )
    return stages


def engine_memory(config: Config, model: Architecture, parameters: int, gpu_bytes: float) -> Engine:
    tp, width = config.rollout.tp, _width(config)
    share = float(server_options(config, on_gpu=True).get("mem_fraction_static", _ENGINE_SHARE))
    weights = width * parameters // tp
    cache = max(0, int(share * gpu_bytes) - weights)
    per_token = 2 * model.layers * max(1, model.kv_heads // tp) * model.head_dim * width
    return Engine(weights, cache, cache // per_token)


def _width(config: Config) -> int:
    return 4 if config.model.dtype == "float32" else 2


def _layer_parameters(model: Architecture) -> Counter[str]:
    """Those of one expert, those that tensor parallelism splits, and those whole on each rank."""
    counts = Counter[str]()
    for key, names in model.family.mapping.items():
        if "{layer}" in key:
            kind = "expert" if "{expert}" in key else "whole" if "norm" in key or "router" in key else "split"
            counts[kind] += sum(math.prod(model.shape(name)) for name in names)
    return counts


def _kept_per_token(layout: TrainerConfig, model: Architecture, layers: int, stage: int) -> float:
    """How many numbers a rank keeps for the backward pass, for each token of a micro-batch."""
    residual = model.hidden / (layout.tp if layout.uses_sequence_parallel else 1)
    keys = 2 * model.kv_heads * model.head_dim
    # Queries and outputs; keys and values as projected, and as gathered for shared prompts and other ranks.
    attention = 3 * model.heads * model.head_dim + keys * (1 + layout.cp)
    mlp = model.top_k * (3 * model.ffn + 2 * model.hidden * layout.etp) if model.experts else 3 * model.ffn
    whole_layer = 4 * residual + (attention + mlp) / layout.tp
    later = layout.pp - stage - 1
    # The micro-batches that have gone forward but not yet back.
    in_flight = later + 1 if layout.vpp == 1 else (2 * later + (layout.vpp - 1) * layout.pp + 1) / layout.vpp
    if layout.recompute == "full":
        return in_flight * layers * residual + 2 * whole_layer  # the one being recomputed, with gradients
    dropped = keys * layout.cp / layout.tp if layout.recompute == "attention" else 0
    return in_flight * layers * (whole_layer - dropped) + whole_layer
