"""Exports an actor's checkpoint as a Hugging Face (HF) folder, with one output shard in memory at a time."""

import functools
import json
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from megarl.config.schema.model import ModelConfig
from megarl.config.schema.trainer import TrainerConfig
from megarl.errors import InputError
from megarl.models import peft
from megarl.models.adapters import Lora
from megarl.models.architecture import Architecture
from megarl.models.hf_config import apply_overrides, read_architecture, read_config
from megarl.models.model_folder import INDEX
from megarl.models.mtp import MTP_PROJECTION
from megarl.models.registry import find_family
from megarl.models.safetensors_files import SafetensorsReader, fetch_tensors
from megarl.models.table import Shape, to_huggingface
from megarl.training.checkpoint_blocks import Block, BlockReader
from megarl.training.lora_checkpoint import MergedWeights, read_lora_factors

type _LazyShard = Callable[[], dict[str, Tensor]]  # reads the tensors of one output file


def export_weights(
    checkpoint: Path,
    out: Path,
    shard_bytes: int,
    settings: ModelConfig | None = None,
    actor: TrainerConfig | None = None,
) -> None:
    """Writes the weights into `out`, which already holds the model's config.json.

    `settings` and `actor` are those sections of the run's config.
    """
    settings = settings or ModelConfig()
    model = read_architecture(out, settings)
    lora = Lora.of(actor, model) if actor else None
    reader = BlockReader(checkpoint)
    if MTP_PROJECTION in reader:  # otherwise the layer has not trained, and is kept as it was
        model = model.with_mtp
    weights = MergedWeights(reader, lora, settings) if lora else _TrainedWeights(reader, model)
    # The model's dtype; a few tensors may be float32.
    dtype = min(weights.dtypes.values(), key=lambda dtype: dtype.itemsize)
    sizes = (
        (keys, sum(model.weight_mapping[key].size * weights.dtypes[key].itemsize for key in keys))
        for keys in _inseparable_keys(model)
    )
    shards: list[_LazyShard] = [
        functools.partial(_read_shard, weights.read, keys, model)
        for keys in _group_into_shards(sizes, shard_bytes)
    ]
    shards += [functools.partial(_read_copy, weights.read, *copy) for copy in model.mtp_copies.items()]
    if model.kept:
        shards += _kept_shards(model, settings, dtype, shard_bytes)
    _write_shards(shards, out)
    _write_config(out, settings, dtype)


def export_adapter(checkpoint: Path, out: Path, lora: Lora, settings: ModelConfig) -> None:
    """Writes the LoRA adapters into `out`, which holds the model's config.json, as PEFT's files."""
    factors = read_lora_factors(BlockReader(checkpoint), lora, lora.rank, getattr(torch, settings.dtype))
    tensors = dict(peft.dense_tensors(lora, factors)) | dict(peft.expert_tensors(lora, factors))
    save_file(tensors, out / peft.WEIGHTS, metadata={"format": "pt"})
    # For Qwen3.5, `AutoModelForCausalLM` builds only the text model, in which no adapter's name would match.
    config = read_config(out)
    classes = config.get("architectures") if "text_config" in config else None
    adapter_config = peft.peft_config(lora, settings.path, classes[0] if classes else None)
    (out / peft.CONFIG).write_text(json.dumps(adapter_config, indent=2))


class _TrainedWeights:
    """Reads the tensors of a checkpoint from full training, as `MergedWeights` does for LoRA."""

    def __init__(self, checkpoint: BlockReader, model: Architecture) -> None:
        self._checkpoint, self._table = checkpoint, model.weight_mapping
        self.dtypes = {key: checkpoint.dtype(key) for key in model.weight_mapping}

    def read(self, keys: list[str]) -> dict[str, Tensor]:
        loaded = {key: torch.empty(self._table[key].shape, dtype=self.dtypes[key]) for key in keys}
        self._checkpoint.read([Block.whole(key, tensor) for key, tensor in loaded.items()])
        return loaded


