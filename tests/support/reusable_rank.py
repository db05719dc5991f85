"""A trainer worker that can start again, so that many layouts share the cost of importing Megatron."""

import contextlib
import gc
import threading
import time
import zlib
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from megarl.sync.senders import CLOSE_KEY, BroadcastSender
from megarl.training.mcore.model_runner import parallel_state
from megarl.workers.trainer_worker import TrainerWorker


class ReusableRank(TrainerWorker):
    def __init__(self, gpu):
        super().__init__(gpu)
        self.trainer = None
        gc.freeze()  # so that collecting does not walk all that was imported

    def reset(self):
        if isinstance(self._sender, BroadcastSender):
            self._sender._store.set(CLOSE_KEY, "")
            self.wait_until_closed()
        parallel_state.destroy_model_parallel()
        if dist.is_initialized():
            dist.destroy_process_group()
        if self.trainer:
            self._clear_dispatchers()
        self._sender = self._snapshot = self.trainer = self.frozen_model = None
        # Each process group that is left has a thread that polls. With overlap_grad_reduce, the model and its
        # groups are in a cycle that only gc frees, so no local variable here may refer to a part of it.
        gc.collect()

    def _clear_dispatchers(self):
        """An MoE dispatcher keeps its last autograd graph, which leads back to the model unseen by gc."""
        for chunk in self.trainer.chunks:
            for module in chunk.modules():
                if hasattr(module, "token_dispatcher"):
                    vars(module.token_dispatcher).clear()

    def weights(self):
        return {name: tensor.float().cpu().numpy().copy() for name, tensor in self.trainer.weights()}

    def local_parameters(self):
        named = (item for chunk in self.trainer.chunks for item in chunk.named_parameters())
        return {name: parameter.detach().float().cpu().numpy().copy() for name, parameter in named}

    def nudge(self, seed, share):
        """Changes a share of the weights, alike on all replicas: the choice follows from a weight's value."""
        for chunk in self.trainer.chunks:
            for weight in (parameter.data for parameter in chunk.parameters()):
                lottery = (weight.double() * 1e6 * (seed + 0.37)).frac().abs()
                weight[lottery < share] *= -1.125

    def randomize_adapters(self, seed):
        """At first every B is zero, which hides A and its gradient. For float32 alone."""
        for name, factor in self.trainer.adapters.factors.items():
            random = torch.Generator().manual_seed(zlib.crc32(name.encode()) + seed)
            factor.data.normal_(std=0.1, generator=random)

    def watch_tower(self):
        """Notes the grid of each image that goes through Qwen's tower."""
        frozen, self._grids = self.trainer.images.frozen_tower, []
        tower = frozen.module if frozen else self.trainer.chunks[0].embedding.tower
        grids = self._grids
        tower.visual.register_forward_pre_hook(
            lambda _, __, inputs: grids.extend(inputs["grid_thw"][:, 1:].tolist()), with_kwargs=True
        )

    def grids_encoded(self):
        return sorted(self._grids)

    def bytes_remembered(self):
        return sum(copy.values.nbytes for copy in self._snapshot._copies.values()) if self._snapshot else 0

    def changes_and_checksums(self):
        """What a delta sync would send, each tensor with whether it is in float32, and expect."""
        self.begin_delta()
        tensors = (item for bucket in self._buckets for item in bucket.items())
        changes = {name: (tensor.float().cpu().numpy(), tensor.itemsize == 4) for name, tensor in tensors}
        return changes, self._checksums.over_all_ranks()

    def wait_until_closed(self):
        if self._sender:
            self._sender._watcher.join()

    def process_groups(self):
        return len(dist.distributed_c10d._world.pg_map)

    def broadcasts_on_own_stream(self):
        """While one is under way. On a CPU, torch keeps one current stream for all threads."""
        return torch.cpu.current_stream() is self._sender._stream

    def gloo_threads(self):
        names = (Path(f"/proc/self/task/{thread.id}/comm") for thread in psutil.Process().threads())
        return sum("gloo" in name.read_text() for name in names)

    def set_value_head(self, weight):
        for chunk in self.trainer.chunks:
            if chunk.post_process:
                chunk.output_layer.weight.data[0] = chunk.output_layer.weight.new_tensor(weight)

    def bytes_on_device(self):
        optimizer = self.trainer.optimizer
        weight = next(self.trainer.chunks[0].parameters())
        moment = next(iter(optimizer.distributed_optimizers[0].optimizer.state.values()))["exp_avg"]
        tensors = {"weights": weight, "gradients": weight.main_grad, "state": moment}
        return {name: tensor.untyped_storage().nbytes() for name, tensor in tensors.items()}

    def bytes_held(self):
        """By kind, the storage behind this rank's tensors, each counted once."""
        weights = [parameter for chunk in self.trainer.chunks for parameter in chunk.parameters()]
        states = [
            item
            for part in self.trainer.optimizer.distributed_optimizers
            for item in part.optimizer.state.items()
        ]
        kinds = {
            "weights": weights,
            "gradients": [weight.main_grad for weight in weights if weight.requires_grad],
            "optimizer": [tensor for master, state in states for tensor in (master, *state.values())],
        }
        seen, held = set(), dict.fromkeys(kinds, 0)
        for kind, tensors in kinds.items():
            for storage in (tensor.untyped_storage() for tensor in tensors):
                held[kind] += storage.nbytes() * (storage.data_ptr() not in seen)
                seen.add(storage.data_ptr())
        return held

    def bytes_read(self):
        return psutil.Process().io_counters().read_chars

    def forbid_cuda_in_other_threads(self):
        """Tells other threads that there is a GPU, on which they cannot open a stream."""
        main, stream = threading.current_thread(), torch.cuda.current_stream

        def current_stream(device=None):
            assert threading.current_thread() is main, "this would open a context on GPU 0"
            return stream(device)

        self._patches = contextlib.ExitStack()
        is_available = mock.patch("torch.cuda.is_available", lambda: threading.current_thread() is not main)
        self._patches.enter_context(is_available)
        self._patches.enter_context(mock.patch("torch.cuda.current_stream", current_stream))

    def undo_patches(self):
        self._patches.close()

    def watch_memory(self):
        process = psutil.Process()
        self._readings, self._watching = [process.memory_info().rss], True

        def watch():
            while self._watching:
                self._readings.append(process.memory_info().rss)
                time.sleep(0.001)

        threading.Thread(target=watch).start()

    def extra_memory(self):
        self._watching = False
        return max(self._readings) - self._readings[0]
