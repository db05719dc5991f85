"""Turns a trainer's config and its model's dimensions into Megatron's three configs."""

import dataclasses
import importlib.util
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallelConfig
from megatron.core.optimizer import OptimizerConfig
from megatron.core.transformer import TransformerConfig

from megarl.config.trainer import TrainerConfig
from megarl.errors import InputError, suggest
from megarl.training.architecture import Architecture

_CLASSES = (TransformerConfig, OptimizerConfig, DistributedDataParallelConfig)
# These change the optimizer step, or move the weights and moments that sync and checkpoints read.
_UNSUPPORTED = {
    "fp8_param",
    "fp8_param_gather",
    "grad_norm_skip_threshold",
    "optimizer",
    "optimizer_cpu_offload",
    "overlap_param_gather",
    "use_megatron_fsdp",
    "use_precision_aware_optimizer",
}


def _installed(module: str) -> bool:
    return torch.cuda.is_available() and importlib.util.find_spec(module) is not None


class Settings:
    def __init__(self, role: str, trainer: TrainerConfig, model: Architecture, dtype: torch.dtype) -> None:
        available = _installed("transformer_engine")
        if trainer.transformer_engine and not available:
            raise InputError(f"{role}.transformer_engine: it is not installed, or there is no GPU")
        self.transformer_engine = available and trainer.transformer_engine is not False
        if trainer.fp8 and not self.transformer_engine:
            raise InputError(f"{role}.fp8: needs Transformer Engine and a GPU")

        fixed = _model_fields(model, dtype) | _layout_fields(trainer) | _optimizer_fields(trainer)
        names = [{field.name for field in dataclasses.fields(kind)} for kind in _CLASSES]
        known = set().union(*names)
        for key in trainer.megatron:
            if key not in known:
                raise InputError(f"{role}.megatron.{key}: unknown key{suggest(key, known)}")
            if key in fixed:
                raise InputError(f"{role}.megatron.{key}: follows from the model or from megarl's own keys")
            if key in _UNSUPPORTED:
                raise InputError(f"{role}.megatron.{key}: is not supported")
        fields = fixed | self._defaults(trainer, model) | trainer.megatron
        try:
            self.transformer, self.optimizer, self.ddp = (
                kind(**{name: fields[name] for name in own & fields.keys()})
                for kind, own in zip(_CLASSES, names, strict=True)
            )
        except (AssertionError, ValueError) as error:
            raise InputError(f"{role}: Megatron refuses these settings: {error}") from None

    def _defaults(self, trainer: TrainerConfig, model: Architecture) -> dict[str, Any]:
        """What `megatron:` may override."""
        fields: dict[str, Any] = {
            "bias_activation_fusion": torch.cuda.is_available(),
            "deallocate_pipeline_outputs": True,
            "gradient_accumulation_fusion": self.transformer_engine
            or _installed("fused_weight_gradient_mlp_cuda"),  # Apex's
            "hidden_dropout": 0.0,
            "moe_token_dispatcher_type": "alltoall",
        }
        if model.experts:
            fields |= {
                "moe_aux_loss_coeff": 0.0,
                "moe_grouped_gemm": self.transformer_engine,
                "moe_permute_fusion": self.transformer_engine,
                "moe_router_dtype": "fp32",
                "moe_router_load_balancing_type": "none",
            }
        if trainer.fp8:  # a recipe without a scaling history, so that checkpoints need none
            fields |= {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
        if trainer.recompute == "full":
            fields |= {
                "recompute_granularity": "full",
                "recompute_method": "uniform",
                "recompute_num_layers": 1,
            }
        if trainer.recompute == "attention":
            fields |= {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}
        return fields


def _model_fields(model: Architecture, dtype: torch.dtype) -> dict[str, Any]:
    def leave_empty(weight: torch.Tensor) -> None:
        """Every weight is loaded afterwards."""

    return {
        "num_layers": model.layers,
        "hidden_size": model.hidden,
        "ffn_hidden_size": model.ffn,
        "num_attention_heads": model.heads,
        "num_query_groups": model.kv_heads,
        "kv_channels": model.head_dim,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "add_qkv_bias": model.family.qkv_bias,
        "qk_layernorm": model.family.qk_norm,
        "attention_dropout": 0.0,
        "num_moe_experts": model.experts or None,
        "moe_ffn_hidden_size": model.ffn if model.experts else None,
        "moe_router_topk": model.top_k or 2,
        "moe_router_pre_softmax": not model.normalise_top_k,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "init_method": leave_empty,
        "output_layer_init_method": leave_empty,
        "embedding_init_method": leave_empty,
    }


def _layout_fields(trainer: TrainerConfig) -> dict[str, Any]:
    interleaved = trainer.vpp > 1
    return {
        "tensor_model_parallel_size": trainer.tp,
        "pipeline_model_parallel_size": trainer.pp,
        "virtual_pipeline_model_parallel_size": trainer.vpp if interleaved else None,
        "context_parallel_size": trainer.cp,
        "expert_model_parallel_size": trainer.ep,
        "expert_tensor_parallel_size": trainer.etp,
        "sequence_parallel": trainer.uses_sequence_parallel,
        "num_layers_in_first_pipeline_stage": trainer.first_stage_layers,
        "num_layers_in_last_pipeline_stage": trainer.last_stage_layers,
        "variable_seq_lengths": True,
        # With two stages, batched sends would swap activations and gradients between virtual stages.
        "overlap_p2p_comm": interleaved,
        "batch_p2p_comm": not interleaved,
    }


def _optimizer_fields(trainer: TrainerConfig) -> dict[str, Any]:
    return {
        "lr": trainer.lr,
        "adam_beta1": trainer.betas[0],
        "adam_beta2": trainer.betas[1],
        "weight_decay": trainer.weight_decay,
        "clip_grad": trainer.max_grad_norm,
        "use_distributed_optimizer": True,
        "grad_reduce_in_fp32": True,
        "overlap_grad_reduce": trainer.overlap_grad_reduce,
        # Megatron then sums gradients and never averages: the rows' loss weights hold the denominator.
        "calculate_per_token_loss": True,
    }
