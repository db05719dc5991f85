"""The keys of a Megatron model: its layout, and for `actor` and `critic`, how it trains."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.schema.fields import OneOrMany, Section, Text
from megarl.config.schema.model import ModelConfig


class LayoutConfig(Section):
    """How a Megatron model is spread over its ranks. A model that never trains has no other keys."""

    tp: PositiveInt = 1
    """Tensor parallelism."""
    pp: PositiveInt = 1
    """Pipeline stages."""
    vpp: PositiveInt = 1
    """Virtual stages in each pipeline stage."""
    cp: PositiveInt = 1
    """Context parallelism."""
    ep: PositiveInt = 1
    """Expert parallelism."""
    etp: PositiveInt = 1
    """Tensor parallelism inside an expert."""
    dp: PositiveInt | None = None
    """Data parallelism. If unset, what the GPUs leave; 1 on CPUs."""
    sequence_parallel: bool | None = None
    """Split activations along the sequence between tensor-parallel layers. If unset, on when `tp` > 1."""
    first_stage_layers: PositiveInt | None = None
    """Layers in the first pipeline stage, for an uneven split."""
    last_stage_layers: PositiveInt | None = None
    """Layers in the last pipeline stage, for an uneven split."""
    max_tokens_per_microbatch: PositiveInt = 8192
    """A micro-batch's token budget, before context parallelism splits it. A longer row runs alone."""
    share_prompts: bool = True
    """Compute a prefix that rows of a micro-batch share once, at any depth."""
    deep_ep: bool = False
    """Send tokens to their experts with DeepEP, which pays where `ep` spans nodes."""
    transformer_engine: bool | None = None
    """Use Transformer Engine's layers. If unset, on where it is installed and there is a GPU."""
    fp8: bool = False
    """Run the linear layers in FP8. Needs Transformer Engine."""
    env: dict[str, str] = {}
    """Environment variables for this model's ranks, over those of `cluster.env`."""
    megatron: dict[str, Any] = {}
    """Fields of Megatron's `TransformerConfig`, `OptimizerConfig` or `DistributedDataParallelConfig`."""

    @property
    def replica_size(self) -> int:
        """How many ranks one data-parallel replica has."""
        return self.tp * self.pp * self.cp

    @property
    def uses_sequence_parallel(self) -> bool:
        return self.tp > 1 and self.sequence_parallel is not False

    def as_trainer(self) -> "TrainerConfig":
        """With a trainer's other keys at their defaults."""
        return TrainerConfig(**{key: getattr(self, key) for key in LayoutConfig.model_fields})


class TrainerConfig(LayoutConfig):
    lora_rank: NonNegativeInt = 0
    """Train [LoRA](lora.md) adapters of this rank, and freeze the model. At 0 all weights train."""
    lora_alpha: PositiveFloat = 32
    """An adapter's output is scaled by this over `lora_rank`."""
    lora_targets: Annotated[list[Text], OneOrMany] = []
    """The modules that get an adapter, such as `q_proj`. If unset, all of attention and the MLPs."""
    minibatches: PositiveInt = 1
    """Optimizer steps in one pass over a step's batch."""
    epochs: PositiveInt = 1
    """Passes over a step's batch."""
    lr: NonNegativeFloat = 1e-6
    """The peak learning rate."""
    lr_schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the rate falls after the warm-up."""
    lr_warmup_steps: NonNegativeInt = 0
    """Steps over which the rate rises to `lr`."""
    lr_decay_steps: PositiveInt | None = None
    """The rate is `min_lr` after this many steps; `run.steps` if unset."""
    min_lr: NonNegativeFloat = 0.0
    """Where the decay ends."""
    betas: tuple[Annotated[float, Field(ge=0, lt=1)], Annotated[float, Field(ge=0, lt=1)]] = (0.9, 0.999)
    """AdamW's."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's; norms and biases have none."""
    max_grad_norm: NonNegativeFloat = 1.0
    """Gradients are clipped to this norm. 0 is off."""
    recompute: Literal["none", "attention", "selective", "layers", "full", "auto"] = "none"
    """Which activations are computed again in the backward pass. `auto` takes the cheapest that fits."""
    recompute_layers: PositiveInt = 1
    """With `recompute=layers`, how many of each stage's layers are; with `vpp`, of each virtual stage's."""
    optimizer_offload: bool = False
    """Keep master weights and Adam's moments in host memory, except during the optimizer step."""
    cpu_adam: bool = False
    """Keep master weights and Adam's moments in host memory, and take the optimizer step there."""
    overlap_grad_reduce: bool = False
    """Reduce gradients while the backward pass is still running."""
    overlap_param_gather: bool = False
    """Gather updated weights during the next mini-batch's forward pass. Implies `overlap_grad_reduce`."""
    replay_experts: bool = False
    """Send each token to the experts that the engine chose for it."""


@dataclass(frozen=True)
class FrozenModel:
    """A model that only scores, such as a teacher."""

    model: ModelConfig
    layout: LayoutConfig


class ActorConfig(TrainerConfig):
    stream_update: bool = True
    """Train on finished groups while the others are being sampled, where that gives the same gradient."""


class CriticConfig(TrainerConfig):
    lr: NonNegativeFloat = 1e-5
    """The peak learning rate."""
    warmup_steps: NonNegativeInt = 0
    """For so many steps only the critic trains."""
    value_clip: PositiveFloat | None = 0.2
    """How far a value may move from its old one before the loss is clipped."""
