"""Wraps a model's chunks in Megatron's DDP and distributed optimizer, and takes optimizer steps."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from megatron.core.optimizer.optimizer import MTP_GRAD_NORM_GROUP
from torch import Tensor

from megarl.training.device import Offloader, device
from megarl.training.mcore.megatron_config import MegatronConfigs
from megarl.training.mcore.model_chunks import ModelChunk

STATE_NAMES = ("param", "exp_avg", "exp_avg_sq")  # the master weights, and Adam's moments


@dataclass(frozen=True)
class OptimizerShard:
    """The range `start:stop` of a flattened parameter whose optimizer state this rank owns."""

    distributed_optimizer: Any
    parameter: torch.nn.Parameter
    start: int
    stop: int

    @property
    def weights(self) -> Tensor:
        return self.parameter.detach().view(-1)[self.start : self.stop]

    @property
    def is_replica(self) -> bool:
        """Whether this is a duplicate. With several optimizer instances, each holds all shards."""
        return self.distributed_optimizer.distributed_optimizer_instance_id != 0

    def state(self) -> dict[str, Tensor]:
        """Returns the master weights and Adam's moments in float32, whatever dtypes the optimizer uses."""
        # The precision-aware Adam has a master copy of a float32 parameter too, but never updates it.
        return self._stored_state() | ({"param": self.weights} if self._is_float32 else {})

    @torch.no_grad()
    def set_state(self, state: dict[str, Tensor]) -> None:
        loaded = {name: tensor.copy_(state[name]) for name, tensor in self._stored_state().items()}
        # For state in a narrower dtype, those tensors were copies, so write them back.
        self.distributed_optimizer._set_main_param_and_optimizer_states(self.parameter, loaded)
        if self._is_float32:
            self.weights.copy_(state["param"])

    @property
    def _is_float32(self) -> bool:
        return self.parameter.dtype == torch.float32

    def _stored_state(self) -> dict[str, Tensor]:
        tensors = self.distributed_optimizer._get_main_param_and_optimizer_states(self.parameter)
        return {name: tensors[name] for name in STATE_NAMES}


