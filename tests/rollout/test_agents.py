"""Episodes of agents and environments, which run in their own processes. The engine is scripted."""

import asyncio
import itertools
import json
import math
import os
import signal
import socket
import time
from pathlib import Path
from unittest import mock

import psutil
import pytest

from megarl.algorithms import add_advantages, apply_mask
from megarl.analysis.replay import replay_rollouts
from megarl.batch import Batch
from megarl.batch.rollout_files import read_rollouts, write_rollouts
from megarl.chat.tools import as_tools
from megarl.config import Config, load_config
from megarl.data.prompt import Prompt
from megarl.errors import InputError, RunError
from megarl.metrics.batch_metrics import batch_metrics
from megarl.metrics.validation_metrics import validation_metrics
from megarl.rollout.agents.client_settings import IMPORT_KEY
from megarl.rollout.context import RolloutContext
from megarl.rollout.groups import GroupSampler
from megarl.rollout.plugin_checks import check_plugins
from megarl.utils.plugins import load_plugin
from tests.support.scripted_model import (
    PLAIN,
    WITH_TOOLS,
    ScriptedEngine,
    as_sampled,
    decode,
    decode_with_mask,
    save_tokenizer,
    tool_call_text,
)

UNRULY = Path(__file__).parents[1] / "support" / "unruly.py"
AGENT = {"agent": f"{UNRULY}:agent"}
ENVIRONMENT = {"environment": f"{UNRULY}:Environment", "max_turns": 2}
ASKED = "<user>q</s><assistant>"
FAULTS = {
    "blocks": "reward.timeout",
    "spins": "reward.timeout",
    "raises": "KeyError: 'no good",
    "exits": "SystemExit: 5",
    "dies": "exit status 3",
    "segfaults": "signal 11",
}


class Harness:
    """Samples groups of one task. A prompt's `kind` tells the code in unruly.py how to behave."""

    def __init__(self, folder, runner, rollout, template=PLAIN, **reward):
        self.config = Config(
            model={"path": str(save_tokenizer(folder, template))}, rollout=rollout, reward=reward
        )
        self.note = folder / "note"
        self.run = runner.run
        self.sampler = self.run(self._start())

    async def _start(self):
        sampler = GroupSampler(self.config, 99)
        await sampler.wait_until_ready()
        return sampler

    def reconfigure(self, changes):
        self.config = self.sampler._context.config = self.config.updated(changes)

    def group(self, kind="", engine=None, samples=1, text="q", **extra):
        prompt = Prompt([{"role": "user", "content": text}], None, kind, {"note": str(self.note)} | extra)
        return self.sampler.run_group(prompt, 0, samples, engine or ScriptedEngine("ab</s>"))

    def __call__(self, *arguments, **options):
        return self.run(self.group(*arguments, **options))

    def together(self, kinds):
        """One episode of each kind, all under way at once."""

        async def run_all():
            engine = ScriptedEngine("ab</s>")
            engine.gate.clear()
            groups = asyncio.gather(*(self.group(kind, engine) for kind in kinds))
            await engine.wait_for_requests(len(kinds))
            self.reconfigure({"reward.timeout": 3})  # starting so many on a busy machine may take longer
            engine.gate.set()
            return Batch.cat(await groups).replace(group=list(range(len(kinds))))

        return self.run(run_all())


@pytest.fixture
def start(tmp_path):
    harnesses = []

    def start(*arguments, **options):
        harnesses.append(Harness(tmp_path, runner, *arguments, **options))
        return harnesses[-1]

    with asyncio.Runner() as runner:
        yield start
        for harness in harnesses:
            runner.run(harness.sampler.close())


def rows(batch):
    columns = (batch.prompt_ids.tolist(), batch.response_ids.tolist(), batch.response_mask.tolist())
    return [
        decode(prompt) + decode_with_mask(response, mask)
        for prompt, response, mask in zip(*columns, strict=True)
    ]


def wait_until_gone(pid):
    deadline = time.monotonic() + 30
    while psutil.pid_exists(pid) and time.monotonic() < deadline:
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return
        except psutil.NoSuchProcess:
            return
        time.sleep(0.01)
    assert not psutil.pid_exists(pid)


def check_only_these_fail(batch, faults):
    for kind, error, reward in zip(batch.data_source, batch.error, batch.reward.tolist(), strict=True):
        assert (
            (faults[kind] in error and math.isnan(reward)) if kind in faults else (error, reward) == ("", 1)
        ), kind
        error.encode()


