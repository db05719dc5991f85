"""One rank of an actor or a critic. It needs only torch.distributed, so it also runs under torchrun."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from megarl.algorithms.roles import actor_holds_reference
from megarl.batch import Batch
from megarl.config import Config
from megarl.models.adapters import Lora
from megarl.models.peft import dense_tensors
from megarl.training.device import Offloader, release_cache, synchronize
from megarl.training.mcore.checkpoint import Checkpointer
from megarl.training.mcore.lora import LoraAdapters
from megarl.training.mcore.model_chunks import ModelChunk
from megarl.training.mcore.model_runner import ModelRunner
from megarl.training.mcore.optimizer import Optimizer
from megarl.training.mcore.snapshot import WeightSnapshot
from megarl.training.mcore.weights import ShardReader, copy_weights, gather_weights, read_shard
from megarl.training.pass_result import PassResult


class Trainer(ModelRunner):
    """Adds the optimizer, checkpoints and LoRA to `ModelRunner`. An actor may also hold the reference.

    The reference is then a frozen copy of the initial weights, offloaded between its passes. Under LoRA it is
    the same model with the adapters disabled.
    """

    def __init__(self, config: Config, role: str, folder: Path) -> None:
        super().__init__(config, role, folder, config.model, config.trainer(role))
        without_mtp = replace(self.model, mtp=None)
        # Engines that do not draft hold no MTP layer, so a delta of it would fail its checksums.
        self.synced_model = self.model if config.rollout.speculation == "mtp" else without_mtp
        self._accumulating = False
        self._reference: list[ModelChunk] = []
        self.adapters: LoraAdapters | None = None
        if lora := Lora.of(self.role_config, self.model):
            self.adapters = LoraAdapters(self.chunks, lora, critic=self.is_critic)
            self.adapters.initialise(config.run.seed)
        elif actor_holds_reference(config) and not self.is_critic:
            self._reference = [chunk.requires_grad_(False) for chunk in self._build_chunks(without_mtp)]
            copy_weights(self.chunks, self._reference)
        self._reference_weights = Offloader(p for chunk in self._reference for p in chunk.parameters())
        self._reference_weights.offload()
        self._frozen_tower = self.images.frozen_tower if self.images else None
        self._tower_weights = Offloader(self._frozen_tower.module.parameters() if self._frozen_tower else ())
        self.optimizer = Optimizer(
            self.megatron_configs,
            self.chunks,
            offload=self.role_config.optimizer_offload,
            trains_mtp=self.trains_mtp,
        )
        self.checkpointer = Checkpointer(
            self.chunks, self.optimizer, self.model, config.cluster.timeout, self.adapters
        )

    def describe(self, *details: str) -> str:
        if self.adapters:
            details += (f"LoRA of rank {self.adapters.lora.rank}",)
        return super().describe(f"{self.optimizer.name} AdamW", *details)

    @torch.no_grad()
    def infer(self, microbatches: Sequence[Batch], reference: bool = False) -> PassResult:
        """Computes the actor's or the reference's log-probs, or a critic's values, without a gradient."""
        if not reference:
            self.optimizer.finish_step()
            return self._run_pass(self.chunks, microbatches, train=False)
        if self.adapters:
            with self.adapters.disabled():
                return self._run_pass(self.chunks, microbatches, train=False)
        self._reference_weights.reload()
        result = self._run_pass(self._reference, microbatches, train=False)
        self._reference_weights.offload()
        return result

    def accumulate(self, microbatches: Sequence[Batch]) -> PassResult:
        """Adds these rows' gradient to that of the next `update`."""
        self._start_accumulating()
        with self.optimizer.without_reducing():
            return self._run_pass(self.optimizer.chunks, microbatches, train=True)

    def update(self, microbatches: Sequence[Batch], lr: float, scale: float = 1.0) -> PassResult:
        """Takes an optimizer step on rows that carry a `loss_weight`. `scale` multiplies the gradient."""
        self._start_accumulating()
        result = self._run_pass(self.optimizer.chunks, microbatches, train=True)
        self._accumulating = False
        result.grad_norm = self.optimizer.step(lr, scale)
        synchronize()
        result.seconds = time.time() - result.start
        return result

    def weights(self, *, for_engines: bool = False) -> Iterator[tuple[str, Tensor]]:
        """Yields this pipeline stage's weights as Hugging Face tensors, with any adapters merged in."""
        self.optimizer.finish_step()
        model = self.synced_model if for_engines else self.model
        trained = gather_weights(self.chunks, model, self._shard_reader)
        # Engines start without any weights, so they need a frozen tower too.
        return itertools.chain(trained, self._frozen_tower.tensors() if self._frozen_tower else ())

    def snapshot(self) -> WeightSnapshot:
        return WeightSnapshot(self.chunks, self.synced_model, self._shard_reader)

    def adapter_tensors(self) -> dict[str, Tensor]:
        """Copies this stage's adapters, except the experts', to host memory under PEFT's names."""
        assert self.adapters
        tensors = dense_tensors(self.adapters.lora, self.adapters.factors)
        return {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors}

    def offload(self, *, weights: bool) -> None:
        """Frees the device of gradients and optimizer state, and optionally of the weights.

        The first two come back by themselves when they are needed. The weights need `wake`.
        """
        self.optimizer.finish_step()
        self.optimizer.gradients.offload()
        self.optimizer.state.offload()
        if weights:
            self.optimizer.weights.offload()
            self._tower_weights.offload()
        release_cache()

    def wake(self) -> None:
        self.optimizer.weights.reload()
        self._tower_weights.reload()

    @property
    def _shard_reader(self) -> ShardReader:
        return self.adapters.merged if self.adapters else read_shard

    def _start_accumulating(self) -> None:
        if not self._accumulating:
            self._seed(self.optimizer.updates)
            self.optimizer.zero_grad()
            self._accumulating = True
