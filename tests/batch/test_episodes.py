"""An episode counts once, however many rows it has.

`test_advantages.py` holds single rows to naive float64 loops. Here those rows are cut into several.
"""

import itertools
import json
import math
import random
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
import torch

from megarl.algorithms import has_gradient, informative_groups, loss_shares, loss_weights
from megarl.analysis.replay import replay_rollouts
from megarl.batch.episodes import EpisodeIndex
from megarl.batch.fields import FIELDS, PerToken
from megarl.batch.mask_reasons import reason_names
from megarl.batch.rollout_files import read_rollouts, write_rollouts
from megarl.config import Config
from megarl.controller.grading_failures import GradingCheck
from megarl.controller.trainer_group import TrainerGroup
from megarl.errors import InputError, RunError
from megarl.metrics.batch_metrics import batch_metrics, reward_metrics
from megarl.metrics.validation_metrics import validation_metrics
from tests.algorithms.test_advantages import ESTIMATORS, everything_on, make, random_batch, run

AGGREGATIONS = ["token_mean", "sequence_mean", "constant_length"]


def cut_up(batch, seed):
    """Splits each row into up to four shuffled rows, some empty. Also returns each one's original row."""
    rng, queues = random.Random(seed), []
    for row, length in enumerate(batch.response_ids.lengths.tolist()):
        cuts = [0, *sorted(rng.randint(0, length) for _ in range(rng.randint(0, 3))), length]
        queues.append([(row, start, end) for start, end in itertools.pairwise(cuts)])
    sizes, turns = list(map(len, queues)), [row for row, queue in enumerate(queues) for _ in queue]
    rng.shuffle(turns)
    pieces = [queues[row].pop(0) for row in turns]
    fields = {
        name: [value.rows()[row][start:end] for row, start, end in pieces]
        for name, value in batch.fields.items()
        if name == "response_ids" or isinstance(FIELDS[name], PerToken)
    }
    flagged = {row: rng.choice([p for p in pieces if p[0] == row]) for row in range(len(batch))}
    on_one_row = torch.tensor([piece is flagged[piece[0]] for piece in pieces])
    rows, masks = batch.select(turns), batch.response_mask.rows()
    is_last = torch.tensor([not masks[row][end:].any() for row, _, end in pieces])
    return rows.replace(
        **fields,
        episode=[row if sizes[row] > 1 else -1 for row in turns],
        truncated=rows.truncated & on_one_row,
        mask_sample=rows.mask_sample & on_one_row,
        logprob_gap=rows.logprob_gap * on_one_row,
        next_value=rows.next_value.where(is_last, 99),
    ), pieces


def by_rank(batch, config):
    """A user's estimator, whose result depends on every row that it is given."""
    return (batch.reward[:, None] > batch.reward).sum(1) + batch.response_ids.lengths / 100


def by_position(batch, config):
    places = [torch.arange(length) for length in batch.response_ids.lengths]
    return batch.response_ids.like(torch.cat(places) * batch.response_ids.spread(batch.reward))


def test_an_episode_of_three_rows_counts_once_in_the_baseline():
    batch = run(make([1, 1, 0, 1], episode=[7, 7, 3, 7]), Config())
    assert batch.advantage.tolist() == pytest.approx([0.707, 0.707, -0.707, 0.707], abs=1e-3)


