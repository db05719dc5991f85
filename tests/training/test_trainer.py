"""The critic, the reference, mini-batches, expert replay and checkpoints, on real Megatron ranks."""

import math

import pytest
import torch

from megarl.algorithms import add_advantages
from megarl.controller.timing import ComputeStats
from megarl.errors import InputError
from tests.support import tiny_models
from tests.support.workers import layout_keys, weights_of
from tests.training.test_parity import PLAIN_DESCENT, SMALL

pytestmark = pytest.mark.workers

HEAD = torch.linspace(-1, 1, tiny_models.SHAPE["hidden_size"])


def everything(batch):
    return torch.ones(len(batch), dtype=torch.bool)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [
        ("llama", ""),
        ("llama", "tp=2 sequence_parallel=false"),
        ("llama", f"pp=2 {SMALL}"),
        ("llama", f"tp=2 pp=2 vpp=2 {SMALL}"),
        ("qwen3_moe", f"dp=2 cp=2 ep=2 {SMALL}"),
        ("deepseek_v3", "tp=2 pp=2 ep=2"),
        pytest.param("glm4_moe", "tp=2 cp=2 ep=2", marks=pytest.mark.slow),
        pytest.param("glm4_moe_lite", "pp=2 dp=2 ep=2", marks=pytest.mark.slow),
        pytest.param("minimax_m2", "tp=2 cp=2 ep=2", marks=pytest.mark.slow),
        pytest.param("kimi_k25", "tp=2 pp=2", marks=pytest.mark.slow),
        ("qwen3_5_moe", "tp=2 pp=2 ep=2"),
        pytest.param("qwen3_5", "cp=2", marks=pytest.mark.slow),
        pytest.param("qwen3_next", "dp=2 ep=2", marks=pytest.mark.slow),
        pytest.param("gpt_oss", "tp=2 cp=2 ep=2", marks=pytest.mark.slow),
        pytest.param("gemma3", "tp=2 pp=2", marks=pytest.mark.slow),
        pytest.param("gemma4", "pp=2 cp=2", marks=pytest.mark.slow),
        pytest.param("gemma4_moe", "tp=2 ep=2", marks=pytest.mark.slow),
        pytest.param("gemma3_text", "cp=2", marks=pytest.mark.slow),
    ],
)
def test_critic_values_and_gradient_equal_transformers(ranks, model_folder, batch, kind, layout):
    check_critic(ranks, model_folder, batch, kind, layout)


def check_critic(ranks, model_folder, batch, kind, layout):
    settings = ["algorithm.estimator=gae", "rollout.temperature=0.5"]  # which must not scale values
    critic = ranks.start(
        model_folder(kind), *settings, *layout_keys(f"{layout} {PLAIN_DESCENT}", "critic"), role="critic"
    )
    critic.workers.call("set_value_head", HEAD.tolist())
    model = tiny_models.load_model(model_folder(kind))
    head = torch.nn.Linear(len(HEAD), 1)
    head.weight.data[0], head.bias.data[0] = HEAD, 0

    def states():
        """For each row, the values before its sampled tokens, and after its end."""
        for prompt, response, mask in tiny_models.rows(batch):
            values = head(model.model(torch.tensor([prompt + response])).last_hidden_state)[
                0, len(prompt) - 1 :, 0
            ]
            yield values[:-1][mask], values[-1]

    def check_values(tolerance):
        values, next_value = critic.values(batch, everything(batch))
        expected, ends = zip(*states(), strict=True)
        close = {"atol": tolerance, "rtol": tolerance}
        torch.testing.assert_close(values.values[batch.response_mask.values], torch.cat(expected), **close)
        torch.testing.assert_close(next_value[:-1], torch.stack(ends[:-1]), **close)  # the last row is empty
        return values, expected

    values, expected = check_values(1e-4)
    scored = add_advantages(batch.replace(values=values), critic.config)
    weights = batch.sample_mask.tolist()
    errors = [
        (v - batch.reward[row]).square().sum() / 2 * weights[row]
        for row, v in enumerate(expected)
        if weights[row]
    ]
    loss = sum(errors) / sum(weight * len(v) for weight, v in zip(weights, expected, strict=True))
    loss.backward()
    parameters = [p for p in [*model.model.parameters(), *head.parameters()] if p.grad is not None]

    critic.role_config = critic.role_config.updated({"lr": 1e5})  # a hundredth of the gradient
    metrics = critic.update(scored, 1).metrics
    assert metrics["critic/loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert metrics["critic/grad_norm"] == pytest.approx(
        torch.nn.utils.get_total_norm([p.grad for p in parameters]).item(), rel=1e-4
    )
    for parameter in parameters:
        parameter.data -= parameter.grad / 100
    check_values(1e-3)


def test_the_reference_stays_the_initial_model(ranks, model_folder, batch):
    actor = ranks.start(model_folder("llama"), "algorithm.kl_coef=0.1", *layout_keys("tp=2 pp=2 lr=1e-2"))
    initial = actor.logprobs(batch, everything(batch))
    actor.update(batch.replace(ref_logprobs=initial), 1)
    reference = actor.logprobs(batch, everything(batch), reference=True)
    torch.testing.assert_close(reference.values, initial.values, equal_nan=True)
    assert (actor.logprobs(batch, everything(batch)).values - initial.values).nan_to_num().abs().max() > 0.1


