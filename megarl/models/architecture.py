"""A model as its family describes it, and what follows from that: its tensors, sizes and FLOPs."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from megarl.models.mtp import MtpLayer
from megarl.models.parts.attention import AttentionPart
from megarl.models.parts.core import Core
from megarl.models.parts.experts import Experts
from megarl.models.parts.part import Part
from megarl.models.quantization import Quantization
from megarl.models.table import Shape, Weight, renamed
from megarl.models.vision.vision import Vision

EMBEDDING = "embedding.word_embeddings.weight"
OUTPUT = "output_layer.weight"

type Layer = tuple[Part, ...]  # usually attention, then an MLP


class ParameterCounts(NamedTuple):
    """A layer's trainable parameters, by whether they are in experts and whether TP shards them."""

    whole: int  # replicated on every tensor-parallel rank
    split: int  # sharded among them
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
    """Everything that megarl knows about a model's structure. It holds no weights."""

    layers: tuple[Layer, ...]
    hidden: int  # the hidden size
    vocab: int  # the vocabulary size, without Megatron's padding
    tied: bool  # whether the output layer shares the embedding's weight
    norm_eps: float
    context: tuple[int, str]  # the context length, and the field of config.json that sets it
    zero_centred_norms: bool = False  # whether norms multiply by 1 + weight
    embedding_scale: float = 1.0
    logit_softcap: float | None = None  # a logit x becomes softcap * tanh(x / softcap)
    prefix: str = "model."  # the HF prefix of the embedding, the layers and the final norm
    layers_name: str = "layers"  # what follows that prefix in the HF name of a layer
    head: str = "lm_head.weight"  # the HF name of the output layer
    # HF prefixes of tensors that are not trained, such as a vision tower's. An export copies them from the
    # original model.
    kept: tuple[str, ...] = ()
    # The vision tower, if the model takes images. It is in the weight mapping only if it trains.
    vision: Vision | None = field(default=None, compare=False)
    # The multi-token prediction layer of the model's files. Its tensors are `kept` unless it is also `mtp`.
    published_mtp: MtpLayer | None = field(default=None, compare=False)
    mtp: MtpLayer | None = None  # set by `with_mtp`. It is in the weight mapping, but not among the `layers`
    # Other ways in which files may store this model: with other names, or with experts stacked or not. Any of
    # them can be loaded, while weight sync and export use this architecture's own names.
    variants: tuple["Architecture", ...] = field(default=(), compare=False)
    quantization: Quantization | None = field(default=None, compare=False)  # how the files are quantised

    @classmethod
    def of(cls, config: Any, layers: Iterable[Layer], **others: Any) -> "Architecture":
        """Takes the common sizes from a transformers config. `others` sets or overrides any field."""
        common = {
            "hidden": config.hidden_size,
            "vocab": config.vocab_size,
            "tied": bool(getattr(config, "tie_word_embeddings", False)),
            "norm_eps": config.rms_norm_eps,
            "context": (config.max_position_embeddings, "max_position_embeddings"),
        }
        return cls(tuple(layers), **common | others)

    @cached_property
    def weight_mapping(self) -> dict[str, Weight]:
        """Every Megatron tensor of the model by its key, with the HF tensors that it maps to."""
        return {weight.key: weight for weight in self._weights()}

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        """The shape of every HF tensor, by name."""
        return {
            mapping.hf_name: mapping.hf_shape
            for weight in self.weight_mapping.values()
            for mapping in weight.mappings
        }

    @cached_property
    def largest_tensor(self) -> int:
        """The number of elements in the largest HF tensor."""
        in_parts = (
            mapping.hf_shape
            for part in self.parts
            for w in part.weights(self.hidden)
            for mapping in w.mappings
        )
        in_tower = self.vision.shapes.values() if self.vision else ()
        return max(map(math.prod, [*in_parts, *in_tower, (self.vocab, self.hidden)]))

    @cached_property
    def layer_parameters(self) -> list[ParameterCounts]:
        return self.for_each_layer(lambda layer: ParameterCounts.of(self._layer_weights(layer)))

    @cached_property
    def parameters(self) -> int:
        in_layers = sum(sum(counts) for counts in self.layer_parameters)
        in_tower = self.vision.parameters if self.vision and self.vision.trained else 0
        in_vocab = self.vocab * self.hidden * (1 if self.tied else 2)
        return in_layers + in_tower + sum(self.mtp_parameters) + self.hidden + in_vocab

    @cached_property
    def mtp_parameters(self) -> ParameterCounts:
        return ParameterCounts.of(self.mtp_weights())

    def mtp_weights(self) -> Iterator[Weight]:
        if self.mtp:
            yield from self.mtp.weights(self.hidden, len(self.layers))

    @property
    def mtp_copies(self) -> dict[str, str]:
        """The HF names under which the MTP layer repeats the embedding and the head, with their keys."""
        if not self.mtp:
            return {}
        names = self.mtp.names
        copies = [(names.embedding_copy, EMBEDDING), (names.head_copy, EMBEDDING if self.tied else OUTPUT)]
        return {names.prefix + name: key for name, key in copies if name}

    @cached_property
    def products(self) -> int:
        """The multiply-adds with the layers' weights that one token takes in a forward pass."""
        return sum(count * part.products(self.hidden) for part, count in self.parts.items())

    def mixing_products(self, queries: int, keys: int) -> int:
        """The multiply-adds between tokens, as in attention, for the last `queries` of `keys` tokens."""
        return sum(count * part.mixing_products(queries, keys) for part, count in self.parts.items())

    @cached_property
    def parts(self) -> Counter[Part]:
        """Each distinct part, with the number of layers that have it."""
        return Counter(part for layer in self.layers for part in layer)

    @property
    def cores(self) -> list[Core]:
        return [part.core for part in self.parts if isinstance(part, AttentionPart)]

    @property
    def experts(self) -> Experts | None:
        """The model's MoE part, if any. Megatron gives all MoE layers the same settings."""
        return next((part for part in self.parts if isinstance(part, Experts)), None)

    @property
    def routes_per_token(self) -> int:
        """How many expert ids an engine reports for a token. Dense layers take up slots too."""
        return len(self.layers) * self.experts.top_k if self.experts else 0

    @property
    def limits(self) -> dict[str, str]:
        """The trainer's keys that some part does not support, each with the reason."""
        return {key: reason for part in self.parts for key, reason in part.limits().items()}

    def padded_vocab(self, tp: int) -> int:
        return self.vocab + -self.vocab % (8 * tp)

    def for_each_layer[T](self, measure: Callable[[Layer], T]) -> list[T]:
        """Returns `measure(layer)` for every layer, calling it only once for layers that are equal."""
        measured = {first: measure(self.layers[first]) for first in set(self._first_equal_layer)}
        return [measured[first] for first in self._first_equal_layer]

    def with_stacked_experts(self, stacked: bool = True) -> "Architecture":
        return replace(self, layers=tuple(_restacked(layer, stacked) for layer in self.layers), variants=())

    @cached_property
    def with_mtp(self) -> "Architecture":
        """This model with its MTP layer. Files may stack that layer's experts and not the others'."""
        own = self.published_mtp
        assert own
        layers = [own]
        if self.variants and self.experts:
            layers += {replace(own, parts=_restacked(own.parts, stacked)) for stacked in (False, True)} - {
                own
            }
        kept = tuple(prefix for prefix in self.kept if prefix != own.names.prefix)
        first, *others = (
            replace(form, mtp=layer, kept=kept, variants=())
            for form in (self, *self.variants)
            for layer in layers
        )
        return replace(first, variants=tuple(others))

    def with_trained_tower(self) -> "Architecture":
        assert self.vision
        vision = replace(self.vision, trained=True)
        kept = tuple(prefix for prefix in self.kept if prefix not in vision.prefixes)
        variants = tuple(replace(variant, vision=vision, kept=kept) for variant in self.variants)
        return replace(self, vision=vision, kept=kept, variants=variants)

    @cached_property
    def _first_equal_layer(self) -> list[int]:
        return [self.layers.index(layer) for layer in self.layers]

    def _layer_weights(self, layer: Layer) -> list[Weight]:
        return [weight for part in layer for weight in part.weights(self.hidden)]

    def _weights(self) -> Iterator[Weight]:
        yield renamed(EMBEDDING, f"{self.prefix}embed_tokens.weight", self.vocab, self.hidden, split=True)
        if self.vision and self.vision.trained:
            yield from self.vision.weights()
        for number, weights in enumerate(self.for_each_layer(self._layer_weights)):
            key_prefix = f"decoder.layers.{number}."
            hf_prefix = f"{self.prefix}{self.layers_name}.{number}."
            yield from (weight.with_prefixes(key_prefix, hf_prefix) for weight in weights)
        yield renamed("decoder.final_layernorm.weight", f"{self.prefix}norm.weight", self.hidden)
        if not self.tied:
            yield renamed(OUTPUT, self.head, self.vocab, self.hidden, split=True)
        yield from self.mtp_weights()


def _restacked(layer: Layer, stacked: bool) -> Layer:
    return tuple(replace(part, stacked=stacked) if isinstance(part, Experts) else part for part in layer)
