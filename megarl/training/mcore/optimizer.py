"""Megatron's DDP and distributed optimizer around a model's chunks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from megatron.core.distributed import DistributedDataParallel, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.optimizer import get_megatron_optimizer

from megarl.training.device import Parking, device
from megarl.training.mcore.settings import Settings


class Optimizer:
    def __init__(self, settings: Settings, chunks: list[GPTModel], *, offload: bool) -> None:
        config = settings.transformer
        self.chunks = [DistributedDataParallel(config, settings.ddp, chunk) for chunk in chunks]
        # With no token count, Megatron leaves the summed gradients unscaled.
        config.finalize_model_grads_func = lambda model, _, **kwargs: finalize_model_grads(model, **kwargs)
        if settings.ddp.overlap_grad_reduce:
            pauses = [chunk.no_sync for chunk in self.chunks]
            config.no_sync_func = pauses if len(pauses) > 1 else pauses[0]
        self._megatron = get_megatron_optimizer(settings.optimizer, self.chunks)
        # Dense and expert parameters each have a part.
        self.parts = [part for part in self._megatron.chained_optimizers if not part.is_stub_optimizer]
        self.name = type(self.parts[0].optimizer).__module__.split(".")[0]
        self.updates = 0

        # Made now, not at the first step: a model that has not stepped yet must save and load too.
        for part in self.parts:
            part.init_state_fn(part.optimizer, settings.optimizer)
        self.set_updates(0)
        for group in self._megatron.param_groups:  # left to Megatron's scheduler, which is not used
            group["weight_decay"] = settings.optimizer.weight_decay * group["wd_mult"]
        weights = [parameter for chunk in chunks for parameter in chunk.parameters()]
        self.weights = Parking(weights)
        self.gradients = Parking([weight.main_grad for weight in weights], keep_contents=False)
        self.state = Parking(
            tensor
            for part in self.parts
            for master, state in part.optimizer.state.items()
            # In float32 the master weights are the model's own.
            for tensor in [state["exp_avg"], state["exp_avg_sq"], *[master] * config.bf16]
        )
        self._offload, self._max_norm = offload, settings.optimizer.clip_grad
        if offload:
            self.state.park()

    def set_updates(self, updates: int) -> None:
        """Sets the step count of Adam's bias correction, which torch keeps by parameter, others by group."""
        self.updates = updates
        for part in self.parts:
            for group in part.optimizer.param_groups:
                group |= {"fused": True} if self.name == "torch" else {"step": updates}
            for state in part.optimizer.state.values() if self.name == "torch" else ():
                state["step"] = torch.tensor(float(updates), device=device())

    def load_part(self, part: Any, state: dict[int, Any]) -> None:
        for own in part.optimizer.state.values():
            own.pop("step", None)  # Megatron would look for it among the sharded tensors
        part.load_parameter_state_from_fully_reshardable(state)

    @contextmanager
    def state_on_device(self) -> Iterator[None]:
        parked = self.state.parked
        self.state.restore()
        yield
        if parked:
            self.state.park()

    def zero_grad(self) -> None:
        self.gradients.restore()
        for chunk in self.chunks:
            chunk.zero_grad_buffer()
        self._megatron.zero_grad()

    def step(self, lr: float) -> float:
        """Steps unless the gradient is not finite. Returns its norm before clipping."""
        self.state.restore()
        self._megatron.prepare_grads()
        norm = float(self._megatron.get_grad_norm())
        if math.isfinite(norm):  # Megatron's own `step` would apply NaN
            if 0 < self._max_norm < norm:
                gradients = [master.grad for master in self._megatron.get_parameters()]
                torch._foreach_mul_(gradients, self._max_norm / (norm + 1e-6))
            for group in self._megatron.param_groups:
                group["lr"] = lr
            self.updates += self._megatron.step_with_ready_grads()
        if self._offload:
            self.state.park()
        return norm
