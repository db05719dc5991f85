"""Rewards in verl's batch form, and `step`, through real sandbox processes with a scripted engine."""

import json
import random

import numpy as np
import pytest
import torch

from megarl.analysis.replay import replay_rollouts
from megarl.batch.rollout_files import write_rollouts
from megarl.config import Config
from megarl.data import Position
from megarl.data.prompt import Prompt
from megarl.errors import InputError
from megarl.rewards import RewardRequest
from megarl.rewards.functions import load_reward
from megarl.rewards.score import GradingError, read_group_results
from megarl.rollout.plugin_checks import check_plugins
from tests.rewards.test_reward_functions import reward_file
from tests.rewards.test_verl_and_slime_forms import QUESTION, Run
from tests.rollout.test_groups import numbers
from tests.rollout.test_schedule import configure
from tests.support.virtual_engines import VirtualEngines, buffer_on

PLUGINS = """
import json, os, time, urllib.request
from megarl.envs import Step

def vote(data_sources, solution_strs, ground_truths, extra_infos, messages):
    match solution_strs[0]:
        case "short": return [1]
        case "raises": raise KeyError("no luck")
        case "dies": os._exit(3)
        case "hangs": time.sleep(99)
    return [
        {"score": solution_strs.count(text), "size": len(solution_strs), "seen": row} if text != "?" else None
        for text, *row in zip(solution_strs, data_sources, ground_truths, extra_infos, messages, strict=True)
    ]

async def async_vote(data_sources, solution_strs, ground_truths, extra_infos, messages):
    return vote(data_sources, solution_strs, ground_truths, extra_infos, messages)

def vote_at(solution_strs, step, is_validation):
    return [solution_strs.count(text) + 10 * step + 100 * is_validation for text in solution_strs]

class Game:
    async def reset(self, prompt):
        return prompt.messages

    async def step(self, turn):
        if turn.text == "fails":
            raise ValueError("broken game")
        return Step(None, reward=0.5)

def agent(prompt, base_url, api_key):
    body = json.dumps({"model": "policy", "messages": prompt.messages}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{base_url}/chat/completions", body, headers)
    text = json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]
    if text == "fails":
        raise ValueError("broken agent")
    return 9 if text == "own" else None
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "group.py").write_text(PLUGINS)
    return Run(tmp_path)


def turns(*texts):
    return [f"{text}</s>" for text in texts]


@pytest.mark.parametrize("function", ["vote", "async_vote"])
def test_the_function_gets_the_whole_group_and_each_sample_its_own_result(run, function):
    prompt = Prompt(QUESTION, 6, "quiz", {"level": 2})
    batch = run(f"group.py:{function}", *turns("a", "b", "?", "a"), "cut", prompt=prompt)
    assert numbers(batch.reward) == [2, 1, None, 2, 1]
    assert [bool(error) for error in batch.error] == [False, False, True, False, False]
    extra_info = {"level": 2, "truncated": True, "response_tokens": 3}
    assert json.loads(batch.info[4])["seen"] == ["quiz", 6, extra_info, QUESTION]


@pytest.mark.parametrize("function", ["vote", "async_vote"])
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("short", "returned 1 results for 3 solution_strs"),
        ("raises", "no luck"),
        ("dies", "process died"),
        ("hangs", "reward.timeout"),
    ],
)
def test_a_failed_call_fails_every_sample_of_its_group(run, function, text, cause):
    timeout = 0.2 if text == "hangs" else None
    batch = run(f"group.py:{function}", *turns(text, "a", "a"), timeout=timeout)
    assert numbers(batch.reward) == [None] * 3 and all(cause in error for error in batch.error)


def test_the_function_is_not_called_for_a_group_with_nothing_to_grade(run):
    batch = run("group.py:vote", samples=2, prompt=Prompt([{"role": "user", "content": "q" * 200}]))
    assert (batch.error, batch.loss_multiplier.tolist()) == (["", ""], [0, 0])


def test_environments_add_their_rewards_and_need_no_process_while_they_wait(run):
    rollout = {"environment": f"{run.folder}/group.py:Game", "max_episodes": 1}
    batch = run("group.py:vote", *turns("a", "fails", "b", "a"), rollout=rollout)
    assert numbers(batch.reward) == [2.5, None, 1.5, 2.5]
    assert numbers(batch.components["size"]) == [3, None, 3, 3] and "broken game" in batch.error[1]


def test_only_agents_without_a_score_of_their_own_are_in_the_list(run):
    rollout = {"agent": f"{run.folder}/group.py:agent", "max_episodes": 1}
    batch = run("group.py:async_vote", *turns("a", "own", "fails", "a", "b"), rollout=rollout)
    assert numbers(batch.reward) == [2, 9, None, 2, 1]
    assert numbers(batch.components["size"]) == [3, None, None, 3, 3] and "broken agent" in batch.error[2]


@pytest.mark.parametrize("results", [(1, 0), np.array([1, 0]), torch.tensor([1, 0]), map(int, "10")])
def test_any_sequence_of_results_will_do(results):
    assert [score.reward for score in read_group_results(results, 2)] == [1, 0]


@pytest.mark.parametrize("results", [None, 1, "10", {0, 1}, {"score": [1, 0], "a": 1}, np.array(1)])
def test_anything_else_is_a_failure(results):
    with pytest.raises(GradingError, match="not a list with a result for each"):
        read_group_results(results, 2)


@pytest.mark.parametrize(
    ("parameters", "returned", "kwargs", "expected"),
    [
        ("solution_str, step, is_validation", "step, is_validation", {}, (7, True)),
        ("w, x, y, z, step=0", "x, step", {}, ("b", 7)),
        ("args, sample, step", "sample.response, step", {}, ("b", 7)),
        ("solution_str, step", "step", {"step": 0.1}, 0.1),
        ("solution_str, **others", "len(others)", {}, 3),
        ("solution_strs, step, is_validation", "solution_strs, step, is_validation", {}, (["b"], 7, True)),
        ("solution_strs, **others", "others['ground_truths'], others['k']", {"k": 1}, (["c"], 1)),
        ("sources, solution_strs, answers, infos", "sources, answers", {}, (["a"], ["c"])),
    ],
)
def test_each_form_gets_what_it_names(tmp_path, parameters, returned, kwargs, expected):
    function = load_reward(reward_file(tmp_path, f"def f({parameters}): return {returned}"), kwargs)
    request = RewardRequest(*"abc", {}, step=7, is_validation=True)
    assert function.call([request] if function.takes_group else request) == expected


def test_a_function_that_mixes_the_two_forms_is_refused(tmp_path):
    function = reward_file(tmp_path, "def f(solution_strs, ground_truth): ...")
    with pytest.raises(InputError, match=r"is called with \(data_sources, solution_strs, ground_truths"):
        check_plugins(Config(reward={"function": function}))


@pytest.mark.parametrize("seed", range(40))
def test_a_group_is_graded_for_the_step_that_trains_on_it(seed):
    rng = random.Random(seed)
    staleness, order = rng.randint(0, 3), rng.choice(["prompt", "ready"])
    refills = rng.choice([None, 3])
    config = configure(rng.randint(1, 4), 6, staleness, order, refills, colocate=rng.random() < 0.3)
    told = {}

    def rewards(job):
        told[job.group] = job.step
        return [0, rng.random() < 0.6]

    engines = VirtualEngines(2, lambda job: [rng.expovariate(1)] * job.samples, rewards)
    buffer = buffer_on(engines, config, Position(), 7, 99)
    tolerance = 0 if order == "prompt" and refills is None else staleness
    for step in range(1, 7):
        buffer.begin(step)
        assert all(abs(told[int(group.group[0])] - step) <= tolerance for group in buffer.take(whole=True))


@pytest.mark.parametrize(("folder", "base"), [("rollouts", 30), ("validation", 130)])
def test_a_replay_hands_over_whole_groups_and_the_stored_step(run, folder, base):
    batch = run("group.py:vote", *turns("a", "a", "a", "b", "b"))
    file = run.folder / folder / "step_000003.parquet"
    file.parent.mkdir()
    write_rollouts(file, batch.replace(group=[0, 1, 0, 1, 0]), 3)
    settings = [f"reward.function={run.folder}/group.py:vote_at", "algorithm.estimator=dr_grpo"]
    result = replay_rollouts(file, settings)
    # The rewards are `base` plus 2, 1, 2, 1 and 1.
    assert [row["advantage"] for row in result.rows] == pytest.approx([1 / 3, 0, 1 / 3, 0, -2 / 3])
    assert result.metrics["reward/mean"] == pytest.approx(base + 7 / 5)
