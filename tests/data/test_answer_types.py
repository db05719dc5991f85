"""An answer reaches the user's code with its stored type, and earlier runs go on with text."""

import asyncio
import json
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megarl.analysis.sweeps.grid import read_sweep
from megarl.analysis.sweeps.running import resolve_configs
from megarl.config import Config, load_config
from megarl.config.loading import dump_config, read_tree
from megarl.controller.inputs import read_inputs
from megarl.data import load_prompts
from megarl.errors import InputError
from megarl.rewards import RewardRequest
from megarl.rewards.functions import load_reward
from megarl.rollout.groups import GroupSampler
from megarl.runs.resuming import find_start
from tests.analysis.test_replay import invoke
from tests.support.scripted_model import PLAIN, ScriptedEngine, save_tokenizer
from tests.support.stored_runs import copy_release, store_run

RELEASES = Path(__file__).parents[1] / "releases"
OWN_CODE = """
from megarl.envs import Step

def verl(data_source, solution_str, ground_truth, extra_info):
    return int(solution_str) == ground_truth

def slime(args, sample):
    return int(sample.response) == sample.label

class Environment:
    async def reset(self, prompt):
        self.answer = prompt.ground_truth
        return prompt.messages

    async def step(self, turn):
        return Step(reward=float(int(turn.text) == self.answer))

def agent(prompt, base_url, api_key):
    import json, urllib.request
    body = json.dumps({"model": "policy", "messages": prompt.messages}).encode()
    headers = {"Authorization": f"Bearer {api_key}", "Content-Type": "application/json"}
    request = urllib.request.Request(f"{base_url}/chat/completions", body, headers)
    reply = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request))
    return int(reply["choices"][0]["message"]["content"]) == prompt.ground_truth
"""


def play(folder, setting, answer=4):
    """A group whose scripted engine answers 4, then 5."""
    (folder / "own.py").write_text(OWN_CODE)
    pq.write_table(pa.table({"prompt": ["q"], "answer": [answer]}), folder / "a.parquet")
    settings = [f"model.path={save_tokenizer(folder, PLAIN)}", setting.replace("own.py", f"{folder}/own.py")]
    config = load_config(None, [*settings, "reward.workers=1"])
    (prompt,) = load_prompts([str(folder / "a.parquet")], config.data)

    async def run():
        episodes = GroupSampler(config, 99)
        try:
            await episodes.wait_until_ready()
            return await episodes.run_group(prompt, 0, 2, ScriptedEngine("4</s>", "5</s>"))
        finally:
            await episodes.close()

    return asyncio.run(run())


@pytest.mark.parametrize(
    "setting",
    [
        "reward.function=own.py:verl",
        "reward.function=own.py:slime",
        "rollout.environment=own.py:Environment",
        "rollout.agent=own.py:agent",
    ],
)
def test_the_users_code_can_compare_with_a_stored_number(tmp_path, setting):
    assert sorted(play(tmp_path, setting).reward.tolist()) == [0, 1]


@pytest.mark.parametrize("answer", [4, Decimal("4.00")])
def test_regrading_gets_the_stored_type_though_a_built_in_graded_the_run(tmp_path, answer):
    run = store_run(tmp_path / "run", play(tmp_path, "reward.function=arithmetic", answer), steps=1)

    def mean_reward(*settings):
        output = invoke(
            run, f"reward.function={tmp_path}/own.py:verl", "reward.workers=1", *settings, "--json"
        )
        return json.loads(output)["metrics"]["reward/mean"]

    assert (mean_reward(), mean_reward("data.answers_as_text=true")) == (0.5, 0)


@pytest.mark.parametrize("grader", ["math", "gsm8k", "arithmetic"])
@pytest.mark.parametrize(
    ("stored", "right", "wrong"),
    [
        (0, "0", "1"),
        (-4.0, "-4", "4"),
        (1e-7, "0.0000001", "7"),
        (1e22, "1" + "0" * 22, "22"),
        (2**70, "1180591620717411303424", "1180591620717411303425"),
        (Decimal("0E-8"), "0", "8"),
    ],
)
def test_the_built_ins_read_numbers(grader, stored, right, wrong):
    grade, facts = load_reward(grader).call, {"truncated": False, "response_tokens": 1}
    assert [
        grade(RewardRequest("", rf"\boxed{{{text}}}", stored, facts))["score"] for text in (right, wrong)
    ] == [1, 0]


@pytest.mark.parametrize("saved", ["['4' '5']", "['4', '5']", '["4", "5"]', "['4'\n '5']"])
def test_a_list_that_was_saved_as_text_keeps_its_parts(saved):
    grade = load_reward("math").call
    assert [
        grade(RewardRequest("", rf"\boxed{{{text}}}", saved, {}))["score"] for text in ("4, 5", "45")
    ] == [1, 0]


@pytest.fixture(params=sorted(path.parent.name for path in RELEASES.glob("*/live")))
def release(request, tmp_path):
    """Its run `live` was trained on numbers that the reward got as text."""
    return copy_release(request.param, tmp_path)


def started(recipe, *settings):
    config = load_config(recipe, settings)
    inputs = read_inputs(config)
    start = find_start(inputs.config, Path(config.run.dir), inputs.data.fingerprint)
    return start.progress.step, inputs.data.train[""][3].ground_truth


def test_an_earlier_run_goes_on_with_text_and_a_new_one_gets_numbers(release, caplog):
    recipe = [
        f"model.path={release}/dense",
        f"data.train={release}/prompts.jsonl",
        f"reward.function={release}/reward.py:reward",
        "rollout={prompts_per_step: 2, samples_per_prompt: 4, max_new_tokens: 8}",
        *["cluster.gpus_per_node=0", "run.steps=4", "actor.lr=3e-3"],
    ]
    old, new = f"run.dir={release}/live", f"run.dir={release}/new"
    assert started(release / "live" / "config.yaml") == (2, "3")
    assert started(None, *recipe, old) == (2, "3")
    assert started(None, *recipe, new, f"run.start_from={release}/live") == (2, "3")
    assert started(None, *recipe, new) == (0, 3)
    with pytest.raises(InputError, match=r"data\.answers_as_text: is False, but .* was trained with True"):
        started(None, *recipe, old, "data.answers_as_text=false")
    load_config(release / "moe" / "config.yaml")  # it reads no data, and never set the keys
    assert not [message for message in caplog.messages if "data." in message]


def test_a_sweep_that_was_begun_with_text_goes_on_with_it(tmp_path):
    settings = ["sweep.arms={plain: {}, typed: {data.answers_as_text: false}}", "sweep.seeds=[1, 2]"]
    cells = read_sweep(read_tree(None, settings), str(tmp_path))[1]
    (begun := Path(cells["plain"][0].run.dir)).mkdir(parents=True)
    (begun / "config.yaml").write_text(dump_config(Config(data={"answers_as_text": True})))
    cells = resolve_configs(cells)
    as_text = {arm: [config.data.answers_as_text for config in seeds] for arm, seeds in cells.items()}
    assert as_text == {"plain": [True, True], "typed": [False, False]}
