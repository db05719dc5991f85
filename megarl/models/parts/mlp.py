"""A gated MLP."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megarl.config.schema.trainer import TrainerConfig
from megarl.models.parts.part import Divisor, Part, SpecProvider
from megarl.models.table import Weight, renamed


def gated_weights(
    module: str, hf_module: str, hidden: int, width: int, expert: int | None = None
) -> Iterator[Weight]:
    """Yields the gate, up and down matrices of an MLP, given its names in Megatron and in HF files."""
    for key, name, shape in (
        ("linear_fc1.weight_w", "gate_proj", (width, hidden)),
        ("linear_fc1.weight_v", "up_proj", (width, hidden)),
        ("linear_fc2.weight", "down_proj", (hidden, width)),
    ):
        yield renamed(f"{module}.{key}", f"{hf_module}.{name}.weight", *shape, split=True, expert=expert)


@dataclass(frozen=True)
class Mlp(Part):
    width: int  # the intermediate size
    norm: str = "post_attention_layernorm"  # the HF name of the norm before the MLP

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield renamed("mlp.linear_fc1.layer_norm_weight", f"{self.norm}.weight", hidden)
        yield from gated_weights("mlp", "mlp", hidden, self.width)

    def build(self, layer: Any, provider: SpecProvider) -> None:
        """Does nothing, since the layer spec starts out with this MLP."""

    def settings(self) -> dict[str, Any]:
        return {"ffn_hidden_size": self.width}

    def divisors(self) -> Iterator[Divisor]:
        yield Divisor("tp", self.width, "hidden units of the model's MLP")

    def activations(self, hidden: int, trainer: TrainerConfig) -> float:
        return 3 * self.width
