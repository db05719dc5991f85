import json
from dataclasses import replace

import pytest

from megarl.cli.plan import plan
from megarl.config import load_config
from megarl.engines import engine_checks
from megarl.errors import InputError
from megarl.planning.planner import configured_architecture
from megarl.planning.trainer_memory import kept_per_token, resident_graph_bytes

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


@pytest.fixture(autouse=True)
def without_sglangs_parser(monkeypatch):
    """SGLang's parser takes seconds to import. tests/engines/test_gpu_launches.py runs it on the recipes."""
    monkeypatch.setattr(engine_checks, "check_options", lambda config: None)


def test_a_middle_stage_and_an_engine_match_figures_worked_out_by_hand(planned):
    roles = planned(LLAMA)["roles"]
    layer = (2 * 8192 * 8192 + 2 * 1024 * 8192 + 3 * 28672 * 8192) // 4 + 2 * 8192
    expected = {"weights": 2 * 20 * layer, "gradients": 4 * 20 * layer, "optimizer": 12 * 20 * layer // 2}
    assert roles["actor"]["stages"][1].items() >= expected.items()
    assert (roles["actor"]["nodes"], roles["engines"]["nodes"]) == ([0, 1, 2, 3], [4, 5, 6, 7])
    norms = 80 * 2 * 8192  # which every rank has whole
    cache = 0.81 * 78 * 2**30 - 2 * (norms + (70_553_706_496 - norms) // 8)
    assert roles["engines"]["kv_tokens"] == pytest.approx(cache // (80 * 2 * 128 * 2), abs=1)
    assert roles["engines"]["step_tokens"] == 128 // 4 * (2048 + 16 * 8192)


def test_sharing_prompts_adds_one_kernel_calls_keys_and_their_gradients(planned):
    def activations(shares):
        roles = planned("cluster/deepseek-v3-grpo", f"actor.share_prompts={shares}")["roles"]
        return roles["actor"]["stages"][1]["activations"]

    keys_and_values = 10240 * 128 // 4 * (192 + 128) * 2
    assert activations("true") - activations("false") == pytest.approx(2 * keys_and_values, abs=1)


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


def test_a_node_saves_and_resumes_the_70b_recipe_within_its_own_shards(planned):
    """Each of a node's 8 ranks optimizes a 32nd of the model: 2 bytes of weight, and 12 of state."""
    own_shards = 8 * 70_553_706_496 / 32 * 14
    assert own_shards <= planned(LLAMA)["host_memory"]["checkpoint"] <= 1.25 * own_shards


def test_cpu_adam_takes_the_state_off_the_gpu(planned):
    def stage(*settings):
        result = planned(LLAMA, "actor.optimizer_offload=false", "rollout.sync=full", *settings)
        return result["roles"]["actor"]["stages"][1]

    plain, on_host = stage(), stage("actor.cpu_adam=true")
    assert (plain["host"], on_host["optimizer"]) == (0, 0) and on_host["host"] > plain["optimizer"]


def test_auto_recomputes_the_least_that_fits(planned):
    def chosen(memory):
        actor = planned("cluster/qwen3-8b-grpo", f"cluster.gpu_memory_gb={memory}")["roles"]["actor"]
        return actor["recompute"], actor["recompute_layers"], actor["stages"][0]

    assert chosen(141)[0] == "none" and chosen(43)[0] == "full"
    kind, layers, stage = chosen(60)
    assert kind == "layers" and stage["peak"] + 0.2 * stage["activations"] <= 0.9 * 60 * 2**30
    fewer = ["actor.recompute=layers", f"actor.recompute_layers={layers - 1}"]
    stage = planned("cluster/qwen3-8b-grpo", *fewer)["roles"]["actor"]["stages"][0]
    assert stage["peak"] + 0.2 * stage["activations"] > 0.9 * 60 * 2**30


@pytest.mark.parametrize("recipe", ["cluster/gpt-oss-120b-grpo", "cluster/qwen3.5-35b-a3b-grpo"])
def test_a_ranks_experts_are_planned_for_twice_their_even_share(recipe):
    """Without expert parallelism, a rank has all experts, and gets exactly its own tokens."""
    config = load_config(recipe, ["actor.recompute=none"])
    model = configured_architecture(config.model)

    def with_top_k(top_k):
        def change(part):
            return replace(part, top_k=top_k) if part == model.experts else part

        return replace(model, layers=tuple(tuple(map(change, layer)) for layer in model.layers))

    whole = config.actor.updated({"ep": 1})
    assert kept_per_token(config.actor, model) == kept_per_token(whole, with_top_k(2 * model.experts.top_k))


def test_graphs_count_only_where_a_colocated_engine_cannot_free_them():
    breakable = "rollout.sglang.cuda_graph_backend_prefill=breakable"
    assert resident_graph_bytes(load_config("cluster/qwen3-8b-grpo")) == 0
    assert resident_graph_bytes(load_config(LLAMA, [breakable])) == 0
    assert resident_graph_bytes(load_config("cluster/qwen3-8b-grpo", [breakable])) > 12 * 2**30


def test_the_plan_reads_the_data(planned, tmp_path):
    assert "no such file" in planned(LLAMA)["data"][0]
    (tmp_path / "train.jsonl").write_text('{"prompt": "1 + 1?", "answer": 2}\n{"prompt": \n')
    with pytest.raises(InputError, match=r"train\.jsonl, line 2"):
        plan(LLAMA, [f"data.train={tmp_path / 'train.jsonl'}"])


def test_the_plan_as_text_shows_its_choice_and_the_hosts_memory(capsys, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    plan(LLAMA)
    text = capsys.readouterr().out
    assert "vpp=2 dp=2 recompute=layers recompute_layers=" in text and "more to save or resume" in text
    assert "cache holds 1,225,544 tokens; its share of a step needs up to 4,259,840" in text


def test_a_host_with_too_little_memory_is_named(planned):
    assert "a node needs 508 GiB" in planned(LLAMA, "cluster.host_memory_gb=256")["problems"][0]
