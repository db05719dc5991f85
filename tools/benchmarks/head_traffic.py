"""Counts the bytes that the log-prob head moves on a GPU, without one.

The head runs forward and backward on meta tensors, which raise an error wherever the host would wait for a
value. Each torch operation counts its inputs and outputs. Each Triton launch is repeated under the
interpreter for one token, and counts the bytes that it loads and stores there, times the tokens.
"""

import json
import os
from collections import Counter
from collections.abc import Callable
from typing import Any
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpreterBuilder

from megarl.training.kernels import logits_triton
from megarl.training.logprobs import logprobs_and_entropy

TOKENS = 16384
HIDDEN = 4096  # as in Qwen3-8B
VOCAB = 151936
TP = 2
moved = Counter[str]()


class CountingOperations(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        if not func.is_view and "empty" not in name:
            inputs = () if name in ("zeros_like", "new_zeros") else args
            size = sum(leaf.nbytes for leaf in tree_leaves((inputs, result)) if torch.is_tensor(leaf))
            moved["matrix products" if name in ("mm", "addmm", "addmm_") else "other operations"] += size
        return result


class CountingKernel:
    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __getitem__(self, grid: tuple[int, ...]) -> Callable[..., None]:
        def launch(*args: Any, **options: Any) -> None:
            with (
                _disable_current_modes(),
                _counting("create_masked_load", mask_at=1, times=grid[0]),
                _counting("create_masked_store", mask_at=2, times=grid[0]),
            ):
                self._kernel[(1, *grid[1:])](*map(_for_one_token, args), **options)

        return launch


def _for_one_token(argument: Any) -> Any:
    if not torch.is_tensor(argument):
        return argument
    is_logits = argument.dtype == torch.bfloat16
    return torch.ones((1, argument.shape[1]) if is_logits else argument.shape, dtype=argument.dtype)


def _counting(method: str, mask_at: int, times: int) -> Any:
    """Patches a masked load or store to count its bytes. The unmasked ones call the masked ones."""
    original = getattr(InterpreterBuilder, method)

    def count(builder: Any, *args: Any) -> Any:
        element_bytes = args[0].get_element_ty().primitive_bitwidth // 8
        moved["kernels"] += times * element_bytes * int(args[mask_at].data.sum())
        return original(builder, *args)

    return mock.patch.object(InterpreterBuilder, method, count)


def main() -> None:
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=TP)
    hidden = torch.empty(TOKENS, HIDDEN, dtype=torch.bfloat16, device="meta", requires_grad=True)
    weight: Any = torch.empty(VOCAB // TP, HIDDEN, dtype=torch.bfloat16, device="meta", requires_grad=True)
    weight.main_grad = torch.empty_like(weight, dtype=torch.float32)
    targets = torch.empty(TOKENS, dtype=torch.int64, device="meta")
    for name in ("summarise_kernel", "differentiate_kernel"):
        setattr(logits_triton, name, CountingKernel(getattr(logits_triton, name)))
    with CountingOperations():
        logprobs, entropy = logprobs_and_entropy(
            hidden, weight, targets, temperature=0.7, vocab=VOCAB, group=dist.group.WORLD
        )
        (logprobs + entropy).sum().backward()
    print(json.dumps({f"{name}, GB": round(size / 1e9, 2) for name, size in moved.items()}))


if __name__ == "__main__":
    main()