def _inseparable_keys(model: Architecture) -> Iterator[list[str]]:
    """Groups the Megatron keys so that all the pieces of an HF tensor end up in one file."""
    mappings_left = Counter(
        mapping.hf_name for weight in model.weight_mapping.values() for mapping in weight.mappings
    )
    keys: list[str] = []
    unfinished: set[str] = set()
    for key, weight in model.weight_mapping.items():
        names = [mapping.hf_name for mapping in weight.mappings]
        mappings_left.subtract(names)
        keys.append(key)
        unfinished = {name for name in unfinished.union(names) if mappings_left[name]}
        if not unfinished:
            yield keys
            keys = []


def _group_into_shards(groups: Iterable[tuple[list[str], int]], limit: int) -> Iterator[list[str]]:
    """Joins (names, bytes) groups into shards of at most `limit` bytes, without splitting a group."""
    names: list[str] = []
    filled = 0
    for group, size in groups:
        if names and filled + size > limit:
            yield names
            names, filled = [], 0
        names += group
        filled += size
    if names:
        yield names


def _read_shard(
    read: Callable[[list[str]], dict[str, Tensor]], keys: list[str], model: Architecture
) -> dict[str, Tensor]:
    loaded = read(keys)
    tensors = to_huggingface(((key, loaded.pop(key)) for key in keys), model.weight_mapping)
    return {name: _with_own_storage(tensor) for name, tensor in tensors}


def _read_copy(read: Callable[[list[str]], dict[str, Tensor]], name: str, key: str) -> dict[str, Tensor]:
    return {name: read([key])[key]}


def _with_own_storage(tensor: Tensor) -> Tensor:
    """Clones a view, since safetensors refuses tensors that share their storage."""
    return tensor if tensor.untyped_storage().nbytes() == tensor.nbytes else tensor.clone()


def _kept_shards(
    model: Architecture, settings: ModelConfig, dtype: torch.dtype, limit: int
) -> list[_LazyShard]:
    """Plans the shards of the tensors that were not trained, which are copied from the original files."""
    if settings.path is None:
        raise InputError("model.path: is required")
    try:
        original = fetch_tensors(settings.path, model.kept, model.quantization)
        shapes = original.shapes_under(model.kept)
    except InputError as error:
        kept = " and ".join(f"{prefix}*" for prefix in model.kept)
        raise InputError(f"{error}. The export copies {kept} from the original model") from None
    in_float32 = {name for name in shapes.keys() & original.files if original.dtype(name) == "F32"}
    sizes = (
        ([name], math.prod(shape) * (4 if name in in_float32 else dtype.itemsize))
        for name, shape in shapes.items()
    )
    return [
        functools.partial(_read_kept, original, {name: shapes[name] for name in names}, dtype)
        for names in _group_into_shards(sizes, limit)
    ]


def _read_kept(
    original: SafetensorsReader, shapes: dict[str, Shape], dtype: torch.dtype
) -> dict[str, Tensor]:
    tensors = {}
    for name, shape in shapes.items():
        if original.is_quantised(name, shape):
            tensors[name] = original.read(name, shape).to(dtype)
        else:
            tensors[name] = _with_own_storage(original.whole(name))
    return tensors


def _write_shards(shards: list[_LazyShard], out: Path) -> None:
    files: dict[str, str] = {}
    total = 0
    for number, read in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = read()
        save_file(tensors, out / name, metadata={"format": "pt"})
        files |= dict.fromkeys(tensors, name)
        total += sum(tensor.nbytes for tensor in tensors.values())
        del tensors  # before the next shard is read
    (out / INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": files}, indent=2))


def _write_config(out: Path, settings: ModelConfig, dtype: torch.dtype) -> None:
    config = apply_overrides(read_config(out), settings.overrides)
    config["model_type"] = find_family(config["model_type"], settings.family).read_as or config["model_type"]
    for fields in filter(None, (config, config.get("text_config"))):
        fields.pop("quantization_config", None)
        fields.pop("auto_map", None)  # it names remote code, which is not copied
        fields.pop("torch_dtype", None)
        fields["dtype"] = str(dtype).removeprefix("torch.")
    (out / "config.json").write_text(json.dumps(config, indent=2))
