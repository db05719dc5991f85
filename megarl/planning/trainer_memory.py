"""Estimates the GPU and host memory of each rank of a Megatron model, from the model's dimensions."""

import math
from dataclasses import dataclass, replace

from megarl.algorithms import load_objective
from megarl.algorithms.roles import actor_holds_reference, uses_engines
from megarl.config import Config
from megarl.config.schema.frozen_models import FrozenModel
from megarl.config.schema.trainer import TrainerConfig
from megarl.engines.delta_support import sync_mode
from megarl.engines.lora_serving import served_lora
from megarl.engines.memory_fraction import left_by_engine
from megarl.engines.server_args import frees_graphs
from megarl.models.adapters import Lora
from megarl.models.architecture import Architecture, Layer, ParameterCounts
from megarl.models.parts.experts import Experts
from megarl.models.role_architecture import role_architecture
from megarl.training.layout import stage_chunks
from megarl.training.towers import FEATURE_CACHE_BYTES

GIB = 2**30
USABLE_FRACTION = 0.9  # of a GPU's memory; the rest is for CUDA's context, NCCL's buffers and fragmentation
DTYPE_BYTES = {"bfloat16": 2, "float32": 4}
_SLICE_LOGITS = 2**28  # logits that the head computes at a time
# For each parameter: 8 bytes for Adam's two moments, and 8 for its master weight and gradient. The latter
# are in pinned memory, which rounds sizes up, and so take 12 on average.
_CPU_ADAM_BYTES = 8 + 12
# Routers are not balanced, and RL does not balance them. So under expert parallelism, a rank's experts are
# planned to get this many times their even share of a micro-batch's tokens.
_EXPERT_LOAD = 2


@dataclass(frozen=True)
class StageMemory:
    """The memory of one rank of a pipeline stage. All fields but `layers` and `parameters` are bytes.

    The fields' names are keys of `megarl plan --json`.
    """

    layers: int
    parameters: int
    weights: int
    gradients: int
    optimizer: int
    activations: int
    reference: int  # the reference model's weights, if the actor's ranks hold them
    peak: int  # the most that is on the GPU at one time
    host: int  # host memory for what is offloaded, or always lives there
    checkpoint: int  # additional host memory while a checkpoint is written or read


def longest_row(config: Config) -> int:
    """Returns the most tokens, prompt plus response, that a row of any task can have."""
    tasks = config.task_configs.values()
    if not load_objective(config).samples_responses:
        return max(task.data.max_prompt_tokens or config.actor.max_tokens_per_microbatch for task in tasks)
    return max((task.data.max_prompt_tokens or 0) + task.rollout.max_new_tokens for task in tasks)


