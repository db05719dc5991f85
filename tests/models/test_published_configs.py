"""Publishers' own config.json files: each is read with its published size, or refused with the reason."""

import json
from pathlib import Path

import pytest
import torch
import transformers

from megarl.errors import InputError
from megarl.models.hf_config import parse_architecture, shrink, transformers_config
from megarl.models.registry import find_family
from tests.support.tiny_models import TOWER_MODULES

FOLDER = Path(__file__).parents[3] / "shared/data/model_configs"
# The billions of parameters of each language model, as its publisher gives them, and its files' format.
READ = {
    "MiniMaxAI--MiniMax-M2.5": (229, "fp8"),
    "Qwen--Qwen3-VL-235B-A22B-Instruct": (235, None),
    "Qwen--Qwen3-VL-8B-Instruct": (8.2, None),
    "Qwen--Qwen3.5-35B-A3B": (35, None),
    "Qwen--Qwen3.5-397B-A17B": (397, None),
    "deepseek-ai--DeepSeek-V3": (671, "fp8"),
    "deepseek-ai--DeepSeek-V3.2": (671, "fp8"),
    "google--gemma-4-26B-A4B": (25.2, None),
    "moonshotai--Kimi-K2.5": (1040, "compressed-tensors"),
    "openai--gpt-oss-120b": (117, "mxfp4"),
    "zai-org--GLM-5": (744, None),
    "zai-org--GLM-5.2": (744, None),
}
REFUSED = {
    "nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16": "the family 'nemotron_h' is not one of",
}

pytestmark = pytest.mark.skipif(
    not FOLDER.exists(), reason="the published configs are not beside this checkout"
)


def published(name):
    return json.loads((FOLDER / f"{name}.json").read_text())


def test_every_config_is_either_read_or_refused():
    assert sorted(path.stem for path in FOLDER.glob("*.json")) == sorted([*READ, *REFUSED])


@pytest.mark.parametrize("name", READ)
def test_a_config_is_read_with_its_published_size_and_shrinks_for_preflight(name):
    billions, method = READ[name]
    model = parse_architecture(published(name), name)
    assert model.parameters == pytest.approx(billions * 1e9, rel=0.015)  # publishers round
    assert model.parameters == trained_in_transformers(published(name))
    assert (model.quantization and model.quantization.method) == method

    config_json = shrink(published(name))
    tiny = parse_architecture(config_json, name)
    assert tiny.parameters == trained_in_transformers(config_json) < 2 * tiny.vocab * tiny.hidden + 10**7
    assert {type(part) for part in tiny.parts} == {type(part) for part in model.parts}
    assert tiny.quantization is None


def trained_in_transformers(config_json):
    """Counts the parameters of the language model, without any vision tower."""
    config = transformers_config(config_json, find_family(config_json["model_type"]))
    sees = "text_config" in config_json
    auto_class = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        parameters = auto_class.from_config(config).named_parameters()
    return sum(tensor.numel() for name, tensor in parameters if name.split(".")[1] not in TOWER_MODULES)


@pytest.mark.parametrize("name", REFUSED)
def test_a_config_that_cannot_be_trained_is_refused_with_the_reason(name):
    with pytest.raises(InputError, match=REFUSED[name]):
        parse_architecture(published(name), name)
