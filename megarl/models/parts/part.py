"""What every part of a layer must say of itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from megarl.config.schema.trainer import TrainerConfig
from megarl.models.parts.core import Core
from megarl.models.table import Weight


@dataclass(frozen=True)
class SpecProvider:
    """What a trainer builds layers from."""

    transformer_engine: bool
    grouped_gemm: bool
    backend: Any  # Megatron's `BackendSpecProvider`, which has the linear layers
    norm: Any  # called with `config`, `hidden_size` and `eps`
    core_attention: Callable[[Core], Any]  # for the place of Megatron's `DotProductAttention`


class Divisor(NamedTuple):
    """The layout's `key` must divide the `size` things."""

    key: str
    size: int
    things: str


class Part(ABC):
    """Attention, an MLP or the like, with the norm before it. Subclasses are frozen dataclasses."""

    @abstractmethod
    def weights(self, hidden: int) -> Iterator[Weight]:
        """Under their names within the layer."""

    @abstractmethod
    def build(self, layer: Any, provider: SpecProvider) -> None:
        """Puts itself into `layer`, Megatron's `TransformerLayerSubmodules` of a Llama layer."""

    def settings(self) -> dict[str, Any]:
        """Fields of Megatron's `TransformerConfig`, which all layers share."""
        return {}

    def divisors(self) -> Iterator[Divisor]:
        yield from ()

    def limits(self) -> Mapping[str, str]:
        """The trainer's keys that it cannot serve, each with the reason. Switches go off, sizes must be 1."""
        return {}

    def products(self, hidden: int) -> int:
        """How many weights each token is multiplied with."""
        return sum(weight.size for weight in self.weights(hidden) if len(weight.shape) > 1)

    def mixing_products(self, queries: int, keys: int) -> int:
        """The multiplications that involve no weight, for the last `queries` of a row of `keys` tokens."""
        return 0

    def activations(self, hidden: int, trainer: TrainerConfig) -> float:
        """The numbers that a token leaves for the backward pass, over all tensor-parallel ranks."""
        return 0

    def recomputed(self, trainer: TrainerConfig) -> float:
        """How many of those `recompute=attention` or `selective` does without."""
        return 0

    def workspace(self, trainer: TrainerConfig) -> float:
        """The further numbers that a token takes only while the part runs, over all tensor-parallel ranks."""
        return 0

    def cached(self, tp: int) -> int:
        """The numbers that a rank of an engine keeps for each token."""
        return 0
