"""Whether an engine's ranks can divide a model among them."""

from collections.abc import Iterator

from megarl.config import Config
from megarl.engines.fp8 import BLOCK
from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.models.parts.attention import AttentionPart
from megarl.models.parts.experts import Experts
from megarl.models.parts.mlp import Mlp

# Under these options SGLang shards otherwise, and checks for itself as it starts.
_OTHER_SHARDINGS = ("attn_dp_size", "moe_dense_tp_size", "moe_a2a_backend")


def check_sharding(config: Config, model: Architecture) -> None:
    options, tp = config.rollout.sglang_options, config.rollout.tp
    ep = int(options.get("ep_size") or options.get("expert_parallel_size") or options.get("ep") or 1)
    if tp % ep:
        raise InputError(f"rollout.sglang.ep_size: {ep} does not divide rollout.tp, {tp}")
    if config.rollout.quantization == "fp8":
        _check_fp8(config, model)
    if any(options.get(name) not in (None, "none") for name in _OTHER_SHARDINGS):
        return
    for core in model.cores:
        if core.heads % tp:
            raise InputError(
                f"rollout.tp: {tp} does not divide the {core.heads} attention heads of the model"
            )
        if core.kv_heads % tp and tp % core.kv_heads:
            raise InputError(
                f"rollout.tp: {tp} and the {core.kv_heads} key-value heads do not divide each other"
            )
    ranks = {"tp": ("rollout.tp", tp), "ep": ("rollout.sglang.ep_size", ep), "etp": ("rollout.tp", tp // ep)}
    for part in model.parts:
        if not isinstance(part, AttentionPart):  # unlike the trainer, an engine copies key-value heads
            for kind, size, things in part.divisors():
                if kind in ranks and size % ranks[kind][1]:
                    key, count = ranks[kind]
                    raise InputError(f"{key}: {count} does not divide the {size} {things}")
    if config.rollout.quantization == "fp8":
        for share, things in _shares(model, tp, ep):
            if share % BLOCK:
                raise InputError(
                    f"rollout.quantization: under rollout.tp={tp}, a rank has {share} {things}; "
                    f"fp8 needs a multiple of {BLOCK}"
                )


def _check_fp8(config: Config, model: Architecture) -> None:
    if config.model.dtype != "bfloat16":
        raise InputError("rollout.quantization: fp8 needs model.dtype=bfloat16")
    if any(name.endswith("experts.down_proj_bias") for name in model.shapes):
        raise InputError("rollout.quantization: SGLang loads no FP8 experts that have biases")


def _shares(model: Architecture, tp: int, ep: int) -> Iterator[tuple[int, str]]:
    """Of the quantised matrices, along the side that is cut or joined to another's."""
    for core in model.cores:
        yield core.heads // tp * core.key_size, "rows of the queries' projection"
        yield max(1, core.kv_heads // tp) * core.key_size, "rows of the keys' projection"
        yield core.heads // tp * core.value_size, "columns of attention's output projection"
    for part in model.parts:
        if isinstance(part, Mlp):
            yield part.width // tp, "hidden units of an MLP"
        elif isinstance(part, Experts):
            yield part.width // (tp // ep), "hidden units of an expert"
            yield part.shared_width // tp, "hidden units of the shared expert"
