"""Real SGLang servers: sampling, weight sync, and whole runs through the controller."""

import asyncio
import http.client
import json
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import pytest
import torch

from megarl.analysis.replay import replay_rollouts
from megarl.batch import Batch
from megarl.batch.rollout_files import read_rollouts
from megarl.cli.sweep import sweep
from megarl.config import load_config
from megarl.config.loading import dump_config
from megarl.controller import runs
from megarl.data import Prompt, PromptCursor, load_prompts
from megarl.engines.cache_load import CacheId
from megarl.engines.endings import Ending, EndingFinder
from megarl.engines.external_servers import check_can_train, check_weights_complete, usable_sync_mode
from megarl.engines.generation_client import EngineClient, SamplingParams
from megarl.engines.launcher import KEY_VARIABLE
from megarl.engines.teacher_client import TeacherServer
from megarl.errors import InputError, RunError
from megarl.models.hf_config import read_architecture
from megarl.rollout.groups import GroupSampler
from megarl.sync.broadcast_sync import BroadcastSync
from megarl.sync.colocated_sync import release_memory_occupation
from megarl.training.hf_export import export_weights
from tests.support import openai_agent, tiny_models, user_code
from tests.support.workers import (
    ON_CPU,
    launched_engines,
    layout_keys,
    read_metrics,
    write_prompts,
)
from tests.training.test_checkpoints import save

pytestmark = pytest.mark.workers

PROMPT = [1, 9, 12, 30, 7, 22, 3]
# About 25 MB each, in tensors of at most 1 MiB.
DENSE = {"intermediate_size": 8192, "num_hidden_layers": 8}
MOE = {"num_experts": 32, "moe_intermediate_size": 512}


@pytest.fixture(scope="module")
def engines(ray, model_folder, tmp_path_factory):
    folder, logs = model_folder("llama", **DENSE), tmp_path_factory.mktemp("logs")
    with launched_engines(folder, logs, "rollout.sglang.context_length=256", "rollout.sync=delta") as engines:
        engines.sync_mode = "full"  # it has the loader, for the tests that want it
        yield engines


def sample(engines, count, max_tokens, temperature=1.0, stop=(), engine=0, prompt=PROMPT, **options):
    async def run():
        client = EngineClient(engines.urls[engine], engines.key, retry_seconds=0, adapter=engines.adapter)
        sampling = SamplingParams(temperature, 1.0, list(stop), **options)
        try:
            requests = (client.generate(sampling, prompt, max_tokens) for _ in range(count))
            return await asyncio.wait_for(asyncio.gather(*requests), 300)  # a client waits for a dead engine
        finally:
            await client.close()

    return asyncio.run(run())


@torch.no_grad()
def gaps(completions, folder, temperature=1.0):
    model = tiny_models.load_model(folder)
    return [
        (tiny_models.logprobs(model, PROMPT, c.token_ids, temperature) - torch.tensor(c.logprobs)).abs()
        for c in completions
    ]


def test_completions_are_what_the_model_gives(engines, model_folder):
    completions = sample(engines, 48, 30, temperature=1.5)
    assert torch.cat(gaps(completions, model_folder("llama", **DENSE), 1.5)).max() < 1e-3
    assert {c.truncated for c in completions} == {True, False}
    for completion in completions:
        assert completion.truncated == (completion.token_ids[-1] != tiny_models.EOS)
        assert len(completion.token_ids) == 30 or not completion.truncated
    long = [tuple(c.token_ids) for c in completions if len(c.token_ids) > 8]
    assert len(set(long)) == len(long) > 8


def test_one_conversation_gives_the_same_rows_through_every_client(engines, model_folder, tmp_path):
    folder = openai_agent.with_calls(model_folder("llama", **DENSE), tmp_path / "model", words=range(30, 60))
    agent = openai_agent.__file__.replace("openai_agent", "unconfigured_agents")
    kinds = ["openai-agents", "chat", "previous_response_id", "messages streamed"]
    config = load_config(
        None, [f"model.path={folder}", f"rollout.agent={agent}:run", "rollout.max_new_tokens=100"]
    )

    async def run():
        sampler, client = GroupSampler(config, 100), EngineClient(engines.urls[0], engines.key)
        greedy = client.for_group(SamplingParams(0.0, 1.0, []), 1)

        async def episodes(kind):
            prompts = [Prompt([{"role": "user", "content": f"w{i}"}], data_source=kind) for i in (10, 11, 12)]
            return Batch.cat([await sampler.run_group(prompt, 0, 1, greedy) for prompt in prompts])

        try:
            return [await episodes(kind) for kind in kinds]
        finally:
            await sampler.close()
            await client.close()

    first, *others = asyncio.run(run())
    assert first.error == [""] * 3 and first.turns.max() > 1
    for other in others:
        assert other.error == first.error
        for name in ("prompt_ids", "response_ids", "response_mask"):
            assert getattr(other, name).tolist() == getattr(first, name).tolist()
        assert (other.logprobs.values - first.logprobs.values)[first.response_mask.values].abs().max() < 1e-3


