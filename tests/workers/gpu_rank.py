"""A reusable trainer rank that takes the GPU's branches, on the tests' own kernels."""

from tests import transformer_engine_on_cpu

transformer_engine_on_cpu.activate()

import time  # noqa: E402

import torch  # noqa: E402
from torch.multiprocessing.reductions import StorageWeakRef  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from tests.transformer_engine_on_cpu.kernels import CALLS  # noqa: E402
from tests.workers.rank import ReusableRank  # noqa: E402


class Allocations(TorchDispatchMode):
    """Follows each new storage. torch's profiler would miss those that gloo's threads free."""

    def __init__(self):
        super().__init__()
        self._sizes = {}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        given = storages_in((args, kwargs))
        result = function(*args, **(kwargs or {}))
        self._sizes |= {
            storage: size for storage, size in storages_in(result).items() if storage not in given
        }
        return result

    def bytes_alive(self):
        return sum(size for storage, size in self._sizes.items() if not storage.expired())


def storages_in(values):
    storages = [value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor)]
    return {StorageWeakRef(storage): storage.nbytes() for storage in storages}


class GpuRank(ReusableRank):
    def reset(self):
        super().reset()
        CALLS.clear()

    def set_apex(self, present):
        transformer_engine_on_cpu.set_apex(present)

    def kernel_calls(self):
        return dict(CALLS)

    def fill_fp8_caches(self):
        for module in self._cachers():
            module._fp8_workspaces["weight"] = torch.zeros(1)

    def fp8_caches(self):
        return [len(module._fp8_workspaces) for module in self._cachers()]

    def _cachers(self):
        from transformer_engine.pytorch.module.base import TransformerEngineBaseModule

        return [
            module
            for module in self.trainer.chunks[0].modules()
            if isinstance(module, TransformerEngineBaseModule)
        ]

    def watch_activations(self):
        """Notes how many bytes each forward pass leaves allocated for its backward pass."""
        self._kept = []

        def begin(*_):
            self._allocations = Allocations().__enter__()

        def end(*_):
            self._allocations.__exit__(None, None, None)
            time.sleep(0.5)  # gloo's threads let go of their last tensors
            self._kept.append(self._allocations.bytes_alive())

        decoder = self.trainer.chunks[0].decoder
        decoder.register_forward_pre_hook(begin)
        decoder.register_forward_hook(end)

    def kept_activations(self):
        return self._kept
