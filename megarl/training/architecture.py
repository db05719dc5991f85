"""A model's dimensions, read from its config.json."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from megarl.errors import InputError
from megarl.training.families import FAMILIES, OUTPUT, Family

# Features of these families that megarl lacks, each with the values that mean "off".
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "attention_bias": (False,),
    "attention_dropout": (0,),
    "decoder_sparse_step": (1,),
    "hidden_act": ("silu",),
    "mlp_bias": (False,),
    "mlp_only_layers": ([],),
    "partial_rotary_factor": (1,),
    "quantization_config": (),
    "rope_interleaved": (False,),
    "rope_type": ("default", "llama3"),
}
_LLAMA3_ROPE = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class Architecture:
    family: Family
    layers: int
    hidden: int
    ffn: int  # of one expert, in a mixture of experts
    heads: int
    kv_heads: int
    head_dim: int
    vocab: int
    tied: bool
    norm_eps: float
    rope_theta: float
    llama3_rope: tuple[float, ...] | None  # the values of _LLAMA3_ROPE
    max_positions: int
    # Attention is full, which is the same thing for sequences no longer than the window.
    sliding_window: int | None
    experts: int
    top_k: int
    normalise_top_k: bool

    @property
    def context(self) -> tuple[int, str]:
        """The longest sequence, and the field of config.json that limits it."""
        if self.sliding_window and self.sliding_window < self.max_positions:
            return self.sliding_window, "sliding_window"
        return self.max_positions, "max_position_embeddings"

    @property
    def parameters(self) -> int:
        return sum(math.prod(self.shape(name)) for _, names in self._tensors() for name in names)

    def shape(self, name: str) -> tuple[int, ...]:
        """Of the Hugging Face tensor with this name."""
        module, kind = name.split(".")[-2:]
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shape = {
            **dict.fromkeys(("embed_tokens", "lm_head"), (self.vocab, self.hidden)),
            "q_proj": (queries, self.hidden),
            **dict.fromkeys(("k_proj", "v_proj"), (keys, self.hidden)),
            "o_proj": (self.hidden, queries),
            **dict.fromkeys(("gate_proj", "up_proj"), (self.ffn, self.hidden)),
            "down_proj": (self.hidden, self.ffn),
            "gate": (self.experts, self.hidden),
            **dict.fromkeys(("q_norm", "k_norm"), (self.head_dim,)),
            **dict.fromkeys(("input_layernorm", "post_attention_layernorm", "norm"), (self.hidden,)),
        }[module]
        return shape[:1] if kind == "bias" else shape

    def padded_vocab(self, tp: int) -> int:
        return self.vocab + -self.vocab % (8 * tp)

    def tensors(self) -> dict[str, tuple[str, ...]]:
        """Every Megatron checkpoint key of the policy, with its Hugging Face names."""
        return dict(self._tensors())

    def _tensors(self) -> Iterator[tuple[str, tuple[str, ...]]]:
        for key, names in self.family.mapping.items():
            if key == OUTPUT and self.tied:
                continue
            for layer in range(self.layers if "{layer}" in key else 1):
                for expert in range(self.experts if "{expert}" in key else 1):
                    place = {"layer": layer, "expert": expert}
                    yield key.format(**place), tuple(name.format(**place) for name in names)


def read_architecture(folder: Path) -> Architecture:
    path = folder / "config.json"
    try:
        stated = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"model.path: {path}: {error}") from None
    return parse_architecture(stated, f"model.path: {path}")


def parse_architecture(stated: dict[str, Any], where: str) -> Architecture:
    try:
        return _parse(stated)
    except KeyError as error:
        raise InputError(f"{where} lacks {error}") from None
    except (TypeError, ValueError) as error:
        raise InputError(f"{where}: {error}") from None


def _parse(stated: dict[str, Any]) -> Architecture:
    if stated["model_type"] not in FAMILIES:
        raise ValueError(f"the family {stated['model_type']!r} is not one of {', '.join(FAMILIES)}")
    family = FAMILIES[stated["model_type"]]
    rope = stated.get("rope_scaling") or stated.get("rope_parameters") or {}
    fields: dict[str, Any] = family.defaults | stated | {"rope_type": rope.get("type")} | rope
    for name, off in _UNSUPPORTED.items():
        if fields.get(name) not in (None, *off):
            raise ValueError(f"{name} = {fields[name]!r} is not supported")
    for name in fields.get("architectures") or []:
        if not name.endswith("ForCausalLM"):
            raise ValueError(f"the architecture {name} is not a causal language model")
    heads = fields["num_attention_heads"]
    return Architecture(
        family=family,
        layers=fields["num_hidden_layers"],
        hidden=fields["hidden_size"],
        ffn=fields["moe_intermediate_size" if family.experts else "intermediate_size"],
        heads=heads,
        kv_heads=fields.get("num_key_value_heads") or heads,
        head_dim=fields.get("head_dim") or fields["hidden_size"] // heads,
        vocab=fields["vocab_size"],
        tied=fields.get("tie_word_embeddings", False),
        norm_eps=fields.get("rms_norm_eps", 1e-6),
        rope_theta=fields.get("rope_theta", 10000.0),
        llama3_rope=tuple(fields[name] for name in _LLAMA3_ROPE) if fields["rope_type"] == "llama3" else None,
        max_positions=fields["max_position_embeddings"],
        sliding_window=fields.get("sliding_window") if fields.get("use_sliding_window") else None,
        experts=(fields.get("num_local_experts") or fields["num_experts"]) if family.experts else 0,
        top_k=fields["num_experts_per_tok"] if family.experts else 0,
        normalise_top_k=fields.get("norm_topk_prob", False),
    )
