"""The time that a simulated engine takes for a decode step and for a prefill."""

from dataclasses import dataclass

from megarl.config import Config
from megarl.engines.sharding import Sharding
from megarl.engines.speculation import speculation_options
from megarl.models.architecture import Architecture
from megarl.planning.engine_memory import EngineMemory

# An H100's published peaks, and the shares of them that kernels are assumed to reach.
PEAK_FLOPS = 989e12
_FLOPS = 0.45 * PEAK_FLOPS
_BYTES_PER_SECOND = 0.8 * 3.35e12
# What a layer's kernel launches and collectives are assumed to add to a decode step.
_DENSE_LAYER_SECONDS = 40e-6
_EXPERT_LAYER_SECONDS = 100e-6


@dataclass(frozen=True)
class Speculation:
    acceptance: float  # the chance that a draft is accepted, if those before it were
    draft_share: float  # a pass of the MTP layer and the head, as a share of a plain decode step
    fixed_steps: int | None  # None in SGLang's adaptive mode

    def steps(self, batch: int) -> int:
        """The drafts for one verification. The limits are SGLang's, which for a good draft may go deeper."""
        if self.fixed_steps is not None:
            return self.fixed_steps
        return 3 if batch < 32 else 1 if batch < 64 else 0

    def accept_length(self, steps: int) -> float:
        return sum(self.acceptance**step for step in range(steps + 1))


@dataclass(frozen=True)
class EngineSpeed:
    """All times are in seconds."""

    per_step: float  # reading the weights that every token needs, and latencies
    per_response: float  # a step's matrix products, for each response in the batch
    per_cached_token: float  # attention's reading of one token of one response's context
    per_prefill_token: float
    per_prefill_pair: float = 0.0  # attention in a prefill, for each pair of a query and a key
    all_experts: float = 0.0  # reading every expert's weights
    expert_share: float = 0.0  # the share of the experts that one token uses
    speculation: Speculation | None = None

    def decode(self, batch: int, context_tokens: float) -> float:
        """One token of each response. Under DP attention, `context_tokens` are the fullest rank's."""
        plain = self._forward(batch, context_tokens)
        if self.speculation is None:
            return plain
        steps = self.speculation.steps(batch)
        # Even without drafts, the MTP layer runs once, to keep its own KV cache filled.
        drafting = max(1, steps) * self.speculation.draft_share * plain
        verifying = self._forward(batch * (steps + 1), context_tokens)
        return (drafting + verifying) / self.speculation.accept_length(steps)

    def _forward(self, tokens: int, context_tokens: float) -> float:
        return self.weights(tokens) + self.per_response * tokens + self.per_cached_token * context_tokens

    def weights(self, batch: float) -> float:
        """The part of a step that the batch shares. A larger one reaches more of the experts."""
        return self.per_step + self.all_experts * (1 - (1 - self.expert_share) ** batch)

    def prefill(self, tokens: int, cached: int = 0) -> float:
        pairs = (tokens**2 - cached**2) / 2
        return self.per_prefill_token * (tokens - cached) + self.per_prefill_pair * pairs


def h100_speed(config: Config, model: Architecture, memory: EngineMemory) -> EngineSpeed:
    """Estimates an engine's speed from the bytes that it reads and the products that it computes."""
    sharding = Sharding.of(config)
    experts = model.experts
    expert_bytes = 0.0
    if experts:
        element_bytes = 1 if config.rollout.quantization == "fp8" else 2
        parameters = 3 * model.hidden * experts.width * experts.count * model.parts[experts]
        expert_bytes = element_bytes * parameters / sharding.tp
    latency = len(model.layers) * (_EXPERT_LAYER_SECONDS if experts else _DENSE_LAYER_SECONDS)
    per_product = 2 / (_FLOPS * sharding.tp)
    token_bytes = memory.kv_cache * sharding.attn_dp / memory.kv_tokens
    tokens = config.rollout.max_new_tokens
    products_per_pair = model.mixing_products(tokens, tokens) / (tokens**2 / 2)
    return EngineSpeed(
        per_step=latency + (memory.weights - expert_bytes) / _BYTES_PER_SECOND,
        per_response=per_product * (model.products + model.vocab * model.hidden),
        per_cached_token=token_bytes / _BYTES_PER_SECOND,
        per_prefill_token=per_product * model.products,
        per_prefill_pair=per_product * sharding.attn_dp * products_per_pair,
        all_experts=expert_bytes / _BYTES_PER_SECOND,
        expert_share=experts.top_k / experts.count if experts else 0.0,
    )


def speculation_of(config: Config, model: Architecture, acceptance: float) -> Speculation | None:
    if not (options := speculation_options(config)):
        return None
    head = model.vocab * model.hidden
    draft_share = (model.products / len(model.layers) + head) / (model.products + head)
    fixed_steps = None if options["speculative_adaptive"] else options["speculative_num_steps"]
    return Speculation(acceptance, draft_share, fixed_steps)