@torch.no_grad()
def test_top_k_limits_the_choice_and_leaves_the_log_probs_whole(engines, model_folder):
    folder = model_folder("llama", **DENSE)
    completions, model = sample(engines, 16, 12, temperature=3, top_k=3), tiny_models.load_model(folder)
    places = set()
    for completion in completions:
        everything = tiny_models.distributions(model, PROMPT, completion.token_ids)
        chosen = everything.gather(1, torch.tensor(completion.token_ids)[:, None])
        places |= set((everything > chosen).sum(1).tolist())
    assert places == {0, 1, 2}
    assert torch.cat(gaps(completions, folder, 3)).max() < 1e-3


def test_the_engine_decodes_a_stop_string_that_spans_an_abort(engines):
    async def find():
        client = EngineClient(engines.urls[0], engines.key)
        try:
            finder = EndingFinder(["w9 <s> w10"], [], lambda rows: client._detokenize(CacheId(0), rows))
            return await finder.across_parts([8, 9], [1, 10, 11])
        finally:
            await client.close()

    assert asyncio.run(find()) == Ending(2, "w9 <s> w10")


def test_a_stop_string_ends_a_completion_and_keeps_its_tokens(engines):
    stops = [f"w{i}" for i in range(40, 60)]
    stopped = [c for c in sample(engines, 16, 30, stop=stops) if c.stop_string]
    assert stopped
    assert all(tiny_models.WORDS[c.token_ids[-1]] == c.stop_string and not c.truncated for c in stopped)


def test_a_further_stop_token_ends_a_completion_as_the_eos_does(engines):
    stops = list(range(40, 60))
    completions = sample(engines, 16, 30, stop_token_ids=stops)
    assert not any(set(c.token_ids[:-1]) & set(stops) for c in completions)
    stopped = [c for c in completions if c.token_ids[-1] in stops]
    assert stopped and not any(c.truncated or c.stop_string for c in stopped)


def test_a_served_teacher_reveals_its_stop_tokens(engines, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, engines.key)
    teacher = TeacherServer(engines.urls[0], 60, retries=False)
    assert teacher.stop_tokens_among(range(5)) == {tiny_models.EOS}


def test_the_engine_grants_its_stated_capacity_and_its_own_cut_is_no_truncation(engines):
    prompt = [7] * (engines.max_request_tokens - 5)
    assert {len(c.token_ids) for c in sample(engines, 8, 5, prompt=prompt) if c.truncated} == {5}
    with pytest.raises(RunError, match="cut a response at 5 of 6 tokens"):
        sample(engines, 8, 6, prompt=prompt)


def test_an_aborted_completion_goes_on_from_its_tokens(engines):
    unbroken = sample(engines, 1, 200, temperature=0)[0]
    with ThreadPoolExecutor() as pool:
        running, aborts = pool.submit(sample, engines, 1, 200, 0), 0
        while not running.done():
            time.sleep(0.1)
            engines.post("abort_request", abort_all=True)
            aborts += 1
    assert aborts > 1
    assert running.result()[0].token_ids == unbroken.token_ids
    assert running.result()[0].logprobs == pytest.approx(unbroken.logprobs, abs=1e-3)


def check_sync(ranks, engines, folder, layout):
    """Every tensor differs from the engine's, and the engine has the prompt in its cache."""
    assert torch.cat(gaps(sample(engines, 4, 8), folder)).mean() > 0.3
    actor = ranks.start(folder, "rollout.sync_bucket_mb=1", *layout_keys(layout))
    sync = BroadcastSync(actor.workers, engines, None, actor.role_config.pp)
    sync.connect()
    actor.workers.call("watch_memory")
    sync.update_weights(7)
    assert max(actor.workers.call("extra_memory")) < 8 * 2**20
    sync.disconnect()
    for engine in range(len(engines.urls)):
        completions = sample(engines, 8, 16, engine=engine)
        assert torch.cat(gaps(completions, folder)).max() < 1e-3
        assert {c.weight_version for c in completions} == {7}


