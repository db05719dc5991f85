"""`python -m ... RECIPE...`: prints the attention kernels that each recipe reaches on each GPU, as JSON.

The layers are the trainer's own, at the recipes' sizes, on meta tensors. Transformer Engine makes its real
choice, and a layer stops as it enters a kernel.
"""

import itertools
import json
import sys
from collections import defaultdict
from unittest import mock

from tests.support import transformer_engine_on_cpu

transformer_engine_on_cpu.activate()

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.testing._internal.distributed.fake_pg import FakeStore  # noqa: E402
from transformer_engine.pytorch.attention.dot_product_attention import backends  # noqa: E402

from megarl.algorithms.roles import trainer_configs  # noqa: E402
from megarl.batch import Batch  # noqa: E402
from megarl.batch.packing import pack  # noqa: E402
from megarl.config import load_config  # noqa: E402
from megarl.planning.planner import configured_architecture  # noqa: E402
from megarl.training import kernels  # noqa: E402
from megarl.training.mcore import attention, model_chunks, model_runner  # noqa: E402


class Entered(Exception):
    """Has the kernel's name, and the sizes of the keys and values that it was given."""


def stop_at(name):
    def enter(*arguments, **_):
        _query, key, value = [argument for argument in arguments if torch.is_tensor(argument)][:3]
        raise Entered(f"{name} {key.shape[-1]}/{value.shape[-1]}")

    return enter


def micro_batches(tokens):
    """The longest row; a group that shares its prompt; and the empty one that a rank without rows runs."""
    longest = Batch(
        group=[0], prompt_ids=[[1] * (tokens // 2)], response_ids=[[2] * (tokens // 2)], reward=[0]
    )
    responses = [[row] * (tokens // 32) for row in range(16)]
    group = Batch(
        group=[0] * 16, prompt_ids=[[1] * (tokens // 2)] * 16, response_ids=responses, reward=[0] * 16
    )
    return [pack(batch, share_prompts=True) for batch in (longest, group, group.select([]))]


def kernel_entered(layer, core, tp, stream):
    tokens = len(stream.packed.tokens)
    heads = [torch.empty(tokens, *shape, dtype=torch.bfloat16, device="meta") for shape in core.shapes(tp)]
    try:
        layer(*heads, packed_seq_params=stream)
    except Entered as entered:
        return str(entered)
    raise AssertionError("no kernel was called")


def examine(recipe):
    config, found = load_config(recipe, []), defaultdict(set)
    architecture = configured_architecture(config.model)
    for role, trainer in trainer_configs(config).items():
        settings = model_runner.MegatronConfigs(
            role, trainer, architecture, torch.bfloat16, model_runner.find_platform()
        )
        packs = micro_batches(trainer.max_tokens_per_microbatch)
        streams = [attention.make_stream_params(packed, architecture, torch.bfloat16) for packed in packs]
        groups = mock.Mock(cp=dist.group.WORLD)
        for gpu, core in itertools.product(transformer_engine_on_cpu.CAPABILITIES, architecture.cores):
            transformer_engine_on_cpu.set_gpu(gpu)
            layer = (
                model_chunks._spec_provider(settings)
                .core_attention(core)(settings.transformer, groups)
                .to("meta")
            )
            for is_training, stream in itertools.product((True, False), streams):
                found[gpu].add(kernel_entered(layer.train(is_training), core, trainer.tp, stream))
    return {gpu: sorted(names) for gpu, names in found.items()}


backends.FusedAttention.forward = stop_at("cuDNN")
backends.UnfusedDotProductAttention.forward = stop_at("unfused")
kernels.torch_attention._flash_forward = stop_at("FlashAttention")
attention.to_device = kernels.torch_attention.to_device = lambda tensor: tensor.to("meta")
dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
print(json.dumps({recipe: examine(recipe) for recipe in sys.argv[1:]}))