def test_episode_numbers_are_local_to_their_group():
    index = EpisodeIndex(make([0] * 6, group=[5, 9, 5, 5, 5, 9], episode=[1, 1, -1, -1, 1, 0]))
    assert (index.of_row.tolist(), index.first_row.tolist()) == ([0, 1, 2, 3, 0, 4], [0, 1, 2, 3, 5])


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("estimator", [*ESTIMATORS, f"{__name__}:by_rank", f"{__name__}:by_position"])
def test_cutting_episodes_into_rows_changes_no_mask_advantage_weight_or_metric(estimator, seed):
    config = everything_on(estimator).updated({"algorithm.loss_aggregation": AGGREGATIONS[seed % 3]})
    whole = random_batch(seed)
    whole = whole.replace(task=["ab"[group % 2] for group in whole.group.tolist()])
    rows, pieces = cut_up(whole, seed)
    whole, rows = run(whole, config), run(rows, config)
    origins = [row for row, _, _ in pieces]

    for name in {"reasons", "sample_mask", "votes", "advantage"} & whole.fields.keys():
        torch.testing.assert_close(rows.fields[name], whole.fields[name][origins], atol=1e-12, rtol=0)
    for name in {"token_advantages", "returns"} & whole.fields.keys():
        expected = torch.cat([whole.fields[name].rows()[row][start:end] for row, start, end in pieces])
        torch.testing.assert_close(rows.fields[name].values, expected, atol=1e-10, rtol=0)
    has_tokens = rows.response_mask.sum() > 0
    expected = loss_weights(whole, config)[origins].where(has_tokens, 0)
    torch.testing.assert_close(loss_weights(rows, config), expected, atol=1e-15, rtol=0)
    assert informative_groups(rows).tolist() == informative_groups(whole)[origins].tolist()
    assert not (has_gradient(rows, config) & ~has_gradient(whole, config)[origins]).any()

    assert batch_metrics(rows, config) == pytest.approx(batch_metrics(whole, config), abs=1e-9)
    assert reward_metrics(rows) == pytest.approx(reward_metrics(whole))
    accuracy = [each.replace(components={"acc": each.reward}) for each in (rows, whole)]
    assert validation_metrics(accuracy[0]) == pytest.approx(validation_metrics(accuracy[1]))
    streamed = sum(loss_shares(rows.select(rows.group == group), config)[1] for group in rows.group.unique())
    assert streamed == pytest.approx(loss_shares(whole, config)[1])


def test_credit_flows_from_an_episodes_last_row_to_its_first():
    responses = [[2, 2], [2], [2, 2], []]
    batch = make([8, 0, 8, 8], episode=[0, 1, 0, 0], response_ids=responses, values=[[0, 0], [0], [0, 0], []])
    returns = run(batch, Config(algorithm={"estimator": "gae", "gamma": 0.5})).returns
    assert returns.tolist() == [[1, 2], [0], [4, 8], []]


def is_second(batch):
    return torch.arange(len(batch)) == 1


@pytest.mark.parametrize(
    ("reason", "fields"),
    [
        ("prompt", {"loss_multiplier": [1, 0, 1], "reward": [math.nan, math.nan, 0]}),
        ("env", {"mask_sample": [0, 1, 0]}),
        ("truncated", {"truncated": [0, 1, 0]}),
        ("reward_error", {"reward": [1, math.nan, 0]}),
        ("mismatch", {"logprob_gap": [0, 2, 0]}),
        ("custom", {}),
    ],
)
def test_one_rows_reason_masks_its_episode_and_counts_once(reason, fields):
    rules = [] if fields else [f"{__name__}:is_second"]
    config = Config(mask={"overlong_filtering": True, "max_logprob_gap": 1, "rules": rules})
    batch = run(make(**{"reward": [1, 1, 0]} | fields, episode=[0, 0, 1]), config)
    assert (reason_names(batch.reasons), batch.sample_mask.tolist()) == ([[reason], [reason], []], [0, 0, 1])
    counts = [value for name, value in batch_metrics(batch, config).items() if name.startswith("mask/")]
    assert counts[:2] == [2, 1] and sum(counts[2:]) == 1 + len(rules)  # also by the rule's name


@pytest.mark.parametrize("aggregation", AGGREGATIONS)
def test_optimizer_batches_hold_whole_episodes(aggregation):
    config = everything_on("grpo")
    config = config.updated({"algorithm.loss_aggregation": aggregation, "algorithm.entropy_coef": 0.1})
    config = config.updated({"actor.minibatches": 3, "actor.epochs": 2})
    whole = random_batch(0)
    rows, pieces = cut_up(whole, 0)
    origins = torch.tensor([row for row, _, _ in pieces])
    order = origins[EpisodeIndex(rows).first_row]
    whole, origins = whole.select(order), order.argsort()[origins]
    trainer = TrainerGroup(config, "actor", SimpleNamespace())
    ours, expected = (list(trainer._optimizer_batches(run(each, config), 1)) for each in (rows, whole))
    assert len(ours) == 6
    for (chosen, weights), (episodes, their_weights) in zip(ours, expected, strict=True):
        assert chosen.tolist() == (episodes[origins] & (rows.response_mask.sum() > 0)).tolist()
        torch.testing.assert_close(weights[chosen], their_weights[origins][chosen])


