"""Builds this rank's model chunks from the parts of the architecture's layers.

A *model chunk* is Megatron's term for the `GPTModel` that holds a rank's consecutive layers. A rank has one,
or one for each virtual pipeline stage.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from megatron.core import parallel_state
from megatron.core.models.backends import get_backend
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.tensor_parallel import set_defaults_if_not_set_tensor_model_parallel_attributes
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.transformer_block import TransformerBlockSubmodules, get_num_layers_to_build
from megatron.core.transformer.transformer_layer import get_transformer_layer_offset
from torch import Tensor

from megarl.config.schema.trainer import TrainerConfig
from megarl.models.architecture import Architecture, Layer
from megarl.models.parts.part import SpecProvider
from megarl.training.mcore.attention import PackedAttention
from megarl.training.mcore.megatron_config import MegatronConfigs
from megarl.training.mcore.mtp import MtpModule
from megarl.training.mcore.routing_replay import enable_routing_replay
from megarl.training.mcore.sparse_attention import PackedSparseAttention
from megarl.training.mcore.vision import add_vision

# Megatron deprecates `GPTModel` for `HybridModel`, which counts attention and an MLP as a layer each.
# Switching would change the key of every tensor in stored checkpoints, and `GPTModel` supports layers that
# differ too.
ModelChunk: TypeAlias = GPTModel  # noqa: UP040, since a `type` statement's alias cannot be called


class RMSNorm(torch.nn.RMSNorm):
    """Replaces Megatron's torch norm, which lacks sequence parallelism and zero-centred weights."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **_: Any) -> None:
        super().__init__(hidden_size, eps, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel  # type: ignore[attr-defined]
        self.is_zero_centred = config.layernorm_zero_centered_gamma

    def forward(self, x: Tensor) -> Tensor:
        if not self.is_zero_centred:
            return super().forward(x)
        gain = 1 + self.weight.float()  # in bfloat16, the sum would lose most of a small weight
        return torch.nn.functional.rms_norm(x.float(), gain.shape, gain, self.eps).to(x.dtype)


def init_parallel_groups(trainer: TrainerConfig, **options: Any) -> None:
    parallel_state.initialize_model_parallel(
        tensor_model_parallel_size=trainer.tp,
        pipeline_model_parallel_size=trainer.pp,
        virtual_pipeline_model_parallel_size=trainer.vpp if trainer.vpp > 1 else None,
        context_parallel_size=trainer.cp,
        expert_model_parallel_size=trainer.ep,
        expert_tensor_parallel_size=trainer.etp,
        create_gloo_process_groups=False,  # only Megatron's own checkpoints use them
        **options,
    )


def build_chunks(
    configs: MegatronConfigs, model: Architecture, *, critic: bool, replay: bool
) -> list[ModelChunk]:
    """Builds one chunk for each virtual pipeline stage. The weights are not initialised."""
    config = configs.transformer
    virtual_stages = config.virtual_pipeline_model_parallel_size
    provider = _spec_provider(configs)
    chunks = []
    for stage in range(virtual_stages) if virtual_stages else [None]:
        first = get_transformer_layer_offset(config, stage)
        count = get_num_layers_to_build(config, stage)
        layers = [_layer_spec(layer, provider) for layer in model.layers[first : first + count]]
        with _building_without_apex(configs):
            chunk = ModelChunk(
                config,
                TransformerBlockSubmodules(layer_specs=layers, layer_norm=RMSNorm),
                vocab_size=model.padded_vocab(config.tensor_model_parallel_size),
                max_sequence_length=model.context[0],
                pre_process=parallel_state.is_pipeline_first_stage(ignore_virtual=False, vp_stage=stage),
                post_process=parallel_state.is_pipeline_last_stage(ignore_virtual=False, vp_stage=stage),
                share_embeddings_and_output_weights=model.tied and not critic,
                position_embedding_type="none",  # PackedAttention applies RoPE
                vp_stage=stage,
            )
            if chunk.post_process and model.mtp:
                chunk.mtp_layer = MtpModule(chunk, _layer_spec(model.mtp.parts, provider), RMSNorm)
        for module in chunk.modules():
            if hasattr(module, "fuse_wgrad_accumulation"):  # one of Transformer Engine's
                module.fuse_wgrad_accumulation = config.gradient_accumulation_fusion
        if chunk.pre_process and model.embedding_scale != 1:
            _scale_output(chunk.embedding, model.embedding_scale, config.params_dtype)
        if chunk.pre_process and model.vision:
            add_vision(chunk, model.vision)
        if critic and chunk.post_process:
            # The value head is replicated on every tensor-parallel rank. It starts at zero, so that an
            # untrained critic adds no noise.
            chunk.output_layer = torch.nn.Linear(model.hidden, 1, dtype=config.params_dtype)
            for parameter in chunk.output_layer.parameters():
                torch.nn.init.zeros_(parameter)
        for parameter in chunk.parameters():
            set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        if replay:
            enable_routing_replay(chunk)
        chunks.append(chunk)
    return chunks


def drop_fp8_weights(chunk: torch.nn.Module) -> None:
    """Frees the FP8 copies of the weights that Transformer Engine caches during a pass."""
    for module in chunk.modules():
        getattr(module, "_fp8_workspaces", {}).clear()


@contextmanager
def _building_without_apex(configs: MegatronConfigs) -> Iterator[None]:
    """Turns fused gradient accumulation off while Transformer Engine's layers are built.

    Megatron's output layer, which megarl never calls, would refuse that option without Apex.
    """
    config = configs.transformer
    fused = config.gradient_accumulation_fusion
    config.gradient_accumulation_fusion = fused and not configs.transformer_engine
    yield
    config.gradient_accumulation_fusion = fused


def _scale_output(module: torch.nn.Module, scale: float, dtype: torch.dtype) -> None:
    rounded = torch.tensor(scale, dtype=dtype).item()  # as transformers does
    module.register_forward_hook(lambda _module, _inputs, output: output * rounded)


def _spec_provider(configs: MegatronConfigs) -> SpecProvider:
    transformer_engine = configs.transformer_engine
    backend = get_backend("transformer_engine" if transformer_engine else "local")
    return SpecProvider(
        transformer_engine=transformer_engine,
        grouped_gemm=configs.transformer.moe_grouped_gemm,
        backend=backend,
        norm=backend.layer_norm(rms_norm=True) if transformer_engine else RMSNorm,
        core_attention=lambda core: functools.partial(
            PackedSparseAttention if core.top_k else PackedAttention, core=core, backend=configs.attention
        ),
    )


def _layer_spec(layer: Layer, provider: SpecProvider) -> Any:
    if provider.transformer_engine:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec()
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm")
        spec.submodules.input_layernorm = spec.submodules.pre_mlp_layernorm = RMSNorm
    for part in layer:
        part.build(spec.submodules, provider)
    return spec
