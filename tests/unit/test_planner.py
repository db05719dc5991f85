import json

import pytest

from megarl.cli.plan import plan
from megarl.errors import InputError

LLAMA, QWEN_MOE = "cluster/llama3.3-70b-grpo", "cluster/qwen3-235b-a22b-grpo"


@pytest.fixture
def planned(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # so that the command's own setting is undone

    def planned(recipe, *overrides):
        try:
            plan(recipe, list(overrides), json=True)
        except InputError as error:
            result = json.loads(capsys.readouterr().out)
            assert not result["fits"] and result["problems"][0] == str(error)
            return result
        return json.loads(capsys.readouterr().out)

    return planned


def test_a_middle_stage_and_an_engine_worked_by_hand(planned):
    roles = planned(LLAMA)["roles"]
    layer = (2 * 8192 * 8192 + 2 * 1024 * 8192 + 3 * 28672 * 8192) // 4 + 2 * 8192
    expected = {"weights": 2 * 20 * layer, "gradients": 4 * 20 * layer, "optimizer": 12 * 20 * layer // 2}
    assert roles["actor"]["stages"][1].items() >= expected.items()
    assert (roles["actor"]["nodes"], roles["engines"]["nodes"]) == ([0, 1, 2, 3], [4, 5, 6, 7])
    cache = 64 * 2**30 - 2 * 70_553_706_496 // 8
    assert roles["engines"]["kv_tokens"] == cache // (80 * 2 * 128 * 2)


@pytest.mark.parametrize(
    ("recipe", "overrides", "problem"),
    [
        (LLAMA, "actor.tp=3", "actor.tp: 3 does not divide"),
        (LLAMA, "actor.pp=1 actor.vpp=1", "actor: stage 0 needs"),
        (LLAMA, "actor.recompute=none", "actor: stage 0 needs"),
        (LLAMA, "rollout.tp=2", "rollout.tp: beside 65.7 GiB"),
        (LLAMA, "cluster.nodes=4", "the layout needs 48 GPUs"),
        (QWEN_MOE, "actor.first_stage_layers=null actor.last_stage_layers=null", "8 does not divide the 94"),
        (QWEN_MOE, "actor.ep=2", "actor: stage"),
    ],
)
def test_what_does_not_fit_is_named_and_every_suggestion_fits(planned, recipe, overrides, problem):
    result = planned(recipe, *overrides.split())
    assert problem in result["problems"][0] and result["suggestions"]
    for suggestion in result["suggestions"]:
        assert planned(recipe, *overrides.split(), *suggestion.split())["fits"], suggestion
