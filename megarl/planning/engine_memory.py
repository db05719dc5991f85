"""Estimates the memory on each GPU of an engine, and how much of a step's rollouts its KV cache holds."""

import functools
import math
from dataclasses import dataclass, replace

from megarl.config import Config
from megarl.engines.fp8 import is_quantized, quantized_parameters
from megarl.engines.lora_serving import served_lora
from megarl.engines.memory_fraction import CONTEXT_BYTES, MIB, default_mem_fraction, left_by_actor
from megarl.engines.options import get_option
from megarl.engines.server_args import server_options
from megarl.engines.sharding import Sharding
from megarl.engines.speculation import verified_tokens
from megarl.models.architecture import Architecture
from megarl.models.parts.delta_net import DeltaNet
from megarl.models.role_architecture import engine_architecture
from megarl.planning.trainer_memory import DTYPE_BYTES, resident_graph_bytes
from megarl.training.layout import stage_chunks

_STATE_TO_KV_RATIO = 0.9  # SGLang's default `mamba_full_memory_ratio`
_STATES_PER_SAMPLE = 5  # that SGLang sets aside for a running request, mostly for its prefix cache


@dataclass(frozen=True)
class EngineMemory:
    """The fields' names are keys of `megarl plan --json`."""

    # The bytes on one rank.
    weights: int
    kv_cache: int
    state_cache: int  # the states of recurrent layers, such as Qwen3.5's
    graphs: int  # the pools of its CUDA graphs, if they stay on the GPU while a colocated actor trains
    left_by_actor: int  # what a colocated actor cannot offload
    mem_fraction_static: float
    # What a whole engine's caches hold, and what its share of a step needs if every row is the longest.
    kv_tokens: int
    step_tokens: int
    state_samples: int | None  # None without recurrent layers
    step_samples: int


def engine_memory(config: Config, model: Architecture, gpu_bytes: float, engines: int) -> EngineMemory:
    if mtp := engine_architecture(config, model).mtp:  # the draft is one more layer, with its own KV cache
        model = replace(model, layers=(*model.layers, mtp.parts))
    sharding = Sharding.of(config)
    element_bytes = DTYPE_BYTES[config.model.dtype]
    options = server_options(config, on_gpu=True, gpu_bytes=gpu_bytes)
    fraction = float(get_option(options, "mem_fraction_static") or default_mem_fraction(config, gpu_bytes))
    weights = _weight_bytes(model, sharding, element_bytes, fp8=config.rollout.quantization == "fp8")
    if model.vision:
        weights += element_bytes * model.vision.parameters // model.vision.engine_shards(sharding.attn_tp)
    if lora := served_lora(config, model):
        weights += element_bytes * sum(lora.parameters(range(len(model.layers))))
    # SGLang takes the fraction of what is free once its own context exists.
    cache = max(0, int(fraction * (gpu_bytes - CONTEXT_BYTES)) - weights)

    state_cache, state_samples = 0, None
    if state_bytes := _state_bytes(model, sharding.attn_tp, element_bytes):
        ratio = float(get_option(options, "mamba_full_memory_ratio") or _STATE_TO_KV_RATIO)
        configured = get_option(options, "max_mamba_cache_size")
        per_sample = 1 if get_option(options, "disable_radix_cache") else _STATES_PER_SAMPLE
        # A verification keeps a state after each of its tokens.
        slot_bytes = round(state_bytes * (1 + verified_tokens(options) / per_sample))
        slots = (
            int(configured) // sharding.attn_dp
            if configured
            else int(cache * ratio / (1 + ratio) / slot_bytes)
        )
        state_cache = min(cache, slots * slot_bytes)
        state_samples = slots // per_sample * sharding.attn_dp

    kv_element_bytes = 1 if "fp8" in str(get_option(options, "kv_cache_dtype")) else element_bytes
    per_token = kv_element_bytes * sum(
        count * part.cached(sharding.attn_tp) for part, count in model.parts.items()
    )
    tokens = (cache - state_cache) // max(1, per_token)
    if isinstance(limit := get_option(options, "max_total_tokens"), int):
        tokens = min(tokens, limit)
    groups = math.ceil(config.rollout.prompts_per_step / engines)
    return EngineMemory(
        weights=weights,
        kv_cache=tokens * per_token,
        state_cache=state_cache,
        graphs=resident_graph_bytes(config),
        left_by_actor=left_by_actor(config),
        mem_fraction_static=fraction,
        kv_tokens=tokens * sharding.attn_dp,
        step_tokens=groups * _longest_group(config),
        state_samples=state_samples,
        step_samples=groups * config.rollout.samples_per_prompt,
    )


