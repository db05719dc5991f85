"""A new objective is one file. This one trains through the unchanged loop, on real Megatron ranks."""

import pytest
import torch

from megarl.algorithms import warn_of_ignored_keys
from megarl.algorithms.advantages.group_baselines import Groups
from megarl.algorithms.objectives import Objective
from megarl.batch.rollout_files import read_rollouts
from megarl.config import load_config
from megarl.controller import runs
from tests.support import tiny_models
from tests.support.workers import ON_CPU, read_metrics

pytestmark = pytest.mark.workers


class BestOfGroup(Objective):
    """Fine-tunes on the best sample of each group, which is rejection sampling."""

    def add_targets(self, batch):
        unmasked = batch.sample_mask > 0
        best_reward = Groups(batch.group, unmasked).max(batch.reward)
        return batch.replace(advantage=(unmasked & (batch.reward == best_reward)).double())

    def may_have_gradient(self, batch):
        return batch.advantage > 0

    def token_losses(self, tokens, logprobs, entropy):
        tokens.log("probability", logprobs.exp())
        return -tokens.per_row(tokens.batch.advantage) * logprobs


def test_keys_of_the_rl_loss_are_said_to_have_no_effect(caplog):
    settings = [f"objective={__file__}:BestOfGroup", "kl_coef=0.1", "loss_aggregation=sequence_mean"]
    warn_of_ignored_keys(load_config(None, [f"algorithm.{setting}" for setting in settings]))
    assert caplog.messages == ["algorithm.kl_coef has no effect: only the objectives rl and distill read it"]


def test_it_takes_the_step_of_a_plain_loop_over_each_groups_best_sample(
    ray, model_folder, rollout_file, tmp_path
):
    folder = model_folder("llama")
    settings = [
        f"algorithm.objective={__file__}:BestOfGroup",
        f"model.path={folder}",
        f"rollout.from_file={rollout_file}",
        f"run={{dir: {tmp_path}, steps: 1}}",
        "mask.overlong_filtering=true",
    ]
    runs.train(load_config(None, [*ON_CPU, *settings]))
    [step] = read_metrics(tmp_path)

    batch = next(read_rollouts(rollout_file)).batch
    rows = list(tiny_models.rows(batch))
    is_masked = batch.mask_sample | batch.truncated | batch.reward.isnan() | (batch.loss_multiplier == 0)
    unmasked = (~is_masked).nonzero().flatten().tolist()
    best = [
        row
        for row in unmasked
        if batch.reward[row] == max(batch.reward[i] for i in unmasked if batch.group[i] == batch.group[row])
    ]
    assert 0 < len(best) < len(unmasked) < len(batch)

    model = tiny_models.load_model(folder)
    logprobs = {row: tiny_models.logprobs(model, *rows[row][:2])[rows[row][2]] for row in unmasked}
    denominator = sum(batch.loss_multiplier[row] * len(logprobs[row]) for row in unmasked)
    loss = -sum(batch.loss_multiplier[row] * logprobs[row].sum() for row in best) / denominator
    loss.backward()
    norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
    probability = torch.cat([logprobs[row] for row in best]).exp().mean()
    logged = [step["actor/loss"], step["actor/grad_norm"], step["actor/probability"]]
    assert logged == pytest.approx([loss.item(), norm.item(), probability.item()], rel=1e-4)
    assert "reward/mean" in step and "advantage/num_groups" not in step