@pytest.mark.parametrize(("layout", "seed"), [("tp=2 pp=2", 1), ("", 2), ("pp=2 vpp=2 dp=2", 3)])
def test_sync_replaces_every_tensor_in_bounded_memory(ranks, engines, model_folder, layout, seed):
    check_sync(ranks, engines, model_folder("llama", seed, **DENSE), layout)


def digests(engines):
    """SGLang's own SHA-256 of each tensor of each rank."""
    replies = (
        engines._request("POST", url, "weights_checker", {"action": "checksum"}) for url in engines.urls
    )
    return [rank["checksums"] for reply in replies for rank in reply.json()["ranks"]]


def connected(actor, engines, mode):
    with mock.patch.object(engines, "sync_mode", mode):
        sync = BroadcastSync(actor.workers, engines, None, actor.role_config.pp)
    sync.connect()
    return sync


def check_deltas(ranks, engines, folder, layout, *settings):
    """Sparse, empty and dense changes leave the engines with the bits that a full sync gives them."""
    actor = ranks.start(folder, "rollout.sync_bucket_mb=4", *layout_keys(layout), *settings)
    sync = connected(actor, engines, "delta")
    sync.update_weights(0)
    whole, history = sync.bytes_sent, [digests(engines)]
    assert whole <= sum(actor.workers.call("bytes_remembered")) < 1.1 * whole  # the vocabulary is padded
    for version, (share, least, most) in enumerate([(0.9, 0.99, 1), (0, 0, 0.01), (0.02, 0.01, 0.1)], 1):
        actor.workers.call("nudge", version, share)
        sync.update_weights(version)
        assert least * whole < sync.bytes_sent <= most * whole
        history.append(digests(engines))
    assert history[0] != history[1] == history[2] != history[3]
    assert {c.weight_version for c in sample(engines, 1, 2)} == {3}
    sync.disconnect()
    sync.connect()  # as for a new engine
    sync.update_weights(4)
    assert sync.bytes_sent == whole and digests(engines) == history[3]
    sync.disconnect()


def test_a_delta_gives_the_bits_of_a_full_sync(ranks, engines, model_folder):
    check_deltas(ranks, engines, model_folder("llama", **DENSE), "tp=2 pp=2 vpp=2")


@pytest.mark.long
def test_deltas_in_bfloat16_reach_experts_on_two_engine_ranks(ranks, model_folder, tmp_path):
    folder = model_folder("qwen3_moe", moe_intermediate_size=64)
    with launched_engines(folder, tmp_path, "model.dtype=bfloat16", "rollout.tp=2") as engines:
        assert engines.sync_mode == "auto"
        check_deltas(ranks, engines, folder, "pp=2 dp=2 ep=2", "model.dtype=bfloat16")
        check_failure_of_the_second_rank(ranks.start(folder, "model.dtype=bfloat16"), engines)