def test_a_failing_environment_fails_only_its_own_episode(start, caplog):
    faults = FAULTS | {"hangs": "reward.timeout", "half a character": "half of a", "no messages": "[42]"}
    harness = start(ENVIRONMENT, timeout=3)
    batch = harness.together([*faults, *[""] * 23])
    check_only_these_fail(batch, faults)
    assert harness.note.read_text() == "closed" and not caplog.messages
    for name in ("pid", "random", "numpy"):
        assert len(set(batch.components[name][-23:].tolist())) == 23


def test_a_failing_agent_fails_only_its_own_episode_and_the_rollouts_are_written(start, tmp_path):
    faults = FAULTS | {"floods": "floods its endpoint", "sends half a character": "half of a character"}
    faults["asks another model"] = "rollout.agent_models"  # although it catches the error
    template = PLAIN.replace(
        "</s>", "{% for c in m.tool_calls %}{{ c.function.arguments.a }}{% endfor %}</s>"
    )
    write_rollouts(tmp_path / "step.parquet", start(AGENT, template).together([*faults, "", ""]), 1)
    check_only_these_fail(next(read_rollouts(tmp_path / "step.parquet")).batch, faults)


def test_observations_that_are_not_text_become_json_or_fail_their_sample(start):
    harness = start(ENVIRONMENT)
    for kind, text in {"a number": "42", "none": "", "a dict": '{"x": 1}'}.items():
        assert rows(harness(kind)) == [f"{ASKED}«ab</s>»<tool>{text}</s><assistant>«ab</s>»"]
    assert "takes only text" in harness("an image").error[0]


def test_an_observation_that_the_template_drops_fails_its_sample(start):
    harness = start(ENVIRONMENT, PLAIN.replace("in messages", "in messages if m.role != 'tool'"))
    assert "leaves out its message with the role 'tool'" in harness("a number").error[0]


def test_a_process_is_reused_only_if_its_episode_left_nothing_running(start):
    harness = start(ENVIRONMENT)
    kinds = ["", "", "leaves a thread", "leaves a process", ""]
    first, second, third, fourth, fifth = (int(harness(kind).components["pid"][0]) for kind in kinds)
    assert first == second == third and len({third, fourth, fifth}) == 3
    for pid in (third, fourth, int(harness.note.read_text())):
        wait_until_gone(pid)


def test_a_lost_fork_server_is_replaced_and_max_episodes_holds(start):
    harness = start(ENVIRONMENT | {"max_episodes": 2})
    server = int(harness("leaves a thread").components["server"][0])
    os.kill(server, signal.SIGKILL)
    batch = harness(samples=6)
    assert batch.reward.tolist() == [1] * 6 and len(batch.components["pid"].unique()) == 2


def test_an_environment_has_its_own_tools_or_the_prompts(start):
    harness = start(ENVIRONMENT, WITH_TOOLS)
    text = tool_call_text("add", '{"x":1}') + tool_call_text("add", "{}") + "</s>"
    for extra in (
        {"tools": [{"name": "add"}]},
        {"tools": [{"name": "other"}], "declares": [{"name": "add"}]},
    ):
        batch = harness(engine=ScriptedEngine(text, "z</s>"), **extra)
        assert rows(batch) == [f"<system>add</s>{ASKED}«{text}»<tool>35</s><tool>35</s><assistant>«z</s>»"]
        assert json.loads(batch.info[0]) == {
            "calls": [["add", {"x": 1}], ["add", {}]],
            "ids": as_sampled(text),
        }
        assert (batch.turns[0], batch.tool_calls[0], batch.broken_calls[0]) == (2, 2, 0)
    broken = tool_call_text("add", "{") + "</s>"
    batch = harness(engine=ScriptedEngine(text, broken), tools=[{"name": "add"}])
    assert (batch.tool_calls[0], batch.broken_calls[0]) == (2, 1)