def trainer_memory(config: Config, role: str, model: Architecture, ranks: int) -> list[StageMemory]:
    """Returns the memory of the actor or the critic, for each pipeline stage."""
    trainer = config.trainer(role)
    model = role_architecture(config, role, model)
    element_bytes = DTYPE_BYTES[config.model.dtype]
    # The distributed optimizer divides its state among all ranks that hold the same weights.
    replicas = ranks // trainer.pp // trainer.tp
    expert_replicas = ranks // trainer.pp // (trainer.ep * trainer.etp)
    layer_activations = _layer_activations(trainer, model)
    lora = Lora.of(trainer, model)
    embedding = model.padded_vocab(trainer.tp) * model.hidden // trainer.tp
    tokens = _microbatch_tokens(config, trainer)
    sends_deltas = role == "actor" and _sends_deltas(config, model)
    is_colocated = role == "actor" and config.cluster.colocate and uses_engines(config)
    holds_reference = role == "actor" and actor_holds_reference(config) and not lora
    # The fraction of the optimizer that runs on the CPU.
    on_host = float(trainer.megatron.get("optimizer_offload_fraction", 1)) if trainer.cpu_adam else 0

    stages = []
    for index, chunks in enumerate(stage_chunks(role, trainer, len(model.layers))):
        is_last = index == trainer.pp - 1
        # `dense` and `experts` count the parameters that train.
        dense, experts = _stage_parameters(trainer, model, chunks, critic=role == "critic")
        frozen = 0
        if lora:  # every tensor-parallel rank holds the adapters whole
            value_head = model.hidden + 1 if is_last and role == "critic" else 0
            frozen = dense + experts - value_head
            lora_dense, lora_experts = lora.parameters([number for chunk in chunks for number in chunk])
            dense = lora_dense + value_head
            experts = lora_experts // trainer.ep
        mtp_dense, mtp_experts = _on_one_rank(trainer, [model.mtp_parameters] if is_last else [])
        if config.actor.mtp_coef:
            dense, experts = dense + mtp_dense, experts + mtp_experts
        else:
            frozen += mtp_dense + mtp_experts
        optimized = dense / replicas + experts / expert_replicas  # the parameters that this rank updates

        weights = element_bytes * (frozen + dense + experts)
        gradients = 4 * (dense + experts)
        optimizer = round(_optimizer_bytes_per_parameter(trainer, element_bytes) * optimized * (1 - on_host))
        reference = weights - element_bytes * (mtp_dense + mtp_experts) if holds_reference else 0
        frozen_tower = element_bytes * _frozen_tower(model, index)
        weights += frozen_tower  # the reference shares it
        tower = _tower_activations(trainer, model, index)
        per_token = _activations_per_token(trainer, layer_activations, chunks, index, tower)
        activations = round(tokens * element_bytes * per_token)
        if is_last and role == "actor":
            # The hidden states, gathered and selected, with their gradients.
            activations += tokens * model.hidden * (3 * element_bytes + 4)
            # A slice of logits, and the placeholder that autograd gets for the output layer's gradient.
            activations += element_bytes * (_SLICE_LOGITS + embedding)
            if config.actor.mtp_coef:
                activations += round(tokens * element_bytes * _mtp_activations(trainer, model))
                activations += element_bytes * embedding * (trainer.pp > 1 and not model.tied)  # its copy

        during_pass = max(activations, reference)  # the reference is on the GPU only for its own pass
        peak = weights + gradients
        peak += max(during_pass, optimizer) if trainer.optimizer_offload else during_pass + optimizer
        if is_colocated:
            peak += left_by_engine(config) + resident_graph_bytes(config)

        host = reference + round(_CPU_ADAM_BYTES * optimized * on_host)
        if frozen_tower:
            host += FEATURE_CACHE_BYTES
        if trainer.optimizer_offload or is_colocated:
            host += optimizer
        if is_colocated or sends_deltas:  # the offloaded weights, or the snapshot of those last sent
            host += weights

        stage = StageMemory(
            layers=sum(map(len, chunks)),
            parameters=frozen + dense + experts,
            weights=weights,
            gradients=gradients,
            optimizer=optimizer,
            activations=activations,
            reference=reference,
            peak=peak,
            host=host,
            # Its share of the weights, and of the optimizer's state in float32.
            checkpoint=round((element_bytes + 12) * optimized),
        )
        stages.append(stage)
    return stages


def frozen_memory(config: Config, role: str, frozen: FrozenModel, model: Architecture) -> list[StageMemory]:
    """Returns the memory of a teacher or reference, which holds one layer's activations at a time."""
    layout = frozen.layout.as_trainer()
    element_bytes = DTYPE_BYTES[frozen.model.dtype]
    layer_activations = _layer_activations(layout, model)
    tokens = _microbatch_tokens(config, layout)
    stages = []
    for index, chunks in enumerate(stage_chunks(role, layout, len(model.layers))):
        parameters = sum(_stage_parameters(layout, model, chunks, critic=False))
        layers = [layer_activations[number] for chunk in chunks for number in chunk]
        if tower := _tower_activations(layout, model, index):
            layers.append(tower)
        elements = tokens * max(layer.whole + layer.workspace for layer in layers)
        if index == layout.pp - 1:
            elements += 2 * tokens * model.hidden + _SLICE_LOGITS
        weights = element_bytes * (parameters + _frozen_tower(model, index))
        activations = round(element_bytes * elements)
        stage = StageMemory(
            layers=sum(map(len, chunks)),
            parameters=parameters,
            weights=weights,
            gradients=0,
            optimizer=0,
            activations=activations,
            reference=0,
            peak=weights + activations,
            host=FEATURE_CACHE_BYTES if _frozen_tower(model, index) else 0,
            checkpoint=0,
        )
        stages.append(stage)
    return stages


