"""`python -m ...`: the doctor's check of flash-linear-attention, under Triton's interpreter."""

import os
import sys

from tests.support.transformer_engine_on_cpu import INSTALLED_AT

os.environ["TRITON_INTERPRET"] = "1"
sys.path.append(str(INSTALLED_AT))

import torch
from triton.runtime.autotuner import Autotuner

import megarl.training.mcore  # noqa: F401
from megarl.checks.doctor import kernel_checks


class LoopIndex(int):
    """In a compiled kernel that is a tensor, and in an interpreted one a plain number."""

    def to(self, dtype):
        return int(self)


def compare_in_float32(kernel, plain, inputs, limit):
    """The interpreter cannot multiply matrices of bfloat16."""
    inputs = [tensor.requires_grad_() for tensor in inputs]
    outputs = kernel(*inputs), plain(*inputs)
    upstream = torch.randn_like(outputs[0])
    got, expected = ([output, *torch.autograd.grad(output, inputs, upstream)] for output in outputs)
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-4)


if __name__ == "__main__":
    del sys.modules["fla"]  # megarl has hidden it, as there is no GPU
    from fla.ops.common import chunk_delta_h

    chunk_delta_h.range = lambda *bounds: map(LoopIndex, range(*bounds))
    Autotuner._bench = lambda *args, **kwargs: [0.0] * 3  # the interpreter has no clock to tune by
    kernel_checks.compare = compare_in_float32
    kernel_checks.delta_net(None, None)
