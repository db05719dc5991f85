"""Builds this rank's chunks of a Megatron `GPTModel`."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.tensor_parallel import set_defaults_if_not_set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build

from megarl.config.trainer import TrainerConfig
from megarl.training.architecture import Architecture
from megarl.training.mcore.attention import PackedAttention, TransformerEngineAttention
from megarl.training.mcore.expert_replay import replay_experts_in
from megarl.training.mcore.settings import Settings


class RMSNorm(torch.nn.RMSNorm):
    """Megatron's own torch norm refuses sequence parallelism, which only needs this flag."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]


def form_groups(layout: TrainerConfig, **options: Any) -> None:
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None,
        context_parallel_size=layout.cp,
        expert_model_parallel_size=layout.ep,
        expert_tensor_parallel_size=layout.etp,
        create_gloo_process_groups=False,  # only Megatron's own checkpoints use them
        **options,
    )


def build_chunks(settings: Settings, model: Architecture, *, critic: bool, replay: bool) -> list[GPTModel]:
    """One chunk for each virtual stage, with weights that are yet to be loaded."""
    config = settings.transformer
    virtual_stages = config.virtual_pipeline_model_parallel_size
    chunks = []
    for stage in range(virtual_stages) if virtual_stages else [None]:
        layers = [_layer_spec(settings, model)] * get_num_layers_to_build(config, stage)
        with _without_need_of_apex(settings):
            chunk = GPTModel(
                config,
                TransformerBlockSubmodules(layer_specs=layers, layer_norm=RMSNorm),
                vocab_size=model.padded_vocab(config.tensor_model_parallel_size),
                max_sequence_length=model.max_positions,
                pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
                post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
                share_embeddings_and_output_weights=model.tied and not critic,
                position_embedding_type="none",  # PackedAttention applies RoPE
                vp_stage=stage,
            )
        for module in chunk.modules():
            if hasattr(module, "fuse_wgrad_accumulation"):  # one of Transformer Engine's
                module.fuse_wgrad_accumulation = config.gradient_accumulation_fusion
        if critic and chunk.post_process:
            # Whole on every tensor-parallel rank, and zero: an untrained critic adds no noise.
            chunk.output_layer = torch.nn.Linear(model.hidden, 1, dtype=config.params_dtype)
            for parameter in chunk.output_layer.parameters():
                torch.nn.init.zeros_(parameter)
        for parameter in chunk.parameters():
            set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        if replay:
            replay_experts_in(chunk)
        chunks.append(chunk)
    return chunks


def drop_fp8_weights(chunk: torch.nn.Module) -> None:
    """Transformer Engine keeps FP8 copies of the weights from a pass's first micro-batch on."""
    for module in chunk.modules():
        getattr(module, "_fp8_workspaces", {}).clear()


@contextmanager
def _without_need_of_apex(settings: Settings) -> Iterator[None]:
    """Megatron's output layer, which is never called, refuses fused gradient accumulation without Apex."""
    config = settings.transformer
    fused = config.gradient_accumulation_fusion
    config.gradient_accumulation_fusion = fused and not settings.transformer_engine
    yield
    config.gradient_accumulation_fusion = fused


def _layer_spec(settings: Settings, model: Architecture) -> Any:
    options = {
        "num_experts": model.experts or None,
        "moe_grouped_gemm": settings.transformer.moe_grouped_gemm,
        "qk_layernorm": model.family.qk_norm,
    }
    if settings.transformer_engine:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**options)
        spec.submodules.self_attention.submodules.core_attention = TransformerEngineAttention
        return spec
    spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm", **options)
    layer, attention = spec.submodules, spec.submodules.self_attention.submodules
    layer.input_layernorm = layer.pre_mlp_layernorm = RMSNorm
    attention.core_attention = PackedAttention
    if model.family.qk_norm:
        attention.q_layernorm = attention.k_layernorm = RMSNorm
    if model.experts:  # Transformer Engine keeps this norm apart here; checkpoints must agree with it
        del layer.sharded_state_dict_keys_map["pre_mlp_layernorm."]
    return spec