def resident_graph_bytes(config: Config) -> int:
    """Returns the bytes of CUDA graphs that a colocated engine cannot free while the actor trains.

    The sizes are those of SGLang's pools for decoding and prefill on an 80 GB GPU.
    """
    if not config.cluster.colocate or frees_graphs(config):
        return 0
    decoding = 2 * (256 if config.rollout.tp < 4 else 512)  # MiB for each row of the largest batch
    prefill = 8 * 58 + 8192 * 3 // 2  # for each captured length, and for each token of a chunk
    return (decoding + prefill) * 2**20


def _stage_parameters(
    trainer: TrainerConfig, model: Architecture, chunks: list[range], *, critic: bool
) -> tuple[int, int]:
    """Returns the dense and the expert parameters of one rank of the stage with these layers."""
    layers = [model.layer_parameters[number] for chunk in chunks for number in chunk]
    embedding = model.padded_vocab(trainer.tp) * model.hidden // trainer.tp
    dense, experts = _on_one_rank(trainer, layers)
    if chunks[0].start == 0:
        dense += embedding
        if model.vision and model.vision.trained:
            dense += model.vision.parameters
    if chunks[-1].stop == len(model.layers):
        dense += model.hidden  # the last norm
        if critic:
            dense += model.hidden + 1
        elif not model.tied or trainer.pp > 1:
            dense += embedding
    return dense, experts


