"""The plan of an engine's GPUs, against figures worked out by hand from the published models."""

import pytest

from megarl.config import load_config
from megarl.engines import engine_checks, server_args
from megarl.planning.engine_memory import colocated_sync_bytes
from megarl.planning.planner import Planner, configured_architecture
from megarl.planning.trainer_memory import GIB

DEEPSEEK, QWEN_MOE, QWEN_HYBRID = "deepseek-v3-grpo", "qwen3-235b-a22b-grpo", "qwen3.5-35b-a3b-grpo"


@pytest.fixture(autouse=True)
def without_sglangs_parser(monkeypatch):
    monkeypatch.setattr(engine_checks, "check_options", lambda config: None)


def configured(recipe, *overrides):
    return load_config(f"cluster/{recipe}", list(overrides))


def planned(recipe, *overrides):
    config = configured(recipe, *overrides)
    return Planner(configured_architecture(config.model), 8, 80).plan(config)


@pytest.mark.parametrize(
    ("recipe", "bytes_per_token", "copies"), [(DEEPSEEK, 61 * 576 * 2, 2), (QWEN_MOE, 94 * 4 * 256 * 2, 1)]
)
def test_dp_attention_gives_the_largest_recipes_room_for_a_whole_step(recipe, bytes_per_token, copies):
    plan = planned(recipe)
    engine, plain = plan.engine, planned(recipe, "rollout.sglang.attn_dp_size=1").engine
    assert not plan.problems
    assert 16 * engine.kv_cache == copies * engine.kv_tokens * bytes_per_token
    assert plain.kv_tokens < engine.step_tokens <= engine.kv_tokens


def test_dp_attention_copies_the_weights_of_attention_and_the_embedding():
    attention = 94 * 4096 * 128 * (2 * 64 + 2 * 4)
    plain = planned(QWEN_MOE, "rollout.sglang.attn_dp_size=1").engine.weights
    assert plain == pytest.approx(2 * 235_093_634_560 / 16, rel=0.01)
    more = 2 * (attention + 151936 * 4096) * (1 / 4 - 1 / 16)
    assert planned(QWEN_MOE).engine.weights == pytest.approx(plain + more, abs=2)


def test_a_sample_must_fit_the_cache_of_one_attention_rank():
    plan = planned(DEEPSEEK, "rollout.sglang.mem_fraction_static=0.612")
    assert plan.engine.kv_tokens > 10240 and "one sample may take 10240" in plan.problems[0]


def test_recurrent_states_take_their_share_of_the_cache():
    engine = planned(QWEN_HYBRID).engine
    assert engine.state_cache / (engine.state_cache + engine.kv_cache) == pytest.approx(0.9 / 1.9, abs=0.001)
    state = 30 * (32 * 128 * 128 * 4 + 3 * 8192 * 2) // 4  # a sequence's, on one of four ranks
    assert (engine.state_samples, engine.step_samples) == (engine.state_cache // state // 5, 512)
    [problem] = planned(QWEN_HYBRID, "rollout.sglang.max_mamba_cache_size=4").problems
    assert "not even one sample's recurrent states" in problem
    assert planned(QWEN_MOE).engine.state_samples is None


def test_a_colocated_engine_leaves_room_for_what_the_actor_cannot_offload():
    def fraction(recipe, *overrides, **gpu):
        config = configured(recipe, *overrides)
        return server_args.server_options(config, on_gpu=True, **gpu).get("mem_fraction_static")

    # Of 80 GiB, SGLang wants 13.1 for itself; the actor keeps a context of 2, and three communicators.
    assert fraction("qwen3-8b-grpo") == planned("qwen3-8b-grpo").engine.mem_fraction_static == 0.79
    assert fraction("qwen3-8b-grpo", gpu_bytes=141 * GIB) == 0.88
    assert fraction(DEEPSEEK) < fraction(DEEPSEEK, "actor.deep_ep=false")
    assert fraction("qwen3-8b-grpo", "rollout.sglang.mem_fraction_static=0.5") == 0.5
    assert fraction("llama3.3-70b-grpo") is None  # on GPUs of its own, SGLang chooses
    [problem] = planned(DEEPSEEK, "rollout.sglang.mem_fraction_static=0.85").problems
    assert problem.startswith("rollout.sglang.mem_fraction_static: with what the actor cannot offload")


def test_a_colocated_sync_holds_two_rounds_of_every_stages_bucket():
    """A layer's experts are two tensors in gpt-oss, each larger than a bucket."""
    config = configured("gpt-oss-120b-grpo")
    down = 2 * 128 * 2880 * 2880
    shared, gathering = 4 * (2 * down + down), 2 * 2 * down
    assert colocated_sync_bytes(config, configured_architecture(config.model)) == shared + gathering
    [problem] = planned("gpt-oss-120b-grpo", "actor.pp=6", "cluster.nodes=12").problems
    assert problem.startswith("rollout.tp: in a sync")
