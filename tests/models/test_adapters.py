"""Which adapters a model gets, how they merge, and when engines take them alone."""

import random
import re
from pathlib import Path

import pytest
import torch

from megarl.config import load_config
from megarl.config.unused_keys import keys_without_effect
from megarl.controller.runs import export
from megarl.engines.lora_serving import adapter_options, describe_lora_sync, served_lora
from megarl.errors import InputError
from megarl.models.adapters import Lora
from megarl.models.hf_config import parse_architecture
from megarl.models.table import to_huggingface
from megarl.planning.planner import Planner
from megarl.training.layout import check_layout
from megarl.training.lora_checkpoint import checksum
from tests.support import tiny_models

RELEASED = Path(__file__).parents[1] / "releases" / "0.1.0" / "live"


def architecture(kind):
    return parse_architecture(tiny_models.stated_config(kind), kind)


def configured(*settings):
    return load_config(None, ["actor.lora_rank=3", *settings])


@pytest.mark.parametrize("kind", tiny_models.KINDS)
def test_every_projection_gets_an_adapter_that_merges_alike_in_any_block(kind):
    model, rng = architecture(kind), random.Random(0)
    lora = Lora(model, rank=3, alpha=6, targets=())
    torch.manual_seed(0)
    factors = {n: torch.randn(shape) for a in lora for n, shape in zip(a.names, a.shapes(3), strict=True)}
    assert sum(map(torch.numel, factors.values())) == sum(lora.parameters(range(len(model.layers))))

    whole = {
        key: lora.merged(key, (0, 0), torch.zeros(w.shape), factors)
        for key, w in model.weight_mapping.items()
    }
    changes = dict(to_huggingface(whole.items(), model.weight_mapping))
    projections = {
        name for name in changes if re.search(r"_proj|\.w\d", name) and not re.search("bias|indexer", name)
    }
    assert {name for name, change in changes.items() if change.any()} == projections
    for adapter in lora:
        if (name := f"{adapter.module}.weight") in changes:  # else it is in a stack of experts
            a, b = (factors[name] for name in adapter.names)
            torch.testing.assert_close(changes[name], 2 * b @ a)
        key = adapter.weight.key
        rows, columns = (slice(*sorted(rng.sample(range(size + 1), 2))) for size in whole[key].shape)
        block = lora.merged(key, (rows.start, columns.start), whole[key][rows, columns] * 0, factors)
        torch.testing.assert_close(block, whole[key][rows, columns])


@pytest.mark.parametrize(
    ("kind", "targets", "modules"),
    [
        ("llama", "q_proj v_proj", "self_attn.q_proj self_attn.v_proj"),
        ("glm4_moe", "up_proj", "mlp.up_proj mlp.experts.up_proj mlp.shared_experts.up_proj"),
        ("glm4_moe", "experts.up_proj", "mlp.experts.up_proj"),
        ("gpt_oss", "gate_proj", "mlp.experts.gate_proj"),
    ],
)
def test_a_target_is_the_end_of_a_modules_name(kind, targets, modules):
    assert Lora(architecture(kind), 1, 1, tuple(targets.split())).modules == set(modules.split())


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        (
            "llama",
            "lora_targets=qproj",
            r"lora_targets: qproj matches none .* up_proj, v_proj; did you mean q_proj",
        ),
        ("llama", "lora_targets=lm_head", "lora_targets: lm_head matches none"),
        ("qwen3_moe", "lora_targets=gate", "lora_targets: gate matches none"),
        ("qwen3_5", "lora_targets=q_proj pp=4", "pipeline stage 0 would have nothing to train"),
        ("glm4_moe", "megatron.moe_shared_expert_overlap=true", r"cannot be combined with actor\.lora_rank"),
    ],
)
def test_settings_that_cannot_work_are_refused(kind, settings, message):
    config = configured(*(f"actor.{setting}" for setting in settings.split()))
    with pytest.raises(InputError, match=message):
        check_layout("actor", config.actor, architecture(kind))


def test_loras_keys_have_no_effect_without_a_rank():
    config = configured("actor.lora_alpha=8")
    assert not dict(keys_without_effect(config))
    config = config.updated({"actor.lora_rank": 0})
    assert dict(keys_without_effect(config)) == {"actor.lora_alpha": "actor.lora_rank is 0"}


@pytest.mark.parametrize(
    ("kind", "setting", "reason"),
    [
        ("llama", "rollout.sync=delta", "rollout.sync"),
        ("llama", "cluster.colocate=true", "cluster.colocate"),
        ("llama", "rollout.urls=localhost:1", "rollout.urls"),
        ("llama", "rollout.quantization=fp8", "rollout.quantization"),
        ("llama", "rollout.sglang.speculative_algorithm=EAGLE", "speculative_algorithm"),
        ("llama", "actor.lora_targets=[q_proj,k_proj]", "v_proj"),
        ("llama", "actor.lora_targets=up_proj", "gate_proj"),
        ("qwen3_moe", "rollout.tp=1", "layers"),
        ("qwen3_5", "rollout.tp=1", "layers"),
    ],
)
def test_engines_get_merged_weights_where_they_cannot_take_adapters(kind, setting, reason):
    config, model = configured(*setting.split()), architecture(kind)
    assert reason in describe_lora_sync(config, model).removeprefix("the engines get merged weights: ")
    assert served_lora(config, model) is None


def test_engines_are_started_for_the_adapters_that_they_take():
    lora = served_lora(configured("actor.lora_targets=[q_proj,v_proj,down_proj]"), architecture("qwen3"))
    options = adapter_options(lora, on_gpu=True)
    assert (options["max_lora_rank"], options["lora_target_modules"]) == (
        3,
        ["down_proj", "q_proj", "v_proj"],
    )


def test_70b_fits_one_node_only_with_lora():
    config = load_config("cluster/llama3.3-70b-lora")
    planner = Planner(parse_architecture(config.model.dimensions[config.model.path], "70B"), 8, 80)
    plan = planner.plan(config)
    assert not plan.problems and plan.placement.nodes == 1
    assert plan.stages["actor"][0].gradients == 4 * 414_187_520  # as PEFT counts them at this rank
    config = config.updated({"actor.lora_rank": 0})
    assert planner.plan(config).problems


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_checksums_of_blocks_add_up_and_notice_one_bit(dtype):
    tensor = torch.randn(6, 8, generator=torch.Generator().manual_seed(0)).to(dtype)
    whole = checksum(tensor, dtype)
    assert sum(checksum(block.contiguous(), dtype) for block in tensor.chunk(2, dim=1)) == whole
    tensor[3, 3] = tensor[3, 3].nextafter(tensor.new_tensor(9))
    assert checksum(tensor, dtype) != whole


def test_a_run_without_lora_has_no_adapter_to_export(tmp_path):
    with pytest.raises(InputError, match=r"--adapter: .* trained all weights"):
        export(RELEASED, tmp_path / "out", adapter=True)
    assert not list(tmp_path.iterdir())
