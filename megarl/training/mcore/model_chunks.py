"""Builds this rank's chunks of the model, each from the parts that its layers have."""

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
from megarl.training.mcore.routing_replay import replay_experts_in

# Megatron deprecates this for `HybridModel`, in which attention and an MLP are a layer each. That would give
# every tensor of the released checkpoints another key, and this takes layers that differ just as well.
ModelChunk: TypeAlias = GPTModel  # noqa: UP040, since a `type` statement's alias cannot be called


class RMSNorm(torch.nn.RMSNorm):
    """Megatron's own torch norm refuses sequence parallelism, which only needs a flag, and zero-centring."""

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
    """One chunk for each virtual stage, with weights that are yet to be loaded."""
    config = configs.transformer
    virtual_stages = config.virtual_pipeline_model_parallel_size
    chunks, provider = [], _spec_provider(configs)
    for stage in range(virtual_stages) if virtual_stages else [None]:
        first, count = get_transformer_layer_offset(config, stage), get_num_layers_to_build(config, stage)
        layers = [_layer_spec(layer, provider) for layer in model.layers[first : first + count]]
        with _without_need_of_apex(configs):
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
        for module in chunk.modules():
            if hasattr(module, "fuse_wgrad_accumulation"):  # one of Transformer Engine's
                module.fuse_wgrad_accumulation = config.gradient_accumulation_fusion
        if chunk.pre_process and model.embedding_scale != 1:
            _scale_output(chunk.embedding, model.embedding_scale, config.params_dtype)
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
def _without_need_of_apex(configs: MegatronConfigs) -> Iterator[None]:
    """Megatron's output layer, which is never called, refuses fused gradient accumulation without Apex."""
    config = configs.transformer
    fused = config.gradient_accumulation_fusion
    config.gradient_accumulation_fusion = fused and not configs.transformer_engine
    yield
    config.gradient_accumulation_fusion = fused


def _scale_output(module: torch.nn.Module, scale: float, dtype: torch.dtype) -> None:
    rounded = torch.tensor(scale, dtype=dtype).item()  # as transformers does
    module.register_forward_hook(lambda _module, _inputs, output: output * rounded)


def _spec_provider(configs: MegatronConfigs) -> SpecProvider:
    with_engine = configs.transformer_engine
    backend = get_backend("transformer_engine" if with_engine else "local")
    return SpecProvider(
        transformer_engine=with_engine,
        grouped_gemm=configs.transformer.moe_grouped_gemm,
        backend=backend,
        norm=backend.layer_norm(rms_norm=True) if with_engine else RMSNorm,
        core_attention=lambda core: functools.partial(PackedAttention, core=core, backend=configs.attention),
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
