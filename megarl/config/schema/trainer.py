"""The sections `actor` and `critic`: how a Megatron model is spread over its ranks, and how it trains."""

from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from megarl.config.schema.section import EnvVariables, OneOrMany, Resume, Section, Text, Trait

_Beta = Annotated[float, Field(ge=0, lt=1)]


class LayoutConfig(Section):
    """The keys that every Megatron model has, including the teacher and the reference, which never train."""

    tp: Annotated[PositiveInt, Resume.FREE] = 1
    """The tensor-parallel size."""
    pp: Annotated[PositiveInt, Resume.FREE] = 1
    """The pipeline-parallel size: the number of pipeline stages."""
    vpp: Annotated[PositiveInt, Resume.FREE] = 1
    """The number of virtual pipeline stages in each pipeline stage."""
    cp: Annotated[PositiveInt, Resume.FREE] = 1
    """The context-parallel size."""
    ep: Annotated[PositiveInt, Resume.FREE] = 1
    """The expert-parallel size."""
    etp: Annotated[PositiveInt, Resume.FREE] = 1
    """The tensor-parallel size within each expert."""
    dp: Annotated[PositiveInt | None, Resume.FREE] = None
    """The data-parallel size. If unset, as many replicas as the GPUs have room for, or 1 on CPUs."""
    sequence_parallel: Annotated[bool | None, Resume.FREE] = None
    """Use Megatron's sequence parallelism. If unset, it is on when `tp` is above 1."""
    first_stage_layers: Annotated[PositiveInt | None, Resume.FREE] = None
    """The number of layers in the first pipeline stage, for an uneven split."""
    last_stage_layers: Annotated[PositiveInt | None, Resume.FREE] = None
    """The number of layers in the last pipeline stage, for an uneven split."""
    max_tokens_per_microbatch: Annotated[PositiveInt, Resume.FREE] = 8192
    """The most tokens in a micro-batch, before context parallelism splits it. A longer row gets a micro-batch
    of its own."""
    share_prompts: Annotated[bool, Resume.FREE] = True
    """Compute a prefix only once if several rows of a micro-batch share it, such as a prompt or earlier
    turns."""
    deep_ep: Annotated[bool, Resume.FREE] = False
    """Dispatch tokens to their experts with DeepEP. It helps when expert parallelism spans several nodes."""
    transformer_engine: Annotated[bool | None, Resume.FREE] = None
    """Use Transformer Engine's layers. If unset, they are used if it is installed and there is a GPU."""
    fp8: bool = False
    """Run the linear layers in FP8. This needs Transformer Engine."""
    env: EnvVariables = {}
    """Environment variables for this model's ranks. They override those of `cluster.env`."""
    megatron: Annotated[dict[str, Any], Trait.NO_SECRETS] = {}
    """Fields to set in Megatron's `TransformerConfig`, `OptimizerConfig` or
    `DistributedDataParallelConfig`."""

    @property
    def replica_size(self) -> int:
        """The number of ranks in one data-parallel replica."""
        return self.tp * self.pp * self.cp

    @property
    def uses_sequence_parallel(self) -> bool:
        return self.tp > 1 and self.sequence_parallel is not False

    def as_trainer(self) -> "TrainerConfig":
        """Returns a trainer's config with this layout, and with defaults for all other keys."""
        return TrainerConfig(**{key: getattr(self, key) for key in LayoutConfig.model_fields})


