"""What follows from a family's description, against transformers."""

import importlib
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

from megarl.config import load_config
from megarl.config.schema.model import ModelConfig
from megarl.errors import InputError
from megarl.models.hf_config import apply_overrides, parse_architecture, shrink, transformers_config
from megarl.models.parts.core import Core
from megarl.models.parts.rope import Rope
from megarl.models.registry import FAMILIES, find_family
from megarl.models.table import read_block, to_huggingface
from megarl.training.layout import adjust_layout, check_layout
from tests.support import tiny_models, vision_models

ROOT = Path(__file__).parents[2]
DEEPSEEK_STYLE = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "n_group": 1, "topk_group": 1}
KIMI_K2 = DEEPSEEK_STYLE | {
    "model_type": "kimi_k2",
    "architectures": ["DeepseekV3ForCausalLM"],
    "auto_map": {"AutoConfig": "configuration_deepseek.DeepseekV3Config"},
    "num_hidden_layers": 61,
    "hidden_size": 7168,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "vocab_size": 163840,
    "n_routed_experts": 384,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
    "max_position_embeddings": 131072,
    "rope_theta": 50000.0,
    "rope_scaling": {"type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096}
    | {"beta_fast": 1.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0},
    "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
}
MOONLIGHT = DEEPSEEK_STYLE | {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 27,
    "hidden_size": 2048,
    "intermediate_size": 11264,
    "moe_intermediate_size": 1408,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "vocab_size": 163840,
    "q_lora_rank": None,
    "n_routed_experts": 64,
    "n_shared_experts": 2,
    "num_experts_per_tok": 6,
    "first_k_dense_replace": 1,
}
RECIPES = {
    path.stem: config_json
    for path in sorted((ROOT / "recipes" / "cluster").glob("*-*.yaml"))
    for config_json in load_config(str(path)).model.dimensions.values()
}
PUBLISHED = RECIPES | {"kimi-k2": KIMI_K2, "moonlight": MOONLIGHT}


def on_meta(config_json):
    """Transformers' language model for this config."""
    config = transformers_config(config_json, find_family(config_json["model_type"]))
    with torch.device("meta"):
        if config.model_type.startswith("qwen3_vl"):  # which has no class for text alone
            model = transformers.AutoModelForImageTextToText.from_config(config)
            del model.model.visual
            return model
        return transformers.AutoModelForCausalLM.from_config(config.get_text_config())


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_large_model_has_the_parameters_of_transformers_and_shrinks_within_its_family(name):
    model = parse_architecture(PUBLISHED[name], name)
    assert model.parameters == on_meta(PUBLISHED[name]).num_parameters()

    config_json = shrink(PUBLISHED[name])
    tiny = parse_architecture(config_json, name)
    assert tiny.parameters == on_meta(config_json).num_parameters() < 2 * tiny.vocab * tiny.hidden + 10**7
    assert (tiny.vocab, tiny.tied, tiny.context) == (model.vocab, model.tied, model.context)

    def kinds_of_tensor(architecture):
        parts = architecture.parts
        return {w.key for part in parts for w in part.weights(architecture.hidden) if not w.expert}

    assert kinds_of_tensor(tiny) == kinds_of_tensor(model)
    for layout in ("tp=4", "pp=4", "pp=2 vpp=2"):
        check_layout("actor", load_config(None, [f"actor.{key}" for key in layout.split()]).actor, tiny)


def test_every_family_has_a_tiny_model_for_the_parity_tests():
    kinds = [*tiny_models.KINDS.values(), *vision_models.KINDS.values()]
    tested = {FAMILIES[family] for family, *_ in kinds}
    assert tested == set(FAMILIES.values())


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("kind", tiny_models.KINDS)
def test_any_sharding_reads_each_element_once_and_converts_back(kind, stacked):
    model = parse_architecture(tiny_models.stated_config(kind), kind)
    model = model.with_stacked_experts() if stacked else model
    generator = torch.Generator().manual_seed(0)
    files = {name: torch.rand(shape, generator=generator) for name, shape in model.shapes.items()}
    whole = {}
    for key, weight in model.weight_mapping.items():
        rows, *columns = weight.shape
        whole[key] = torch.full((rows + 3, *columns), math.nan)  # as if padded
        axis = int(torch.randint(len(weight.shape), (), generator=generator))
        cut = int(torch.randint(weight.shape[axis], (), generator=generator)) or 1
        for start, block in zip((0, cut), whole[key].tensor_split([cut], axis), strict=True):
            offset = [start if other == axis else 0 for other in range(block.ndim)]
            read_block(weight, offset, block, lambda name, block: files[name][block])
        assert not whole[key][rows:].any()
    assert sum(weight.size for weight in model.weight_mapping.values()) == sum(
        t.numel() for t in files.values()
    )
    torch.testing.assert_close(
        dict(to_huggingface(whole.items(), model.weight_mapping)), files, atol=0, rtol=0
    )


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe", "deepseek_v3", "moonlight", "glm4_moe"])
def test_the_flops_of_the_weights_equal_torchs_count_for_transformers(kind):
    config = transformers.AutoConfig.for_model(**tiny_models.stated_config(kind))
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    theirs = transformers.AutoModelForCausalLM.from_config(config, **options)
    with FlopCounterMode(display=False) as counter:
        theirs.model(torch.arange(9)[None])
    counts = {str(op): count for op, count in counter.get_flop_counts()["Global"].items()}
    model = parse_architecture(tiny_models.stated_config(kind), kind)
    assert counts["aten.mm"] + counts.get("aten.addmm", 0) == 2 * 9 * model.products
    # Eager attention also multiplies the 36 pairs of 81 that it then masks.
    assert counts["aten.bmm"] * 45 / 81 == pytest.approx(2 * model.mixing_products(9, 9), rel=0.01)


@pytest.mark.parametrize("window", [None, 1, 3, 20])
def test_attention_flops_count_the_keys_that_each_query_sees(window):
    core = Core(heads=2, kv_heads=1, key_size=5, value_size=3, rope=Rope(()), scale=1, window=window)
    for keys in range(1, 9):
        for queries in range(1, keys + 1):
            seen = sum(min(place + 1, window or keys) for place in range(keys - queries, keys))
            assert core.products(queries, keys) == seen * 2 * (5 + 3)


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.mark.parametrize("field", ["rope_scaling", "rope_parameters"])
@pytest.mark.parametrize(
    "config_json",
    [
        {"rope_theta": 777.0},
        {"rope_theta": 777.0, "rope_scaling": None},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 777.0}},
    ],
)
def test_a_yarn_override_keeps_rope_theta_wherever_the_config_has_it(config_json, field):
    expected = tiny_models.stated_config("qwen3", rope_parameters=YARN | {"rope_theta": 777.0})
    config_json, settings = (
        tiny_models.stated_config("qwen3", **config_json),
        ModelConfig(overrides={field: YARN}),
    )
    assert parse_architecture(config_json, "", settings) == parse_architecture(expected, "")
    assert parse_architecture(apply_overrides(config_json, settings.overrides), "") == parse_architecture(
        expected, ""
    )
    assert parse_architecture(config_json, "") != parse_architecture(expected, "")


