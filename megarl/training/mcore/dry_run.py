"""Checks a job of any size against Megatron without GPUs, for `megarl plan`.

Under `--rehearse`, one rank's model is built in this process, from meta tensors and a fake process group.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch.overrides import TorchFunctionMode
from torch.testing._internal.distributed.fake_pg import FakeStore

from megarl.config import Config
from megarl.config.schema.trainer import TrainerConfig
from megarl.errors import InputError, RunError
from megarl.models.adapters import Lora
from megarl.models.architecture import EMBEDDING, OUTPUT, Architecture
from megarl.models.role_architecture import role_architecture
from megarl.training.mcore.lora import LoraAdapters
from megarl.training.mcore.megatron_config import MEGATRON_REFUSES, MegatronConfigs, Platform, find_platform
from megarl.training.mcore.model_chunks import build_chunks, init_parallel_groups
from megarl.training.mcore.weights import shards

_LAYER_AND_EXPERT = re.compile(r"(?:^decoder\.layers|^mtp_layer|\.experts)\.(\d+)(?=\.)")
_WANTS_TRANSFORMER_ENGINE = re.compile(rf"{MEGATRON_REFUSES}.*(\bTE\b|(?i:transformer.?engine))", re.DOTALL)


class _OnMeta(TorchFunctionMode):
    """Allocates on the meta device. Unlike `torch.device("meta")`, it also overrides an explicit device."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        allocates = getattr(func, "__name__", "") in ("empty", "zeros")
        return func(*args, **(kwargs or {}) | ({"device": "meta"} if allocates else {}))


def check_settings(config: Config, role: str, model: Architecture, *, on_gpus: bool) -> None:
    """Lets Megatron validate the role's settings, as far as it can without a GPU's libraries."""
    trainer = config.trainer(role)
    platform = Platform(gpu=on_gpus, transformer_engine=on_gpus, apex=on_gpus, deep_ep_problem=None)
    # With megarl's default, Megatron would look for the fused kernels right away.
    if on_gpus and model.experts:
        trainer = trainer.updated({"megatron": {"moe_permute_fusion": False} | trainer.megatron})
    try:
        MegatronConfigs(role, trainer, model, getattr(torch, config.model.dtype), platform)
    except InputError as refusal:
        if not (on_gpus and _WANTS_TRANSFORMER_ENGINE.search(str(refusal))):
            raise


def build_on_meta_device(config: Config, role: str, model: Architecture, ranks: int, stage: int) -> int:
    """Builds the last rank of a pipeline stage, and returns its number of parameters.

    Raises RunError if the keys, shapes or sharding of its tensors differ from the family's weight mapping.
    """
    model = role_architecture(config, role, model)
    # Checkpoint keys and shapes are the same under Transformer Engine, which needs a GPU.
    trainer = config.trainer(role).updated({"transformer_engine": False, "fp8": False, "megatron": {}})
    configs = MegatronConfigs(role, trainer, model, getattr(torch, config.model.dtype), find_platform())
    configs.transformer.perform_initialization = False
    configs.transformer.init_model_with_meta_device = True
    rank = (stage + 1) * ranks // trainer.pp - 1
    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=ranks)
    try:
        init_parallel_groups(trainer)
        with _OnMeta():
            chunks = build_chunks(configs, model, critic=role == "critic", replay=trainer.replay_experts)
            if lora := Lora.of(trainer, model):
                LoraAdapters(chunks, lora, critic=role == "critic")
        found = {shard.key: shard for chunk in chunks for shard in shards(chunk)}
    finally:
        parallel_state.destroy_model_parallel()
        dist.destroy_process_group()

    if role == "critic":
        found = {key: shard for key, shard in found.items() if not key.startswith("output_layer.")}
    if problem := next(_mapping_mismatches(found, model, trainer), None):
        raise RunError(f"{role}, stage {stage}: {problem}")
    return sum(parameter.numel() for chunk in chunks for parameter in chunk.parameters())


def _mapping_mismatches(found: dict[str, Any], model: Architecture, trainer: TrainerConfig) -> Iterator[str]:
    for key, shard in found.items():
        if (weight := model.weight_mapping.get(key)) is None:
            yield f"Megatron has {key}, which the family's weight mapping lacks"
            continue
        rows = model.padded_vocab(trainer.tp) if key in (EMBEDDING, OUTPUT) else weight.shape[0]
        shape = tuple(shard.global_shape)
        expected = (rows, *weight.shape[1:])
        if shape != expected:
            yield f"{key} has the shape {shape} in Megatron, but {expected} in the family's weight mapping"
        ranks = trainer.tp if weight.expert is None else trainer.etp
        parts = math.prod(shard.axis_fragmentations)
        if parts != (ranks if weight.split else 1):
            yield f"Megatron cuts {key} into {parts}, but the family describes it with split={weight.split}"
    # If this rank has any tensor of a layer or an expert, it must have all of that one's tensors.
    layers_and_experts = {tuple(_LAYER_AND_EXPERT.findall(key)) for key in found} - {()}
    for key in model.weight_mapping.keys() - found.keys():
        if tuple(_LAYER_AND_EXPERT.findall(key)) in layers_and_experts:
            yield f"the family's weight mapping has {key}, which Megatron lacks"
