"""Converts LoRA adapters to the names and shapes of PEFT's files, which SGLang reads too."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megarl.models.adapters import Adapter, Lora
from megarl.models.table import paired_rows

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."


def peft_config(lora: Lora, base: str | None, model_class: str | None = None) -> dict[str, Any]:
    """Returns the contents of adapter_config.json. `base` is the base model's path.

    `model_class` is the transformers class to load it with, if `AutoModelForCausalLM` may choose another.
    """
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": sorted({_target_name(a.module) for a in lora if a.weight.expert is None}),
    }
    if model_class:  # PEFT reads `auto_mapping` only if there is no task type
        config["task_type"] = None
        config["auto_mapping"] = {"base_model_class": model_class, "parent_library": "transformers"}
    if lora.model.kept:  # a vision tower has layers of the same names
        towers = (re.escape(prefix.removeprefix("model.")) for prefix in lora.model.kept)
        config["exclude_modules"] = rf"(.*\.)?({'|'.join(towers)}).*"
    stacks = {_target_name(name): len(experts[0]) for name, experts in _adapters_by_stack(lora).items()}
    if stacks:
        config["target_parameters"] = sorted(stacks)
        config["rank_pattern"] = {name: count * lora.rank for name, count in stacks.items()}
        config["alpha_pattern"] = {name: count * lora.alpha for name, count in stacks.items()}
    return config


def dense_tensors(lora: Lora, factors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yields the factors of the adapters outside the experts, under PEFT's names."""
    for adapter in lora:
        if adapter.weight.expert is None and adapter.names[0] in factors:
            yield from _with_peft_names(adapter.module, *(factors[name] for name in adapter.names))


def expert_tensors(lora: Lora, factors: Mapping[str, Tensor]) -> Iterator[tuple[str, Tensor]]:
    """Yields the factors of the experts' adapters, under PEFT's names.

    transformers stacks a layer's experts, with gate and up in one tensor, so PEFT stacks their adapters.
    """
    stacks = _adapters_by_stack(lora)
    for name, experts in stacks.items():
        a, b = zip(*(_join_adapters(adapters, factors) for adapters in experts.values()), strict=True)
        module, _, parameter = name.rpartition(".")
        # PEFT wraps the module once for each parameter, and the later one is outermost.
        if parameter == "gate_up_proj" and f"{module}.down_proj" in stacks:
            module += ".base_layer"
        yield from _with_peft_names(module, torch.cat(a), torch.stack(b, dim=-1).flatten(1))


def _adapters_by_stack(lora: Lora) -> dict[str, dict[int, list[Adapter]]]:
    """Groups the experts' adapters by the stacked HF tensor that they change, and then by expert."""
    stacks: dict[str, dict[int, list[Adapter]]] = defaultdict(lambda: defaultdict(list))
    for adapter in replace(lora, model=lora.model.with_stacked_experts()):
        if adapter.weight.expert is not None:
            stacks[adapter.mappings[0].hf_name][adapter.weight.expert].append(adapter)
    return stacks


def _join_adapters(adapters: list[Adapter], factors: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Joins an expert's gate and up adapters into one, whose LoRA rank is the sum of theirs."""
    all_a, all_b = [], []
    for adapter in adapters:
        [mapping] = adapter.mappings
        a, b = (factors[name] for name in adapter.names)
        outputs = mapping.hf_shape[2 if mapping.transposed else 1]
        all_a.append(a)
        all_b.append(b.new_zeros(outputs, len(a)).index_copy(0, paired_rows(adapter.weight, mapping)[1], b))
    return torch.cat(all_a), torch.cat(all_b, dim=1)


def _with_peft_names(module: str, a: Tensor, b: Tensor) -> Iterator[tuple[str, Tensor]]:
    yield f"{_PREFIX}{module}.lora_A.weight", a
    yield f"{_PREFIX}{module}.lora_B.weight", b


def _target_name(name: str) -> str:
    """Keeps the last two components of a name, which tell an MLP's layer from a shared expert's."""
    return ".".join(name.split(".")[-2:])
