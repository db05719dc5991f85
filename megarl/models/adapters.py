"""Works out a model's LoRA adapters from its weight mapping. `training/mcore/lora.py` trains them.

An adapter belongs to one Hugging Face (HF) matrix and adds `scale * B @ A` to it. A and B are its *factors*.
Where Megatron fuses several matrices, such as Q, K and V, each keeps its own adapter. So do the gate and up
projections of each expert, even if the files stack them.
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

_EXPERT_NUMBER = re.compile(r"(?<=\bexperts)\.\d+")
_USUAL_NAMES = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}  # of MiniMax's experts


@dataclass(frozen=True)
class Adapter:
    module: str  # the HF name, such as model.layers.0.self_attn.q_proj
    weight: Weight  # the Megatron tensor that holds the module's matrix
    mappings: tuple[RowMapping, ...]  # which rows of `weight` are the module's

    @property
    def names(self) -> tuple[str, str]:
        """The checkpoint keys of A and B. They do not depend on which HF names the model's files use."""
        stem = f"{self.weight.key}.{self.module.rpartition('.')[2]}"
        return f"{stem}.lora_A", f"{stem}.lora_B"

    def shapes(self, rank: int) -> tuple[Shape, Shape]:
        """Returns the shapes of A and B."""
        rows, columns = self.weight.shape
        selections = [mapping.megatron_rows for mapping in self.mappings]
        outputs = sum(rows // some.period * some.count if some else rows for some in selections)
        return (rank, columns), (outputs, rank)

    def rows_within(self, first: int, count: int) -> tuple[Tensor, Tensor]:
        """Finds the adapter's rows in a shard that holds `count` rows of the weight from row `first` on.

        Returns their positions in the shard, and the row of B that goes with each.
        """
        pairs = [paired_rows(self.weight, mapping) for mapping in self.mappings]
        megatron_rows, hf_rows = (torch.cat(rows) for rows in zip(*pairs, strict=True))
        # Stacked experts: gate and up share one HF tensor, but B has only its own rows.
        if self.mappings[0].expert is not None:
            hf_rows = torch.arange(len(hf_rows))
        within = (first <= megatron_rows) & (megatron_rows < first + count)
        return megatron_rows[within] - first, hf_rows[within]


@dataclass(frozen=True)
class Lora:
    """All adapters of a model."""

    model: Architecture
    rank: int
    alpha: float
    targets: tuple[str, ...]  # the modules that get an adapter; empty means all linear layers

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
        """The adapters of each Megatron tensor that has any."""
        return {
            key: adapters
            for key, weight in self.model.weight_mapping.items()
            if key.startswith("decoder.layers.") and (adapters := list(_adapters_of(weight, self.targets)))
        }

    def __iter__(self) -> Iterator[Adapter]:
        return (adapter for adapters in self.by_key.values() for adapter in adapters)

    def parameters(self, layers: Sequence[int]) -> tuple[int, int]:
        """Counts the adapter parameters of these layers: those outside the experts, and those in them."""
        parts = (part for number in layers for part in self.model.layers[number])
        summaries = [_summarize(part, self.model.hidden, self.targets) for part in parts]
        return self.rank * sum(s.dense for s in summaries), self.rank * sum(s.experts for s in summaries)

    @property
    def modules(self) -> set[str]:
        """The modules that have an adapter, by their names within a layer, such as mlp.experts.up_proj."""
        summaries = (_summarize(part, self.model.hidden, self.targets) for part in self.model.parts)
        return {module for summary in summaries for module in summary.modules}

    @property
    def linear_names(self) -> set[str]:
        """The last component of each of those names, such as up_proj."""
        return {module.rpartition(".")[2] for module in self.modules}

    def check_targets(self, role: str) -> None:
        everything = replace(self, targets=())
        modules, names = everything.modules, sorted(everything.linear_names)
        for target in self.targets:
            if not any(_matches(module, target) for module in modules):
                raise InputError(
                    f"{role}.lora_targets: {target} matches none of the layers that can have an adapter, "
                    f"which are {', '.join(names)}{suggest(target, names)}"
                )

    @torch.no_grad()
    def merged(self, key: str, offset: Sequence[int], block: Tensor, factors: Mapping[str, Tensor]) -> Tensor:
        """Returns a block of the tensor `key` with its adapters added. `factors` holds A and B by name."""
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
    """Yields the adapters of one tensor. A router, a shared expert's gate and an indexer get none."""
    owner, _, name = weight.key.rpartition(".")
    if len(weight.shape) != 2 or not name.startswith("weight") or owner.endswith("router") or weight.frozen:
        return
    by_module = defaultdict(list)
    for mapping in weight.mappings:
        by_module[_module_of(mapping)].append(mapping)
    for module, module_mappings in by_module.items():
        if not targets or any(_matches(_name_within_layer(module), target) for target in targets):
            yield Adapter(module, weight, tuple(module_mappings))


def _module_of(mapping: RowMapping) -> str:
    """Returns the HF module's name, as it would be if the files had the usual unstacked experts."""
    if mapping.expert is None:
        owner, _, name = mapping.hf_name.removesuffix(".weight").rpartition(".")
        return f"{owner}.{_USUAL_NAMES.get(name, name)}"
    experts, _, name = mapping.hf_name.rpartition(".")
    if name == "gate_up_proj" and mapping.hf_rows:
        name = "up_proj" if mapping.hf_rows.start else "gate_proj"
    return f"{experts}.{mapping.expert}.{name}"


def _name_within_layer(module: str) -> str:
    """Strips the layer's prefix and any expert's number from a module's name."""
    return _EXPERT_NUMBER.sub("", re.sub(r"^.*\blayers\.\d+\.", "", module))


def _matches(module: str, target: str) -> bool:
    return module == target or module.endswith(f".{target}")


class _AdapterSummary(NamedTuple):
    """Which modules of a part have adapters, and how many parameters those have at a LoRA rank of 1."""

    modules: frozenset[str]
    dense: int  # parameters outside the experts
    experts: int


@functools.cache  # the planner asks for each layout that it tries
def _summarize(part: Part, hidden: int, targets: tuple[str, ...]) -> _AdapterSummary:
    adapters = [adapter for weight in part.weights(hidden) for adapter in _adapters_of(weight, targets)]
    sizes = Counter[bool]()
    for adapter in adapters:
        sizes[adapter.weight.expert is None] += sum(map(math.prod, adapter.shapes(1)))
    return _AdapterSummary(
        frozenset(_name_within_layer(a.module) for a in adapters), dense=sizes[True], experts=sizes[False]
    )