def test_how_an_agents_episodes_are_scored(start, subtests, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as closed:  # a proxy that is down must not matter
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
    monkeypatch.setenv("no_proxy", "localhost")
    harness = start(AGENT, function=f"{UNRULY}:reward", workers=1)
    with subtests.test("each row has its episode's number and score"):
        batch = harness("summarises", samples=2, returns={"score": 0.5, "mask_sample": True, "why": "so"})
        assert rows(batch) == [f"{ASKED}«ab</s>»", "<user>o</s><assistant>«ab</s>»"] * 2
        assert batch.episode.tolist() == [0, 0, 1, 1] and batch.reward.tolist() == [0.5] * 4
        assert batch.mask_sample.all() and batch.info == ['{"why": "so"}'] * 4
    with subtests.test("None leaves the last turn to the reward function"):
        batch = harness(engine=ScriptedEngine("a</s>", "four</s>"), returns=None)
        assert (batch.reward[0], batch.components["messages"][0], batch.components["tokens"][0]) == (4, 3, 11)
    with subtests.test("an agent that returns text, or takes no turn, fails"):
        assert "not a finite number" in harness(returns="the answer").error[0]
        silent = harness("is silent")
        assert "without a turn" in silent.error[0] and rows(silent) == [ASKED]
    with subtests.test("a prompt that is too long is masked for that"):
        batch = harness(text="q" * 99)
        assert (batch.loss_multiplier[0], batch.error[0]) == (0, "")
    with subtests.test("an error of the engine is the run's"), pytest.raises(RunError, match="broken"):
        harness(engine=ScriptedEngine(RunError("broken")))
    with subtests.test("an agent that raises at the cap is graded, and truncated"):
        harness.reconfigure({"rollout.max_new_tokens": 2})
        batch = harness()
        assert rows(batch) == [f"{ASKED}«ab»"] and batch.truncated[0]
        assert (batch.reward[0], batch.error[0]) == (2, "") and "context_length_exceeded" in batch.info[0]


def test_unconfigured_clients_reach_the_endpoint_and_nothing_else(start, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as provider:
        # It also stands in for all other hosts, as their proxy.
        for name in ("OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "http_proxy", "https_proxy"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{provider.getsockname()[1]}")
        for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
            monkeypatch.setenv(name, "the user's")
        monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", "X-Api-Key: the user's")
        monkeypatch.setenv("no_proxy", "localhost")
        monkeypatch.delenv("OPENAI_AGENTS_DISABLE_TRACING", raising=False)
        agent = {"agent": f"{UNRULY.parent}/unconfigured_agents.py:run", "agent_args": {"max_tokens": 200}}
        harness = start(agent, WITH_TOOLS, timeout=120)
        turn = "<think>t</think>" + tool_call_text("multiply", '{"b":5,"a":7}') + "</s>"
        row = f"<system>multiply</s><system>w9</s>{ASKED}«{turn}»<tool>w6</s><assistant>«ab</s>»"
        cases = [(f"openai-agents{how}", "") for how in ("", " streamed", " on its own loop")]
        cases += itertools.product(("responses", "messages"), ("new", "imported", "cached"))
        processes = set()
        for kind, clients in cases:
            for _ in range(2):  # the second episode has a new key
                batch = harness(kind, ScriptedEngine(turn, "ab</s>"), clients=clients)
                assert (batch.error, rows(batch)) == ([""], [row]), (kind, clients)
                assert batch.components["traces"][0] == 0
                processes.add(int(batch.components["pid"][0]))
        assert len(processes) < len(cases)
        assert "was read on import" in harness("messages", clients="with the imported key").error[0]
        provider.setblocking(False)
        with pytest.raises(BlockingIOError):
            provider.accept()


VARIABLES_AGENT = """
import os

def seen():
    return [os.environ.get(name) for name in ("OPENAI_API_KEY", "OPENAI_AGENTS_DISABLE_TRACING")]

ON_IMPORT = seen()
os.environ["SET_BY_AGENT"] = "yes"

def run(base_url, api_key):
    raise SystemExit(ON_IMPORT + seen() + [os.environ["SET_BY_AGENT"]])
"""


@pytest.mark.parametrize("disable_tracing", [None, "0"])
def test_the_users_variables_stay_for_the_controller_and_for_an_agent_that_takes_the_endpoint(
    start, tmp_path, disable_tracing
):
    variables = {name: value for name, value in os.environ.items() if not name.startswith("OPENAI_")}
    variables["OPENAI_API_KEY"] = "mine"
    if disable_tracing:
        variables["OPENAI_AGENTS_DISABLE_TRACING"] = disable_tracing
    (tmp_path / "mine.py").write_text(VARIABLES_AGENT)
    agent = {"agent": f"{tmp_path}/mine.py:run"}
    on_import = [IMPORT_KEY, disable_tracing or "1"]
    with mock.patch.dict(os.environ, variables, clear=True):
        assert str([*on_import, "mine", disable_tracing or "1", "yes"]) in start(agent)().error[0]
        check_plugins(Config(rollout=agent))
        assert dict(os.environ) == variables | {"SET_BY_AGENT": "yes"}
    assert on_import == load_plugin("", agent["agent"]).__globals__["ON_IMPORT"]


def test_an_agents_own_limit_truncates_all_rows_in_the_mask_the_metrics_the_file_and_replay(start, tmp_path):
    harness = start(AGENT)
    limits = [[2], [2, 2, 9], [9, 2, 2], [9]]
    batch = Batch.cat(
        [harness(max_tokens=each).replace(episode=[i] * len(each)) for i, each in enumerate(limits)]
    )
    truncated = [True, False, False, False, True, True, True, False]
    assert batch.truncated.tolist() == truncated and batch.error == [""] * 8

    config = Config(mask={"overlong_filtering": True})
    scored = add_advantages(apply_mask(batch, config), config)
    assert (scored.sample_mask == 0).tolist() == truncated
    write_rollouts(path := tmp_path / "step.parquet", scored, 1)
    replay = replay_rollouts(path, ["mask.overlong_filtering=true"])
    assert [row["reasons"] == ["truncated"] for row in replay.rows] == truncated
    for prefix, metrics in [
        ("rollout", batch_metrics(scored, config)),
        ("rollout", replay.metrics),
        ("val", validation_metrics(batch)),
    ]:
        assert (metrics[f"{prefix}/truncated_fraction"], metrics[f"{prefix}/cut_turn_fraction"]) == (
            2 / 4,
            3 / 8,
        )
    assert "val/cut_turn_fraction" not in validation_metrics(batch.without("turns", "cut_turns"))

    # An agent that chokes on half a reply is not masked for that, but one that fails on a whole reply is.
    cut, whole = (harness("wants JSON", max_tokens=[limit]) for limit in (2, 9))
    assert (cut.reward[0], cut.truncated[0], cut.error[0]) == (0, True, "") and "JSONDecode" in cut.info[0]
    assert "JSONDecode" in whole.error[0] and not whole.truncated[0]


@pytest.mark.parametrize("rollout", [AGENT, ENVIRONMENT], ids=["agent", "environment"])
def test_an_observation_over_the_cap_truncates_whatever_its_size(start, rollout):
    harness = start(rollout)
    for size in ("5 KB", "10 MB"):
        batch = harness(size)
        assert rows(batch) == [f"{ASKED}«ab</s>»"] and batch.truncated[0]
        assert (batch.reward[0], batch.error[0]) == (0, "")


def test_tools_that_the_template_ignores_end_the_run(start, caplog):
    harness = start(ENVIRONMENT)
    with pytest.raises(InputError, match=r"rollout\.environment: has tools, but the chat template ignores"):
        harness(declares=[{"name": "add"}])
    with pytest.raises(InputError, match=r"rollout\.agent: has tools, but the chat template ignores"):
        start({"agent": "megarl.envs.calculator_agent:run"})()

    context = RolloutContext(harness.config, 99)
    tools = as_tools([{"name": "add"}])
    context.check_tools("rollout.agent", [{"role": "system", "content": "You may call add(a, b)."}], tools)
    assert not caplog.messages
    context.config = context.config.updated({"data.strict": False})
    for _ in range(2):
        context.check_tools("rollout.agent", [{"role": "user", "content": "add 1 and 2"}], tools)
    assert len(caplog.messages) == 1


def test_turns_have_a_longer_default_timeout_than_reward_functions():
    unset = Config().reward
    given = Config(reward={"timeout": 5}).reward
    assert (unset.turn_timeout, given.turn_timeout) == (600, 5)


def test_an_async_agent_is_not_timed_while_it_waits_and_may_clean_up(start):
    harness = start({"agent": f"{UNRULY}:async_agent", "agent_args": {"reward": 7}})
    assert harness().reward.tolist() == [7]

    async def held(kind, seconds):
        engine = ScriptedEngine("ab</s>")
        engine.gate.clear()
        group = asyncio.create_task(harness.group(kind, engine))
        await engine.wait_for_requests(1)
        harness.note.unlink()
        if seconds is None:
            group.cancel()
        else:
            await asyncio.sleep(seconds)
            engine.gate.set()
        return (await asyncio.gather(group, return_exceptions=True))[0]

    assert isinstance(harness.run(held("", None)), asyncio.CancelledError) and harness.note.exists()
    harness.reconfigure({"reward.timeout": 2})
    assert harness.run(held("", 2.2)).reward.tolist() == [7]
    assert "reward.timeout" in harness.run(held("hangs", 0)).error[0] and harness.note.exists()


@pytest.mark.parametrize(
    ("source", "arguments", "message"),
    [
        ("def run(task): ...", {}, r"rollout\.agent: .* 'task'"),
        ("def run(prompt): ...", {"level": 1}, "level"),
        ("def run(prompt): ...", {"prompt": 1}, r"rollout\.agent_args: prompt comes with"),
        ("class run: ...", {}, "is a class"),
        ("1 / 0", {}, "cannot import"),
    ],
)
def test_an_agent_that_cannot_be_called_is_refused(tmp_path, source, arguments, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(InputError, match=message):
        check_plugins(Config(rollout={"agent": f"{tmp_path}/mine.py:run", "agent_args": arguments}))


def test_an_agent_and_an_environment_cannot_both_be_set():
    with pytest.raises(InputError, match=r"rollout\.agent: takes the place"):
        load_config(None, ["rollout.agent=a:b", "rollout.environment=a:C"])
