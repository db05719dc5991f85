"""The base class of a layer's parts.

A part lists its tensors (`weights`), puts its modules into Megatron's layer spec (`build`, `settings`), says
which parallel layouts it supports (`divisors`, `limits`), and estimates its costs for MFU and the memory plan
(the other methods). Memory is counted in elements for each token, not in bytes.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from megarl.config.schema.trainer import TrainerConfig
from megarl.models.parts.core import Core
from megarl.models.table import Weight


@dataclass(frozen=True)
class SpecProvider:
    """The modules that `Part.build` may put into a layer spec, chosen for this trainer's device."""

    transformer_engine: bool
    grouped_gemm: bool
    backend: Any  # Megatron's `BackendSpecProvider`, which has the linear layers
    norm: Any  # the RMSNorm class, called with `config`, `hidden_size` and `eps`
    core_attention: Callable[[Core], Any]  # gives the module to use as Megatron's `core_attention`


class Divisor(NamedTuple):
    """Requires that the parallel size `key`, such as "tp", divides `size`. `things` names what is counted."""

    key: str
    size: int
    things: str


class Part(ABC):
    """Attention, an MLP or the like, with the norm before it. Subclasses are frozen dataclasses."""

    @abstractmethod
    def weights(self, hidden: int) -> Iterator[Weight]:
        """Yields the part's tensors, named relative to the layer. `hidden` is the model's hidden size."""

    @abstractmethod
    def build(self, layer: Any, provider: SpecProvider) -> None:
        """Puts its modules into `layer`, a `TransformerLayerSubmodules` that starts as a Llama layer."""

    def settings(self) -> dict[str, Any]:
        """Returns the part's fields of Megatron's `TransformerConfig`, which all layers share."""
        return {}

    def divisors(self) -> Iterator[Divisor]:
        yield from ()

    def limits(self) -> Mapping[str, str]:
        """Returns the trainer's keys that the part does not support, each with the reason.

        A boolean key, such as `share_prompts`, is turned off. A parallel size, such as `cp`, must be 1.
        """
        return {}

    def why_not_first(self) -> str | None:
        """Returns why a pipeline stage cannot begin with this part's layer, or None if it can."""
        return None

    def products(self, hidden: int) -> int:
        """Counts the multiply-adds with the part's weights that one token takes in a forward pass."""
        return sum(weight.size for weight in self.weights(hidden) if len(weight.shape) > 1)

    def mixing_products(self, queries: int, keys: int) -> int:
        """Counts the multiply-adds between tokens (attention) for the last `queries` of `keys` tokens."""
        return 0

    def activations(self, hidden: int, trainer: TrainerConfig) -> float:
        """Counts the elements kept for the backward pass, summed over the tensor-parallel ranks."""
        return 0

    def recomputed(self, trainer: TrainerConfig) -> float:
        """Counts the `activations` that `recompute=attention` or `selective` does not keep."""
        return 0

    def passed_on(self) -> float:
        """Counts the `activations` that later layers read, and that no recomputation can therefore free."""
        return 0

    def workspace(self, trainer: TrainerConfig) -> float:
        """Counts the temporary elements needed while the part runs, summed over tensor-parallel ranks."""
        return 0

    def cached(self, tp: int) -> int:
        """Counts the elements in the KV cache of one of an engine's `tp` ranks."""
        return 0
