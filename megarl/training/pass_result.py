"""The result of one pass over a rank's micro-batches, and the FLOP counts from which MFU is computed.

A *pass* is a forward pass, with or without the backward pass. MFU (model FLOPs utilisation) is the FLOPs that
a pass needs, divided by those that the device could have done in the same time.
"""

import time
from dataclasses import dataclass, field

import numpy as np
import torch

from megarl.batch.packing import Packed
from megarl.models.architecture import Architecture
from megarl.training.device import device, on_gpu, synchronize

# Dense bfloat16 TFLOP/s from NVIDIA's data sheets. The first entry found in the GPU's name applies.
_PEAK_TERAFLOPS = {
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
    # These three count the rank's whole data-parallel replica.
    tokens: int
    flops: float
    peak_flops: float  # per second
    start: float
    seconds: float = 0.0
    # Only one rank of each replica fills in `outputs` and `sums`. The outputs are NumPy arrays because a
    # tensor pickled in a Megatron process would make the controller import Megatron.
    outputs: list[np.ndarray] = field(default_factory=list)  # for each micro-batch, in `Packed`'s order
    sums: dict[str, float] = field(default_factory=dict)  # the loss and the token statistics
    grad_norm: float = 0.0
    loss_error: str = ""  # the message of a `LossError`


def forward_flops(packed: Packed, model: Architecture, *, critic: bool) -> float:
    """Counts the matrix products of a forward pass. A backward pass takes twice as many FLOPs."""
    runs = zip(packed.query_lengths, packed.key_lengths, strict=True)
    layers = len(packed.tokens) * model.products + sum(model.mixing_products(*run) for run in runs)
    head = len(packed.output_places) * model.hidden * (1 if critic else model.vocab)
    if not (packed.for_mtp and model.mtp):
        return 2.0 * (layers + head)
    mtp = len(packed.tokens) * 2 * model.hidden**2
    for part in model.mtp.parts:
        mtp += len(packed.tokens) * part.products(model.hidden)
        mtp += sum(map(part.mixing_products, packed.for_mtp.query_lengths, packed.for_mtp.key_lengths))
    return 2.0 * (layers + mtp + 2 * head)


def peak_flops(dtype: torch.dtype) -> float:
    """Returns the device's FLOP/s from its data sheet, or else by timing a large matrix product."""
    gpu = torch.cuda.get_device_name() if on_gpu() else ""
    for name, teraflops in _PEAK_TERAFLOPS.items():
        if name in gpu and dtype == torch.bfloat16:
            return teraflops * 1e12
    size = 8192 if gpu else 512
    matrix = torch.full((size, size), 0.5, dtype=dtype, device=device())
    times = []
    for _ in range(3):
        start = time.perf_counter()
        matrix @ matrix
        synchronize()
        times.append(time.perf_counter() - start)
    return 2 * size**3 / min(times)