def check_failure_of_the_second_rank(actor, engines):
    """The engine is told that a tensor has only the rows of its first rank."""
    sync = connected(actor, engines, "full")
    deliver = sync._deliver_buckets

    def deliver_half(messages, fields):
        for manifest in messages[0]:
            place = manifest["names"].index("model.layers.0.self_attn.q_proj.weight")
            rows, columns = manifest["shapes"][place]
            manifest["shapes"][place : place + 1] = [[rows // 2, columns]] * 2
            manifest["dtypes"].insert(place, "bfloat16")
            manifest["names"].insert(place + 1, "model.layers.0.self_attn.rotary_emb.inv_freq")  # ignored
        deliver(messages, fields)

    sync._deliver_buckets = deliver_half
    with pytest.raises(RunError, match="rank 1: Failed to update parameter"):
        sync.update_weights(5)
    sync.disconnect()


def script_times(sync, **seconds):
    record = sync._chooser.record
    sync._chooser.record = lambda kind, measured: record(kind, seconds[kind])


@pytest.mark.parametrize(("delta_seconds", "kinds"), [(1, "ffddd"), (3, "ffddf")])
def test_auto_tries_both_kinds_and_keeps_a_snapshot_only_for_deltas(
    ranks, engines, model_folder, delta_seconds, kinds
):
    actor = ranks.start(model_folder("llama", **DENSE))
    sync, sent = connected(actor, engines, "auto"), []
    script_times(sync, full=2, delta=delta_seconds)
    for version in range(len(kinds)):
        actor.workers.call("nudge", version, 0.01)
        sync.update_weights(version)
        sent.append(sync.bytes_sent)
    sync.disconnect()
    assert "".join("f" if size == sent[0] else "d" for size in sent) == kinds and max(sent) == sent[0]
    assert bool(actor.workers.call_one(0, "bytes_remembered")) == (kinds[-1] == "d")


def test_memory_is_released_while_abandoned_requests_run(engines):
    """SGLang asserts that it is idle, and takes seconds to notice that a client has left."""
    client = http.client.HTTPConnection(engines.urls[0].removeprefix("http://"))
    body = {"input_ids": [PROMPT] * 32, "sampling_params": {"max_new_tokens": 240, "ignore_eos": True}}
    headers = {"Authorization": f"Bearer {engines.key}", "Content-Type": "application/json"}
    client.request("POST", "/generate", json.dumps(body), headers)
    while not is_decoding(engines):
        time.sleep(0.01)
    client.close()
    release_memory_occupation(engines)
    engines.post("resume_memory_occupation")
    engines.post("continue_generation")
    assert not engines.find_dead() and sample(engines, 1, 2)[0].token_ids


@pytest.mark.parametrize("mode", ["auto", "delta"])
def test_an_engine_that_has_drifted_gets_all_weights(ranks, engines, model_folder, caplog, mode):
    sync = connected(ranks.start(model_folder("llama", **DENSE)), engines, mode)
    script_times(sync, full=2, delta=1)
    sync.update_weights(0)
    whole, right = sync.bytes_sent, digests(engines)
    sync.update_weights(0)  # under auto, the last full one

    def spoil_one_tensor_and_push():
        others = [name for name in right[0] if name != "model.norm.weight"]
        engines.post("weights_checker", action="reset_tensors", skip_tensor_list=others)
        assert digests(engines) != right
        sync.update_weights(1)

    spoil_one_tensor_and_push()
    assert "1 tensor(s) of a delta failed their checksum, first model.norm.weight" in caplog.text
    assert sync.bytes_sent > whole and digests(engines) == right
    if mode == "delta":
        with pytest.raises(RunError, match="twice in a row"):
            spoil_one_tensor_and_push()
    else:
        spoil_one_tensor_and_push()
        sync.update_weights(2)
        assert sync.bytes_sent == whole and digests(engines) == right
    sync.disconnect()
    if mode == "delta":
        model_info = engines._request("GET", engines.urls[0], "model_info").json()
        with pytest.raises(InputError, match="holds a mix of two steps' weights"):
            check_weights_complete(engines.urls[0], model_info)
        engines.post("update_weight_version", new_version="1")  # for the tests that follow


def test_an_external_server_without_the_delta_loader_gets_all_weights(engines):
    url = engines.urls[0]
    real = engines._request("GET", url, "server_info").json()
    bare = real | {"custom_weight_loader": []}
    check_can_train(url, real, engines._model)
    assert usable_sync_mode("delta", url, real) == "delta"
    with pytest.raises(InputError, match="not started with --custom-weight-loader"):
        usable_sync_mode("delta", url, bare)
    assert usable_sync_mode("auto", url, bare) == "full"


def test_a_completion_survives_a_sync_and_keeps_its_oldest_version(ranks, engines, model_folder):
    actor = ranks.start(model_folder("llama", **DENSE))
    sync = BroadcastSync(actor.workers, engines, None, 1)
    sync.connect()
    sync.update_weights(1)
    unbroken = sample(engines, 1, 60, temperature=0)[0]
    with ThreadPoolExecutor() as pool:
        running, version = pool.submit(sample, engines, 1, 60, 0), 1
        while not running.done():
            time.sleep(0.3)
            sync.update_weights(version := version + 1)
    sync.disconnect()
    completion = running.result()[0]
    assert completion.token_ids == unbroken.token_ids and completion.truncated == unbroken.truncated
    assert completion.weight_version < version - 1


@pytest.mark.long
def test_an_exported_mixture_of_experts_loads_in_sglang_and_syncs(ranks, model_folder, tmp_path):
    folder = model_folder("qwen3_moe", **MOE)
    save(ranks.start(folder, *layout_keys("tp=2 ep=2")), tmp_path / "actor")
    out = shutil.copytree(folder, tmp_path / "out", ignore=shutil.ignore_patterns("*.safetensors"))
    export_weights(tmp_path / "actor", out, shard_bytes=10**7)
    with launched_engines(out, tmp_path, "actor.replay_experts=true", "rollout.sync=delta") as engines:
        engines.sync_mode = "full"
        assert torch.cat(gaps(sample(engines, 8, 16), folder)).max() < 1e-3
        check_sync(ranks, engines, model_folder("qwen3_moe", 1, **MOE), "pp=2 dp=2 ep=2")
        check_sync(ranks, engines, model_folder("qwen3_moe", 2, **MOE), "tp=2 etp=2")
        check_experts_across_a_sync(ranks, engines, model_folder("qwen3_moe", 3, **MOE))
        check_deltas(ranks, engines, folder, "tp=2 dp=2 ep=2 etp=1")


def check_experts_across_a_sync(ranks, engines, folder):
    """The prompt was routed under the old weights, whatever the new ones make of it."""

    def route(count, max_tokens):
        return sample(engines, count, max_tokens, routed_experts=True)

    sync = BroadcastSync(ranks.start(folder).workers, engines, None, 1)
    sync.connect()
    before = route(1, 1)[0].routed_experts
    with ThreadPoolExecutor() as pool:
        running = pool.submit(route, 10, 60)
        while not running.done() and not is_decoding(engines):
            time.sleep(0.01)
        sync.update_weights(8)
    sync.disconnect()
    assert (route(1, 1)[0].routed_experts != before).any()
    completions = [c for c in running.result() if c.weight_version == 7]
    old_model = [c for c in completions if (c.routed_experts[: len(PROMPT)] == before).all()]
    assert len(old_model) == len(completions)
    assert all(len(c.routed_experts) == len(PROMPT) + len(c.token_ids) - 1 for c in completions)
    # Some did go on under the new weights.
    assert any(gap[0] > 1e-3 > gap[-1] for gap in gaps(completions, folder))


def is_decoding(engines):
    loads = engines._request("GET", engines.urls[0], "v1/loads").json()["loads"]
    return loads[0]["num_used_tokens"] > 10 * (len(PROMPT) + 1)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "tp"), [(8, 1), (1, 2)])
