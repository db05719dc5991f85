"""How the families with layers of their own read a config.json, compared with transformers."""

import copy

import pytest
import torch
import transformers

from megarl.config.schema.model import ModelConfig
from megarl.errors import InputError
from megarl.models.file_checks import check_weights
from megarl.models.hf_config import parse_architecture, read_architecture, read_config, shrink
from tests.support import tiny_models

FAMILIES = ["gpt_oss", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen3_next", "gemma3", "gemma3_text"]
FAMILIES += ["glm4_moe_lite", "minimax_m2"]


def published(model_type):
    """Transformers' defaults are the sizes of a real model."""
    return transformers.AutoConfig.for_model(model_type).to_dict()


def parameters_in_transformers(config_json):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(config_json))
    with torch.device("meta"):
        model = tiny_models.auto_class(config).from_config(config)
    counts = {False: 0, True: 0}
    for name, parameter in model.named_parameters():
        counts[name.split(".")[1] in tiny_models.TOWER_MODULES] += parameter.numel()
    return counts[False], counts[True]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_real_model_and_its_shrunken_form_have_the_parameters_of_transformers(model_type):
    config_json = published(model_type)
    real, tiny = (parse_architecture(each, "here") for each in (config_json, shrink(config_json)))
    assert real.parameters == parameters_in_transformers(config_json)[0]
    text, tower = parameters_in_transformers(shrink(config_json))
    assert tiny.parameters == text and text - 2 * tiny.vocab * tiny.hidden < 1e6 and tower < 1e6

    def kinds(model):
        return {type(part) for part in model.parts}, {bool(core.window) for core in model.cores}

    assert kinds(tiny) == kinds(real)


@pytest.mark.parametrize("model_type", ["idefics3", "qwen3_5", "qwen3_vl", "qwen3_vl_moe"])
def test_a_real_tower_and_its_shrunken_form_have_the_tensors_of_transformers(model_type):
    real = published(model_type)
    real["text_config"]["pad_token_id"] = None  # Idefics3's default is beyond its default vocabulary
    for config_json in (real, shrink(real)):
        model = parse_architecture(config_json, "here", ModelConfig(train_vision=True))
        config = transformers.AutoConfig.for_model(**copy.deepcopy(config_json))
        with torch.device("meta"):
            theirs = dict(transformers.AutoModelForImageTextToText.from_config(config).named_parameters())
        tower = {name: p.shape for name, p in theirs.items() if name.startswith(model.vision.prefixes)}
        assert model.vision.shapes == tower
        assert model.parameters == sum(parameter.numel() for parameter in theirs.values())
    assert model.vision.parameters < 1e6


def test_shrinking_fits_mrope_sections_to_the_smaller_head():
    config_json = published("qwen3_5")
    config_json["text_config"]["rope_parameters"] |= {
        "mrope_section": [11, 11, 10],
        "mrope_interleaved": True,
    }
    tiny = shrink(config_json)
    (core,) = parse_architecture(tiny, "here").cores
    assert sum(tiny["text_config"]["rope_parameters"]["mrope_section"]) == len(core.rope.frequencies)


SCALED = {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}


@pytest.mark.parametrize(
    ("model_type", "changes", "problem"),
    [
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha = 1.0 is not supported"),
        ("gpt_oss", {"attention_bias": False}, "attention_bias = False"),
        ("gpt_oss", {"sliding_window": None}, "sliding_window must be a positive whole number"),
        ("gpt_oss", {"layer_types": ["chunked_attention"] * 36}, "'chunked_attention' in layer_types"),
        ("gemma3_text", {"final_logit_softcapping": 30.0}, "final_logit_softcapping = 30.0"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention = True"),
        ("gemma3_text", {"rope_parameters": {"sliding_attention": SCALED}}, "SGLang would ignore it"),
        ("glm4_moe_lite", {"first_k_dense_replace": 3}, "must begin with first_k_dense_replace = 3"),
        ("glm4_moe_lite", {"mlp_layer_types": ["sparse"] * 46 + ["dense"]}, "mlp_layer_types must begin"),
        ("minimax_m2", {"use_qk_norm": False}, "use_qk_norm = False"),
        ("minimax_m2", {"shared_intermediate_size": 64}, "shared_intermediate_size = 64"),
        ("kimi_k25", {"tie_word_embeddings": True}, "differs from text_config.tie_word_embeddings"),
        ("qwen3_next", {"linear_num_value_heads": 24}, "16 does not divide linear_num_value_heads = 24"),
        ("qwen3_next", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_next", {"output_gate_type": "sigmoid"}, "output_gate_type = 'sigmoid'"),
        ("qwen3_next", {"full_attention_interval": 3}, "once in every 3 layers"),
        ("qwen3_next", {"layer_types": ["linear_attention"] * 48}, "no layer of full attention"),
        ("qwen3_5_text", {"layer_types": ["full_attention", "linear_attention"] * 16}, "layer_types must"),
    ],
)
def test_config_values_that_would_be_computed_differently_are_refused(model_type, changes, problem):
    with pytest.raises(InputError, match=problem):
        parse_architecture(published(model_type) | changes, "here")


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"hidden_size_per_layer_input": 256}, "E2B and E4B are not supported"),
        ({"num_kv_shared_layers": 2}, "E2B and E4B are not supported"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all'"),
        ({"rope_parameters": dict.fromkeys(("sliding_attention", "full_attention"), SCALED)}, "would ignore"),
    ],
)
def test_the_forms_of_gemma_4_that_would_be_computed_differently_are_refused(changes, problem):
    with pytest.raises(InputError, match=problem):
        parse_architecture(tiny_models.stated_config("gemma4", **changes), "here")


def test_gemma_takes_both_rope_bases_from_a_config_as_google_published_it():
    """Google's configs leave out most fields, and have no `rope_parameters`."""
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    text |= {"model_type": "gemma3_text", "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    model = parse_architecture({"model_type": "gemma3", "text_config": text}, "here")
    cores = [attention.core for attention, *_ in model.layers]
    assert [core.window for core in cores[:7]] == [1024] * 5 + [None, 1024]
    assert cores[0].rope.frequencies[64] == pytest.approx(1e4**-0.5)
    assert cores[5].rope.frequencies[64] == pytest.approx(1e6**-0.5 / 8)


@pytest.mark.parametrize(
    "kind", ["gemma3", "qwen3_5_moe", "qwen3_next", "minimax_m2", "kimi_k25", "gemma4_moe"]
)
@pytest.mark.parametrize("original_format", [True, False])
def test_both_forms_in_which_transformers_saves_are_read(tmp_path, kind, original_format):
    folder = tiny_models.save_model(tmp_path / "first", kind)
    whole = tiny_models.auto_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    whole.save_pretrained(tmp_path, save_original_format=original_format)
    check_weights(tmp_path, read_architecture(tmp_path))
    wrong = read_config(tmp_path)
    wrong.get("text_config", wrong)["hidden_size"] *= 2
    with pytest.raises(InputError, match="has the shape"):
        check_weights(tmp_path, parse_architecture(wrong, "here"))
