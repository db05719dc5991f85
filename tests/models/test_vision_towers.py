"""Which models take images, and what follows for their files, layouts and memory."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from megarl.config import load_config
from megarl.config.schema.model import ModelConfig
from megarl.config.schema.trainer import TrainerConfig
from megarl.engines.lora_serving import served_lora
from megarl.errors import InputError
from megarl.models.file_checks import check_weights, variant_in_files
from megarl.models.hf_config import parse_architecture, read_architecture
from megarl.models.safetensors_files import SafetensorsReader
from megarl.models.vision.image_reader import ImageReader
from megarl.planning.trainer_memory import trainer_memory
from megarl.training import towers
from megarl.training.layout import check_layout
from tests.support import vision_models

TRAINED = ModelConfig(train_vision=True)


@pytest.mark.parametrize("kind", vision_models.KINDS)
def test_the_tower_is_in_the_weight_mapping_only_if_it_trains(vision_folder, kind):
    folder = vision_folder(kind)
    stored = {name: tuple(tensor.shape) for name, tensor in load_file(folder / "model.safetensors").items()}
    frozen, trained = read_architecture(folder), read_architecture(folder, TRAINED)
    assert trained.shapes == frozen.shapes | frozen.vision.shapes
    assert variant_in_files(trained, SafetensorsReader(folder, None)).shapes == stored
    # So a checkpoint of a run on text, whose LoRA checksums follow this order, fits a frozen tower too.
    text_only = read_architecture(folder, ModelConfig(processor=None))
    assert text_only.vision is None and list(text_only.weight_mapping) == list(frozen.weight_mapping)


def test_experts_are_read_as_published_or_as_transformers_saves_them(vision_folder, tmp_path):
    published = vision_folder("qwen3_vl_moe")
    resaved = shutil.copytree(published, tmp_path / "resaved")
    tensors = load_file(published / "model.safetensors")
    tensors |= {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    save_file(tensors, resaved / "model.safetensors")
    for folder, transposed in ((published, True), (resaved, False)):
        model = read_architecture(folder, TRAINED)
        check_weights(folder, model)
        weights = variant_in_files(model, SafetensorsReader(folder, None)).weight_mapping.values()
        assert {w.mappings[0].transposed for w in weights if w.expert is not None} == {transposed}
    with pytest.raises(InputError, match="square"):
        parse_architecture(vision_models.stated_config("qwen3_vl_moe", moe_intermediate_size=16), "here")


def test_a_model_without_a_tower_or_a_processor_cannot_train_one(model_folder, vision_folder, tmp_path):
    assert read_architecture(model_folder("qwen3_5")).vision is None
    for kind, cause in (("qwen3_5", "no preprocessor_config.json"), ("gemma3", "takes no images")):
        with pytest.raises(InputError, match=rf"model\.train_vision: .*{cause}"):
            read_architecture(model_folder(kind), TRAINED)
    folder = shutil.copytree(vision_folder("qwen3_5"), tmp_path / "model")
    tensors = load_file(vision_folder("qwen3_5") / "model.safetensors")
    save_file({name: tensors[name] for name in tensors if "visual" not in name}, folder / "model.safetensors")
    with pytest.raises(InputError, match=r"of its vision tower; set model\.processor=null"):
        check_weights(folder, read_architecture(folder))
    check_weights(folder, read_architecture(folder, ModelConfig(processor=None)))


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ({"pp": 4}, r"actor\.pp: .*deepstack.* first 2 layers"),
        ({"pp": 2, "vpp": 2}, r"actor\.vpp: .*deepstack"),
        ({"pp": 2, "first_stage_layers": 1}, r"actor\.first_stage_layers: .*deepstack"),
        ({"lora_rank": 4}, r"model\.train_vision: cannot be combined with actor\.lora_rank"),
    ],
)
def test_what_the_tower_cannot_do_is_refused_by_name(layout, message):
    model = parse_architecture(vision_models.stated_config("qwen3_vl"), "here", TRAINED)
    check_layout("actor", TrainerConfig(pp=2), model)
    with pytest.raises(InputError, match=message):
        check_layout("actor", TrainerConfig(**layout), model)


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_vl"])
def test_engines_get_the_adapters_alone_under_lora(kind):
    model = parse_architecture(vision_models.stated_config(kind), "here")
    assert served_lora(load_config(None, ["actor.lora_rank=4"]), model).rank == 4


def test_the_plan_counts_the_tower_on_the_first_stage(vision_folder):
    config, folder = load_config(None, ["actor.tp=2", "actor.pp=2"]), vision_folder("qwen3_vl")
    tower = sum(t.numel() for name, t in load_file(folder / "model.safetensors").items() if "visual" in name)
    text, frozen, trained = (
        trainer_memory(config, "actor", read_architecture(folder, settings), 4)
        for settings in (ModelConfig(processor=None), ModelConfig(), TRAINED)
    )
    assert text[1] == frozen[1] == trained[1]
    assert frozen[0].weights == trained[0].weights == text[0].weights + 2 * tower
    assert frozen[0].gradients == text[0].gradients == trained[0].gradients - 4 * tower
    assert trained[0].activations > frozen[0].activations


def test_a_frozen_tower_remembers_the_latest_images_that_fit(vision_folder, tmp_path, monkeypatch):
    folder = vision_folder("qwen3_vl")
    model = read_architecture(folder)
    reader = ImageReader(model.vision, folder, ModelConfig())
    tower = towers.FrozenTower(model, reader, folder, torch.float32)
    a, b, c = (vision_models.save_image(tmp_path / f"{seed}.png", seed) for seed in range(3))
    encoded = []
    tower.module.visual.register_forward_hook(lambda _, inputs, __: encoded.append(len(inputs[0]) // 24))
    first = tower.features([a, b], [6, 6])
    monkeypatch.setattr(towers, "FEATURE_CACHE_BYTES", first.nbytes)
    assert torch.equal(tower.features([c, a], [6, 6])[6:], first[:6])
    tower.features([a, c], [6, 6])
    assert encoded == [2, 1]
    torch.testing.assert_close(tower.features([b], [6]), first[6:])
    assert encoded == [2, 1, 1]
