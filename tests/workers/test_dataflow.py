"""Stored fields and the streamed update, on a real object store and real Megatron ranks."""

import pytest
import torch

from megarl.algorithms import add_advantages, apply_mask, has_gradient, load_objective
from megarl.batch import Batch, Ragged, remote_fields
from megarl.batch.rollout_files import read_rollouts, write_rollouts
from megarl.cluster.object_store import store_batch
from megarl.config import load_config
from megarl.controller import runs
from megarl.controller.trainer_group import StreamedUpdate
from tests.support.workers import ON_CPU, layout_keys, read_metrics, weights_of
from tests.training.test_parity import PLAIN_DESCENT, SMALL

pytestmark = pytest.mark.workers


def test_a_stored_batch_reads_and_writes_as_the_one_in_memory(ray, batch, tmp_path, monkeypatch):
    monkeypatch.setattr("megarl.batch.rollout_files._ROW_GROUP_VALUES", 100)
    batch = batch.replace(response_text=[f"row {row}" for row in range(len(batch))], info=["{}"] * len(batch))
    batch = batch.replace(messages=["[]"] * len(batch), graded_turn=["{}"] * len(batch))
    away = store_batch(batch)
    on_controller = {name for name, value in away.fields.items() if isinstance(value, list)}
    assert on_controller == {"task", "data_source", "images", "image_spans"}
    for name, each in (("here", batch), ("away", away)):
        write_rollouts(tmp_path / name, Batch.cat([each.select([5, 0, 12]), batch.select([1]), each]), 1)
        write_rollouts(tmp_path / f"{name}-empty", each.select([]), 1)
    assert (tmp_path / "here").read_bytes() == (tmp_path / "away").read_bytes()
    assert (tmp_path / "here-empty").read_bytes() == (tmp_path / "away-empty").read_bytes()


def has_a_nine(batch):
    return [
        9 in row or "nine" in text
        for row, text in zip(batch.response_ids.tolist(), batch.response_text, strict=True)
    ]


def token_ids_as_advantages(batch, config):
    return batch.response_ids.like(batch.response_ids.values.double())


def test_users_rules_and_estimators_fetch_what_they_read(ray, batch):
    settings = [
        f"mask.rules={__name__}:has_a_nine",
        f"algorithm.estimator={__name__}:token_ids_as_advantages",
    ]
    config = load_config(None, settings)
    batch = batch.replace(response_text=["nine"] + [""] * (len(batch) - 1))
    here, away = (add_advantages(apply_mask(each, config), config) for each in (batch, store_batch(batch)))
    assert away.reasons.tolist() == here.reasons.tolist() and here.reasons[0]
    assert store_batch(away).token_advantages.tolist() == here.token_advantages.tolist()
    assert has_gradient(store_batch(away), config).tolist() == has_gradient(here, config).tolist()


def test_a_step_fetches_no_token_and_a_replaced_mask_reaches_the_ranks(
    ranks, model_folder, batch, monkeypatch
):
    actor, away = ranks.start(model_folder("llama"), "actor.lr=0", "actor.dp=2"), store_batch(batch)
    expected = actor.update(batch, 1).metrics
    with monkeypatch.context() as patch:
        patch.delattr(remote_fields, "fetch")
        whole = actor.update(add_advantages(apply_mask(away, actor.config), actor.config), 1).metrics
        assert actor.update(away, 1).metrics == pytest.approx(expected)
    assert whole["actor/optimizer_steps"] == 1
    mask = Ragged.from_rows(
        [row & (torch.arange(len(row)) < 2) for row in batch.response_mask.rows()], torch.bool
    )
    here, there = (actor.update(each.replace(response_mask=mask), 1).metrics for each in (batch, away))
    assert there == pytest.approx(here) and here["actor/grad_norm"] != pytest.approx(
        expected["actor/grad_norm"]
    )


@pytest.mark.parametrize(
    ("kind", "layout", "algorithm"),
    [
        ("llama", "", "estimator: grpo"),
        (
            "llama",
            f"tp=2 pp=2 vpp=2 {SMALL}",
            "estimator: rloo, loss_aggregation: sequence_mean, kl_coef: 0.1",
        ),
        (
            "llama",
            f"dp=2 pp=2 overlap_param_gather=true {SMALL}",
            "clip_high: 0.28, kl_coef: 0.1, kl_in: reward",
        ),
        ("qwen3_moe", f"tp=2 dp=2 ep=2 {SMALL}", "estimator: dr_grpo, loss_aggregation: constant_length"),
    ],
)
def test_a_streamed_update_equals_the_whole_one(ranks, model_folder, batch, kind, layout, algorithm):
    """Over two steps. Group 3 has no advantage, and comes first in one and last in the other."""
    settings = [f"algorithm={{{algorithm}}}", *layout_keys(f"{layout} {PLAIN_DESCENT}"), "actor.lr=1e6"]

    def prepared(actor, rows):
        if load_objective(actor.config).uses_reference:
            rows = rows.replace(ref_logprobs=actor.logprobs(rows, rows.votes, reference=True))
        if actor.config.algorithm.kl_in == "reward":
            rows = rows.replace(old_logprobs=actor.logprobs(rows, rows.votes))
        return add_advantages(rows, actor.config)

    actor = ranks.start(model_folder(kind), *settings)
    expected = [actor.update(prepared(actor, batch), step).metrics for step in (1, 2)]
    weights = weights_of(actor)

    actor = ranks.start(model_folder(kind), *settings)
    for step, groups in enumerate(([3, 0, 2, 1], [1, 2, 0, 3]), 1):
        stream = StreamedUpdate(actor, step)
        for group in groups:
            stream.add(
                prepared(actor, store_batch(batch.select(batch.group == group))), is_last=group == groups[-1]
            )
        assert stream.result.metrics == pytest.approx(expected[step - 1], rel=1e-5, abs=1e-6)
    torch.testing.assert_close(weights_of(actor), weights, atol=1e-5, rtol=1e-4)


@pytest.mark.long
def test_colocated_engines_carry_unfinished_responses_over_a_step(ray, live_run, tmp_path):
    settings = [
        "cluster.colocate=true",
        *layout_keys("order=ready max_staleness=2 samples_per_prompt=2", "rollout"),
        "rollout.sglang.max_running_requests=3",
        f"run={{steps: 5, dir: {tmp_path / 'run'}}}",
    ]
    assert runs.train(load_config(None, [*live_run, *ON_CPU, *settings])) == 5
    steps, metrics = list(read_rollouts(tmp_path / "run")), read_metrics(tmp_path / "run")
    assert sorted(group for step in steps for group in step.batch.group.unique().tolist()) == list(range(10))
    assert 0 < max(step["rollout/staleness"] for step in metrics) <= 2
    for step in steps:
        fresh = step.batch.weight_version == metrics[step.step - 1]["rollout/weight_version"]
        assert (step.batch.logprob_gap[fresh].nan_to_num() < 1e-4).all()
        assert (step.batch.response_ids.lengths[step.batch.truncated] == 12).all()
