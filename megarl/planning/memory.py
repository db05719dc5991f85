"""The bytes that each GPU of a layout holds, and each rank on its host, from the model's dimensions alone."""

import math
from collections import Counter
from dataclasses import dataclass

from megarl.config import Config
from megarl.config.trainer import TrainerConfig
from megarl.engines.deltas import sync_mode
from megarl.engines.server import frees_graphs, server_options
from megarl.training.architecture import Architecture
from megarl.training.layout import stage_layers

GIB = 2**30
USABLE = 0.9  # of a GPU's memory; the rest is for CUDA's context, NCCL's buffers and fragmentation
_SLICE_LOGITS = 2**28  # logits that the head computes at a time
# Two moments; and master weights and gradients, which are pinned, and so half as large again on average.
_CPU_ADAM_BYTES = 8 + 12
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
    host: int  # what waits in host memory, or lives there
    checkpoint: int  # more host memory, while one is written or read


@dataclass(frozen=True)
class Engine:
    """One rank of an engine."""

    weights: int
    kv_cache: int
    kv_tokens: int  # how many fit the cache
    graphs: int  # the pools of its CUDA graphs, if they stay on the GPU while a colocated actor trains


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
        share = dense / replicas + experts / expert_replicas  # the parameters that this rank optimizes
        on_host = float(layout.megatron.get("optimizer_offload_fraction", 1)) if layout.cpu_adam else 0
        optimizer = round(_state_bytes(layout, width) * share * (1 - on_host))
        activations = round(tokens * width * _activations_per_token(layout, model, layers, index))
        if last and role == "actor":
            # The hidden states, gathered and picked, with their gradients; a slice of logits; and the
            # placeholder that autograd gets for the output layer's gradient.
            activations += tokens * model.hidden * (3 * width + 4) + width * (_SLICE_LOGITS + embedding)
        reference = weights if role == "actor" and config.uses_reference else 0
        passing = max(activations, reference)  # the reference is on the device only for a pass of its own
        changing = max(passing, optimizer) if layout.optimizer_offload else passing + optimizer
        takes_turns = config.cluster.colocate and role == "actor"
        host = reference + round(_CPU_ADAM_BYTES * share * on_host)
        host += optimizer if layout.optimizer_offload or takes_turns else 0
        # Colocated, the weights wait there; for a delta sync, a copy of those last sent does.
        host += weights if takes_turns or (role == "actor" and _sends_deltas(config)) else 0
        stage = Stage(
            layers=layers,
            parameters=dense + experts,
            weights=weights,
            gradients=gradients,
            optimizer=optimizer,
            activations=activations,
            reference=reference,
            peak=weights + gradients + changing + (resident_graph_bytes(config) if takes_turns else 0),
            host=host,
            checkpoint=round((width + 12) * share),  # its share of the weights, and of the state in float32
        )
        stages.append(stage)
    return stages


def engine_memory(config: Config, model: Architecture, parameters: int, gpu_bytes: float) -> Engine:
    tp, width = config.rollout.tp, _width(config)
    share = float(server_options(config, on_gpu=True).get("mem_fraction_static", _ENGINE_SHARE))
    weights = width * parameters // tp
    cache = max(0, int(share * gpu_bytes) - weights)
    per_token = 2 * model.layers * max(1, model.kv_heads // tp) * model.head_dim * width
    return Engine(weights, cache, cache // per_token, resident_graph_bytes(config))


def resident_graph_bytes(config: Config) -> int:
    """As SGLang sizes the pools on an 80 GB GPU, for decoding and for prefill."""
    if not config.cluster.colocate or frees_graphs(config):
        return 0
    decoding = 2 * (256 if config.rollout.tp < 4 else 512)  # MiB for each row of the largest batch
    prefill = 8 * 58 + 8192 * 3 // 2  # for each captured length, and for each token of a chunk
    return (decoding + prefill) * 2**20


def _sends_deltas(config: Config) -> bool:
    return not config.rollout.from_file and sync_mode(config) != "full"


def _width(config: Config) -> int:
    return 4 if config.model.dtype == "float32" else 2


def _state_bytes(layout: TrainerConfig, width: int) -> int:
    """A parameter's: Adam's two moments and, in bfloat16, its master weight."""
    types = ["exp_avg_dtype", "exp_avg_sq_dtype"] + (["main_params_dtype"] if width == 2 else [])
    narrow = [] if layout.cpu_adam else [key for key in types if str(layout.megatron.get(key)).endswith("16")]
    return 4 * len(types) - 2 * len(narrow)


def _layer_parameters(model: Architecture) -> Counter[str]:
    """Those of one expert, those that tensor parallelism splits, and those whole on each rank."""
    counts = Counter[str]()
    for key, names in model.family.mapping.items():
        if "{layer}" in key:
            kind = "expert" if "{expert}" in key else "whole" if "norm" in key or "router" in key else "split"
            counts[kind] += sum(math.prod(model.shape(name)) for name in names)
    return counts


def _activations_per_token(layout: TrainerConfig, model: Architecture, layers: int, stage: int) -> float:
    """How many numbers a rank holds at most, for each token of a micro-batch."""
    later = layout.pp - stage - 1
    # The micro-batches that have gone forward but not yet back.
    in_flight = later + 1 if layout.vpp == 1 else (2 * later + (layout.vpp - 1) * layout.pp + 1) / layout.vpp
    # One layer's gradients, and the layer itself if it is being recomputed.
    working = _whole_layer(layout, model) * (2 if _recomputed_layers(layout, layers) else 1)
    return in_flight * kept_per_token(layout, model, layers) + working


def kept_per_token(layout: TrainerConfig, model: Architecture, layers: int) -> float:
    """How many numbers a forward pass through so many layers keeps for its backward pass."""
    residual, layer = _residual(layout, model), _whole_layer(layout, model)
    if layout.recompute in ("attention", "selective"):
        layer -= 2 * model.kv_heads * model.head_dim * layout.cp / layout.tp
    if layout.recompute == "selective" and model.experts and layout.transformer_engine:
        layer -= model.top_k * model.ffn / layout.tp  # the experts' activation
    recomputed = _recomputed_layers(layout, layers)
    return recomputed * residual + (layers - recomputed) * layer


def _residual(layout: TrainerConfig, model: Architecture) -> float:
    return model.hidden / (layout.tp if layout.uses_sequence_parallel else 1)


def _whole_layer(layout: TrainerConfig, model: Architecture) -> float:
    keys = 2 * model.kv_heads * model.head_dim
    # Queries and outputs; keys and values as projected, and as gathered for shared prompts and other ranks.
    attention = 3 * model.heads * model.head_dim + keys * (1 + layout.cp)
    mlp = model.top_k * (3 * model.ffn + 2 * model.hidden * layout.etp) if model.experts else 3 * model.ffn
    return 4 * _residual(layout, model) + (attention + mlp) / layout.tp


def _recomputed_layers(layout: TrainerConfig, layers: int) -> int:
    """Of a stage with so many."""
    if layout.recompute == "layers":
        return min(layers, layout.recompute_layers * layout.vpp)
    return layers if layout.recompute == "full" else 0
