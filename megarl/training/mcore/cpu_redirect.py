"""Lets stock Megatron-Core run on a CPU, by redirecting the CUDA calls that it makes.

This changes torch for the whole process, so only trainer ranks import it.
"""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist


class _CpuStream(torch.cpu.Stream):
    """Stands in for both a CUDA stream and an event.

    CPU work is done when its call returns, so nothing waits.
    """

    def record_event(self, event: Any = None) -> "_CpuStream":  # type: ignore[override]
        return self

    def synchronize(self) -> None:
        pass

    def wait(self, stream: Any = None) -> None:
        pass


def _allocating_on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    @functools.wraps(factory)
    def make(*args: Any, device: Any = None, **kwargs: Any) -> torch.Tensor:
        return factory(*args, device="cpu" if str(device).startswith("cuda") else device, **kwargs)

    return make


def _allow_uneven_collectives() -> None:
    """Emulates NCCL's gathers and scatters of unequal sizes, which expert tensor parallelism needs."""
    all_gather, reduce_scatter = dist.all_gather, dist.reduce_scatter

    def uneven_all_gather(
        parts: list[torch.Tensor], local: torch.Tensor, group: Any = None, **kwargs: Any
    ) -> Any:
        if all(part.shape == local.shape for part in parts):
            return all_gather(parts, local, group, **kwargs)
        parts[group.rank()].copy_(local)
        for rank, part in enumerate(parts):
            dist.broadcast(part, group=group, group_src=rank)

    def uneven_reduce_scatter(local: torch.Tensor, parts: list[torch.Tensor], **kwargs: Any) -> Any:
        if all(part.shape == local.shape for part in parts):
            return reduce_scatter(local, parts, **kwargs)
        whole = torch.cat(parts)
        dist.all_reduce(whole, **kwargs)
        local.copy_(whole.split([len(part) for part in parts])[kwargs["group"].rank()])

    _override(dist, all_gather=uneven_all_gather, reduce_scatter=uneven_reduce_scatter)


def _skipping_groups_of_one(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Skips an in-place collective in a group of one, where gloo would still copy the whole buffer twice."""

    def run(output: torch.Tensor, input: torch.Tensor, *args: Any, group: Any = None, **kwargs: Any) -> Any:
        in_place = group and group.size() == 1 and output.data_ptr() == input.data_ptr()
        if not in_place or kwargs.get("async_op"):
            return collective(output, input, *args, group=group, **kwargs)

    return run


def _override(owner: Any, **attributes: Any) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def redirect_cuda_to_cpu() -> None:
    os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Megatron's small fusions would compile for every length
    stream = _CpuStream()
    tensor_type = torch.Tensor.type
    all_to_all = dist.all_to_all_single

    def type_as_on_gpu(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        # The optimizers tell dtypes apart by names such as "torch.cuda.FloatTensor".
        result = tensor_type(tensor, *args, **kwargs)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    def all_to_all_with_plain_sizes(output: Any, input: Any, *sizes: Any, **kwargs: Any) -> Any:
        # The MoE dispatcher converts its split sizes only while moving them off a GPU.
        def plain(value: Any) -> Any:
            return value.tolist() if isinstance(value, torch.Tensor) else value

        return all_to_all(output, input, *map(plain, sizes), **{k: plain(v) for k, v in kwargs.items()})

    _override(
        torch.cuda,
        current_device=lambda: "cpu",
        current_stream=lambda device=None: stream,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        is_current_stream_capturing=lambda: False,
        manual_seed=torch.default_generator.manual_seed,
        Stream=_CpuStream,
        stream=torch.cpu.stream,
        synchronize=torch.cpu.synchronize,
    )
    factories = ("arange", "empty", "full", "ones", "tensor", "zeros")
    _override(torch, **{name: _allocating_on_cpu(getattr(torch, name)) for name in factories})
    _override(torch.Tensor, cuda=lambda tensor, *args, **kwargs: tensor, type=type_as_on_gpu)
    _override(dist, all_to_all_single=all_to_all_with_plain_sizes)
    _allow_uneven_collectives()
    for name in ("all_gather_into_tensor", "reduce_scatter_tensor"):
        _override(dist, **{name: _skipping_groups_of_one(getattr(dist, name))})

    from megatron.core.tensor_parallel import random

    _override(
        random,
        _get_cuda_rng_state=lambda *args, **kwargs: torch.get_rng_state(),
        _set_cuda_rng_state=lambda state, *args, **kwargs: torch.set_rng_state(state),
    )
