"""Responses that are spread over two real SGLang engines, and moved between them."""

import asyncio

import pytest

from megarl.config import load_config
from megarl.controller import runs
from megarl.engines.cache_load import CacheId, Move
from megarl.engines.generation_client import EngineClient, SamplingParams
from megarl.rollout.schedule import dispatcher
from tests.support.workers import ON_CPU, launched_engines, read_metrics

pytestmark = [pytest.mark.workers, pytest.mark.long, pytest.mark.xdist_group("two-engines")]

# Beside this cap, the prompts are too long to spread, and short enough to move.
CAP = 110
PROMPTS = [[1, *(4 + (start + 7 * n) % 40 for n in range(29))] for start in range(8)]


@pytest.fixture(scope="module")
def two_engines(ray, model_folder, tmp_path_factory):
    settings = ["rollout.engines=2", "actor.replay_experts=true", "cluster.env.OMP_NUM_THREADS=1"]
    with launched_engines(model_folder("qwen3_moe"), tmp_path_factory.mktemp("logs"), *settings) as engines:
        yield engines


async def sample_unmoved_and_moved(engines):
    client = EngineClient(engines.urls[0], engines.key, retry_seconds=0)
    client.connect(engines.urls, engines.attn_dp_sizes, engine=0)
    greedy = SamplingParams(0.0, 1.0, [], routed_experts=True)

    def sample():
        return asyncio.gather(*(client.generate(greedy, prompt, CAP) for prompt in PROMPTS))

    try:
        unmoved = await sample()
        running = sample()
        while not running.done():
            [load] = (await client.report_load()).loads
            if load.running and load.used_tokens > load.running * (len(PROMPTS[0]) + 4):
                await client.move(Move(CacheId(0), CacheId(1), len(PROMPTS)))
            await asyncio.sleep(0.02)
        return unmoved, await running, client.moves
    finally:
        await client.close()


def test_a_moved_response_has_the_log_probs_and_experts_of_an_unmoved_one(two_engines):
    unmoved, moved, moves = asyncio.run(asyncio.wait_for(sample_unmoved_and_moved(two_engines), 200))
    assert moves > 0
    for expected, completion in zip(unmoved, moved, strict=True):
        assert (completion.token_ids, completion.truncated) == (expected.token_ids, expected.truncated)
        assert completion.logprobs == pytest.approx(expected.logprobs, abs=1e-4)
        assert completion.routed_experts.tolist() == expected.routed_experts.tolist()


def test_a_run_stays_on_policy_while_responses_move(
    two_engines, live_run, model_folder, tmp_path, monkeypatch
):
    monkeypatch.setenv("MEGARL_ENGINE_KEY", two_engines.key)
    monkeypatch.setattr(dispatcher, "_BALANCE_SECONDS", 0.02)  # these responses are over in a second
    settings = [
        f"model.path={model_folder('qwen3_moe')}",
        f"run={{steps: 3, dir: {tmp_path / 'run'}}}",
        f"rollout.urls=[{', '.join(two_engines.urls)}]",
        *["rollout.max_new_tokens=200", "rollout.temperature=2", "rollout.samples_per_prompt=24"],
        "actor.replay_experts=true",
    ]
    runs.train(load_config(None, [*live_run, *ON_CPU, *settings]))
    steps = read_metrics(tmp_path / "run")
    for step in steps:
        assert step["mask/num_samples"] == 48
        assert step["rollout/logprob_gap_max"] < 1e-3
        assert 0 < step["engine/cache_use"] <= step["engine/cache_use_max"] < 1
        assert 0 < step["engine/tail_fraction"] < 1
    assert sum(step["engine/moves"] for step in steps) > 0
