"""Megatron's DDP and distributed optimizer around a model's chunks."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.optimizer import get_megatron_optimizer
from megatron.core.optimizer.cpu_offloading import HybridDeviceOptimizer
from torch import Tensor

from megarl.training.device import Offloader, device
from megarl.training.mcore.megatron_config import MegatronConfigs
from megarl.training.mcore.model_chunks import ModelChunk

STATE_NAMES = ("param", "exp_avg", "exp_avg_sq")  # the master weights, and Adam's moments


@dataclass(frozen=True)
class OptimizerShard:
    """The run of a flattened parameter that this rank optimizes."""

    part: Any  # Megatron's `DistributedOptimizer`
    parameter: torch.nn.Parameter
    start: int
    stop: int

    @property
    def weights(self) -> Tensor:
        return self.parameter.detach().view(-1)[self.start : self.stop]

    @property
    def is_replica(self) -> bool:
        """With several optimizer instances, each holds all optimizer_shards."""
        return self.part.distributed_optimizer_instance_id != 0

    def state(self) -> dict[str, Tensor]:
        """In float32, whatever the optimizer keeps."""
        # The precision-aware Adam has a master copy of a float32 parameter too, but never updates it.
        return self._held_state() | ({"param": self.weights} if self._is_float32 else {})

    @torch.no_grad()
    def set_state(self, state: dict[str, Tensor]) -> None:
        own = {name: tensor.copy_(state[name]) for name, tensor in self._held_state().items()}
        self.part._set_main_param_and_optimizer_states(self.parameter, own)  # narrower types gave copies
        if self._is_float32:
            self.weights.copy_(state["param"])

    @property
    def _is_float32(self) -> bool:
        return self.parameter.dtype == torch.float32

    def _held_state(self) -> dict[str, Tensor]:
        tensors = self.part._get_main_param_and_optimizer_states(self.parameter)
        return {name: tensors[name] for name in STATE_NAMES}


class Optimizer:
    def __init__(self, configs: MegatronConfigs, chunks: list[ModelChunk], *, offload: bool) -> None:
        config = self._config = configs.transformer
        self.chunks = [DistributedDataParallel(config, configs.ddp, chunk) for chunk in chunks]
        # With no token count, Megatron leaves the summed gradients unscaled.
        config.finalize_model_grads_func = lambda model, _, **kwargs: finalize_model_grads(model, **kwargs)
        if configs.ddp.overlap_grad_reduce:
            pauses = [chunk.no_sync for chunk in self.chunks]
            config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
        self._megatron = get_megatron_optimizer(configs.optimizer, self.chunks, use_gloo_process_groups=False)
        # Dense and expert parameters each have a part.
        self.parts = [part for part in self._megatron.chained_optimizers if not part.is_stub_optimizer]
        self.name = _name(self.parts[0].optimizer)
        self.updates = 0

        # Made now, not at the first step: a model that has not stepped yet must save and load too.
        for part in self.parts:
            _create_state(part.optimizer)
        self.set_updates(0)
        for group in self._megatron.param_groups:  # left to Megatron's scheduler, which is not used
            group["weight_decay"] = configs.optimizer.weight_decay * group["wd_mult"]
        weights = [parameter for chunk in chunks for parameter in chunk.parameters()]
        self.weights = Offloader(weights)
        self.gradients = Offloader([w.main_grad for w in weights if w.requires_grad], keep_contents=False)
        # Without master weights, what Adam updates are the model's own.
        models_own = {weight.untyped_storage().data_ptr() for weight in weights}
        self.state = Offloader(
            tensor
            for part in self.parts
            for tensor in _device_state(part.optimizer)
            if tensor.untyped_storage().data_ptr() not in models_own
        )
        self._offload, self._max_norm = offload, configs.optimizer.clip_grad
        self._gathers_late, self._ungathered = configs.ddp.overlap_param_gather, False
        if offload:
            self.state.offload()

    def optimizer_shards(self) -> Iterator[OptimizerShard]:
        for part in self.parts:
            for parameter in part.model_param_gbuf_map:
                own = part._get_model_param_range_map(parameter)["param"]
                yield OptimizerShard(part, parameter, own.start, own.end)

    def set_updates(self, updates: int) -> None:
        """Sets the step count of Adam's bias correction, which torch keeps by parameter, others by group."""
        self.updates = updates
        for part in self.parts:
            for group in part.optimizer.param_groups:
                group["step"] = updates
            for adam in _adams(part.optimizer):
                if isinstance(adam, torch.optim.AdamW):
                    for master, state in adam.state.items():
                        state["step"] = torch.tensor(float(updates), device=master.device)

    @contextmanager
    def state_on_device(self) -> Iterator[None]:
        is_offloaded = self.state.is_offloaded
        self.state.reload()
        yield
        if is_offloaded:
            self.state.offload()

    def zero_grad(self) -> None:
        self.gradients.reload()
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self._megatron.zero_grad()

    @contextmanager
    def without_reducing(self) -> Iterator[None]:
        """Passes in here only add to each rank's own gradient, which the schedule would end by reducing."""
        config = self._config
        hooks = config.finalize_model_grads_func, config.no_sync_func
        config.finalize_model_grads_func = config.no_sync_func = None
        with ExitStack() as pauses:
            for chunk in self.chunks:
                pauses.enter_context(chunk.no_sync())
            yield
        config.finalize_model_grads_func, config.no_sync_func = hooks

    def step(self, lr: float, scale: float = 1.0) -> float:
        """Steps unless the gradient, times `scale`, is not finite. Returns its norm before clipping."""
        if scale != 1:
            for chunk in self.chunks:
                chunk.scale_gradients(torch.tensor(scale, device=device()))
        self.state.reload()
        self._megatron.prepare_grads()
        norm = float(self._megatron.get_grad_norm())
        if math.isfinite(norm):  # Megatron's own `step` would apply NaN
            if 0 < self._max_norm < norm:
                masters = self._megatron.get_parameters()
                gradients = [getattr(master, "decoupled_grad", master.grad) for master in masters]
                torch._foreach_mul_(gradients, self._max_norm / (norm + 1e-6))
            for group in self._megatron.param_groups:
                group["lr"] = lr
            self.updates += self._megatron.step_with_ready_grads()
            self._ungathered = self._gathers_late
        if self._offload:
            self.state.offload()
        return norm

    def finish_step(self) -> None:
        """With overlapped gathering, only the next update's forward pass would fetch the others' optimizer_shards."""
        if self._ungathered:
            self.gather_weights()

    def gather_weights(self) -> None:
        for chunk in self.chunks:
            chunk.start_param_sync(force_sync=True)
        self._ungathered = False


def _adams(optimizer: Any) -> list[Any]:
    """Megatron's CPU Adam is several: those on the host, and one for what stays on the device."""
    return optimizer.sub_optimizers if isinstance(optimizer, HybridDeviceOptimizer) else [optimizer]


def _name(optimizer: Any) -> str:
    return "CPU" if isinstance(optimizer, HybridDeviceOptimizer) else type(optimizer).__module__.split(".")[0]


def _create_state(optimizer: Any) -> None:
    for adam in _adams(optimizer):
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
