"""What a rank gives back from a pass over its micro-batches."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class PassResult:
    # These are of the rank's whole data-parallel replica.
    tokens: int
    flops: float
    peak_flops: float  # a second
    start: float
    seconds: float = 0.0
    # One rank of each replica fills in these two.
    # Arrays, because a tensor pickled beside Megatron makes its reader import Megatron.
    outputs: list[np.ndarray] = field(default_factory=list)  # of each micro-batch, in `Packed`'s order
    sums: dict[str, float] = field(default_factory=dict)  # the loss and the token statistics
    grad_norm: float = 0.0
