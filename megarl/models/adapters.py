"""LoRA's adapters, as they follow from a model's table.

An adapter belongs to one of Hugging Face's matrices, and adds `scale * B @ A` to it. Where Megatron fuses
several, such as q, k and v, each keeps its own. Gate and up of each expert do too, even if files stack them.
"""

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from megarl.config.schema.trainer import TrainerConfig
from megarl.errors import InputError, suggest
from megarl.models.architecture import Architecture
from megarl.models.parts.part import Part
from megarl.models.table import RowMapping, Shape, Weight, paired_rows

_EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.\d+")


@dataclass(frozen=True)
class Adapter:
    module: str  # Hugging Face's name, such as model.layers.0.self_attn.q_proj
    weight: Weight  # the Megatron tensor that holds the module's matrix
    mappings: tuple[RowMapping, ...]  # those of the weight's that lead to it

    @property
    def names(self) -> tuple[str, str]:
        """Of A and B. They are the same under every variant of a model's names, and so suit checkpoints."""
        stem = f"{self.weight.key}.{self.module.rpartition('.')[2]}"
        return f"{stem}.lora_A", f"{stem}.lora_B"

    def shapes(self, rank: int) -> tuple[Shape, Shape]:
        """Of A and B."""
        rows, columns = self.weight.shape
        outputs = sum(
            rows // mapping.megatron_rows.period * mapping.megatron_rows.count
            if mapping.megatron_rows
            else rows
            for mapping in self.mappings
        )
        return (rank, columns), (outputs, rank)

    def rows_within(self, first: int, count: int) -> tuple[Tensor, Tensor]:
        """Which of so many rows of the weight it changes, counted from the first, and B's row for each."""
        pairs = [paired_rows(self.weight, mapping) for mapping in self.mappings]
        megatron_rows, hf_rows = (torch.cat(rows) for rows in zip(*pairs, strict=True))
        if self.mappings[0].expert is not None:  # in a stack of experts, gate and up share those rows
            hf_rows = torch.arange(len(hf_rows))
        within = (first <= megatron_rows) & (megatron_rows < first + count)
        return megatron_rows[within] - first, hf_rows[within]


@dataclass(frozen=True)
class Lora:
    """All adapters of a model."""

    model: Architecture
    rank: int
    alpha: float
    targets: tuple[str, ...]  # empty for all

    @staticmethod
    def of(trainer: TrainerConfig, model: Architecture) -> "Lora | None":
        if not trainer.lora_rank:
            return None
        return Lora(model, trainer.lora_rank, trainer.lora_alpha, tuple(trainer.lora_targets))

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @cached_property
    def by_key(self) -> dict[str, list[Adapter]]:
        """For each tensor of the table that has any."""
        in_layers = (w for key, w in self.model.weight_mapping.items() if key.startswith("decoder.layers."))
        return {w.key: own for w in in_layers if (own := list(_adapters_of(w, self.targets)))}

    def __iter__(self) -> Iterator[Adapter]:
        return (adapter for own in self.by_key.values() for adapter in own)

    def parameters(self, layers: Sequence[int]) -> tuple[int, int]:
        """How many these layers' adapters have outside the experts, and in them."""
        parts = (part for number in layers for part in self.model.layers[number])
        summaries = [_summarize(part, self.model.hidden, self.targets) for part in parts]
        return self.rank * sum(s.dense for s in summaries), self.rank * sum(s.experts for s in summaries)

    @property
    def modules(self) -> set[str]:
        """The names within a layer, such as mlp.experts.up_proj, of those that have an adapter."""
        summaries = (_summarize(part, self.model.hidden, self.targets) for part in self.model.parts)
        return {module for summary in summaries for module in summary.modules}

    @property
    def linear_names(self) -> set[str]:
        """The last part of each."""
        return {module.rpartition(".")[2] for module in self.modules}

    def check_targets(self, role: str) -> None:
        everything = replace(self, targets=())
        modules, names = everything.modules, sorted(everything.linear_names)
        for target in self.targets:
            if not any(_matches(module, target) for module in modules):
                raise InputError(
                    f"{role}.lora_targets: {target} is none of the linear layers that take an adapter, "
                    f"which are {', '.join(names)}{suggest(target, names)}"
                )

    @torch.no_grad()
    def merged(self, key: str, offset: Sequence[int], block: Tensor, factors: Mapping[str, Tensor]) -> Tensor:
        """A block of one of the table's tensors, with its adapters added. `factors` has their A and B."""
        if key not in self.by_key:
            return block
        result = block.to(torch.float32, copy=True)
        columns = slice(offset[1], offset[1] + block.shape[1])
        for adapter in self.by_key[key]:
            a, b = (factors[name].float() for name in adapter.names)
            megatron_rows, hf_rows = (
                rows.to(block.device) for rows in adapter.rows_within(offset[0], len(block))
            )
            result.index_add_(0, megatron_rows, b[hf_rows] @ a[:, columns], alpha=self.scale)
        return result.to(block.dtype)


def _adapters_of(weight: Weight, targets: tuple[str, ...]) -> Iterator[Adapter]:
    """Of one of a layer's tensors. A router and a shared expert's gate are no linear layers, and get none."""
    owner, _, name = weight.key.rpartition(".")
    if len(weight.shape) != 2 or not name.startswith("weight") or owner.endswith("router"):
        return
    mappings = defaultdict(list)
    for mapping in weight.mappings:
        mappings[_module_of(mapping)].append(mapping)
    for module, own in mappings.items():
        if not targets or any(_matches(_unnumbered(module), target) for target in targets):
            yield Adapter(module, weight, tuple(own))


def _module_of(mapping: RowMapping) -> str:
    if mapping.expert is None:
        return mapping.hf_name.removesuffix(".weight")
    experts, _, name = mapping.hf_name.rpartition(".")
    if name == "gate_up_proj" and mapping.hf_rows:
        name = "up_proj" if mapping.hf_rows.start else "gate_proj"
    return f"{experts}.{mapping.expert}.{name}"


def _unnumbered(module: str) -> str:
    """Its name within the layer, without an expert's number."""
    return _EXPERT_NUMBER.sub("", re.sub(r"^.*\blayers\.\d+\.", "", module))


def _matches(module: str, target: str) -> bool:
    return module == target or module.endswith(f".{target}")


class _Summary(NamedTuple):
    """Of a part's adapters, at a rank of 1."""

    modules: frozenset[str]
    dense: int  # parameters outside the experts
    experts: int


@functools.cache  # the planner asks for each layout that it tries
def _summarize(part: Part, hidden: int, targets: tuple[str, ...]) -> _Summary:
    adapters = [adapter for weight in part.weights(hidden) for adapter in _adapters_of(weight, targets)]
    sizes = Counter[bool]()
    for adapter in adapters:
        sizes[adapter.weight.expert is None] += sum(map(math.prod, adapter.shapes(1)))
    return _Summary(
        frozenset(_unnumbered(a.module) for a in adapters), dense=sizes[True], experts=sizes[False]
    )
