"""A model's multi-token prediction (MTP) layer, with which an engine can draft tokens.

The layer takes the model's last hidden state at one token and the embedding of the next token. It norms
both, projects them to one vector, and runs that through one more transformer layer and a final norm. The
model's own head then predicts the token after next.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from megarl.models.parts.part import Part
from megarl.models.table import Weight, renamed

MTP = "mtp_layer."  # the prefix of its keys
MTP_PROJECTION = f"{MTP}projection.weight"


class MtpNames(NamedTuple):
    """The HF names of the MTP layer's modules. All start with `prefix`."""

    prefix: str
    embedding_norm: str
    hidden_norm: str
    projection: str
    layer: str  # the transformer layer's prefix
    final_norm: str
    # Some formats repeat the model's embedding and head in the layer, under these names.
    embedding_copy: str | None = None
    head_copy: str | None = None


@dataclass(frozen=True)
class MtpLayer:
    parts: tuple[Part, ...]
    names: MtpNames
    why_no_drafts: str | None = None  # if it can train, but `rollout.speculation` cannot use it

    def weights(self, hidden: int, number: int) -> Iterator[Weight]:
        """`number` is that of its transformer layer, which follows the model's own layers."""
        names = self.names
        own = [
            renamed("embedding_norm.weight", f"{names.embedding_norm}.weight", hidden),
            renamed("hidden_norm.weight", f"{names.hidden_norm}.weight", hidden),
            renamed("projection.weight", f"{names.projection}.weight", hidden, 2 * hidden),
            renamed("final_norm.weight", f"{names.final_norm}.weight", hidden),
        ]
        yield from (weight.with_prefixes(MTP, names.prefix) for weight in own)
        for part in self.parts:
            for weight in part.weights(hidden):
                yield weight.with_prefixes(f"{MTP}{number}.", names.prefix + names.layer)
