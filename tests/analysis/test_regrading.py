"""Episodes as they are stored, and graded again by a replay. The engine is scripted.

tests/e2e/test_turn_limit.py replays the episodes of a real engine.
"""

import asyncio
import json
import math
from contextlib import closing

import pandas
import pytest

from megarl.analysis.regrading import Regrader
from megarl.analysis.replay import replay_rollouts
from megarl.batch import Batch
from megarl.batch.rollout_files import read_rollouts, write_rollouts
from megarl.config import Config
from megarl.data.prompt import Prompt
from megarl.errors import InputError
from megarl.rollout.groups import GroupSampler
from tests.support.scripted_model import PLAIN, ScriptedEngine, save_tokenizer

USER_CODE = '''
import json, zlib
import openai
from megarl.envs import Step

def checksum(data_source, solution_str, ground_truth, extra_info, messages, salt=0):
    """Changes with anything that it is given."""
    given = json.dumps([data_source, solution_str, ground_truth, extra_info, messages, salt])
    return {"score": zlib.crc32(given.encode()) / 2**32, "seen": len(messages), "last": solution_str}

class Game:
    async def reset(self, prompt):
        return [{"role": "system", "content": "play"}, *prompt.messages]

    async def step(self, turn):
        if turn.text == "!":
            raise KeyError("no good")
        observation = None if turn.text == "z" else "漢 " + turn.text
        return Step(observation, 0.1, {"seen": 0.25, "note": "kept"}, mask_sample=turn.text == "m")

def agent(prompt, base_url, api_key):
    client = openai.OpenAI(base_url=base_url, api_key=api_key)
    contexts = {}
    for name in prompt.data_source:  # each letter is a turn in the context of that name
        messages = contexts.setdefault(name, [])
        messages.append({"role": "user", "content": name})
        messages.append(client.chat.completions.create(model="any", messages=messages).choices[0].message)
    return prompt.extra_info.get("returns")
'''
LARGE = {"cases": "x" * 20_000}  # stored on only the first row of a group


class Task:
    def __init__(self, folder, kind, name):
        self.file, self.code = folder / "step.parquet", folder / "code.py"
        self.code.write_text(USER_CODE)
        self.config = Config(
            model={"path": str(save_tokenizer(folder, PLAIN))},
            rollout={kind: f"{self.code}:{name}", "max_turns": 3, "max_new_tokens": 40},
            reward={"function": f"{self.code}:checksum", "workers": 1},
        )

    def sample(self, episodes, config=None):
        """Each episode is a group, given as its data source, the model's turns and its `extra_info`."""

        async def run():
            sampler = GroupSampler(config or self.config, 99)
            try:
                groups = []
                for number, (source, turns, extra_info) in enumerate(episodes):
                    prompt = Prompt([{"role": "user", "content": "q"}], [7], source, extra_info)
                    engine = ScriptedEngine(*(f"{turn}</s>" for turn in turns))
                    groups.append(await sampler.run_group(prompt, number, 1, engine))
                return Batch.cat(groups)
            finally:
                await sampler.close()

        return asyncio.run(run())

    def stored(self, batch):
        write_rollouts(self.file, batch, 1)
        return next(read_rollouts(self.file)).batch


def regrade(batch, config):
    with closing(Regrader()) as regrader:
        batch = regrader.regrade(batch, {"": config})
        regrader.report_problems()
        return batch, regrader.num_graded


def scores(batch):
    """As text, in which NaN equals NaN."""
    components = {name: column.tolist() for name, column in batch.components.items()}
    return repr((batch.reward.tolist(), components, batch.mask_sample.tolist(), batch.error, batch.info))


def check_replay_gives_what_a_live_run_would(task, episodes, gradings):
    """Returns the stored episodes."""
    stored = task.stored(live := task.sample(episodes))
    again, graded = regrade(stored, task.config)
    assert scores(again) == scores(live) and graded == gradings
    other = task.config.updated({"reward.kwargs": {"salt": 1}})
    assert scores(regrade(stored, other)[0]) == scores(task.sample(episodes, other)) != scores(live)
    return stored


def conversations(file):
    rows = pandas.read_parquet(file)
    return ["|".join(message["content"] for message in json.loads(text)) for text in rows.messages]


def test_an_environments_episodes_are_stored_and_its_rewards_are_added_again(tmp_path, caplog):
    task = Task(tmp_path, "environment", "Game")
    turns = [["z"], ["a", "b", "c"], ["m", "b", "z"], ["a", "b", "c" * 40], ["a", "!"]]
    stored = check_replay_gives_what_a_live_run_would(task, [("", each, LARGE) for each in turns], 4)
    assert "1 episodes keep their stored reward" in caplog.text and math.isnan(stored.reward[4])
    assert stored.turns.tolist() == [1, 3, 3, 3, 2]
    # Ending on the last turn is not running out of them, and neither is running out of tokens there.
    assert stored.out_of_turns.tolist() == [False, True, False, False, False]
    assert stored.truncated.tolist() == [False, False, False, True, False]
    assert conversations(task.file)[:2] == ["play|q|z", "play|q|a|漢 a|b|漢 b|c"]


def test_an_agents_episode_is_graded_once_on_its_last_turn_unless_it_scored_itself(tmp_path, caplog):
    task = Task(tmp_path, "agent", "agent")
    episodes = [
        ("pqp", ["1", "2", "3"], {}),  # the last turn is in the first row
        ("pqq", ["1", "2", "3"], LARGE),
        ("pqrs", ["1", "2", "3"], {}),  # the fourth request is refused, and the agent raises
        ("pq", ["1", "2"], {"returns": 5}),
    ]
    stored = check_replay_gives_what_a_live_run_would(task, episodes, 3)
    assert stored.reward[-2:].tolist() == [5, 5] and "1 episodes keep" in caplog.text
    assert conversations(task.file) == ["p|1|p|3", "q|2", "p|1", "q|2|q|3", "p|1", "q|2", "r|3", "p|1", "q|2"]
    assert stored.turns.tolist() == [3] * 7 + [2] * 2
    assert stored.out_of_turns.tolist() == [False] * 4 + [True] * 3 + [False] * 2
    assert "max_turns_reached" in stored.info[4]

    with pytest.raises(InputError, match="no episode can be graded again, as their agent returned"):
        regrade(stored.select([7, 8]), task.config)
    task.stored(stored.without("messages", "graded_turn"))
    with pytest.raises(InputError, match="needs their messages, which these rollouts lack"):
        replay_rollouts(task.file, [f"reward.function={task.code}:checksum"])


def test_a_built_in_reward_sees_the_thinking_that_the_template_opened(tmp_path):
    task = Task(tmp_path, "environment", "Game")
    save_tokenizer(tmp_path, PLAIN.replace("'<assistant>'", "'<assistant><think>'"))
    episodes = [("", [last], {}) for last in ("7", "</think>7")]
    ungraded = task.stored(
        task.sample(episodes, task.config.updated({"reward.function": None, "rollout.max_turns": 1}))
    )
    regraded, _ = regrade(ungraded.replace(ground_truth=['"7"'] * 2), Config(reward={"function": "gsm8k"}))
    assert (regraded.reward - ungraded.reward).tolist() == pytest.approx([0, 1])
