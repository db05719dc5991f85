"""A reusable trainer rank that takes the GPU's branches, on the tests' own kernels."""

import time
from unittest import mock

from tests.support import transformer_engine_on_cpu

transformer_engine_on_cpu.activate()

import torch  # noqa: E402

from tests.support.reusable_rank import ReusableRank  # noqa: E402
from tests.support.transformer_engine_on_cpu.kernels import CALLS  # noqa: E402


class GpuRank(ReusableRank):
    def reset(self):
        super().reset()
        CALLS.clear()

    def set_apex(self, present):
        transformer_engine_on_cpu.set_apex(present)

    def describe(self):
        return self.trainer.describe()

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
        self._kept, collectives, wait = [], [], torch.distributed.Work.wait

        def hold(work, *args):
            """The profiler misses what gloo's threads free, so this thread must be the last to let go."""
            collectives.append(work)
            return wait(work, *args)

        holding = mock.patch.object(torch.distributed.Work, "wait", hold)

        def begin(*_):
            holding.start()
            self._profile = torch.profiler.profile(profile_memory=True)
            self._profile.start()

        def end(*_):
            holding.stop()
            time.sleep(0.5)
            collectives.clear()
            self._profile.stop()
            events = self._profile.profiler.kineto_results.events()
            self._kept.append(sum(event.nbytes() for event in events if event.name() == "[memory]"))

        decoder = self.trainer.chunks[0].decoder
        decoder.register_forward_pre_hook(begin)
        decoder.register_forward_hook(end)

    def kept_activations(self):
        return self._kept
