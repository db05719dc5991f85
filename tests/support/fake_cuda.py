"""Runs the trainer's forward pass and losses with torch's fake CUDA tensors: `python -m ... MODEL_FOLDER...`.

They have no values, and so raise an error where devices are mixed or the host would wait for a value. There
is no CPU redirect here. A backward pass needs a real device, so FlashAttention's runs on meta tensors.
"""

import contextlib
import dataclasses
import sys
import types
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import triton
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._pytree import tree_leaves

from megarl.algorithms import add_advantages, apply_mask, loss_weights
from megarl.batch import Batch
from megarl.batch.packing import pack
from megarl.config import load_config
from megarl.training import device
from megarl.training.pass_result import PassResult

FAKE = FakeTensorMode(allow_non_fake_inputs=True)
ROWS = Batch(group=[0, 0], prompt_ids=[[3, 4, 5]] * 2, response_ids=[[6, 7], [8, 9, 10]], reward=[0, 1])


class OnlyCudaIsFake(TorchFunctionMode):
    """What stays on the CPU keeps its values, as packing and the losses' indices need."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        leaves = tree_leaves((args, kwargs))
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.numpy and isinstance(args[0], FakeTensor):
            return torch.zeros(args[0].shape).numpy()
        if any(isinstance(leaf, FakeTensor) or _names_cuda(leaf) for leaf in leaves):
            with FAKE:
                return func(*args, **kwargs)
        return func(*args, **kwargs)


def _names_cuda(value):
    return isinstance(value, str | torch.device) and str(value).startswith("cuda")


def check_launch(kernel, *args, **options):
    """Replaces any Triton kernel's launch."""
    assert all(arg.is_cuda for arg in args if torch.is_tensor(arg))


def move_module(module, target):
    """Torch's own way swaps tensors in place, which fake ones do not allow."""
    for owner in module.modules():
        for name, parameter in list(owner.named_parameters(recurse=False)):
            if not parameter.is_cuda:
                moved = torch.nn.Parameter(parameter.detach().to(target))
                vars(moved).update(vars(parameter))
                setattr(owner, name, moved)
    return module


def check_forward(folder, role, *settings):
    config = load_config(
        None, ["algorithm.importance_cap=2", f"{role}.megatron.perform_initialization=false", *settings]
    )
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=config.trainer(role).replica_size)
    rows = add_advantages(apply_mask(ROWS, config).replace(values=ROWS.logprobs.like(torch.zeros(5))), config)
    rows = rows.replace(loss_weight=loss_weights(rows, config))
    with OnlyCudaIsFake(), torch.no_grad():
        trainer = trainer_module.Trainer(config, role, folder)
        assert all(parameter.is_cuda for parameter in trainer.chunks[0].parameters())
        with mock.patch.object(FakeTensor, "__float__", lambda _: 0.0):
            assert len(trainer.infer([rows]).outputs[0]) >= 5
        loss, *_ = trainer._loss(rows, True, PassResult(0, 0, 0, 0), torch.zeros(5, 2, device="cuda"))
        assert loss.is_cuda
        assert role == "critic" or all(tensor.is_cuda for _, tensor in trainer.weights())
    model_runner.parallel_state.destroy_model_parallel()
    dist.destroy_process_group()
    return trainer.model


def check_flash_attention_backward(core):
    from megarl.training.kernels import core_attention, gathering, torch_attention

    packed = pack(ROWS, share_prompts=True)
    with mock.patch.object(torch_attention, "to_device", lambda tensor: tensor.to("meta")):
        calls = gathering.split_into_calls(packed)
    shapes = [(len(packed.tokens), *each) for each in core.shapes(tp=1)]
    shapes += [(core.heads,)] if core.sinks else []
    heads = [torch.empty(shape, dtype=torch.bfloat16, device="meta", requires_grad=True) for shape in shapes]
    output = core_attention.CoreAttention(core, 1, core_attention.AttentionBackend.FLASH)(
        *heads[:3], calls, *heads[3:]
    )
    assert [gradient.shape for gradient in torch.autograd.grad(output.sum(), heads)] == shapes


device.on_gpu = lambda: True
torch.cuda.current_device = lambda: 0
torch.cuda.current_stream = lambda: types.SimpleNamespace(synchronize=lambda: None)
triton.JITFunction.run = check_launch
torch.nn.Module.to = move_module

from megarl.training.mcore import DEEP_EP_PROBLEM, model_runner  # noqa: E402
from megarl.training.mcore import trainer as trainer_module  # noqa: E402

assert DEEP_EP_PROBLEM, "without a driver it cannot be imported, and Megatron must import all the same"
torch.cuda.current_device = lambda: "cuda:0"
device.device = model_runner.device = lambda: torch.device("cuda:0")
trainer_module.Optimizer = trainer_module.Checkpointer = mock.Mock()
model_runner.peak_flops = lambda dtype: 1.0
# There is no random number generator to seed or to fork.
model_runner.ModelRunner._seed = lambda *_: None
model_runner.tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: contextlib.nullcontext()

for folder in map(Path, sys.argv[1:]):
    check_forward(folder, "actor")
    check_forward(folder, "actor", "actor.tp=2", "actor.cp=2")
    model = check_forward(folder, "critic", "algorithm.estimator=gae")
    check_flash_attention_backward(model.cores[0])
    check_flash_attention_backward(dataclasses.replace(model.cores[0], window=2, sinks=True))
