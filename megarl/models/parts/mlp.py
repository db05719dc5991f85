"""A gated MLP."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megarl.config.schema.trainer import TrainerConfig
from megarl.models.parts.part import Divisor, Part, SpecProvider
from megarl.models.table import Weight, renamed


def gated_weights(
    megatron_rows: str, hf_rows: str, hidden: int, width: int, expert: int | None = None
) -> Iterator[Weight]:
    """The three matrices of the module that has these two names."""
    for key, name, shape in (
        ("linear_fc1.weight_w", "gate_proj", (width, hidden)),
        ("linear_fc1.weight_v", "up_proj", (width, hidden)),
        ("linear_fc2.weight", "down_proj", (hidden, width)),
    ):
        yield renamed(f"{megatron_rows}.{key}", f"{hf_rows}.{name}.weight", *shape, split=True, expert=expert)


@dataclass(frozen=True)
class Mlp(Part):
    width: int
    norm: str = "post_attention_layernorm"  # Hugging Face's name for the one before it

    def weights(self, hidden: int) -> Iterator[Weight]:
        yield renamed("mlp.linear_fc1.layer_norm_weight", f"{self.norm}.weight", hidden)
        yield from gated_weights("mlp", "mlp", hidden, self.width)

    def build(self, layer: Any, provider: SpecProvider) -> None:
        """It is there already."""

    def settings(self) -> dict[str, Any]:
        return {"ffn_hidden_size": self.width}

    def divisors(self) -> Iterator[Divisor]:
        yield Divisor("tp", self.width, "hidden units of the model's MLP")

    def activations(self, hidden: int, trainer: TrainerConfig) -> float:
        return 3 * self.width
