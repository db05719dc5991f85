"""The losses and advantages of sft and distill against hand arithmetic, and what they refuse."""

import json
import math
import shutil

import pytest
import torch

from megarl.algorithms import (
    actor_loss,
    apply_mask,
    has_gradient,
    load_objective,
    loss_weights,
    warn_of_ignored_keys,
)
from megarl.algorithms.objectives import Objective
from megarl.algorithms.roles import actor_holds_reference, logprob_temperature
from megarl.batch import Batch
from megarl.cluster.placement import place
from megarl.config import load_config
from megarl.controller.frozen_checks import within_context
from megarl.controller.inputs import read_inputs
from megarl.errors import InputError
from megarl.metrics.batch_metrics import batch_metrics
from megarl.metrics.diagnoses import TrainingMonitor
from megarl.planning.planner import Planner, configured_architecture
from tests.support import tiny_models

NAN = math.nan
DISTILL = ["algorithm.objective=distill", "algorithm.teacher=some/teacher"]
ROWS = Batch(
    group=[0, 0, 0],
    prompt_ids=[[1]] * 3,
    response_ids=[[4, 5, 6], [7], [8, 9]],
    response_mask=[[True, False, True], [True], [True, True]],
    reward=[1.0, 0.0, 5.0],
    mask_sample=[False, False, True],
    old_logprobs=[[-1, NAN, -2], [-3], [NAN, NAN]],
    teacher_logprobs=[[-0.5, NAN, -4], [-2], [NAN, NAN]],
)


def with_targets(batch, config):
    return load_objective(config).add_targets(apply_mask(batch, config))


def gradient(batch, config):
    """The loss, and its gradient by each sampled token's log-prob."""
    batch = with_targets(batch, config)
    assert has_gradient(batch, config).tolist() == [True, True, False]
    logprobs = torch.tensor([-1.0, -2, -3, -4, -5], requires_grad=True)
    batch = batch.replace(loss_weight=loss_weights(batch, config))
    loss, _ = actor_loss(batch, logprobs, torch.ones(5), config)
    loss.backward()
    return loss.item(), logprobs.grad.tolist()


def test_sft_is_the_token_mean_of_the_cross_entropy_whatever_else_is_set(caplog):
    settings = "algorithm={objective: sft, loss_aggregation: sequence_mean, entropy_coef: 1, kl_coef: 1}"
    config = load_config(None, [settings, "rollout.temperature=0.5"])
    loss, grads = gradient(ROWS.replace(reward=[NAN] * 3), config)
    assert loss == pytest.approx(2) and grads == pytest.approx([-1 / 3] * 3 + [0, 0])
    assert logprob_temperature(config) == 1
    warn_of_ignored_keys(config)
    assert len(caplog.messages) == 4


@pytest.mark.parametrize(
    ("settings", "rewards", "expected"),
    [
        ([], [NAN] * 3, [0.5, -2, 1]),
        (["reward.function=math", "algorithm.estimator=dr_grpo"], [1, 0, 5], [1, -1.5, 0.5]),
        (
            ["reward.function=math", "algorithm.estimator=rloo", "algorithm.reward_weight=3"],
            [1, 0, 5],
            [3.5, 1, -2],
        ),
        (  # whitened, the reward's part is (1, 1, -2) / sqrt(3)
            ["reward.function=math", "algorithm.estimator=reinforce_pp", f"algorithm.reward_weight={3**0.5}"],
            [1, 0, 5],
            [1.5, -1, -1],
        ),
    ],
)
def test_the_loss_follows_the_advantages_that_are_reported(settings, rewards, expected):
    config, batch = load_config(None, [*DISTILL, *settings]), ROWS.replace(reward=rewards)
    reported = load_objective(config).for_report(with_targets(batch, config))
    first, second, third = expected
    assert reported.token_advantages.values.tolist() == pytest.approx([first, 0, second, third, 0, 0])
    assert gradient(batch, config)[1] == pytest.approx([-value / 3 for value in expected] + [0, 0])
    assert batch_metrics(reported, config)["actor/teacher_kl"] == pytest.approx(0.5 / 3)


def test_a_row_that_the_teacher_never_scored_cannot_be_unmasked():
    config = load_config(None, [*DISTILL, "mask.env_flags=false"])
    with pytest.raises(InputError, match=r"teacher_logprobs.* 1 unmasked rows lack"):
        load_objective(config).for_report(with_targets(ROWS, config))


def test_the_teacher_and_the_reference_get_gpus_of_their_own():
    settings = ["teacher={tp: 4, ep: 8}", "algorithm.kl_coef=1", "reference.pp=2", "rollout.engines=2"]
    config = load_config(None, [*DISTILL, *settings, "cluster={nodes: 2, address: auto}"])
    placement = place(config, 8)
    groups = [placement.trainers["actor"], *placement.engines, *placement.frozen.values()]
    assert list(map(len, groups)) == [4, 1, 1, 2, 8]
    assert len({slot for slots in groups for slot in slots}) == 16
    assert not actor_holds_reference(config)
    assert place(load_config(None, ["algorithm.objective=sft"]), 8).engines == []


