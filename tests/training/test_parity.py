"""Real Megatron ranks against transformers, for every family and layout."""

import functools

import pytest
import torch

from megarl.models.hf_config import parse_architecture
from tests.support import tiny_models
from tests.support.workers import layout_keys, weights_of

pytestmark = pytest.mark.workers

TEMPERATURE = 0.7
# With no momentum and a huge epsilon and rate, an Adam step subtracts the gradient itself.
PLAIN_DESCENT = "betas=[0,0] lr=1e7 max_grad_norm=0 megatron.adam_eps=1e7"
SMALL = "max_tokens_per_microbatch=24"
DENSE_LAYOUTS = [
    "",
    "tp=2 sequence_parallel=false",
    "tp=2",
    f"pp=2 {SMALL}",
    f"pp=2 vpp=2 {SMALL}",
    "pp=3 first_stage_layers=1 last_stage_layers=1",
    "cp=2",
    f"cp=2 share_prompts=false {SMALL}",
    "tp=2 pp=2",
    f"tp=2 pp=2 vpp=2 {SMALL}",
    "tp=2 cp=2 recompute=attention",
    f"pp=2 cp=2 recompute=full {SMALL}",
    "pp=2 vpp=2 cp=2 recompute=layers",
    "tp=2 dp=2 recompute=selective overlap_param_gather=true",
    f"dp=2 pp=2 vpp=2 overlap_grad_reduce=true optimizer_offload=true {SMALL}",
]
EXPERT_LAYOUTS = [
    f"dp=2 ep=2 {SMALL}",
    "tp=2 etp=2",
    "tp=2 ep=2",
    "tp=2 dp=2 ep=2 etp=2",
    f"pp=2 dp=2 ep=2 recompute=full {SMALL}",
    "pp=2 vpp=2 dp=2 ep=2",
    "cp=2 ep=2",
    "dp=4 ep=4 overlap_grad_reduce=true",
]


# These run in CI, as do two layouts of any kind that is not named. `make test-all` runs all on all.
QUICK = {
    "llama": DENSE_LAYOUTS,
    "qwen3_moe": ["", "tp=2 pp=2", *EXPERT_LAYOUTS],
    "deepseek_v3": ["tp=2 cp=2 recompute=attention", "pp=2 vpp=2 dp=2 ep=2"],
    "deepseek_v32": ["tp=2 cp=2 recompute=attention"],
    "glm_moe_dsa": [f"pp=2 cp=2 recompute=full {SMALL}"],
    "moonlight": ["tp=2 pp=2"],
    "glm4_moe": ["tp=2 pp=2", "cp=2 ep=2"],
    "glm4_moe_lite": ["cp=2 ep=2"],
    "minimax_m2": ["tp=2 cp=2 recompute=attention"],
    "kimi_k25": ["tp=2 pp=2"],
    "qwen3_yarn": ["cp=2"],
    "gemma3": ["tp=2 cp=2 recompute=attention"],
    "gemma3_text": ["tp=2 pp=2"],
    "gemma4": ["tp=2 sequence_parallel=false"],
    "gemma4_moe": ["tp=2 pp=2"],
    "gpt_oss": ["tp=2 pp=2"],
    "qwen3_5": ["tp=2 sequence_parallel=false"],
    "qwen3_5_moe": ["pp=2 vpp=2 dp=2 ep=2"],
    "qwen3_next": ["tp=2 dp=2 ep=2 etp=2"],
}


def layouts_of(kind):
    model = parse_architecture(tiny_models.stated_config(kind), kind)
    for layout in DENSE_LAYOUTS + (EXPERT_LAYOUTS if model.experts else []):
        is_beyond_limits = any(f"{key}=2" in layout.split() for key in model.limits)
        if not (is_beyond_limits or (model.experts and "sequence_parallel=false" in layout)):
            yield layout


def matrix():
    for kind in tiny_models.KINDS:
        for layout in layouts_of(kind):
            quick = layout in QUICK.get(kind, ("", "tp=2 pp=2"))
            yield pytest.param(kind, layout, marks=() if quick else pytest.mark.slow)


@functools.cache
def expected_gradient(folder, batch, entropy_coef):
    model = tiny_models.load_model(folder)
    before = tiny_models.stored_tensors(model)
    with torch.no_grad():
        logprobs = [
            tiny_models.logprobs(model, p, r, TEMPERATURE)[mask]
            for p, r, mask in tiny_models.rows(batch)
            if r
        ]
    loss = tiny_models.policy_loss(model, batch, TEMPERATURE, entropy_coef)
    loss.backward()
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    for bias in tiny_models.frozen_tensors(model).values():
        bias.zero_()
    return torch.cat(logprobs), loss.item(), before, tiny_models.stored_tensors(model)


