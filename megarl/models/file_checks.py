"""Compares a model's files with its architecture: whether they match, and in which form they store it."""

import itertools
import json
import math
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megarl.errors import InputError
from megarl.models.architecture import EMBEDDING, Architecture
from megarl.models.safetensors_files import SafetensorsReader
from megarl.models.vision.vision import TOWER, Vision

# Matches the part of a key that differs between a layer's experts, or between a gated MLP's gate and up.
_SIBLING_SUFFIX = re.compile(r"(?<=\.experts\.experts\.)\d+|(?<=\.weight)_[wv]$|(?<=\.bias)_[wv]$")
_MAX_NAMES = 5  # how many tensors an error message names
_MAX_ELEMENTS = 2**25  # how many elements a check holds in memory
_SAMPLED_TENSORS = 512
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


def check_weights(folder: Path, model: Architecture, section: str = "model") -> None:
    """Checks every tensor's name and shape, and a sample of the values. Ranks check the rest as they load."""
    stored = SafetensorsReader(folder, model.quantization)
    if model.vision:
        _check_tower(stored, model.vision)
    model = variant_in_files(model, stored)
    pieces = {name: list(stored.pieces(name, shape)) for name, shape in model.shapes.items()}
    expected = set(itertools.chain(*pieces.values()))
    if model.mtp and not any(name.startswith(model.mtp.names.prefix) for name in stored.files):
        raise InputError(
            f"model.path: {folder} has no multi-token prediction layer ({model.mtp.names.prefix}*), which "
            "actor.mtp_coef and rollout.speculation need; transformers leaves it out when it saves a model"
        )
    if missing := expected - stored.files.keys():
        raise InputError(f"model.path: {folder} lacks the tensor {_list_some(missing)}")
    extra = stored.files.keys() - expected - {model.head, *model.mtp_copies}
    # Old files have RoPE's frequencies, which follow from the config.
    unknown = [n for n in extra if not n.startswith(model.kept) and not n.endswith("rotary_emb.inv_freq")]
    if unknown:
        raise InputError(
            f"model.path: {folder} has the tensor {_list_some(unknown)}, which its config.json does "
            "not describe; check that the config and the weights belong to the same model"
        )
    for name in sorted(pieces, key=lambda name: stored.files[pieces[name][0]].name):  # file by file
        stored.check(name, model.shapes[name])
    if model.tied and model.head in stored.files:
        _check_tied_head(stored, model, section)
    _check_small_tensors_finite(stored, model)


def _check_tower(stored: SafetensorsReader, vision: Vision) -> None:
    if missing := vision.shapes.keys() - stored.files.keys():
        raise InputError(
            f"model.path: {stored.folder} lacks the tensor {_list_some(missing)} of its vision tower; "
            "set model.processor=null to train on text alone"
        )
    for name, shape in vision.shapes.items():
        stored.check(name, shape)


def variant_in_files(model: Architecture, stored: SafetensorsReader) -> Architecture:
    """Returns the variant of the architecture from which the files are missing the fewest tensors."""
    if not model.variants:
        return model
    variants = (model, *model.variants)

    def count_missing(variant: Architecture) -> int:
        pieces = (piece for name, shape in variant.shapes.items() for piece in stored.pieces(name, shape))
        return sum(piece not in stored.files for piece in pieces)

    # Variants may also have the same names, and differ in which way round they store a matrix.
    telling = [
        name
        for name, shape in model.shapes.items()
        if name in stored.files and any(variant.shapes.get(name, shape) != shape for variant in variants)
    ][:1]

    def has_other_shape(variant: Architecture) -> bool:
        return any(stored.shape(name) != variant.shapes.get(name) for name in telling)

    return min(variants, key=lambda variant: (count_missing(variant), has_other_shape(variant)))


def check_finite(values: Tensor, name: str, folder: Path) -> Tensor:
    # The extremes show NaN and infinity too, in a fraction of the time that testing each element takes.
    if values.numel() and not all(extreme.isfinite() for extreme in values.aminmax()):
        raise InputError(f"model.path: {name} in {folder} holds NaN or infinity")
    return values


