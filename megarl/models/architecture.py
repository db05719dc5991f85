"""One model, as its family describes it. Everything else about it is derived from this."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from megarl.models.parts.attention import AttentionPart
from megarl.models.parts.core import Core
from megarl.models.parts.experts import Experts
from megarl.models.parts.part import Part
from megarl.models.quantization import Quantization
from megarl.models.table import Shape, Weight, renamed

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"

type Layer = tuple[Part, ...]  # most often attention, then an MLP


class ParameterCounts(NamedTuple):
    """How many a layer has, by how a layout divides them."""

    whole: int
    split: int
    experts_whole: int
    experts_split: int

    @staticmethod
    def of(weights: Iterable[Weight]) -> "ParameterCounts":
        counts = Counter[tuple[bool, bool]]()
        for weight in weights:
            counts[weight.expert is not None, weight.split] += weight.size if weight.trained else 0
        return ParameterCounts(
            *(counts[expert, split] for expert in (False, True) for split in (False, True))
        )


@dataclass(frozen=True)
class Architecture:
    layers: tuple[Layer, ...]
    hidden: int
    vocab: int
    tied: bool
    norm_eps: float
    context: tuple[int, str]  # the longest sequence, and the field of config.json that limits it
    zero_centred_norms: bool = False  # they multiply by 1 + weight
    embedding_scale: float = 1.0
    prefix: str = "model."  # in Hugging Face's names, of the embedding, the layers and the last norm
    head: str = "lm_head.weight"
    kept: tuple[str, ...] = ()  # the prefixes of tensors that do not train, and that an export copies
    # The same model under other names or stackings, which files may have. Sync and export use this one's.
    variants: tuple["Architecture", ...] = field(default=(), compare=False)
    quantization: Quantization | None = field(default=None, compare=False)  # of the files alone

    @classmethod
    def of(cls, config: Any, layers: Iterable[Layer], **others: Any) -> "Architecture":
        """With the fields that all of transformers' configs have, unless `others` overrule them."""
        common = {
            "hidden": config.hidden_size,
            "vocab": config.vocab_size,
            "tied": bool(config.tie_word_embeddings),
            "norm_eps": config.rms_norm_eps,
            "context": (config.max_position_embeddings, "max_position_embeddings"),
        }
        return cls(tuple(layers), **common | others)

    @cached_property
    def weight_mapping(self) -> dict[str, Weight]:
        """By key, every tensor of the policy."""
        return {weight.key: weight for weight in self._weights()}

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """By name, those of its Hugging Face tensors."""
        return {
            mapping.hf_name: mapping.hf_shape
            for weight in self.weight_mapping.values()
            for mapping in weight.mappings
        }

    @cached_property
    def largest_tensor(self) -> int:
        """Its elements, as Hugging Face stores it."""
        in_parts = (
            mapping.hf_shape
            for part in self.parts
            for w in part.weights(self.hidden)
            for mapping in w.mappings
        )
        return max(map(math.prod, [*in_parts, (self.vocab, self.hidden)]))

    @cached_property
    def layer_parameters(self) -> list[ParameterCounts]:
        return self.for_each_layer(lambda layer: ParameterCounts.of(self._layer_weights(layer)))

    @cached_property
    def parameters(self) -> int:
        in_layers = sum(sum(counts) for counts in self.layer_parameters)
        return in_layers + self.hidden + self.vocab * self.hidden * (1 if self.tied else 2)

    @cached_property
    def products(self) -> int:
        """How many of the layers' weights each token is multiplied with."""
        return sum(count * part.products(self.hidden) for part, count in self.parts.items())

    def mixing_products(self, queries: int, keys: int) -> int:
        """The layers' other multiplications, for the last `queries` of a row of `keys` tokens."""
        return sum(count * part.mixing_products(queries, keys) for part, count in self.parts.items())

    @cached_property
    def parts(self) -> Counter[Part]:
        """Each that differs from the others, and how many layers have it."""
        return Counter(part for layer in self.layers for part in layer)

    @property
    def cores(self) -> list[Core]:
        return [part.core for part in self.parts if isinstance(part, AttentionPart)]

    @property
    def experts(self) -> Experts | None:
        """Megatron gives all layers that have experts the same."""
        return next((part for part in self.parts if isinstance(part, Experts)), None)

    @property
    def routes_per_token(self) -> int:
        """How many experts an engine reports for a token. Layers that have none take their places too."""
        return len(self.layers) * self.experts.top_k if self.experts else 0

    @property
    def limits(self) -> dict[str, str]:
        return {key: reason for part in self.parts for key, reason in part.limits().items()}

    def padded_vocab(self, tp: int) -> int:
        return self.vocab + -self.vocab % (8 * tp)

    def for_each_layer[T](self, measure: Callable[[Layer], T]) -> list[T]:
        """Measures layers that are alike only once."""
        measured = {first: measure(self.layers[first]) for first in set(self._first_alike)}
        return [measured[first] for first in self._first_alike]

    def with_stacked_experts(self, stacked: bool = True) -> "Architecture":
        def restack(part: Part) -> Part:
            return replace(part, stacked=stacked) if isinstance(part, Experts) else part

        return replace(self, layers=tuple(tuple(map(restack, layer)) for layer in self.layers), variants=())

    @cached_property
    def _first_alike(self) -> list[int]:
        return [self.layers.index(layer) for layer in self.layers]

    def _layer_weights(self, layer: Layer) -> list[Weight]:
        return [weight for part in layer for weight in part.weights(self.hidden)]

    def _weights(self) -> Iterator[Weight]:
        yield renamed(EMBEDDING, f"{self.prefix}embed_tokens.weight", self.vocab, self.hidden, split=True)
        for number, weights in enumerate(self.for_each_layer(self._layer_weights)):
            megatron_rows, hf_rows = f"decoder.layers.{number}.", f"{self.prefix}layers.{number}."
            yield from (weight.under(megatron_rows, hf_rows) for weight in weights)
        yield renamed("decoder.final_layernorm.weight", f"{self.prefix}norm.weight", self.hidden)
        if not self.tied:
            yield renamed(OUTPUT, self.head, self.vocab, self.hidden, split=True)
