"""Problems in a model's files are reported before any worker starts, and quantised files read correctly."""

import functools
import json
import math
import shutil

import pytest
import torch
from safetensors.torch import save_file

from megarl.config import load_config
from megarl.controller.inputs import read_inputs
from megarl.errors import InputError
from megarl.models.file_checks import float32_keys
from megarl.models.hf_config import read_architecture
from megarl.models.quantization import Mxfp4
from megarl.models.safetensors_files import SafetensorsReader
from megarl.models.table import read_block
from tests.controller.test_inputs import settings
from tests.support import tiny_models
from tests.support.model_files import (
    INDEX,
    INT4,
    INT4_WEIGHTS,
    edit_json,
    narrow_folder,
    pack_in_int4,
    quantise_experts,
    quantise_folder,
    read_tensors,
    write_shards,
)

NORM, HEAD, EMBEDDING = "model.norm.weight", "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return tiny_models.save_model(tmp_path_factory.mktemp("llama"), "llama")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


def check(folder, *overrides):
    return read_inputs(load_config(None, [*settings(folder), *overrides]))


def assert_refused(folder, message, *overrides):
    with pytest.raises(InputError, match=message) as refusal:
        check(folder, *overrides)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("stray", ["model_old.safetensors", "model-00001-of-00001.safetensors"])
def test_a_stray_file_of_weights_is_never_read(folder, sharded, stray):
    tensors = read_tensors(folder)
    if sharded:
        write_shards(folder, tensors)
    save_file({NORM: torch.zeros(32), "unknown": torch.zeros(1)}, folder / stray)
    check(folder)
    assert torch.equal(SafetensorsReader(folder, None).read(NORM, (32,)), tensors[NORM])


def test_shards_without_an_index_must_not_overlap(folder):
    write_shards(folder, read_tensors(folder))
    (folder / INDEX).unlink()
    check(folder)
    save_file({NORM: torch.zeros(32)}, folder / "model_old.safetensors")
    assert_refused(folder, f"model_old.safetensors both have {NORM}")


def test_an_index_that_disagrees_with_the_shards_is_refused(folder):
    write_shards(folder, read_tensors(folder))
    files = json.loads((folder / INDEX).read_text())["weight_map"]
    other = next(file for file in files.values() if file != files[NORM])
    edit_json(folder / INDEX, weight_map=files | {NORM: other})
    assert_refused(folder, f"{other} lacks the tensor {NORM}")
    edit_json(folder / INDEX, weight_map=files)
    (folder / other).write_bytes((folder / other).read_bytes()[:-100])
    assert_refused(folder, f"{other} is damaged")
    (folder / other).unlink()
    assert_refused(folder, f"{other} cannot be read")
    (folder / INDEX).write_text("[]")
    assert_refused(folder, f"{INDEX} is damaged")


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        (
            "intermediate_size",
            32,
            r"gate_proj.weight has the shape \[48, 32\] in .*, but config.json implies \[32, 32\]",
        ),
        ("intermediate_size", 64, r"but config.json implies \[64, 32\]"),
        ("vocab_size", 64, r"embed_tokens.weight has the shape \[61, 32\]"),
        ("num_key_value_heads", 1, "k_proj.weight has the shape"),
        ("num_hidden_layers", 3, r"has the tensor model.layers.3.input_layernorm.weight, .* and 4 more"),
        ("num_hidden_layers", 5, "lacks the tensor model.layers.4."),
    ],
)
def test_every_shape_must_match_the_config(folder, field, value, message):
    edit_json(folder / "config.json", **{field: value})
    assert_refused(folder, message)


def test_a_tied_head_in_the_files_must_be_the_embedding(folder):
    tensors = read_tensors(folder)
    write_shards(folder, tensors | {HEAD: tensors[EMBEDDING]})
    assert check(folder).model.architecture.tied
    head = tensors[EMBEDDING].clone()
    head[-1, -1] += 1
    write_shards(folder, tensors | {HEAD: head})
    assert_refused(folder, "lm_head.weight that differs from the embedding")
    assert HEAD in check(folder, "model.overrides.tie_word_embeddings=false").model.architecture.shapes


@pytest.mark.parametrize(("name", "value"), [(NORM, math.nan), (EMBEDDING, -math.inf)])
def test_weights_that_are_not_finite_are_refused(folder, name, value):
    tensors = read_tensors(folder)
    tensors[name].view(-1)[-1] = value
    write_shards(folder, tensors)
    assert_refused(folder, f"{name} in .* holds NaN or infinity")


def test_a_tokenizer_needs_a_vocabulary_that_the_embedding_covers(folder):
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder={"61": {"content": "<tool>"}})
    assert_refused(folder, "gives '<tool>' the id 61, and the model's vocab_size is only 61")
    (folder / "tokenizer.json").write_text("{}")
    assert_refused(folder, "cannot load a tokenizer")
    (folder / "tokenizer.json").unlink()
    assert_refused(folder, "has no tokenizer.json")


def test_the_tokenizer_of_a_larger_model_is_refused(tmp_path):
    assert_refused(tiny_models.save_model(tmp_path, "llama", vocab_size=50), "gives 'w60' the id 60")