def test_many_engines_or_engines_with_their_own_tp(ranks, model_folder, tmp_path, count, tp):
    settings = [f"rollout.engines={count}", f"rollout.tp={tp}", "cluster.timeout=900"]
    # On a CPU, SGLang takes Qwen2's head_dim to be hidden / heads, as it is in the released models.
    with launched_engines(model_folder("qwen2", head_dim=8), tmp_path, *settings) as engines:
        assert len(set(engines.urls)) == count
        check_sync(ranks, engines, model_folder("qwen2", 1, head_dim=8), "pp=2")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "llama3", "mistral", "qwen2", "qwen3"])
def test_an_engine_without_weights_gets_all_that_it_needs_from_a_sync(ranks, model_folder, tmp_path, kind):
    folder = model_folder(kind, head_dim=8)
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("*.safetensors"))
    with launched_engines(bare, tmp_path, "rollout.sglang.load_format=dummy") as engines:
        check_sync(ranks, engines, folder, "")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss", "qwen3_5_moe"])
def test_deltas_reach_two_engine_ranks_whose_loader_joins_or_drops_tensors(
    ranks, model_folder, tmp_path, kind
):
    folder, settings = model_folder(kind), ["model.dtype=bfloat16", "rollout.tp=2"]
    with launched_engines(folder, tmp_path, *settings, for_training=True) as engines:
        actor = ranks.start(folder, "model.dtype=bfloat16", "rollout.sync_bucket_mb=0.004", "actor.pp=2")
        sync = connected(actor, engines, "delta")
        sync.update_weights(0)
        assert torch.cat(gaps(sample(engines, 8, 16), folder)).median() < 0.05
        whole, before = sync.bytes_sent, digests(engines)
        actor.workers.call("nudge", 1, 0.02)
        sync.update_weights(1)
        after = digests(engines)
        assert sync.bytes_sent < whole / 2 and after != before
        sync.connect()
        sync.update_weights(2)
        assert sync.bytes_sent == whole and digests(engines) == after


@pytest.mark.slow
def test_the_actor_sends_an_fp8_engine_half_the_bytes(ranks, model_folder, tmp_path):
    folder = model_folder("qwen3_moe", hidden_size=128, head_dim=64, moe_intermediate_size=128)
    settings = ["model.dtype=bfloat16", "rollout.quantization=fp8"]
    with launched_engines(folder, tmp_path, *settings, for_training=True) as engines:
        actor = ranks.start(folder, *settings, "rollout.sync_bucket_mb=0.1", *layout_keys("pp=2 dp=2 ep=2"))
        sync = BroadcastSync(actor.workers, engines, None, 2)
        sync.connect()
        sync.update_weights(1)
        assert 1 < sync.bytes_sent / read_architecture(folder).parameters < 1.05
        assert torch.cat(gaps(sample(engines, 8, 16), folder)).median() < 0.3


