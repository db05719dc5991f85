"""The arithmetic that a pass needs, and how fast this device could do it: the two sides of MFU."""

import time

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
