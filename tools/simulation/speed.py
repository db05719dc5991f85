"""The time that a simulated engine takes for a decode step and for a prefill."""

from dataclasses import dataclass

from megarl.config import Config
from megarl.engines.sharding import Sharding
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
class EngineSpeed:
    """All times are in seconds."""

    per_step: float  # reading the weights that every token needs, and latencies
    per_response: float  # a step's matrix products, for each response in the batch
    per_cached_token: float  # attention's reading of one token of one response's context
    per_prefill_token: float
    per_prefill_pair: float = 0.0  # attention in a prefill, for each pair of a query and a key
    all_experts: float = 0.0  # reading every expert's weights
    expert_share: float = 0.0  # the share of the experts that one token uses

    def decode(self, batch: int, context_tokens: float) -> float:
        """One step. Under DP attention, `context_tokens` are those of the rank that has the most."""
        return self.weights(batch) + self.per_response * batch + self.per_cached_token * context_tokens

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
