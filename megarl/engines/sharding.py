"""How an engine's ranks divide a model among them, and a check that its sizes are divisible that way."""

from collections.abc import Iterator
from dataclasses import dataclass

from megarl.config import Config
from megarl.engines.fp8 import BLOCK
from megarl.engines.options import get_option
from megarl.errors import InputError
from megarl.models.architecture import Architecture
from megarl.models.parts.attention import AttentionPart
from megarl.models.parts.experts import Experts
from megarl.models.parts.mlp import Mlp
from megarl.models.parts.part import Part


@dataclass(frozen=True)
class Sharding:
    """An engine's parallelism, from `rollout.tp` and SGLang's options."""

    tp: int  # all of the engine's ranks
    attn_dp: int  # DP attention: the groups of ranks that each serve their own requests and KV cache
    ep: int
    dense_tp: int  # the ranks that share a dense MLP
    all_to_all: str | None  # the backend, such as DeepEP, that sends tokens to their experts
    dp_lm_head: bool

    @staticmethod
    def of(config: Config) -> "Sharding":
        options, tp = config.rollout.sglang_options, config.rollout.tp
        backend = get_option(options, "moe_a2a_backend")
        all_to_all = None if backend == "none" else backend
        return Sharding(
            tp=tp,
            attn_dp=int(get_option(options, "attn_dp_size", "attention_data_parallel_size") or 1),
            ep=tp if all_to_all else int(get_option(options, "ep_size", "expert_parallel_size") or 1),
            dense_tp=int(get_option(options, "moe_dense_tp_size") or tp),
            all_to_all=all_to_all,
            dp_lm_head=bool(get_option(options, "enable_dp_lm_head")),
        )

    @property
    def attn_tp(self) -> int:
        return self.tp // self.attn_dp

    @property
    def expert_tp(self) -> int:
        return self.tp // self.ep

    @property
    def head_tp(self) -> int:
        return self.attn_tp if self.dp_lm_head else self.tp

    def tp_of(self, part: Part) -> int:
        """Returns how many ranks split this part of a layer; for a mixture of experts, its shared expert."""
        if isinstance(part, Experts):
            return 1 if self.all_to_all else self.tp
        return self.dense_tp if isinstance(part, Mlp) else self.attn_tp


def check_sharding(config: Config, model: Architecture) -> None:
    sharding = Sharding.of(config)
    for name, size in (("ep_size", sharding.ep), ("attn_dp_size", sharding.attn_dp)):
        if size < 1 or sharding.tp % size:
            raise InputError(f"rollout.sglang.{name}: {size} does not divide rollout.tp, {sharding.tp}")
    if config.rollout.quantization == "fp8":
        _check_fp8(config, model)
    ranks = sharding.attn_tp
    described_ranks = f"{ranks} (rollout.tp / attn_dp_size)" if sharding.attn_dp > 1 else str(ranks)
    for core in model.cores:
        if core.heads % ranks:
            raise InputError(
                f"rollout.tp: {described_ranks} does not divide the {core.heads} attention heads of the model"
            )
        if core.kv_heads % ranks and ranks % core.kv_heads:
            raise InputError(
                f"rollout.tp: {described_ranks} is neither a divisor nor a multiple of the model's "
                f"{core.kv_heads} key-value heads"
            )
    for part in model.parts:
        if not isinstance(
            part, AttentionPart
        ):  # checked above: unlike the trainer, an engine copies key-value heads
            counts = {"tp": sharding.tp_of(part), "ep": sharding.ep, "etp": sharding.expert_tp}
            for kind, size, things in part.divisors():
                if kind in counts and size % counts[kind]:
                    key = "rollout.sglang.ep_size" if kind == "ep" else "rollout.tp"
                    raise InputError(f"{key}: {counts[kind]} does not divide the {size} {things}")
    if config.rollout.quantization == "fp8":
        for share, things in _fp8_shard_sizes(model, sharding):
            if share % BLOCK:
                raise InputError(
                    f"rollout.quantization: under rollout.tp={sharding.tp}, a rank has {share} {things}; "
                    f"fp8 needs a multiple of {BLOCK}"
                )


def _check_fp8(config: Config, model: Architecture) -> None:
    if config.model.dtype != "bfloat16":
        raise InputError("rollout.quantization: fp8 needs model.dtype=bfloat16")
    if any(name.endswith("experts.down_proj_bias") for name in model.shapes):
        raise InputError("rollout.quantization: SGLang loads no FP8 experts that have biases")


def _fp8_shard_sizes(model: Architecture, sharding: Sharding) -> Iterator[tuple[int, str]]:
    """Yields a rank's size of each quantised matrix along the axis that is split or fused, and its name."""
    tp = sharding.attn_tp
    for core in model.cores:
        yield core.heads // tp * core.key_size, "rows of the queries' projection"
        yield max(1, core.kv_heads // tp) * core.key_size, "rows of the keys' projection"
        yield core.heads // tp * core.value_size, "columns of attention's output projection"
    for part in model.parts:
        if isinstance(part, Mlp):
            yield part.width // sharding.tp_of(part), "hidden units of an MLP"
        elif isinstance(part, Experts):
            yield part.width // sharding.expert_tp, "hidden units of an expert"
            yield part.shared_width // sharding.tp_of(part), "hidden units of the shared expert"