def test_failed_gradings_count_episodes():
    batch = make([math.nan] * 19 + [1], episode=[0] * 19 + [1], error=["it broke"] * 20)
    GradingCheck(Config()).check(batch)
    with pytest.raises(RunError, match=r"1 of 2 gradings failed\. The first: it broke"):
        GradingCheck(Config(reward={"max_error_fraction": 0.4})).check(batch)


def write_lines(path, *rows):
    required = {"group": "q", "prompt_ids": [1], "response_ids": [2, 3], "reward": 1}
    path.write_text("\n".join(json.dumps(required | row) for row in rows))
    return path


@pytest.mark.parametrize("name", ["a", 0, -1, 2**40])
def test_a_file_may_use_any_episode_ids_and_a_row_without_one_is_a_whole_episode(tmp_path, name):
    path = write_lines(tmp_path / "r.jsonl", {"episode": name}, {}, {"episode": None}, {"episode": name})
    [step] = read_rollouts(path)
    assert EpisodeIndex(step.batch).of_row.tolist() == [0, 1, 2, 0]


def test_optional_columns_are_written_only_when_they_have_values(tmp_path):
    write_rollouts(tmp_path / "plain.parquet", make([0, 1]), 1)
    assert not {"episode", "task"} & set(pq.read_schema(tmp_path / "plain.parquet").names)
    write_rollouts(tmp_path / "r.parquet", make([0, 0, 1], episode=[4, 4, -1], task=["a"] * 3), 1)
    assert pq.read_table(tmp_path / "r.parquet")["episode"].to_pylist() == [4, 4, None]
    [step] = read_rollouts(tmp_path / "r.parquet")
    assert (step.batch.episode.tolist(), step.batch.task) == ([4, 4, -1], ["a"] * 3)


@pytest.mark.parametrize(
    ("name", "other"),
    [
        ("reward", {"reward": 0}),
        ("components.x", {"components": {"x": 0}}),
        ("loss_multiplier", {"loss_multiplier": 0.5}),
        ("task", {"task": "b"}),
    ],
)
def test_an_episode_whose_rows_disagree_is_refused(tmp_path, name, other):
    row = {"episode": 0, "components": {"x": 1}}
    path = write_lines(tmp_path / "r.jsonl", {"step": 1}, row, row | other)
    with pytest.raises(InputError, match=rf"r\.jsonl: row 2: {name} differs between the rows of an episode"):
        list(read_rollouts(path))


@pytest.mark.parametrize("estimator", ["grpo", "gae"])
def test_replay_under_a_shorter_cap_cuts_across_an_episodes_rows(tmp_path, estimator):
    whole = random_batch(1)
    whole = whole.replace(response_mask=whole.response_mask.like(whole.response_mask.values | True))
    whole = whole.replace(values=whole.values.like(whole.values.values.nan_to_num()))
    settings = ["rollout.max_new_tokens=30", "reward.overlong_buffer=28", f"algorithm.estimator={estimator}"]
    results = []
    for batch in (whole, cut_up(whole, 1)[0]):
        write_rollouts(tmp_path / "r.parquet", batch, 1)
        results.append(replay_rollouts(tmp_path / "r.parquet", settings, cut_reward=-1))
    expected, ours = results
    del (
        ours.metrics["rollout/looping_fraction"],
        expected.metrics["rollout/looping_fraction"],
    )  # judged by row
    assert ours.metrics == pytest.approx(expected.metrics, abs=1e-9)
    assert ours.comparison["rows"] == expected.comparison["rows"] and ours.comparison["rows"]["cut"]
    assert ours.comparison["replayed"]["lost"] == expected.comparison["replayed"]["lost"]
