"""A real SGLang server with DP attention and expert parallelism, as the largest recipes have them."""

import asyncio

import pytest
import torch

from megarl.config import load_config
from megarl.controller import runs
from megarl.engines.cache_load import cache_ids
from megarl.engines.generation_client import EngineClient, SamplingParams
from megarl.sync.broadcast_sync import BroadcastSync
from tests.support import tiny_models
from tests.support.workers import ON_CPU, launched_engines, read_metrics

pytestmark = pytest.mark.workers

PROMPTS = [[1, 9, 12, 30, 7, 22, 3], [1, 40, 41, 5], [1, 17, 8, 50, 33, 21, 6, 14, 29]]
SETTINGS = ["rollout.tp=2", "rollout.sglang={attn_dp_size: 2, ep_size: 2}", "actor.replay_experts=true"]


def sample_groups(engines):
    """Returns, for each prompt, its group's completions."""

    async def run():
        client = EngineClient(engines.urls[0], engines.key, retry_seconds=0)
        client.connect(engines.urls, [2], engine=0)

        async def group(prompt):
            generate = client.for_group(SamplingParams(1.0, 1.0, [], routed_experts=True), 3)
            return await asyncio.gather(*(generate(prompt, 4 + 3 * sample) for sample in range(3)))

        try:
            groups = await asyncio.wait_for(asyncio.gather(*map(group, PROMPTS)), 60)
            assert sorted(load.cache for load in (await client.report_load()).loads) == cache_ids([2])
            return groups
        finally:
            await client.close()

    return asyncio.run(run())


@torch.no_grad()
def check_against_transformers(groups, folder):
    model, chosen = tiny_models.load_model(folder), {}
    for number, layer in enumerate(model.model.layers):
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts.register_forward_pre_hook(lambda _, args, n=number: chosen.update({n: args[1]}))
    for prompt, completions in zip(PROMPTS, groups, strict=True):
        for completion in completions:
            expected = tiny_models.logprobs(model, prompt, completion.token_ids, 1.0)
            assert completion.logprobs == pytest.approx(expected.tolist(), abs=1e-3)
            tokens = len(prompt) + len(completion.token_ids) - 1
            reported = torch.as_tensor(completion.routed_experts).view(tokens, len(model.model.layers), -1)
            assert chosen
            for number, experts in chosen.items():
                assert reported[:, number].sort().values.tolist() == experts[:tokens].sort().values.tolist()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "glm_moe_dsa"])
def test_syncs_log_probs_and_experts_are_right_on_every_rank(ranks, model_folder, tmp_path, kind):
    with launched_engines(model_folder(kind), tmp_path, *SETTINGS, for_training=True) as engines:
        for version in (1, 2):
            folder = model_folder(kind, version)
            sync = BroadcastSync(ranks.start(folder).workers, engines, None, 1)
            sync.connect()
            sync.update_weights(version)
            sync.disconnect()
            groups = sample_groups(engines)
            assert {completion.weight_version for group in groups for completion in group} == {version}
            check_against_transformers(groups, folder)


@pytest.mark.slow
def test_a_colocated_run_keeps_engine_and_actor_in_step(ray, live_run, model_folder, tmp_path):
    run = tmp_path / "run"
    settings = [
        f"model.path={model_folder('qwen3_moe')}",
        "cluster.colocate=true",
        "actor.dp=2",
        "actor.ep=2",
    ]
    runs.train(load_config(None, [*live_run, *ON_CPU, *SETTINGS, *settings, f"run={{steps: 3, dir: {run}}}"]))
    # Each step changes the weights a lot, and the actor routes each token as the engine reports it.
    assert [step["rollout/logprob_gap"] < 1e-4 for step in read_metrics(run)] == [True] * 3
    log = (run / "logs" / "engine-0.log").read_text()
    assert all(f"DP{rank} TP{rank} EP{rank}] Prefill batch" in log for rank in (0, 1))