def check_tokenizer(folder: Path, model: Architecture) -> None:
    """Checks that the folder has a vocabulary, and that the model has an embedding for each token.

    Without a vocabulary, transformers would silently build a tokenizer that knows only the special tokens.
    """
    if not any((folder / name).is_file() for name in _VOCABULARY_FILES):
        raise InputError(
            f"model.path: {folder} has no tokenizer.json, nor a vocabulary that loads without remote code"
        )
    settings = _read_json(folder / "tokenizer_config.json")
    ids = _token_ids(folder, settings)
    ids.pop(str(settings.get("image_token")), None)  # Gemma's text models have no row for it
    last = max(ids, key=ids.__getitem__, default=None)
    if last is not None and ids[last] >= model.vocab:
        raise InputError(
            f"model.path: the tokenizer in {folder} gives {last!r} the id {ids[last]}, "
            f"and the model's vocab_size is only {model.vocab}"
        )


def _token_ids(folder: Path, settings: dict[str, Any]) -> dict[str, int]:
    import tokenizers

    ids = _read_json(folder / "added_tokens.json")
    try:
        ids |= {token["content"]: int(id_) for id_, token in settings.get("added_tokens_decoder", {}).items()}
        if (folder / "tokenizer.json").is_file():
            return ids | tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).get_vocab()
    except Exception as error:  # the tokenizers library raises plain Exceptions
        raise InputError(f"model.path: cannot load a tokenizer from {folder}: {error}") from None
    return ids | _read_json(folder / "vocab.json")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (TypeError, ValueError) as error:
        raise InputError(f"model.path: {path} does not hold a JSON object: {error}") from None


def _list_some(names: Collection[str]) -> str:
    more = f" and {len(names) - _MAX_NAMES} more" if len(names) > _MAX_NAMES else ""
    return ", ".join(sorted(names)[:_MAX_NAMES]) + more


def _check_tied_head(stored: SafetensorsReader, model: Architecture, section: str) -> None:
    embedding = model.weight_mapping[EMBEDDING].mappings[0].hf_name
    shape = (model.vocab, model.hidden)
    rows = max(1, _MAX_ELEMENTS // model.hidden)
    for start in range(0, model.vocab, rows):
        block = (slice(start, min(start + rows, model.vocab)), slice(0, model.hidden))
        first, second = (
            check_finite(stored.read(name, shape, block), name, stored.folder)
            for name in (embedding, model.head)
        )
        if not torch.equal(first, second.to(first.dtype)):
            raise InputError(
                f"model.path: {stored.folder} has a {model.head} that differs from the embedding, though its "
                f"config ties them; set {section}.overrides.tie_word_embeddings=false to train both"
            )


def _check_small_tensors_finite(stored: SafetensorsReader, model: Architecture) -> None:
    """Checks the smallest tensors, mostly norms. They are cheap to read, and divergence reaches them."""
    left = _MAX_ELEMENTS
    for name, shape in sorted(model.shapes.items(), key=lambda item: math.prod(item[1]))[:_SAMPLED_TENSORS]:
        left -= math.prod(shape)
        if left < 0:
            return
        check_finite(stored.read(name, shape), name, stored.folder)


def float32_keys(model: Architecture, stored: SafetensorsReader) -> set[str]:
    """Returns the keys of the tensors that stay in float32, whatever `model.dtype` is.

    They are those that the files hold in float32, in a model that is mostly 16-bit or quantised. Publishers
    make such exceptions where rounding does harm, as for Qwen3.5's `A_log`. A model that is mostly float32
    has no exceptions, and nor has a vision tower.
    """
    model = variant_in_files(model, stored)
    plain = [name for name, shape in model.shapes.items() if not stored.is_quantised(name, shape)]
    plain.sort(key=lambda name: str(stored.files.get(name)))  # so that each file is opened once
    names = {name for name in plain if stored.dtype(name) == "F32"}
    if 2 * sum(math.prod(model.shapes[name]) for name in names) > model.parameters:
        return set()
    # A layer's experts, and an MLP's gate and up, share a parameter or a collective, and so need one dtype.
    groups = {
        _SIBLING_SUFFIX.sub("", key)
        for key, weight in model.weight_mapping.items()
        if not key.startswith(TOWER) and any(mapping.hf_name in names for mapping in weight.mappings)
    }
    return {key for key in model.weight_mapping if _SIBLING_SUFFIX.sub("", key) in groups}
