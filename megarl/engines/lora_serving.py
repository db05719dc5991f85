"""Decides whether a LoRA run's engines get only the adapters, or weights with the adapters merged in."""

from typing import Any

from megarl.algorithms.roles import uses_engines
from megarl.config import Config
from megarl.models.adapters import Lora
from megarl.models.architecture import Architecture
from megarl.models.parts.attention import Attention
from megarl.models.parts.mlp import Mlp

# Each set of layers that SGLang fuses, and the layers that an adapter must have if it has any of that set.
_FUSED = (
    ({"q_proj", "k_proj", "v_proj"}, {"q_proj", "v_proj"}),
    ({"gate_proj", "up_proj"}, {"gate_proj"}),
)
# Under an option that starts with one of these, SGLang's adapters are not known to work.
_OBSTACLES = (
    "quantiz",
    "torchao",
    "load_format",
    "speculative",
    "enable_dp_attention",
    "attn_dp",
    "cpu_offload",
)


def served_lora(config: Config, model: Architecture) -> Lora | None:
    """Returns the actor's adapters if the engines serve them as adapters, and otherwise None."""
    lora = Lora.of(config.actor, model)
    return None if lora is None or why_merged(config, lora) else lora


def describe_lora_sync(config: Config, model: Architecture) -> str | None:
    """Says what a LoRA run's weight sync sends. Returns None for a run without LoRA or engines."""
    lora = Lora.of(config.actor, model)
    if lora is None or not uses_engines(config):
        return None
    reason = why_merged(config, lora)
    return f"the engines get merged weights: {reason}" if reason else "the engines get the adapters alone"


def why_merged(config: Config, lora: Lora) -> str | None:
    """Returns why the engines must be sent merged weights, or None if they can take the adapters."""
    rollout = config.rollout
    if rollout.sync != "auto":
        return f"rollout.sync is {rollout.sync}"
    if config.cluster.colocate:
        return "under cluster.colocate, the engines drop their weights while the actor trains"
    if rollout.urls:
        return "adapters are sent as files, which cannot reach the servers of rollout.urls"
    if rollout.quantization != "none":
        return "rollout.quantization is set"
    for key, value in rollout.sglang_options.items():
        if value and key.startswith(_OBSTACLES):
            return f"rollout.sglang.{key} is set"
    if config.model.family or any(type(part) not in (Attention, Mlp) for part in lora.model.parts):
        return "adapters are served only for built-in families whose layers are plain attention and MLPs"
    if lora.model.quantization:
        return "the model's files are quantised"
    modules = lora.linear_names
    for fused, needed in _FUSED:
        if modules & fused and (missing := needed - modules):
            return f"SGLang needs {' and '.join(sorted(missing))} among actor.lora_targets too"
    return None


def adapter_options(lora: Lora, *, on_gpu: bool) -> dict[str, Any]:
    """Returns the SGLang options with which an engine can load these adapters."""
    options = {
        "enable_lora": True,
        "max_lora_rank": lora.rank,
        "lora_target_modules": sorted(lora.linear_names),
        "max_loras_per_batch": 1,
    }
    return options if on_gpu else options | {"lora_backend": "torch_native"}