def _on_one_rank(trainer: TrainerConfig, layers: list[ParameterCounts]) -> tuple[int, int]:
    """Returns one rank's share of these layers' dense and expert parameters."""
    dense = sum(layer.whole + layer.split // trainer.tp for layer in layers)
    experts = sum(layer.experts_whole + layer.experts_split // trainer.etp for layer in layers)
    return dense, experts // trainer.ep


def _frozen_tower(model: Architecture, stage: int) -> int:
    """Returns the parameters of a vision tower that a rank of this stage holds beside Megatron's model."""
    return model.vision.parameters if stage == 0 and model.vision and not model.vision.trained else 0


def _microbatch_tokens(config: Config, trainer: TrainerConfig) -> int:
    return math.ceil(max(trainer.max_tokens_per_microbatch, longest_row(config)) / trainer.cp)


def _sends_deltas(config: Config, model: Architecture) -> bool:
    return uses_engines(config) and sync_mode(config) != "full" and not served_lora(config, model)


def _optimizer_bytes_per_parameter(trainer: TrainerConfig, element_bytes: int) -> int:
    """Counts Adam's two moments and, for a model in bfloat16, the master weight."""
    dtype_keys = ["exp_avg_dtype", "exp_avg_sq_dtype"]
    if element_bytes == 2:
        dtype_keys.append("main_params_dtype")
    if trainer.cpu_adam:
        return 4 * len(dtype_keys)
    return sum(2 if str(trainer.megatron.get(key)).endswith("16") else 4 for key in dtype_keys)


@dataclass(frozen=True)
class _LayerActivations:
    """How many activation elements a rank holds for one layer, for each token."""

    input: float  # all that is kept if the whole layer is recomputed
    kept: float  # what is kept for the backward pass otherwise, after any selective recomputation
    whole: float  # everything that the layer computes
    workspace: float  # temporary, while the layer runs


def _layer_activations(trainer: TrainerConfig, model: Architecture) -> list[_LayerActivations]:
    residual = model.hidden / (trainer.tp if trainer.uses_sequence_parallel else 1)

    def for_layer(layer: Layer) -> _LayerActivations:
        parts = list(layer)
        if trainer.ep > 1:
            routed = [replace(part, shared_width=0) for part in layer if isinstance(part, Experts)]
            parts += routed * (_EXPERT_LOAD - 1)
        whole = 4 * residual + sum(part.activations(model.hidden, trainer) for part in parts) / trainer.tp
        is_selective = trainer.recompute in ("attention", "selective")
        recomputed = sum(part.recomputed(trainer) for part in parts) / trainer.tp if is_selective else 0
        workspace = max(part.workspace(trainer) for part in parts) / trainer.tp
        passed_on = sum(part.passed_on() for part in parts) / trainer.tp
        return _LayerActivations(residual + passed_on, whole - recomputed, whole, workspace)

    return model.for_each_layer(for_layer)


def _tower_activations(trainer: TrainerConfig, model: Architecture, stage: int) -> _LayerActivations | None:
    """Counts a vision tower as one more layer, for a micro-batch in which every token is an image's."""
    if stage or not model.vision:
        return None
    layers, hidden, width, patches_per_token = model.vision.sizes
    patches = patches_per_token / (trainer.tp if trainer.uses_sequence_parallel else 1)
    one_layer = patches * (12 * hidden + 2 * width)
    kept = 0.0
    if model.vision.trained:
        kept = layers * (one_layer if trainer.recompute in ("none", "auto") else patches * hidden)
    return _LayerActivations(input=kept, kept=kept, whole=one_layer, workspace=0)


def _mtp_activations(trainer: TrainerConfig, model: Architecture) -> float:
    """Returns the elements per token that the MTP layer keeps. It is never recomputed as a whole."""
    assert model.mtp
    (layer,) = _layer_activations(trainer, replace(model, layers=(model.mtp.parts,)))
    # Its two inputs, before and after their norms, and its output; then what the head gathers and selects.
    return layer.kept + 5 * layer.input + model.hidden * (2 + trainer.cp)


def _activations_per_token(
    trainer: TrainerConfig,
    layer_activations: list[_LayerActivations],
    chunks: list[range],
    stage: int,
    tower: _LayerActivations | None,
) -> float:
    """Returns the most activation elements that a rank holds, for each token of a micro-batch."""
    later_stages = trainer.pp - stage - 1
    # The micro-batches that have gone forward but not yet back.
    if trainer.vpp == 1:
        in_flight = later_stages + 1.0
    else:
        in_flight = (2 * later_stages + (trainer.vpp - 1) * trainer.pp + 1) / trainer.vpp
    # One layer's gradients, and the layer itself if it is being recomputed.
    largest = max(layer_activations[number].whole for chunk in chunks for number in chunk)
    working = largest * (2 if trainer.recompute in ("layers", "full") else 1)
    working += max(layer_activations[number].workspace for chunk in chunks for number in chunk)
    kept = sum(_kept_for_backward(trainer, layer_activations[chunk.start : chunk.stop]) for chunk in chunks)
    if tower:
        kept += tower.kept
        working = max(working, tower.whole)
    return in_flight * kept + working


def kept_per_token(trainer: TrainerConfig, model: Architecture) -> float:
    """Returns the elements per token that a forward pass through all layers keeps for its backward pass."""
    return _kept_for_backward(trainer, _layer_activations(trainer, model))


def _kept_for_backward(trainer: TrainerConfig, chunk: list[_LayerActivations]) -> float:
    recomputed = {"layers": trainer.recompute_layers, "full": len(chunk)}.get(trainer.recompute, 0)
    return sum(layer.input for layer in chunk[:recomputed]) + sum(layer.kept for layer in chunk[recomputed:])