@pytest.mark.parametrize("template", ["{% for message in messages %}", "{{ messages[0].content.nope() }}"])
def test_a_broken_chat_template_is_refused(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    assert_refused(folder, "data.chat_template")


@pytest.mark.parametrize("text", ["[]", "{", '{"model_type": "llama"}', "{}"])
def test_an_incomplete_config_is_refused(folder, text):
    (folder / "config.json").write_text(text)
    assert_refused(folder, "model.path: .*config.json")


def random_block(shape, generator):
    starts = [int(torch.randint(size, (), generator=generator)) for size in shape]
    stops = [
        int(torch.randint(a + 1, size + 1, (), generator=generator))
        for a, size in zip(starts, shape, strict=True)
    ]
    return tuple(map(slice, starts, stops))


def test_any_block_of_an_fp8_matrix_is_dequantised_with_its_own_scales(folder):
    widened = quantise_folder(folder, read_tensors(folder), tile=[20, 12])  # which divides no side
    model, generator = check(folder).model.architecture, torch.Generator().manual_seed(0)
    stored = SafetensorsReader(folder, model.quantization)
    for name, shape in model.shapes.items():
        for block in (random_block(shape, generator) for _ in range(5)):
            assert torch.equal(stored.read(name, shape, block), widened[name][block])


def test_fp8_numbers_without_their_scales_are_refused(folder):
    quantise_folder(folder, read_tensors(folder), tile=[16, 16])
    name, tensors = "model.layers.2.mlp.up_proj.weight", read_tensors(folder)
    write_shards(folder, tensors | {f"{name}_scale_inv": torch.ones(1, 1)})
    assert_refused(folder, rf"{name}_scale_inv has the shape \[1, 1\]")
    del tensors[f"{name}_scale_inv"]
    write_shards(folder, tensors)
    assert_refused(folder, f"{name} in .* is stored as F8_E4M3, but its scales .* are missing")
    assert read_architecture(folder).quantization.method == "fp8"


def test_any_block_of_mxfp4_experts_is_what_transformers_unpacks(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    generator = torch.Generator().manual_seed(0)
    blocks = torch.randint(256, (3, 10, 4, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(120, 130, (3, 10, 4), dtype=torch.uint8, generator=generator)
    write_shards(tmp_path, {"down_proj_blocks": blocks, "down_proj_scales": scales})
    expected = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
    stored, shape = SafetensorsReader(tmp_path, Mxfp4()), (3, 128, 10)
    for block in [
        (slice(0, 3), slice(0, 128), slice(0, 10)),
        *(random_block(shape, generator) for _ in range(30)),
    ]:
        assert torch.equal(stored.read("down_proj", shape, block), expected[block])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_any_block_of_an_int4_matrix_is_what_compressed_tensors_unpacks(folder, dtype):
    tensors = {name: tensor.to(dtype) for name, tensor in read_tensors(folder).items()}
    widened = pack_in_int4(folder, tensors, r"_proj\.weight")
    model, generator = check(folder).model.architecture, torch.Generator().manual_seed(0)
    stored = SafetensorsReader(folder, model.quantization)
    assert stored.shapes_under(("",)) == model.shapes and len(stored.files) > len(model.shapes)
    for name, shape in model.shapes.items():
        for block in (random_block(shape, generator) for _ in range(5)):
            assert torch.equal(stored.read(name, shape, block).to(dtype), widened[name][block])


@pytest.mark.parametrize(
    "change",
    [
        {"format": "float-quantized"},
        {"transform_config": {"config_groups": {"u": {"type": "hadamard"}}}},
        {"config_groups": dict.fromkeys("ab", INT4["config_groups"]["group_0"])},
        *(
            {"config_groups": {"a": {"weights": INT4_WEIGHTS | weights}}}
            for weights in ({"num_bits": 8}, {"symmetric": False}, {"actorder": "group"}, {"group_size": 4})
        ),
    ],
)
def test_other_formats_of_compressed_tensors_are_refused(folder, change):
    edit_json(folder / "config.json", quantization_config=INT4 | change)
    assert_refused(folder, "this compressed-tensors format is not supported")


@pytest.mark.parametrize("kind", ["gpt_oss", "qwen3_5"])
def test_a_rank_dequantises_only_its_shard_once_and_on_its_device(tmp_path, kind):
    """In gpt-oss's MXFP4, gates alternate with values; in Qwen3.5's FP8, queries with their gates."""
    folder = tiny_models.save_model(tmp_path, kind)
    quantise = quantise_experts if kind == "gpt_oss" else functools.partial(quantise_folder, tile=[20, 12])
    widened = quantise(folder, read_tensors(folder))
    model = read_architecture(folder)
    stored, unpacked = SafetensorsReader(folder, model.quantization), []

    def read(name, block):
        values = stored.read(name, model.shapes[name], block)
        if stored.is_quantised(name, model.shapes[name]):
            unpacked.append(name)
            assert stored.read(name, model.shapes[name], block, torch.device("meta")).is_meta
        sizes.append(values.numel())
        return values

    for weight in model.weight_mapping.values():
        first = weight.shape[0] // 2
        ours, expected = (torch.empty(weight.shape)[first:] for _ in range(2))
        offset, sizes = [first, *[0] * (ours.ndim - 1)], []
        read_block(weight, offset, ours, read)
        read_block(weight, offset, expected, lambda name, block: widened[name][block])
        assert torch.equal(ours, expected) and sum(sizes) == ours.numel()
    assert unpacked


def test_tensors_stay_in_float32_only_if_most_of_the_model_is_not_float32(tmp_path):
    def kept():
        return float32_keys(read_architecture(folder), SafetensorsReader(folder, None))

    folder = tiny_models.save_model(tmp_path, "qwen3_moe", num_hidden_layers=2)
    assert kept() == set()
    narrow_folder(folder, but=r"^model\.norm|layers\.1\.mlp\.experts\.2\.up_proj")
    # Up is one parameter with gate, and a layer's experts are gathered together.
    experts = {
        f"decoder.layers.1.mlp.experts.experts.{e}.linear_fc1.weight_{h}" for e in range(4) for h in "wv"
    }
    assert kept() == {"decoder.final_layernorm.weight", *experts}
    narrow_folder(folder)
    assert kept() == set()
