"""Real SGLang servers that start empty, and draft with the MTP layer that the actor sends."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import scipy.stats
import torch

from megarl.engines.generation_client import EngineClient, SamplingParams
from megarl.models.hf_config import read_architecture
from megarl.sync.broadcast_sync import BroadcastSync
from tests.support import mtp_models, tiny_models
from tests.support.tiny_models import EOS, WORDS
from tests.support.workers import launched_engines

pytestmark = [pytest.mark.workers, pytest.mark.long]

PROMPT = [1, 30, 12, 9]
STEPS = 3
FIXED = f"rollout.sglang.speculative_num_steps={STEPS}"
SERVERS = {
    "glm4_moe": ("glm4_moe", [FIXED]),
    **{kind: (kind, [FIXED]) for kind in mtp_models.KINDS if kind != "glm4_moe"},
    "adaptive": ("qwen3_5_moe", []),
    "dp_attention": ("glm4_moe", ["rollout.tp=2", "rollout.sglang.attn_dp_size=2", FIXED]),
    "two_ranks": ("deepseek_v3", [FIXED, "rollout.tp=2"]),
}


@dataclass
class Server:
    engines: object
    reference: mtp_models.Reference
    has_experts: bool
    is_adaptive: bool
    client: EngineClient | None = None  # the last one, with its counts

    def sample(
        self, count, max_tokens, temperature, stop=(), ends=(EOS,), prompt=PROMPT, top_p=1.0, top_k=None
    ):
        async def run():
            self.client = EngineClient(
                self.engines.urls[0], self.engines.key, retry_seconds=0, speculates=True
            )
            sampling = SamplingParams(temperature, top_p, list(stop), self.has_experts, top_k, ends)
            generate = self.client.for_group(sampling, count)
            try:
                requests = (generate(prompt, max_tokens) for _ in range(count))
                return await asyncio.wait_for(asyncio.gather(*requests), 100)
            finally:
                await self.client.close()

        return asyncio.run(run())

    @torch.no_grad()
    def check(self, completion, temperature):
        """Checks the log-probs and the experts, and returns the distribution of each token."""
        model, chosen = self.reference.model, {}
        hooks = [
            module.register_forward_pre_hook(
                lambda _, args, n=name: chosen.update({int(n.split(".")[-3]): args[1]})
            )
            for name, module in model.named_modules()
            if name.endswith("mlp.experts")
        ]
        tokens = completion.token_ids
        everything = tiny_models.distributions(model, PROMPT, tokens, temperature or 1.0)
        for hook in hooks:
            hook.remove()
        assert completion.logprobs == pytest.approx(everything[range(len(tokens)), tokens].tolist(), abs=1e-4)
        for layer, experts in chosen.items():
            reported = torch.tensor(completion.routed_experts).unflatten(1, (-1, experts.shape[1]))[:, layer]
            assert torch.equal(reported.sort().values.long(), experts[:-1].sort().values)
        return everything.exp()


def send_weights(ranks, folder, engines, settings):
    actor = ranks.start(folder, *settings, "actor.pp=2", "rollout.sync_bucket_mb=0.01")
    sync = BroadcastSync(actor.workers, engines, None, actor.role_config.pp)
    sync.connect()
    sync.update_weights(1)
    sync.disconnect()


@pytest.fixture(
    scope="module",
    params=[pytest.param(name, marks=() if name == "glm4_moe" else pytest.mark.slow) for name in SERVERS],
)
def server(request, _ranks, tmp_path_factory):
    kind, settings = SERVERS[request.param]
    folder, logs = tmp_path_factory.mktemp(kind), tmp_path_factory.mktemp("logs")
    reference = mtp_models.save_model(folder, kind, counting=True)
    has_experts = bool(read_architecture(folder).experts)
    settings = [*settings, "rollout.speculation=mtp", "rollout.sglang.context_length=128"]
    recording = f"actor.replay_experts={has_experts}"
    with launched_engines(folder, logs, *settings, recording, for_training=True) as engines:
        send_weights(_ranks, folder, engines, settings)
        yield Server(engines, reference, has_experts, FIXED not in settings)


def test_the_engine_drafts_what_transformers_layer_predicts(server):
    if server.is_adaptive:
        pytest.skip("the number of drafts varies")
    completions = server.sample(8, 20, temperature=0.6)
    expected = sum(server.reference.verifications(PROMPT, each.token_ids, STEPS) for each in completions)
    assert server.client.verifications == expected
    assert 0.5 < server.client.accepted_drafts / expected < STEPS - 0.5


@pytest.mark.parametrize("limits", [{}, {"top_k": 3}, {"top_p": 0.8}])
def test_samples_follow_the_policy_and_have_its_logprobs_and_experts(server, limits):
    """Right log-probs do not show that tokens were drawn from them. Uniform quantiles do."""
    torch.manual_seed(0)
    quantiles = []
    for completion in server.sample(24, 24, temperature=1.0, **limits):
        probs, order = server.check(completion, 1.0).sort(descending=True)
        is_kept = probs.cumsum(1) - probs <= limits.get("top_p", 1.0)
        is_kept[:, limits.get("top_k", tiny_models.VOCAB) :] = False
        probs = probs * is_kept / (probs * is_kept).sum(1, keepdim=True)
        is_chosen = order == torch.tensor(completion.token_ids)[:, None]
        assert is_kept[is_chosen].all()
        quantiles += (probs.cumsum(1) - torch.rand_like(probs) * probs)[is_chosen].tolist()
        assert (
            completion.truncated == (completion.token_ids[-1] != EOS) and EOS not in completion.token_ids[:-1]
        )
    assert server.client.accepted_drafts > 50
    assert scipy.stats.kstest(quantiles, "uniform").pvalue > 1e-4


def test_a_response_ends_where_plain_decoding_would_even_if_drafts_run_past_that(server):
    whole = server.sample(1, 12, temperature=0)[0].token_ids
    assert len(set(whole)) == 12 and server.client.accepted_drafts >= 4
    for last in range(1, 8):
        here, after = WORDS[whole[last]], WORDS[whole[last + 1]]
        cases = [  # the cap, stop strings and stop tokens; and how the response must end
            (last + 1, [after], [whole[last + 1]], (True, None)),
            (last + 1, [], [whole[last]], (False, None)),
            (12, [after], [whole[last]], (False, None)),
            (last + 1, [after], [whole[last]], (False, None)),
            (12, [after, here], [whole[last + 1]], (False, here)),
        ]
        for cap, stop, ends, expected in cases:
            completion = server.sample(1, cap, 0, stop, [EOS, *ends])[0]
            assert completion.token_ids == whole[: last + 1]
            assert (completion.truncated, completion.stop_string) == expected
            server.check(completion, 0)


def test_an_aborted_response_goes_on_from_all_of_its_tokens(server):
    unbroken = server.sample(1, 50, temperature=0)[0]
    with ThreadPoolExecutor() as pool:
        running, aborts = pool.submit(server.sample, 1, 50, 0), 0
        while not running.done():
            time.sleep(0.04 * 1.5**aborts)  # ever longer, so that a slow machine gets somewhere too
            server.engines.post("abort_request", abort_all=True)
            aborts += 1
    assert aborts > 1
    completion = running.result()[0]
    assert (completion.token_ids, completion.truncated) == (unbroken.token_ids, unbroken.truncated)
    assert completion.logprobs == pytest.approx(unbroken.logprobs, abs=1e-4)


def test_the_engine_grants_its_stated_capacity(server):
    prompt = [7] * (server.engines.max_request_tokens - 9)
    assert {len(each.token_ids) for each in server.sample(4, 9, 1.0, prompt=prompt) if each.truncated} == {9}


def test_by_default_it_drafts_only_while_few_requests_run(server):
    if not server.is_adaptive:
        pytest.skip("the number of drafts is fixed")
    accepted = []
    for count in (64, 2):
        for completion in server.sample(count, 12, temperature=0)[:2]:
            server.check(completion, 0)
        accepted.append(server.client.accepted_drafts / server.client.verifications)
    assert accepted[0] < 0.3 and accepted[1] > 0.6


@pytest.mark.slow
def test_an_fp8_engine_gets_a_draft_that_is_about_as_good(ranks, tmp_path):
    folder = tmp_path / "model"
    sizes = {"hidden_size": 128, "intermediate_size": 128, "moe_intermediate_size": 128, "head_dim": 64}
    sizes |= {"qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 32}
    reference = mtp_models.save_model(folder, "deepseek_v3", counting=True, **sizes)
    settings = [FIXED, "rollout.speculation=mtp", "rollout.quantization=fp8", "model.dtype=bfloat16"]
    with launched_engines(folder, tmp_path, *settings, for_training=True) as engines:
        send_weights(ranks, folder, engines, settings)
        server = Server(engines, reference, has_experts=False, is_adaptive=False)
        completions = server.sample(8, 20, temperature=3)
    expected = sum(reference.verifications(PROMPT, each.token_ids, STEPS) for each in completions)
    assert server.client.verifications == pytest.approx(expected, rel=0.1)
    assert server.client.accepted_drafts > 0.5 * expected
