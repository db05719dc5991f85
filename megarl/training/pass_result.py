"""What a rank gives back from a pass over its micro-batches."""

import time
from dataclasses import dataclass, field

import numpy as np
import torch

from megarl.batch.packing import Packed
from megarl.models.architecture import Architecture
from megarl.training.device import device, on_gpu, synchronize

# Dense bfloat16 TFLOP/s by NVIDIA's data sheets. The first name that the GPU's contains counts.
_PEAKS = {
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "A100": 312,
    "B200": 2250,
}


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


def forward_flops(packed: Packed, model: Architecture, *, critic: bool) -> float:
    """Matrix products only. A backward pass takes twice as many; recomputation is not counted."""
    runs = zip(packed.query_lengths, packed.key_lengths, strict=True)
    layers = len(packed.tokens) * model.products + sum(model.mixing_products(*run) for run in runs)
    return 2.0 * (layers + len(packed.output_places) * model.hidden * (1 if critic else model.vocab))


def peak_flops(dtype: torch.dtype) -> float:
    """The data sheet's figure, or else the best rate of a large matrix product."""
    gpu = torch.cuda.get_device_name() if on_gpu() else ""
    for name, teraflops in _PEAKS.items():
        if name in gpu and dtype == torch.bfloat16:
            return teraflops * 1e12
    size = 8192 if gpu else 512
    matrix, times = torch.full((size, size), 0.5, dtype=dtype, device=device()), []
    for _ in range(3):
        start = time.perf_counter()
        matrix @ matrix
        synchronize()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
