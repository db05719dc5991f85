"""Builds Megatron's transformer, optimizer and DDP configs from a trainer's config and its model."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.tensor_parallel import layers
from megatron.core.transformer.enums import AttnBackend

from megarl.config.schema.trainer import TrainerConfig
from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.training.device import on_gpu
from megarl.training.kernels.core_attention import fused_attention_problem, preferred_backend
from megarl.training.mcore import DEEP_EP_PROBLEM
from megarl.training.mcore.passthrough import CONFIG_CLASSES, read_passthrough

MEGATRON_REFUSES = "Megatron refuses these settings"


@dataclass(frozen=True)
class Platform:
    """The hardware and the optional libraries that a rank has."""

    gpu: bool
    transformer_engine: bool
    apex: bool
    deep_ep_problem: str | None


def find_platform() -> Platform:
    return Platform(on_gpu(), HAVE_TE, layers._grad_accum_fusion_available, DEEP_EP_PROBLEM)


class MegatronConfigs:
    """Holds Megatron's three configs as `transformer`, `optimizer` and `ddp`.

    Their fields come from defaults, which the `megatron` key may override, and from the model and megarl's
    own keys, which it may not.
    """

    def __init__(
        self, role: str, trainer: TrainerConfig, model: Architecture, dtype: torch.dtype, platform: Platform
    ) -> None:
        self._trainer, self._model, self._platform = trainer, model, platform
        self.transformer_engine = platform.transformer_engine and trainer.transformer_engine is not False
        self.attention = preferred_backend(
            dtype, gpu=platform.gpu, transformer_engine=self.transformer_engine
        )
        if problem := fused_attention_problem(model.cores, self.attention):
            raise InputError(f"model.dtype: in bfloat16, {problem}; set model.dtype=float32")
        fixed = _model_fields(model, dtype) | _layout_fields(trainer) | _optimizer_fields(trainer)
        fields = self._defaults() | fixed | read_passthrough(role, trainer.megatron, fixed)
        if problem := self._missing_requirement(fields):
            raise InputError(f"{role}.{problem}")
        try:
            self.transformer, self.optimizer, self.ddp = (
                _build(config_class, fields) for config_class in CONFIG_CLASSES
            )
            self.optimizer.validate()
        except (AssertionError, ImportError, RuntimeError, TypeError, ValueError) as error:
            raise InputError(f"{role}: {MEGATRON_REFUSES}: {error}") from None

    def _missing_requirement(self, fields: dict[str, Any]) -> str | None:
        trainer, platform = self._trainer, self._platform
        if trainer.transformer_engine and not platform.transformer_engine:
            return "transformer_engine: Transformer Engine is not installed, or there is no GPU"
        if trainer.fp8 and not self.transformer_engine:
            return "fp8: needs Transformer Engine and a GPU"
        if trainer.deep_ep and platform.gpu and platform.deep_ep_problem:
            return f"deep_ep: DeepEP cannot be imported: {platform.deep_ep_problem}"
        if fields["gradient_accumulation_fusion"] and not (self.transformer_engine or platform.apex):
            return "megatron.gradient_accumulation_fusion: needs Transformer Engine's layers, or Apex"
        if fields.get("use_precision_aware_optimizer") and not fields.get("optimizer_cpu_offload"):
            if not platform.transformer_engine:
                return "megatron.use_precision_aware_optimizer: needs Transformer Engine and a GPU"
            if not fields["bf16"]:
                return "megatron.use_precision_aware_optimizer: needs model.dtype=bfloat16"
        return None

    def _defaults(self) -> dict[str, Any]:
        """Returns the fields that `actor.megatron` and `critic.megatron` may override."""
        trainer, platform = self._trainer, self._platform
        fields: dict[str, Any] = {
            "attention_backend": AttnBackend.fused,  # so that Transformer Engine cannot fall back to unfused
            "bias_activation_fusion": platform.gpu,
            "deallocate_pipeline_outputs": True,
            "gradient_accumulation_fusion": self.transformer_engine or platform.apex,
            "hidden_dropout": 0.0,
            "moe_token_dispatcher_type": "flex" if trainer.deep_ep and platform.gpu else "alltoall",
        }
        if self._model.experts:
            fields |= {
                "moe_aux_loss_coeff": 0.0,
                "moe_grouped_gemm": self.transformer_engine,
                "moe_permute_fusion": self.transformer_engine,
                "moe_router_dtype": "fp32",
                "moe_router_load_balancing_type": "none",
            }
        if trainer.fp8:  # a recipe without a scaling history, so that checkpoints need none
            fields |= {"fp8": "hybrid", "fp8_recipe": "tensorwise"}
        if trainer.cpu_adam and platform.gpu:
            fields |= {
                "optimizer_cpu_offload": True,
                "optimizer_offload_fraction": 1.0,
                "overlap_cpu_optimizer_d2h_h2d": True,
                "use_precision_aware_optimizer": True,
            }
        grouped = trainer.megatron.get("moe_grouped_gemm", fields.get("moe_grouped_gemm", False))
        return fields | _recompute_fields(trainer, grouped_experts=grouped)


def _build(config_class: Any, fields: dict[str, Any]) -> Any:
    names = {field.name for field in dataclasses.fields(config_class)}
    return config_class(**{name: value for name, value in fields.items() if name in names})


def _recompute_fields(trainer: TrainerConfig, *, grouped_experts: bool) -> dict[str, Any]:
    match trainer.recompute:
        case "attention":
            return {"recompute_granularity": "selective", "recompute_modules": ["core_attn"]}
        case "selective":
            modules = ["core_attn", "layernorm", "moe_act"] if grouped_experts else ["core_attn", "layernorm"]
            return {"recompute_granularity": "selective", "recompute_modules": modules}
        case "layers":
            count = trainer.recompute_layers
            return {
                "recompute_granularity": "full",
                "recompute_method": "block",
                "recompute_num_layers": count,
            }
        case "full":
            return {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
    return {}  # `none`, or `auto` on a CPU: on a GPU, `auto` has been resolved by now


def _model_fields(model: Architecture, dtype: torch.dtype) -> dict[str, Any]:
    def leave_empty(weight: torch.Tensor) -> None:
        """Skips initialisation, since every weight is loaded afterwards."""

    fields = {
        "num_layers": len(model.layers),
        "hidden_size": model.hidden,
        "normalization": "RMSNorm",
        "layernorm_epsilon": model.norm_eps,
        "layernorm_zero_centered_gamma": model.zero_centred_norms,
        # A part's `settings` may override the rest.
        "ffn_hidden_size": None,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "attention_dropout": 0.0,
        "num_moe_experts": None,
    }
    for part in model.parts:
        fields |= part.settings()
    return fields | {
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
        "overlap_grad_reduce": trainer.overlap_grad_reduce or trainer.overlap_param_gather,
        "overlap_param_gather": trainer.overlap_param_gather,
        "store_param_remainders": False,  # master weights that any Adam can resume from
        # Megatron then sums gradients and never averages: the rows' loss weights hold the denominator.
        "calculate_per_token_loss": True,
    }
