"""The planner against real Megatron: models built on the meta device, and the memory of small ranks."""

import json
import subprocess
import sys

import pytest

from megarl.models.hf_config import read_architecture
from megarl.planning.trainer_memory import trainer_memory
from tests.support.workers import ROOT, layout_keys

pytestmark = pytest.mark.workers

# As published with the models, or as transformers counts them: see tests/models/test_families.py.
PARAMETERS = {
    "llama3.3-70b-grpo": 70_553_706_496,
    "llama3.3-70b-lora": 70_553_706_496,
    "llama3.3-70b-ppo": 70_553_706_496,
    "qwen2.5-72b-dapo": 72_706_203_648,
    "overlong-72b": 72_706_203_648,
    "qwen3-235b-a22b-grpo": 235_093_634_560,
    "qwen3-vl-235b-a22b-grpo": 235_093_634_560,  # a frozen tower is not counted
    "deepseek-v3-grpo": 671_026_404_352,
    "minimax-m2-grpo": 228_689_748_992,
    "glm5-grpo": 743_911_199_232,
    "glm4.5-air-dapo": 106_852_245_504,
    "gpt-oss-120b-grpo": 116_829_156_672,
    "qwen3.5-35b-a3b-grpo": 34_660_610_688,
    "qwen3-8b-grpo": 8_190_735_360,
    "qwen2.5-1.5b-grpo": 1_543_714_304,
    "vision": 162_974_016,
    "sums": 378_528,
    "sums-warm-up": 378_528,
}
SMOLLM2 = 134_515_008
PLAN_EACH = "import sys; from megarl.cli.plan import plan; [plan(r, [], True, True) for r in sys.argv[1:]]"


def test_every_recipe_fits_and_rehearses():
    recipes = [path for path in sorted((ROOT / "recipes").rglob("*.yaml")) if path.stem != "base"]
    output = subprocess.check_output([sys.executable, "-c", PLAN_EACH, *recipes], text=True)
    for recipe, plan in zip(recipes, map(json.loads, output.splitlines()), strict=True):
        assert plan["fits"] and plan["parameters"] == PARAMETERS.get(recipe.stem, SMOLLM2), recipe.stem
        assert plan["rehearsed"]["actor"][-1] == plan["roles"]["actor"]["layout"]["pp"] - 1


@pytest.mark.parametrize(
    ("kind", "dtype", "role", "layout"),
    [
        ("llama", "float32", "actor", "dp=2"),
        ("llama", "bfloat16", "actor", "tp=2 pp=2"),
        ("qwen2", "bfloat16", "actor", "pp=3 first_stage_layers=1 last_stage_layers=1"),
        ("qwen3", "bfloat16", "critic", "pp=2 vpp=2 cp=2"),
        ("qwen3_moe", "bfloat16", "actor", "tp=2 dp=2 ep=2"),
        ("deepseek_v3", "bfloat16", "actor", "tp=2 pp=2 vpp=2 ep=2"),
    ],
)
def test_planned_bytes_are_within_2_percent_of_real_ranks(
    ranks, model_folder, batch, kind, dtype, role, layout
):
    folder = model_folder(kind, hidden_size=128, intermediate_size=256, vocab_size=500)
    settings = [
        f"model.dtype={dtype}",
        *layout_keys(layout, role),
        *["algorithm.estimator=gae"] * (role == "critic"),
    ]
    trainer = ranks.start(folder, *settings, role=role)
    if role == "actor":
        trainer.update(batch, 1)
    held = trainer.workers.call("bytes_held")
    stages = trainer_memory(trainer.config, role, read_architecture(folder), len(held))
    for rank, real in enumerate(held):
        stage = stages[rank * len(stages) // len(held)]
        assert {name: getattr(stage, name) for name in real} == pytest.approx(real, rel=0.02)


CHECK_EACH = """
import sys
from megarl.cli.plan import plan
from megarl.errors import InputError
for setting in sys.argv[1:]:
    try:
        plan("cluster/qwen3-235b-a22b-grpo", setting.split(), json=True)
    except InputError as error:
        print(error)
"""


def test_the_plan_checks_megatrons_keys_without_a_gpu():
    precision_aware = "actor.megatron.use_precision_aware_optimizer=true"
    answers = {
        "actor.megatron.adam_eps=1e-15": '"fits": true',
        f"actor.cpu_adam=false {precision_aware} actor.megatron.exp_avg_dtype=bf16": '"fits": true',
        "actor.megatron.moe_permute_fusoin=true": "did you mean moe_permute_fusion?",
        "actor.recompute=selective actor.megatron.recompute_modules=[ffn]": "Invalid choices",
    }
    output = subprocess.check_output([sys.executable, "-c", CHECK_EACH, *answers], text=True)
    for line, expected in zip(output.splitlines(), answers.values(), strict=True):
        assert expected in line
