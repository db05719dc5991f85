"""No cluster recipe gets unfused attention, by Transformer Engine's real choice for the pinned cuDNN."""

import json
import subprocess
import sys

import pytest

from tests.support.transformer_engine_on_cpu import CAPABILITIES
from tests.support.workers import ROOT

# GLM-5's sparse attention uses neither kernel.
RECIPES = sorted(
    {path.stem for path in (ROOT / "recipes" / "cluster").glob("*.yaml")} - {"base", "glm5-grpo"}
)

pytestmark = [pytest.mark.workers, pytest.mark.long, pytest.mark.xdist_group("attention_backends")]


@pytest.fixture(scope="module")
def kernels():
    """By recipe and GPU, for training and forward-only passes: names such as `cuDNN 192/128`."""
    names = [f"cluster/{recipe}" for recipe in RECIPES]
    command = [sys.executable, "-W", "ignore", "-m", "tests.support.attention_backends", *names]
    found = json.loads(subprocess.check_output(command, cwd=ROOT).splitlines()[-1])
    return {recipe: found[name] for recipe, name in zip(RECIPES, names, strict=True)}


@pytest.mark.parametrize("recipe", RECIPES)
def test_every_pass_of_a_recipe_takes_the_same_fused_kernel(kernels, recipe):
    for gpu in CAPABILITIES:
        assert {name.split()[0] for name in kernels[recipe][gpu]} in ({"cuDNN"}, {"FlashAttention"}), gpu


@pytest.mark.parametrize(
    ("recipe", "a100", "h100", "b200"),
    [
        ("qwen3-8b-grpo", "FlashAttention 128/128", "cuDNN 128/128", "cuDNN 128/128"),
        ("deepseek-v3-grpo", "FlashAttention 192/192", "cuDNN 192/128", "cuDNN 192/128"),
        ("qwen3.5-35b-a3b-grpo", "FlashAttention 256/256", "cuDNN 256/256", "FlashAttention 256/256"),
        ("gpt-oss-120b-grpo", "FlashAttention 64/64", "FlashAttention 64/64", "FlashAttention 64/64"),
    ],
)
def test_cudnn_is_used_where_it_can_be_and_without_padding(kernels, recipe, a100, h100, b200):
    assert kernels[recipe] == {"A100": [a100], "H100": [h100], "B200": [b200]}
