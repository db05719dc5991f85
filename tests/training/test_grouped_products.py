"""The grouped product of the experts' adapters, against a loop over the experts."""

import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from megarl.training.kernels.grouped import grouped_low_rank


def operands(counts, inputs, rank, outputs, **options):
    shapes = (sum(counts), inputs), (len(counts), rank, inputs), (len(counts), outputs, rank)
    return [torch.randn(shape, requires_grad=True, **options) for shape in shapes]


def by_loop(x, a, b, counts):
    return torch.cat([tokens @ a[expert].T @ b[expert].T for expert, tokens in enumerate(x.split(counts))])


def with_gradients(product, tensors, counts):
    output = product(*tensors, counts)
    return output, *torch.autograd.grad(output.sin().sum(), tensors)


@pytest.mark.parametrize("seed", range(30))
def test_outputs_and_gradients_are_those_of_a_loop(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    counts = [draw.choice([0, 0, 1, 3, 17]) * (seed > 0) for _ in range(draw.randint(1, 6))]
    tensors = operands(counts, *(draw.choice([1, 3, 8, 12]) for _ in range(3)))
    ours, expected = (with_gradients(product, tensors, counts) for product in (grouped_low_rank, by_loop))
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=1e-4)


class Kernel(TorchDispatchMode):
    """Counts operations. As on Blackwell, the weight gradient of a group without tokens is left undefined."""

    operations = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.operations += 1
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten._grouped_mm.default and result.ndim == 3:
            result[args[2].diff(prepend=args[2].new_zeros(1)) == 0] = torch.nan
        return result


def test_an_expert_without_tokens_gets_a_gradient_of_zeros_whatever_the_kernel_leaves():
    counts = [2, 0, 5, 0]
    tensors = operands(counts, 8, 4, 8)
    with Kernel():
        ours = with_gradients(grouped_low_rank, tensors, counts)
    torch.testing.assert_close(ours, with_gradients(by_loop, tensors, counts), atol=1e-3, rtol=1e-4)


def test_the_number_of_operations_does_not_grow_with_that_of_the_experts():
    def operations(experts):
        counts = [3] * experts
        tensors = operands(counts, 8, 4, 8)
        with Kernel() as kernel:
            with_gradients(grouped_low_rank, tensors, counts)
        return kernel.operations

    assert operations(2) == operations(64)


@pytest.mark.parametrize("rank", [1, 12, 32])
def test_bfloat16_operands_have_the_strides_that_torch_asks_for_its_gpu_kernel(rank):
    """On the meta device, torch checks the operands and computes nothing."""
    tensors = operands([5, 0, 2], 20, rank, 36, dtype=torch.bfloat16, device="meta")
    output = grouped_low_rank(*tensors, torch.empty(3, dtype=torch.int64, device="meta"))
    gradients = torch.autograd.grad(output, tensors, torch.empty_like(output))
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in tensors]
