"""Model folders as they are published: in shards, quantised, and with layers that do not train."""

import json
import re

import torch
from safetensors.torch import load_file, save_file

INDEX = "model.safetensors.index.json"
INT4_WEIGHTS = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 16, "symmetric": True}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4_WEIGHTS}},
}


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def read_tensors(folder):
    return {name: t for path in folder.glob("*.safetensors") for name, t in load_file(path).items()}


def write_shards(folder, tensors):
    """Three, with an index. Neighbours land in different ones, as a weight and its scales may."""
    for path in folder.glob("*.safetensors"):
        path.unlink()
    files = {name: f"model-{1 + i % 3:05}-of-00003.safetensors" for i, name in enumerate(sorted(tensors))}
    for file in set(files.values()):
        shard = {name: tensors[name].clone() for name in files if files[name] == file}
        save_file(shard, folder / file, metadata={"format": "pt"})
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))


def narrow_folder(folder, but="^$"):
    """Stores the model in bfloat16, but for the tensors whose names match. Returns the tensors."""
    tensors = {n: t if re.search(but, n) else t.bfloat16() for n, t in read_tensors(folder).items()}
    write_shards(folder, tensors)
    edit_json(folder / "config.json", dtype="bfloat16")
    return tensors


def to_block_fp8(matrix, tile):
    """The FP8 numbers, their scales, and what the two stand for, tile by tile."""
    rows, columns = (range(0, size, side) for size, side in zip(matrix.shape, tile, strict=True))
    numbers, widened = torch.empty_like(matrix, dtype=torch.float8_e4m3fn), torch.empty_like(matrix)
    scales = torch.empty(len(rows), len(columns))
    for i, row in enumerate(rows):
        for j, column in enumerate(columns):
            place = (slice(row, row + tile[0]), slice(column, column + tile[1]))
            scales[i, j] = matrix[place].abs().max() / 448
            numbers[place] = (matrix[place] / scales[i, j]).to(numbers.dtype)
            widened[place] = numbers[place].float() * scales[i, j]
    return numbers, scales, widened


def quantise_folder(folder, tensors, tile):
    """Stores the tensors with every projection in block FP8. Returns what they then stand for."""
    stored, widened = dict(tensors), dict(tensors)
    for name in tensors:
        if re.search(r"(proj.*|\.w\d\.)weight$", name) and tensors[name].ndim == 2:
            stored[name], stored[f"{name}_scale_inv"], widened[name] = to_block_fp8(tensors[name], tile)
    write_shards(folder, stored)
    settings = {
        "quant_method": "fp8",
        "fmt": "e4m3",
        "activation_scheme": "dynamic",
        "weight_block_size": tile,
    }
    edit_json(folder / "config.json", quantization_config=settings)
    return widened


def pack_in_int4(folder, tensors, pattern):
    """Has compressed-tensors store the matrices whose names match. Returns what it reads back."""
    from compressed_tensors.compressors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationScheme

    scheme = QuantizationScheme(**INT4["config_groups"]["group_0"])
    stored, widened = dict(tensors), dict(tensors)
    for name in (name for name in tensors if re.search(pattern, name)):
        matrix = stored.pop(name)
        scales = matrix.unflatten(1, (-1, scheme.weights.group_size)).abs().amax(-1) / 7.5
        packed = PackedQuantizationCompressor.compress({"weight": matrix, "weight_scale": scales}, scheme)
        stored |= {name.removesuffix("weight") + piece: tensor for piece, tensor in packed.items()}
        widened[name] = PackedQuantizationCompressor.decompress(packed, scheme)["weight"]
    write_shards(folder, stored)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config)["quantization_config"] = INT4
    edit_json(folder / "config.json", **config)
    return widened


def quantise_experts(folder, tensors):
    """Stores gpt-oss with random MXFP4 experts. Returns what the tensors stand for, by transformers."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stored, widened, generator = dict(tensors), dict(tensors), torch.Generator().manual_seed(0)
    for name in (name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))):
        experts, inputs, outputs = stored.pop(name).shape
        groups = (experts, outputs, inputs // 32)
        blocks = torch.randint(256, (*groups, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(120, 124, groups, dtype=torch.uint8, generator=generator)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        widened[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    write_shards(folder, stored)
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return widened