def check_gradient(ranks, folder, batch, layout, entropy_coef=0.0):
    logprobs, loss, before, gradient = expected_gradient(folder, batch, entropy_coef)
    settings = [f"rollout.temperature={TEMPERATURE}", f"algorithm.entropy_coef={entropy_coef}"]
    actor = ranks.start(folder, *settings, *layout_keys(f"{layout} {PLAIN_DESCENT}"))
    torch.testing.assert_close(weights_of(actor), before, atol=0, rtol=0)

    ours = actor.logprobs(batch, torch.ones(len(batch), dtype=torch.bool)).values
    torch.testing.assert_close(ours[batch.response_mask.values], logprobs, atol=2e-5, rtol=0)
    assert ours[~batch.response_mask.values].isnan().all()

    metrics = actor.update(batch, 1).metrics
    norm = torch.cat([tensor.flatten() for tensor in gradient.values()]).double().norm().item()
    assert metrics["actor/loss"] == pytest.approx(loss, abs=1e-5)
    assert metrics["actor/grad_norm"] == pytest.approx(norm, abs=1e-4)
    ours = {name: before[name] - after for name, after in weights_of(actor).items()}
    torch.testing.assert_close(ours, gradient, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize(("kind", "layout"), list(matrix()))
def test_logprobs_and_gradient_equal_transformers(ranks, model_folder, batch, kind, layout):
    check_gradient(ranks, model_folder(kind), batch, layout)


@pytest.mark.parametrize("layout", ["", "tp=2 cp=2"])
def test_entropy_bonus_has_the_gradient_of_transformers(ranks, model_folder, batch, layout):
    check_gradient(ranks, model_folder("llama"), batch, layout, entropy_coef=0.1)


@functools.cache
def expected_training(folder, batch):
    model = tiny_models.load_model(folder)
    matrices, vectors = ([p for p in model.parameters() if p.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0.0}]
    optimizer, history = torch.optim.AdamW(groups, lr=2e-3, weight_decay=0.1, eps=1e-6), []
    for _ in range(3):
        optimizer.zero_grad()
        loss = tiny_models.policy_loss(model, batch)
        loss.backward()
        history += [loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()]
        optimizer.step()
    assert history[1] > 1, "the test should clip"
    return history, tiny_models.stored_tensors(model)


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "max_tokens_per_microbatch=1",
        f"share_prompts=false {SMALL}",
        "tp=2 sequence_parallel=false",
        f"pp=2 {SMALL}",
        "dp=2",
        "dp=2 pp=2 vpp=2 overlap_param_gather=true megatron.bucket_size=2000",
        f"tp=2 pp=2 sequence_parallel=true {SMALL}",
    ],
)
def test_three_adamw_steps_agree_in_every_layout(ranks, model_folder, batch, layout):
    history, weights = expected_training(model_folder("llama"), batch)
    settings = layout_keys(f"{layout} lr=2e-3 weight_decay=0.1 megatron.adam_eps=1e-6")
    actor = ranks.start(model_folder("llama"), *settings)
    steps = [actor.update(batch, step).metrics for step in (1, 2, 3)]
    ours = [metrics[name] for metrics in steps for name in ("actor/loss", "actor/grad_norm")]
    # Half the bound, so that any two layouts are within 1e-4 of each other.
    assert ours == pytest.approx(history, abs=5e-5)
    torch.testing.assert_close(weights_of(actor), weights, atol=5e-5, rtol=0)
    if "pp=2" in layout:
        first, *_, last = actor.workers.call("local_parameters")[:: actor.role_config.tp]
        assert (first["embedding.word_embeddings.weight"] == last["output_layer.weight"]).all()


@pytest.mark.parametrize("rows", [[0], [0, 2], [3, 2, 7, 0]])
def test_a_rank_with_few_rows_or_none_gives_the_same_gradient(ranks, model_folder, batch, rows):
    check_gradient(
        ranks, model_folder("llama"), batch.select(rows), f"dp=2 pp=2 overlap_grad_reduce=true {SMALL}"
    )


def test_a_rank_may_hold_only_vocabulary_padding(ranks, model_folder, batch):
    ids = {
        name: batch.fields[name].like(batch.fields[name].values % 5)
        for name in ("prompt_ids", "response_ids")
    }
    check_gradient(
        ranks, model_folder("llama3", vocab_size=5), batch.replace(**ids), "tp=2", entropy_coef=0.1
    )


def test_bfloat16_keeps_steps_too_small_for_it_in_master_weights(ranks, model_folder, batch):
    folder = model_folder("qwen3")
    logprobs, _, before, _ = expected_gradient(folder, batch, 0.0)
    actor = ranks.start(
        folder,
        "model.dtype=bfloat16",
        f"rollout.temperature={TEMPERATURE}",
        *layout_keys("tp=2 pp=2 lr=5e-4"),
    )
    ours = actor.logprobs(batch, torch.ones(len(batch), dtype=torch.bool)).values[batch.response_mask.values]
    assert 1e-4 < (ours - logprobs).abs().mean() < 0.05
    for step in range(1, 11):
        actor.update(batch, step)
    # Above 1, bfloat16's steps are 8e-3 apart: no single update of 5e-4 could move these weights.
    name = "model.norm.weight"
    large = before[name] > 1.01
    assert (weights_of(actor)[name] != before[name].bfloat16())[large].any()