def test_minibatches_and_epochs_step_on_every_row_and_clip(ranks, model_folder, batch):
    settings = layout_keys("minibatches=2 epochs=3 lr=1e-2 share_prompts=false")
    actor = ranks.start(model_folder("llama"), "algorithm.entropy_coef=0.01", *settings)
    batch = batch.replace(old_logprobs=actor.logprobs(batch, everything(batch)))
    actor.stats = ComputeStats("actor")
    metrics = actor.update(batch, 1).metrics
    assert metrics["actor/optimizer_steps"] == 6
    assert metrics["actor/clip_fraction"] > 0.1
    lengths = batch.prompt_ids.lengths + batch.response_ids.lengths - 1
    assert actor.stats.metrics["actor/tokens_computed"] == 3 * lengths[batch.sample_mask > 0].sum()


def test_only_rows_with_a_gradient_are_computed_and_each_prompt_once(ranks, model_folder, batch):
    actor = ranks.start(model_folder("llama"))
    actor.update(batch, 1)
    # Three prompts; seven responses, each without its last token.
    assert actor.stats.metrics["actor/tokens_computed"] == (7 + 1 + 22) + (5 + 1 + 8 + 9 + 6 + 31 + 3) - 7


def test_the_largest_peak_of_memory_is_a_metric_and_each_ranks_is_in_its_log(ranks, model_folder, batch):
    actor = ranks.start(model_folder("llama"), "actor.pp=2")
    actor.update(batch, 1)
    peaks, metrics = actor.stats.peak_memory_gb, actor.stats.metrics
    assert len(peaks) == 2 and 0.1 < min(peaks) <= max(peaks) < 20
    assert metrics["actor/peak_memory_gb"] == peaks[metrics["actor/peak_memory_rank"]] == max(peaks)
    for peak, log in zip(peaks, actor.workers._logs, strict=False):
        assert f"peak memory: {peak:.1f} GiB" in log.read_text()


def test_bad_batches_leave_the_weights_alone(ranks, model_folder, batch):
    actor = ranks.start(model_folder("llama"), *layout_keys("pp=2 lr=1e-2 weight_decay=0.1"))
    before = weights_of(actor)
    for name, bad in {
        "optimizer_steps": batch.replace(sample_mask=batch.sample_mask * 0),
        "non_finite_steps": batch.replace(advantage=batch.advantage + math.inf),
    }.items():
        metrics = actor.update(bad, 1).metrics
        assert metrics[f"actor/{name}"] == (name == "non_finite_steps")
        assert all(map(math.isfinite, metrics.values()))
        torch.testing.assert_close(weights_of(actor), before, atol=0, rtol=0)
    actor.update(batch.replace(advantage=batch.advantage.where(batch.sample_mask > 0, math.nan)), 1)
    assert all(
        w.isfinite().all() and not torch.equal(w, before[name]) for name, w in weights_of(actor).items()
    )


@pytest.mark.parametrize("layout", ["", f"tp=2 pp=2 ep=2 recompute=full {SMALL}", "cp=2"])
def test_replayed_experts_override_the_router(ranks, model_folder, batch, layout):
    """Sending every token to experts 1 and 3 equals a model that has only those."""
    folder, chosen = model_folder("qwen3_moe"), [1, 3]
    small = tiny_models.load_model(model_folder("qwen3_moe", num_experts=2))
    whole = tiny_models.load_model(folder).state_dict()
    small.load_state_dict({name: w[chosen] if ".mlp." in name else w for name, w in whole.items()})
    loss = tiny_models.policy_loss(small, batch)
    loss.backward()

    lengths = (batch.prompt_ids.lengths + batch.response_ids.lengths).tolist()
    batch = batch.replace(routed_experts=[chosen * 4 * length for length in lengths])
    metrics = ranks.start(folder, *layout_keys(f"{layout} replay_experts=true")).update(batch, 1).metrics
    norm = torch.nn.utils.get_total_norm([p.grad for p in small.parameters()]).item()
    assert metrics["actor/grad_norm"] == pytest.approx(norm, abs=1e-4)


def test_offloading_frees_everything_and_changes_nothing(ranks, model_folder, batch):
    results = []
    for offload in (False, True):
        actor = ranks.start(model_folder("llama"), "model.dtype=bfloat16", "actor.lr=1e-2", "actor.dp=2")
        for step in (1, 2):
            actor.update(batch, step)
            if offload:
                actor.workers.call("offload", weights=True)
                assert actor.workers.call_one(0, "bytes_on_device") == {
                    "weights": 0,
                    "gradients": 0,
                    "state": 0,
                }
                actor.workers.call("wake")
        results.append(weights_of(actor))
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("setting", "problem"),
    [
        ("megatron.adam_epsilon=1", r"actor\.megatron\.adam_epsilon: unknown key; did you mean adam_eps"),
        ("megatron.num_layers=1", r"actor\.megatron\.num_layers: follows from the model"),
        ("megatron.optimizer_cpu_offload=true", r"set actor\.cpu_adam instead"),
        ("megatron.use_megatron_fsdp=true", "is not supported"),
        ("megatron.bias_activation_fusion=fasle", "must be true or false"),
        ("megatron.adam_eps=small", "must be a number"),
        ("megatron.moe_token_dispatcher_type=deepep", "must be one of allgather, alltoall, flex"),
        ("megatron.exp_avg_dtype=fp8", "must be fp32, bf16 or fp16"),
        ("megatron.exp_avg_dtype=bf16", "Megatron refuses these settings: exp_avg_dtype can only be fp32"),
        ("megatron.use_precision_aware_optimizer=true", "needs Transformer Engine"),
        ("megatron.gradient_accumulation_fusion=true", "or Apex"),
        ("transformer_engine=true", "not installed, or there is no GPU"),
        ("fp8=true", "needs Transformer Engine"),
    ],
)
def test_settings_are_checked(ranks, model_folder, setting, problem):
    with pytest.raises(InputError, match=problem):
        ranks.start(model_folder("llama"), f"actor.{setting}")
