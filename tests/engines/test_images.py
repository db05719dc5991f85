"""Images in a real SGLang server: its caches, aborts, routing replay, adapters and weight syncs."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from megarl.config import load_config
from megarl.engines.generation_client import EngineClient, SamplingParams
from megarl.engines.images import image_data, why_servers_take_no_images
from megarl.errors import RunError
from megarl.sync.adapter_sync import AdapterSync
from megarl.sync.broadcast_sync import BroadcastSync
from tests.support import vision_models
from tests.support.image_prompts import expand
from tests.support.vision_models import IMAGE_TOKEN
from tests.support.workers import launched_engines, weights_of

PROMPT = [1, 5, "wide", 6, IMAGE_TOKEN, 7]  # with a placeholder that an earlier turn sampled


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        (["rollout.urls=[127.0.0.1:1]"], "rollout.urls"),
        (["algorithm={objective: distill, teacher: 'http://127.0.0.1:1'}"], "algorithm.teacher"),
    ],
)
def test_servers_that_the_user_launched_take_no_images(settings, named):
    assert named in why_servers_take_no_images(load_config(None, settings))
    assert why_servers_take_no_images(load_config(None, [])) is None


def sample_group(engines, ids, spans, count, max_tokens, temperature=1.0, **options):
    async def run():
        client = EngineClient(engines.urls[0], engines.key, retry_seconds=0, adapter=engines.adapter)
        generate = client.for_group(SamplingParams(temperature, 1.0, [], **options), count)
        try:
            requests = (generate(ids, max_tokens, images=spans) for _ in range(count))
            return await asyncio.wait_for(asyncio.gather(*requests), 40)
        finally:
            await client.close()

    return asyncio.run(run())


@torch.no_grad()
def largest_gap(model, ids, spans, completions, temperature=1.0):
    images = [span.path for span in spans], [span[1:] for span in spans]
    expected = [vision_models.logprobs(model, ids, c.token_ids, *images, temperature) for c in completions]
    return (torch.cat(expected) - torch.tensor([p for c in completions for p in c.logprobs])).abs().max()


def check_samples(engines, model, folder, **options):
    for items in (PROMPT, [1, 5, "twin", 6, IMAGE_TOKEN, 7], [*PROMPT, "tall", 8], [1, 5, IMAGE_TOKEN, 6]):
        ids, spans = expand(model, folder, items)
        completions = sample_group(engines, ids, spans, 3, 6, **options)
        assert largest_gap(model, ids, spans, completions) < 1e-3, items


def check_prefix_cache(engines, model, folder):
    def cached_tokens(items):
        ids, spans = expand(model, folder, items)
        body = {"input_ids": ids, "image_data": image_data(spans), "sampling_params": {"max_new_tokens": 1}}
        meta = engines._request("POST", engines.urls[0], "generate", body).json()["meta_info"]
        return meta["cached_tokens"], spans[0].start + ids[spans[0].start :].index(IMAGE_TOKEN), len(ids)

    cached_tokens([1, 20, "wide", 21, 22])
    cached, _, length = cached_tokens([1, 20, "wide", 21, 22])
    assert cached == length - 1
    cached, first_placeholder, _ = cached_tokens([1, 20, "twin", 21, 22])
    assert cached == first_placeholder


def check_aborts(engines, model, folder):
    """At this temperature, some of the responses that are continued hold a placeholder."""
    ids, spans = expand(model, folder, PROMPT)
    with ThreadPoolExecutor() as pool:
        running, aborts = pool.submit(sample_group, engines, ids, spans, 32, 50, temperature=20), 0
        while not running.done() and aborts < 3:  # a client gives up after four without a token
            time.sleep(0.4)
            engines.post("abort_request", abort_all=True)
            aborts += 1
    completions = running.result()
    assert aborts > 1 and IMAGE_TOKEN in {token for c in completions for token in c.token_ids[:25]}
    assert largest_gap(model, ids, spans, completions, temperature=20) < 1e-4


@torch.no_grad()
def check_experts(engines, model, folder):
    ids, spans = expand(model, folder, PROMPT)
    completion = sample_group(engines, ids, spans, 2, 4, routed_experts=True)[0]
    chosen = []
    modules = [module for name, module in model.named_modules() if name.endswith("mlp.experts")]
    hooks = [module.register_forward_pre_hook(lambda _, args: chosen.append(args[1])) for module in modules]
    largest_gap(model, ids, spans, [completion])
    for hook in hooks:
        hook.remove()
    expected = torch.stack(chosen, dim=1)[:-1].sort().values
    assert torch.equal(
        torch.tensor(completion.routed_experts).view_as(expected).sort().values.long(), expected
    )


@pytest.mark.workers
@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "tp"), [("qwen3_vl_moe", 1), ("qwen3_5", 1), ("smolvlm", 1), ("qwen3_vl", 2)]
)
def test_an_engine_sees_images_with_the_newest_tower(ranks, vision_folder, tmp_path, kind, tp):
    is_moe = kind.endswith("moe")
    settings = ["model.train_vision=true", "rollout.sync=delta", f"actor.replay_experts={is_moe}"]
    folder = vision_folder(kind)
    with launched_engines(folder, tmp_path, *settings, f"rollout.tp={tp}", for_training=True) as engines:
        actor, model = ranks.start(folder, "model.train_vision=true"), vision_models.load_model(folder)
        sync = BroadcastSync(actor.workers, engines, None, 1)
        sync.connect()
        sync.update_weights(0)
        whole = sync.bytes_sent
        check_samples(engines, model, tmp_path)
        check_aborts(engines, model, tmp_path)
        if is_moe:
            check_experts(engines, model, tmp_path)
        if kind != "qwen3_5":  # which has no prefix cache on a CPU
            check_prefix_cache(engines, model, tmp_path)
        ids, spans = expand(model, tmp_path, PROMPT)
        with pytest.raises(RunError, match="needs runs of"):
            sample_group(engines, ids, [spans[0]._replace(stop=spans[0].stop - 2)], 1, 1)

        actor.workers.call("nudge", 1, 0.1)
        sync.update_weights(1)
        sync.disconnect()
        assert sync.bytes_sent < whole
        new, old = weights_of(actor), vision_models.stored_tensors(model)
        if is_moe:
            new |= {name: tensor.mT for name, tensor in new.items() if ".experts." in name}
        old_tower = {name: tensor for name, tensor in old.items() if ".vis" in name}
        completions = sample_group(engines, ids, spans, 4, 6)
        model.load_state_dict(new | old_tower, strict=False)
        assert largest_gap(model, ids, spans, completions) > 1e-3
        model.load_state_dict(new, strict=False)
        check_samples(engines, model, tmp_path)


@pytest.mark.workers
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_vl"])
def test_an_engine_with_a_tower_takes_the_adapters_alone(ranks, vision_folder, tmp_path, kind):
    folder = vision_folder(kind)
    with launched_engines(folder, tmp_path, "actor.lora_rank=4", for_training=True) as engines:
        actor, model = ranks.start(folder, "actor.lora_rank=4"), vision_models.load_model(folder)
        actor.workers.call("randomize_adapters", 1)
        AdapterSync(actor.workers, engines, None, 1).update_weights(1)
        ids, spans = expand(model, tmp_path, PROMPT)
        assert largest_gap(model, ids, spans, sample_group(engines, ids, spans, 4, 6)) > 0.01
        model.load_state_dict(weights_of(actor), strict=False)  # with the adapters merged in
        check_samples(engines, model, tmp_path)