def colocated_sync_bytes(config: Config, model: Architecture) -> int:
    """Returns the bytes of the buckets on one GPU during a colocated weight sync.

    The actor's rank shares a bucket of every pipeline stage with its engine rank, and keeps each for two
    rounds. At the same time it gathers the next bucket of its own stage, and makes a flat copy of that. A
    tensor larger than a bucket is never split.
    """
    element_bytes = DTYPE_BYTES[config.model.dtype]
    limit = config.rollout.sync_bucket_mb * MIB
    shrinks_to = 1.0
    if config.rollout.quantization == "fp8":
        shrinks_to -= (element_bytes - 1) * quantized_parameters(model) / (element_bytes * model.parameters)
    shared = 0.0
    for chunks in stage_chunks("actor", config.actor, len(model.layers)):
        layers = [number for chunk in chunks for number in chunk]
        in_layers = {size for number in layers for size in _tensor_sizes(model)[number]}
        # The embedding and the output layer, which are not quantised.
        vocab_tensors = (0 in layers) + (len(model.layers) - 1 in layers and not model.tied)
        buckets = [limit * shrinks_to] * 2 + [element_bytes * size * shrinks_to for size in in_layers]
        buckets += [element_bytes * model.vocab * model.hidden] * vocab_tensors
        shared += sum(sorted(buckets)[-2:])
    return round(shared + 2 * max(limit, element_bytes * model.largest_tensor))


def _longest_group(config: Config) -> int:
    """Returns the most tokens that a group can take in the KV cache, where its samples share the prompt."""
    return max(
        (task.data.max_prompt_tokens or 0) + config.rollout.samples_per_prompt * task.rollout.max_new_tokens
        for task in config.task_configs.values()
    )


@functools.cache
def _weight_bytes(model: Architecture, sharding: Sharding, element_bytes: int, *, fp8: bool) -> int:
    embedding = element_bytes * model.vocab * model.hidden
    total = embedding / sharding.attn_tp + (0 if model.tied else embedding / sharding.head_tp)
    for part, count in model.parts.items():
        for weight in part.weights(model.hidden):
            name = weight.mappings[0].hf_name
            size = weight.size * (1 if fp8 and is_quantized(name) else element_bytes)
            if name.endswith("kv_b_proj.weight"):  # SGLang keeps a transposed copy for decoding
                size *= 2
            if weight.expert is not None:
                ranks = sharding.tp if weight.split else sharding.ep
            else:
                ranks = sharding.tp_of(part) if weight.split else 1
            total += count * size / ranks
    return round(total)


def _state_bytes(model: Architecture, tp: int, element_bytes: int) -> int:
    """Returns the recurrent state of one sequence on one rank.

    That is each head's float32 matrix, and the last inputs of the convolution.
    """
    total = 0
    for part, count in model.parts.items():
        if isinstance(part, DeltaNet):
            matrices = 4 * part.value_heads * part.key_size * part.value_size
            inputs = element_bytes * (part.taps - 1) * part.key_heads * sum(part.convolved.values())
            total += count * (matrices + inputs) // tp
    return total


@functools.cache
def _tensor_sizes(model: Architecture) -> list[set[int]]:
    """Returns, for each layer, the numbers of elements in its Hugging Face tensors."""
    return model.for_each_layer(
        lambda layer: {
            math.prod(mapping.hf_shape)
            for part in layer
            for w in part.weights(model.hidden)
            for mapping in w.mappings
        }
    )