@pytest.fixture
def configure(engines, model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("MEGARL_ENGINE_KEY", engines.key)

    def configure(*overrides):
        prompts = write_prompts(tmp_path / "prompts.jsonl")
        base = [
            f"model.path={model_folder('llama', 4, **DENSE)}",
            f"run.dir={tmp_path / 'run'}",
            f"data.train={prompts}",
            f"data.validation={prompts}",
            f"rollout.urls={engines.urls[0]}",
            "rollout.prompts_per_step=4",
            "rollout.max_new_tokens=40",
        ]
        return load_config(None, [*base, *ON_CPU, *overrides])

    return configure


def test_flags_travel_from_the_reward_and_the_engine_to_the_loss(configure, model_folder, tmp_path):
    settings = ["run.steps=2", "mask.overlong_filtering=true", "rollout.temperature=2", "actor.lr=1e-3"]
    config = configure(
        f"reward.function={user_code.__file__}:flagging_reward", "rollout.samples_per_prompt=24", *settings
    )
    assert runs.train(config) == 2
    validation, first, second = read_metrics(tmp_path / "run")
    batch, later = (step.batch for step in read_rollouts(tmp_path / "run"))

    # From the tokens alone.
    responses = batch.response_ids.tolist()
    words = [[token for token in response if token > tiny_models.EOS] for response in responses]
    truncated = torch.tensor([response[-1] != tiny_models.EOS for response in responses])
    flagged = torch.tensor([bool(row) and row[0] % 2 == 0 for row in words])
    rewards = torch.tensor([sum(row) % 7 / 7 for row in words], dtype=torch.float64)
    valid, advantage = ~truncated & ~flagged, torch.zeros(len(batch), dtype=torch.float64)
    for group in batch.group.unique():
        if (rows := valid & (batch.group == group)).sum() > 1:
            advantage[rows] = (rewards[rows] - rewards[rows].mean()) / (rewards[rows].std() + 1e-6)
    assert (truncated & ~flagged).any() and (flagged & ~truncated).any() and advantage.any()
    model = tiny_models.load_model(model_folder("llama", 4, **DENSE))
    loss = tiny_models.policy_loss(
        model, batch.replace(sample_mask=valid, advantage=advantage), temperature=2
    )
    loss.backward()
    norm = torch.cat([p.grad.flatten() for p in model.parameters()]).double().norm().item()

    assert first["mask/num_truncated_filtered"] == truncated.sum()
    assert first["mask/num_mask_sample_filtered"] == flagged.sum()
    assert first["mask/num_valid_samples"] == valid.sum()
    assert first["reward/mean"] == pytest.approx(rewards.mean().item())
    assert first["reward/words"] == pytest.approx(sum(map(len, words)) / len(words))
    assert first["actor/loss"] == pytest.approx(loss.item(), abs=1e-5)
    assert first["actor/grad_norm"] == pytest.approx(norm, rel=1e-3)
    assert max(first["rollout/logprob_gap"], second["rollout/logprob_gap"]) < 1e-4
    assert set(later.weight_version.tolist()) == {1}
    assert validation["step"] == 0 and "val/reward/words" in validation and "val/reward/mean" in second
    replayed = replay_rollouts(tmp_path / "run", [], keep_rows=True).rows[: len(batch)]
    assert [row["advantage"] for row in replayed] == pytest.approx(advantage.tolist())


@pytest.mark.slow
def test_ppo_with_an_environment_and_stale_samples_resumes_on_the_same_prompts(configure, tmp_path):
    settings = [
        f"rollout.environment={user_code.__file__}:Echo",
        "rollout.stop=[w20,w21,w22,w23,w24,w25,w26,w27]",
        "rollout.max_staleness=1",
        "algorithm={estimator: gae, kl_coef: 0.1, kl_in: reward, dynamic_sampling: true}",
        "algorithm.bootstrap_truncated=true",
        "actor={lr: 1e-4, minibatches: 2}",
        "critic.warmup_steps=1",
        "mask.max_logprob_gap=5",
        "rollout.samples_per_prompt=6",
        "rollout.prompts_per_step=2",
        "rollout.max_new_tokens=24",
        "algorithm.max_refills=8",
        "data.validation=null",
    ]
    runs.train(configure(*settings, "run.steps=3"))
    runs.train(configure(*settings, "run.steps=4"))
    metrics = read_metrics(tmp_path / "run")
    batches = [step.batch for step in read_rollouts(tmp_path / "run")]

    assert [m["actor/optimizer_steps"] for m in metrics] == [0, 2, 2, 2]
    assert [m["critic/optimizer_steps"] for m in metrics] == [1] * 4
    assert [m["rollout/weight_version"] for m in metrics] == [0, 0, 1, 2]
    assert [m["rollout/staleness"] for m in metrics] == [0, 0, 1, 0]
    assert metrics[0]["actor/kl"] < 1e-8 < metrics[3]["actor/kl"]  # the reference is still the initial model
    assert metrics[3]["rollout/logprob_gap"] < 1e-4 < metrics[2]["rollout/logprob_gap"]
    assert metrics[2]["actor/importance_weight"] != 1
    assert sum(m["mask/num_reward_error_filtered"] for m in metrics) > 0
    assert not all(batch.response_mask.values.all() for batch in batches)

    config = configure()
    stream = PromptCursor(load_prompts(config.data.train, config.data), seed=0, shuffle=True).take(64)
    drawn = 0
    for batch, step in zip(batches, metrics, strict=True):
        assert batch.prompt_index.tolist() == [stream[group].index for group in batch.group]
        assert drawn <= batch.group.min() and batch.group.max() < (
            drawn := drawn + step["rollout/num_groups_sampled"]
        )


@pytest.mark.slow
def test_a_sweep_continues_where_it_stopped(configure, tmp_path, capsys):
    one_epoch = ["run.epochs=1", "rollout.prompts_per_step=8", "rollout.samples_per_prompt=2"]
    settings = [*one_epoch, "validation.before_training=false", "checkpoint.every=0"]
    config = configure(f"reward.function={user_code.__file__}:flagging_reward", *settings)
    (recipe := tmp_path / "sweep.yaml").write_text(dump_config(config))
    sweep(str(recipe), [folder := f"run.dir={config.run.dir}", "sweep.seeds=[0]"])
    first = read_metrics(tmp_path / "run" / "base" / "seed-0")
    assert [(m["step"], "val/reward/mean" in m) for m in first] == [(1, False), (2, True)]  # 12 prompts
    capsys.readouterr()
    sweep(str(recipe), [folder, "sweep.seeds=[0,1]"], json=True)
    runs_metrics = [read_metrics(tmp_path / "run" / "base" / f"seed-{seed}") for seed in (0, 1)]
    assert runs_metrics[0] == first
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert row["metrics"]["final reward/mean"]["values"] == [m[-1]["reward/mean"] for m in runs_metrics]


@pytest.mark.slow
def test_eval_scores_without_training_and_stops_on_a_broken_grader(configure, tmp_path):
    caps = ["rollout.max_new_tokens=2", "validation={samples_per_prompt: 4, max_new_tokens: 40}"]
    config = configure(f"reward.function={user_code.__file__}:flagging_reward", *caps)
    metrics = runs.evaluate(config, tmp_path / "samples.parquet")
    kept = next(read_rollouts(tmp_path / "samples.parquet")).batch
    assert len(kept) == 48 and 2 < kept.response_ids.lengths.max() <= 40
    assert kept.reward.mean().item() == pytest.approx(metrics["val/reward/mean"])
    assert 0 < metrics["val/reward/mean"] < metrics["val/pass@1"] <= metrics["val/pass@4"]
    greedy = runs.evaluate(config.updated({"rollout.top_k": 1}))
    assert greedy["val/pass@1"] == pytest.approx(greedy["val/pass@4"])  # all four samples are the same
    with pytest.raises(RunError, match=r"12 of 12 gradings failed(.|\n)*no such judge"):
        runs.evaluate(configure(f"reward.function={user_code.__file__}:broken_reward"))


@pytest.mark.parametrize(
    ("info", "message"),
    [({"dp_size": 2}, "a dp_size and a pp_size of 1"), ({}, "needs --enable-return-routed-experts")],
)
def test_an_external_server_that_cannot_be_trained_with_is_refused(engines, info, message):
    model = replace(engines._model, config=load_config(None, ["actor.replay_experts=true"]))
    real = engines._request("GET", engines.urls[0], "server_info").json()
    with pytest.raises(InputError, match=message):
        check_can_train(engines.urls[0], real | info, model)


def test_a_server_that_generates_is_refused_as_a_reward_model(configure, engines, model_folder):
    kwargs = {"base_url": engines.urls[0], "model": str(model_folder("llama", **DENSE))}
    reward = {
        "reward.function": "reward_model",
        "reward.kwargs": kwargs | {"api_key_env": "MEGARL_ENGINE_KEY"},
    }
    with pytest.raises(InputError, match=r"the reward model at .* add `--is-embedding`"):
        runs.train(configure().updated(reward))


@pytest.mark.slow
def test_a_group_reward_gets_whole_groups_and_their_step_while_rollouts_run_ahead(configure, tmp_path):
    function = f"reward.function={user_code.__file__}:group_reward"
    sizes = ["rollout.samples_per_prompt=4", "validation.samples_per_prompt=3"]
    assert runs.train(configure(function, *sizes, "rollout.max_staleness=1", "run.steps=3")) == 3
    before, *steps = read_metrics(tmp_path / "run")
    assert [(m["reward/size"], m["reward/step"], m["reward/validating"]) for m in steps] == [
        (4, step, 0) for step in (1, 2, 3)
    ]
    assert steps[-1]["rollout/staleness"] == 1
    assert [(m["val/reward/size"], m["val/reward/step"]) for m in (before, steps[-1])] == [(3, 0), (3, 3)]
    assert replay_rollouts(tmp_path / "run", [function]).rows == replay_rollouts(tmp_path / "run", []).rows


def test_an_external_server_must_have_been_told_of_the_overrides(engines):
    url, setting = engines.urls[0], "model.overrides.max_position_embeddings=99"
    model = replace(engines._model, config=load_config(None, [setting]))
    real = engines._request("GET", url, "server_info").json()
    with pytest.raises(InputError, match="needs --json-model-override-args") as refusal:
        check_can_train(url, real, model)
    check_can_train(url, real | {"json_model_override_args": str(refusal.value).split("'")[-2]}, model)


@pytest.mark.slow
def test_limits_that_the_engine_cannot_hold_are_refused(configure):
    with pytest.raises(InputError, match=r"230 \+ 40 tokens do not fit; the engine's context"):
        runs.evaluate(configure("reward.function=arithmetic", "data.max_prompt_tokens=230"))


@pytest.mark.long
def test_agents_train_through_the_openai_client_and_a_framework(configure, model_folder, tmp_path, caplog):
    folder = openai_agent.with_calls(model_folder("llama", 4, **DENSE), tmp_path / "model")
    plain, framework = openai_agent.__file__, openai_agent.__file__.replace("openai_agent", "framework_agent")
    config = configure(
        f"model.path={folder}",
        f"tasks.whole.rollout={{agent: '{plain}:plain', agent_args: {{stream: false}}}}",
        f"tasks.streamed.rollout={{agent: '{plain}:plain', agent_args: {{stream: true}}}}",
        f"tasks.framework.rollout.agent={framework}:run",
        *["rollout.prompts_per_step=3", "rollout.samples_per_prompt=6", "rollout.max_new_tokens=100"],
        *["data.validation=null", "data.answers_as_text=true"],
        "reward.timeout=120",
        "actor.lr=1e-3",
        "run.steps=2",
    )
    assert runs.train(config) == 2
    for step, metrics in zip(read_rollouts(tmp_path / "run"), read_metrics(tmp_path / "run"), strict=True):
        assert metrics["rollout/logprob_gap"] < 1e-4 and metrics["actor/grad_norm"] > 0
        assert set(step.batch.error) == {""} and metrics["mask/num_valid_samples"] == 18
        # However a call came back, its row went on. Only a summary starts another.
        assert Counter(step.batch.task) == {"whole": 12, "streamed": 12, "framework": 6}
        for task in config.tasks:  # the agents count their calls themselves
            assert metrics[f"task/{task}/rollout/tool_calls"] == metrics[f"task/{task}/reward/calls"] > 0
        assert metrics["task/whole/rollout/turns"] == openai_agent.TURNS and all(step.batch.messages)
        # The summary is the last turn, and has a max_tokens of its own. It decides for both rows.
        pairs = step.batch.select([row for row, task in enumerate(step.batch.task) if task != "framework"])
        is_cut = [ids[-1] != tiny_models.EOS for ids in pairs.response_ids.tolist()[1::2]]
        assert pairs.truncated.tolist() == [cut for cut in is_cut for _ in range(2)] and any(is_cut)
        assert 0 < metrics["rollout/cut_turn_fraction"] < 1
    assert sum("temperature=0" in message for message in caplog.messages) == 1

    batch, model = next(read_rollouts(tmp_path / "run")).batch, tiny_models.load_model(folder)
    for row in map(batch.select, torch.arange(len(batch))[:, None]):
        expected = tiny_models.logprobs(
            model, row.prompt_ids.values.tolist(), row.response_ids.values.tolist(), 1.0
        )
        assert (expected - row.logprobs.values)[row.response_mask.values].abs().max() < 1e-3