def test_an_override_scales_only_the_layers_with_full_attention():
    ropes = {"sliding_attention": {"rope_theta": 5.0}, "full_attention": {"rope_theta": 9.0, "factor": 8.0}}
    config_json = {"text_config": {"hidden_size": 8, "rope_parameters": ropes}}
    assert apply_overrides(config_json, {"text_config": {"rope_scaling": YARN}})["text_config"] == {
        "hidden_size": 8,
        "rope_parameters": ropes | {"full_attention": YARN | {"rope_theta": 9.0}},
    }


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            {"rope_scalling": YARN},
            "model.overrides.rope_scalling: is not a field .* did you mean rope_scaling",
        ),
        ({"model_type": "llama"}, "model.overrides.model_type: is not a field"),
        ({"hidden_size": -1}, "with model.overrides: hidden_size must be a positive"),
    ],
)
def test_bad_overrides_are_named(overrides, message):
    with pytest.raises(InputError, match=message):
        parse_architecture(
            tiny_models.stated_config("qwen3"), "config.json", ModelConfig(overrides=overrides)
        )


def own_family(name):
    return load_config(None, [f"model.family={ROOT}/tests/support/own_family.py:{name}"]).model


def test_a_users_family_loads_by_its_path():
    config_json = tiny_models.stated_config("llama", model_type="ernie4_5")
    with pytest.raises(InputError, match=r"is not one of .* set model.family to use your own"):
        parse_architecture(config_json, "")
    assert parse_architecture(config_json, "", own_family("Ernie")).parameters == sum(
        parameter.numel()
        for parameter in transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.for_model(**config_json)
        ).parameters()
    )
    with pytest.raises(InputError, match=r"model.family: .* is not a subclass"):
        parse_architecture(config_json, "", own_family("Mlp"))


def test_a_familys_limits_turn_a_switch_off_and_refuse_a_size():
    model = parse_architecture(tiny_models.stated_config("llama"), "", own_family("Limited"))
    actor = load_config(None, ["actor.cp=2"]).actor
    adjusted, reasons = adjust_layout("actor", actor, model)
    assert not adjusted.share_prompts and reasons == ["actor.share_prompts is off: it has a state"]
    assert adjust_layout("actor", adjusted, model) == (adjusted, [])
    with pytest.raises(InputError, match=r"actor\.cp: must be 1: it reads a row in order"):
        check_layout("actor", actor, model)


def test_describing_any_family_imports_no_megatron():
    script = """
import json, sys
from megarl.models.hf_config import parse_architecture
assert all(parse_architecture(stated, "").weight_mapping for stated in json.load(sys.stdin))
assert not {"megatron", "transformers.modeling_utils"} & sys.modules.keys()
"""
    configs = json.dumps([tiny_models.stated_config(kind) for kind in tiny_models.KINDS])
    subprocess.run([sys.executable, "-c", script], input=configs, text=True, cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("module", "names"),
    [
        ("family", ["Family"]),
        ("architecture", ["Architecture", "Layer"]),
        ("families.gemma3", ["Gemma3", "GeluMlp", "PostNorms"]),
        ("parts.attention", ["Attention", "read_core", "read_window"]),
        ("parts.core", ["Core"]),
        ("parts.mlp", ["Mlp"]),
        ("parts.part", ["Part"]),
        ("table", ["Weight", "renamed"]),
    ],
)
def test_the_names_that_a_released_manual_showed_to_family_authors_have_not_moved(module, names):
    home = importlib.import_module(f"megarl.models.{module}")
    assert {getattr(home, name).__module__ for name in names} == {home.__name__}