class Optimizer:
    """Megatron's optimizer for this rank, with `Offloader`s for its `weights`, `gradients` and `state`."""

    def __init__(
        self, configs: MegatronConfigs, chunks: list[ModelChunk], *, offload: bool, trains_mtp: bool = False
    ) -> None:
        config = self._config = configs.transformer
        self.chunks = [DistributedDataParallel(config, configs.ddp, chunk) for chunk in chunks]
        # With no token count, Megatron leaves the summed gradients unscaled.
        config.finalize_model_grads_func = lambda model, _, **kwargs: finalize_model_grads(model, **kwargs)
        if configs.ddp.overlap_grad_reduce:
            no_syncs = [chunk.no_sync for chunk in self.chunks]
            config.no_sync_func = no_syncs if len(no_syncs) > 1 else no_syncs[0]
        self._megatron = get_megatron_optimizer(configs.optimizer, self.chunks, use_gloo_process_groups=False)
        # Dense parameters and expert parameters each have a `DistributedOptimizer`.
        self.distributed_optimizers = [
            optimizer for optimizer in self._megatron.chained_optimizers if not optimizer.is_stub_optimizer
        ]
        self.name = _implementation_name(self.distributed_optimizers[0].optimizer)
        self.updates = 0

        # Create the state now, so that a model can be saved and loaded before its first step.
        for optimizer in self.distributed_optimizers:
            _create_state(optimizer.optimizer)
        self.set_updates(0)
        # Megatron's scheduler would set this, but megarl does not use it.
        for group in self._megatron.param_groups:
            group["weight_decay"] = configs.optimizer.weight_decay * group["wd_mult"]
        weights = [parameter for chunk in chunks for parameter in chunk.parameters()]
        self.weights = Offloader(weights)
        self.gradients = Offloader([w.main_grad for w in weights if w.requires_grad], keep_contents=False)
        # In float32 there are no master weights: Adam updates the model's own, which must stay on the device.
        weight_storages = {weight.untyped_storage().data_ptr() for weight in weights}
        self.state = Offloader(
            tensor
            for optimizer in self.distributed_optimizers
            for tensor in _device_state(optimizer.optimizer)
            if tensor.untyped_storage().data_ptr() not in weight_storages
        )
        self._offload = offload
        self._trains_mtp = trains_mtp
        self._max_norm = configs.optimizer.clip_grad
        self._overlaps_gather = configs.ddp.overlap_param_gather
        self._gather_pending = False
        if offload:
            self.state.offload()

    def optimizer_shards(self) -> Iterator[OptimizerShard]:
        for optimizer in self.distributed_optimizers:
            for parameter in optimizer.model_param_gbuf_map:
                span = optimizer._get_model_param_range_map(parameter)["param"]
                yield OptimizerShard(optimizer, parameter, span.start, span.end)

    def set_updates(self, updates: int) -> None:
        """Sets Adam's step count, which torch keeps for each parameter and other Adams for each group."""
        self.updates = updates
        for optimizer in self.distributed_optimizers:
            for group in optimizer.optimizer.param_groups:
                group["step"] = updates
            for adam in _inner_adams(optimizer.optimizer):
                if isinstance(adam, torch.optim.AdamW):
                    for master, state in adam.state.items():
                        state["step"] = torch.tensor(float(updates), device=master.device)

    @contextmanager
    def state_on_device(self) -> Iterator[None]:
        was_offloaded = self.state.is_offloaded
        self.state.reload()
        yield
        if was_offloaded:
            self.state.offload()

    def zero_grad(self) -> None:
        self.gradients.reload()
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self._megatron.zero_grad()

    @contextmanager
    def without_reducing(self) -> Iterator[None]:
        """Lets passes accumulate into this rank's gradient without reducing it over the other ranks."""
        config = self._config
        hooks = config.finalize_model_grads_func, config.no_sync_func
        config.finalize_model_grads_func = config.no_sync_func = None
        with ExitStack() as no_syncs:
            for chunk in self.chunks:
                no_syncs.enter_context(chunk.no_sync())
            yield
        config.finalize_model_grads_func, config.no_sync_func = hooks

    def step(self, lr: float, scale: float = 1.0) -> float:
        """Multiplies the gradient by `scale`, clips it, and steps. Returns its norm before clipping.

        A gradient that is not finite leaves the weights and Adam's state unchanged.
        """
        if scale != 1:
            for chunk in self.chunks:
                chunk.scale_gradients(torch.tensor(scale, device=device()))
        self.state.reload()
        self._megatron.prepare_grads()
        norm = float(self._megatron.get_grad_norm())
        if math.isfinite(norm):  # Megatron's own `step` would apply NaN
            self._clip(None, norm)
            if self._trains_mtp:
                mtp_norm = self._megatron._get_grad_norm_for_group(MTP_GRAD_NORM_GROUP)
                self._clip(MTP_GRAD_NORM_GROUP, float(mtp_norm))
            for group in self._megatron.param_groups:
                group["lr"] = lr
            self.updates += self._megatron.step_with_ready_grads()
            self._gather_pending = self._overlaps_gather
        if self._offload:
            self.state.offload()
        return norm

    def _clip(self, grad_norm_group: str | None, norm: float) -> None:
        """Clips the policy's gradient or the MTP layer's, each by its own norm.

        The MTP layer's is dropped if it is not finite, so that it cannot hold up the policy's step.
        """
        if math.isfinite(norm) and not 0 < self._max_norm < norm:
            return
        gradients = [
            getattr(master, "decoupled_grad", master.grad)
            for master in self._megatron.get_parameters()
            if getattr(master, "grad_norm_group", None) == grad_norm_group
        ]
        if gradients and math.isfinite(norm):
            torch._foreach_mul_(gradients, self._max_norm / (norm + 1e-6))
        elif gradients:
            torch._foreach_zero_(gradients)

    def finish_step(self) -> None:
        """All-gathers the new weights if `overlap_param_gather` has left that to the next training pass."""
        if self._gather_pending:
            self.gather_weights()

    def gather_weights(self) -> None:
        for chunk in self.chunks:
            chunk.start_param_sync(force_sync=True)
        self._gather_pending = False


def _inner_adams(optimizer: Any) -> list[Any]:
    """Unwraps Megatron's CPU Adam, which consists of several Adams on the host and one on the device."""
    return optimizer.sub_optimizers if isinstance(optimizer, HybridDeviceOptimizer) else [optimizer]


def _implementation_name(optimizer: Any) -> str:
    return "CPU" if isinstance(optimizer, HybridDeviceOptimizer) else type(optimizer).__module__.split(".")[0]


def _create_state(optimizer: Any) -> None:
    for adam in _inner_adams(optimizer):
        for group in adam.param_groups:
            if isinstance(adam, torch.optim.AdamW):
                group["fused"] = True
            for master in group["params"]:
                if hasattr(adam, "initialize_state"):  # Transformer Engine's, which knows the moments' types
                    adam.initialize_state(master, store_param_remainders=False)
                else:
                    adam.state[master] = {name: torch.zeros_like(master) for name in STATE_NAMES[1:]}
    if isinstance(optimizer, HybridDeviceOptimizer):
        optimizer._sync_sub_optimizers_state_to_hdo()


def _device_state(optimizer: Any) -> Iterator[Tensor]:
    adam = optimizer.gpu_optimizer if isinstance(optimizer, HybridDeviceOptimizer) else optimizer
    if adam is None:
        return
    for master, state in adam.state.items():
        yield master
        yield from (tensor for name, tensor in state.items() if name != "step")