class TrainerConfig(LayoutConfig):
    """The keys that the actor and the critic both have."""

    fp8: Annotated[bool, Resume.ADJUSTABLE] = False  # a teacher's or a reference's is fixed
    """Run the linear layers in FP8. This needs Transformer Engine."""
    lora_rank: NonNegativeInt = 0
    """Train [LoRA](lora.md) adapters of this rank, and freeze the model. With 0, all weights train."""
    lora_alpha: PositiveFloat = 32
    """LoRA's alpha: an adapter's output is scaled by this divided by `lora_rank`."""
    lora_targets: Annotated[list[Text], OneOrMany] = []
    """The modules that get an adapter, such as `q_proj`. If unset, all linear layers of attention and the
    MLPs do."""
    minibatches: Annotated[PositiveInt, Resume.ADJUSTABLE] = 1
    """The number of mini-batches that a step's batch is split into. Each is one optimizer step."""
    epochs: Annotated[PositiveInt, Resume.ADJUSTABLE] = 1
    """The number of passes over a step's batch (PPO epochs)."""
    lr: Annotated[NonNegativeFloat, Resume.ADJUSTABLE] = 1e-6
    """The peak learning rate."""
    lr_schedule: Annotated[Literal["constant", "linear", "cosine"], Resume.ADJUSTABLE] = "constant"
    """How the learning rate decays after the warm-up."""
    lr_warmup_steps: Annotated[NonNegativeInt, Resume.ADJUSTABLE] = 0
    """The number of steps over which the learning rate rises to `lr`."""
    lr_decay_steps: Annotated[PositiveInt | None, Resume.ADJUSTABLE] = None
    """The step at which the learning rate reaches `min_lr`. If unset, `run.steps`; a resume that changes the
    run's length must then set it."""
    min_lr: Annotated[NonNegativeFloat, Resume.ADJUSTABLE] = 0.0
    """The learning rate at the end of the decay."""
    betas: Annotated[tuple[_Beta, _Beta], Resume.ADJUSTABLE] = (0.9, 0.999)
    """AdamW's two betas."""
    weight_decay: Annotated[NonNegativeFloat, Resume.ADJUSTABLE] = 0.0
    """AdamW's weight decay. It is not applied to norms and biases."""
    max_grad_norm: Annotated[NonNegativeFloat, Resume.ADJUSTABLE] = 1.0
    """Gradients are clipped to this norm. 0 turns clipping off."""
    recompute: Annotated[Literal["none", "attention", "selective", "layers", "full", "auto"], Resume.FREE] = (
        "none"
    )
    """Activation checkpointing: which activations the backward pass recomputes. `auto` picks the cheapest
    choice that fits in memory."""
    recompute_layers: Annotated[PositiveInt, Resume.FREE] = 1
    """With `recompute=layers`, the number of layers recomputed in each pipeline stage, or with `vpp` in each
    virtual stage."""
    optimizer_offload: Annotated[bool, Resume.FREE] = False
    """Keep the master weights and Adam's moments in CPU memory, except during the optimizer step."""
    cpu_adam: Annotated[bool, Resume.FREE] = False
    """Keep the master weights and Adam's moments in CPU memory, and run the optimizer step on the CPU."""
    overlap_grad_reduce: Annotated[bool, Resume.FREE] = False
    """Reduce gradients while the backward pass is still running."""
    overlap_param_gather: Annotated[bool, Resume.FREE] = False
    """Gather the updated weights during the next mini-batch's forward pass. This also turns on
    `overlap_grad_reduce`."""
    replay_experts: Annotated[bool, Resume.ADJUSTABLE] = False
    """Routing replay: in a mixture of experts, send each token to the experts that the engine chose."""


class ActorConfig(TrainerConfig):
    stream_update: Annotated[bool, Resume.FREE] = True
    """Start the update on finished groups while the others are still being sampled, whenever that gives the
    same gradient."""
    mtp_coef: Annotated[NonNegativeFloat, Resume.ADJUSTABLE] = 0.0
    """Above 0, the model's multi-token prediction layer trains too, with its loss scaled by this. If unset,
    it is 0.1 under `rollout.speculation`."""
    profile_steps: Annotated[list[PositiveInt], OneOrMany, Resume.FREE] = []
    """The steps in which each rank records torch's trace and, on GPUs, a memory snapshot."""


class CriticConfig(TrainerConfig):
    lr: Annotated[NonNegativeFloat, Resume.ADJUSTABLE] = 1e-5
    """The peak learning rate."""
    warmup_steps: Annotated[NonNegativeInt, Resume.ADJUSTABLE] = 0
    """The number of steps at the start in which only the critic trains."""
    value_clip: Annotated[PositiveFloat | None, Resume.ADJUSTABLE] = 0.2
    """The value loss is clipped where a value has moved further than this from its old one. Null turns that
    off."""