def test_the_plan_finds_a_layout_for_a_teacher_that_does_not_fit():
    teacher = ["algorithm.objective=distill", "algorithm.teacher=large", "cluster.gpus_per_node=8"]
    config = load_config("cluster/qwen2.5-1.5b-grpo", teacher)
    large = config.model.dimensions[config.model.path] | {"num_hidden_layers": 560}
    config = config.updated({"model.dimensions.large": large})
    planner = Planner(configured_architecture(config.model), 8, 40)
    (problem,) = planner.plan(config).problems
    assert problem.startswith("teacher: stage 0 needs")
    assert planner.suggest(config, [problem])[0] == "teacher.tp=2"


@pytest.fixture(scope="module")
def student(tmp_path_factory):
    return tiny_models.save_model(tmp_path_factory.mktemp("student"), "llama")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["algorithm.teacher=null"], "distill needs a model's path"),
        (["algorithm.dynamic_sampling=true"], "would drop every group"),
        (["algorithm.estimator=gae"], "critic has nothing to learn"),
        (["teacher.tp=3"], "teacher.tp: 3 does not divide"),
        (["algorithm.teacher=/"], r"^algorithm\.teacher: "),
        (["teacher.overrides.nonsense=1"], r"^teacher\.overrides\.nonsense: "),
        (["teacher.family=json:loads"], r"^teacher\.family: "),
        (
            ["teacher.overrides.max_position_embeddings=16"],
            "algorithm.teacher: its max_position_embeddings is 16",
        ),
        (["algorithm.teacher=http://127.0.0.1:1", "rollout.temperature=0.5"], "only at a temperature of 1"),
        (["algorithm.teacher=http://127.0.0.1:1", "rollout.urls=127.0.0.1:1"], "whose weights the run would"),
        (["algorithm.teacher=http://me:pass@127.0.0.1:1"], "put a key in MEGARL_ENGINE_KEY"),
        (["algorithm.objective=sft", "actor.replay_experts=true"], "no engine chooses experts"),
    ],
)
def test_what_cannot_train_is_refused_before_the_start(student, settings, message):
    base = [f"model.path={student}", *DISTILL, f"algorithm.teacher={student}", "rollout.max_new_tokens=32"]
    with pytest.raises(InputError, match=message):
        read_inputs(load_config(None, [*base, "data.train=arithmetic:train", *settings]))


def test_a_prompt_that_the_teacher_could_not_read_with_its_response_is_over_the_limit(student):
    settings = [
        f"model.path={student}",
        *DISTILL,
        f"algorithm.teacher={student}",
        "data.train=arithmetic:train",
    ]
    shorter = ["rollout.max_new_tokens=32", "teacher.overrides.max_position_embeddings=40"]
    config = load_config(None, [*settings, *shorter])
    context = read_inputs(config).model.frozen_context
    assert [within_context(config, {"": limit}, context) for limit in (400, 5)] == [{"": 8}, {"": 5}]


@pytest.mark.parametrize("role", ["teacher", "reference"])
def test_another_tokenizer_is_refused_first(student, tmp_path, role):
    other = shutil.copytree(student, tmp_path / "other", ignore=shutil.ignore_patterns("*.safetensors"))
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"] |= {"w7": 8, "w8": 7}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    settings = [*DISTILL, f"algorithm.teacher={student}", "algorithm.kl_coef=1", f"algorithm.{role}={other}"]
    with pytest.raises(InputError, match=rf"algorithm.{role}: .* 2 of 61 ids differ: 7 is 'w7' .* and 'w8'"):
        read_inputs(load_config(None, [f"model.path={student}", *settings]))


def test_the_warnings_suit_the_objective():
    step = {"mask/num_samples": 8, "mask/num_valid_samples": 7, "mask/num_prompt_filtered": 1}
    (warning,) = TrainingMonitor(load_config(None, ["algorithm.objective=sft"])).observe(step)
    assert warning.startswith("1 of the 8 rows do not train")
    monitor = TrainingMonitor(load_config(None, DISTILL))
    step |= {"advantage/num_groups": 2, "advantage/num_groups_without_signal": 2}
    assert [warning for _ in range(6) for warning in monitor.observe(step)] == []


class WithoutLoss(Objective):
    pass


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("sfft", "did you mean sft"),
        (f"{__file__}:gradient", "must be a subclass of Objective"),
        (f"{__file__}:WithoutLoss", "must define token_losses"),
    ],
)
def test_what_is_no_objective_is_refused(name, message):
    with pytest.raises(InputError, match=f"algorithm.objective: .*{message}"):
        load_objective(load_config(None, [f"algorithm.objective={name}"]))
