"""No secret is stored or shown, nothing else is lost, and references are resolved where they are used."""

import asyncio
import json
import pickle
import shutil
from pathlib import Path

import pytest
import yaml

from megarl.analysis.replay import replay_rollouts
from megarl.analysis.report import write_report
from megarl.analysis.sweeps.grid import read_sweep
from megarl.chat.images import ImageStore
from megarl.cli.sweep import sweep
from megarl.config import load_config
from megarl.config.comparing import changes_between, check_same_training
from megarl.config.env_variables import check_references
from megarl.config.loading import dump_config, read_tree
from megarl.config.secrets import without_secrets
from megarl.engines.launcher import resolve_arguments
from megarl.engines.options import as_arguments
from megarl.errors import InputError, RunError
from megarl.rewards import RewardRequest
from megarl.rewards.grader_pool import GraderPool
from megarl.rollout.agents.agent_host import AgentHost
from megarl.rollout.environments.environment_host import EnvironmentHost
from megarl.runs.history import read_history
from megarl.runs.resuming import find_start
from megarl.utils import credentials
from megarl.utils.credentials import PLACEHOLDER, hide_url_credentials
from tests.support.stored_runs import DATA, configure, samples, store_run

SECRET = "hunter2"
BATCH = samples([(None, [(1, 2), (0, 3)])], response_text=["a", "b"])
PLUGINS = """
def reward(solution_str, api_key, **others):
    if solution_str == "fail":
        raise ValueError(f"refused {api_key} at https://me:other@host")
    return len(api_key)

def agent(login):
    raise SystemExit(login)

class Environment:
    def __init__(self, login):
        raise SystemExit(login)
    async def reset(self, prompt): ...
    async def step(self, turn): ...
"""


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(credentials, "_known_secrets", set())


@pytest.fixture
def plugins(tmp_path):
    (tmp_path / "plugins.py").write_text(PLUGINS)
    return tmp_path / "plugins.py"


def stored(*settings):
    return yaml.safe_load(dump_config(load_config(None, settings)))


def files_with(text, folder):
    return [file for file in folder.rglob("*") if file.is_file() and text.encode() in file.read_bytes()]


def spellings(words):
    parts = words.split()
    camel = parts[0] + "".join(map(str.title, parts[1:]))
    return {camel, *(case(mark.join(parts)) for mark in "_-" for case in (str.lower, str.upper, str.title))}


@pytest.mark.parametrize(
    "words",
    [
        "access token",
        "openai key",
        "pgpassword",
        "x api key",
        "apikey",
        "db pass",
        "mysql pwd",
        "authorization",
        "hf token 2",
        "secret key base",
        "api keys",
        "aws access key id",
        "client secret",
        "cookie",
        "auth",
    ],
)
def test_a_secrets_name_is_known_in_any_spelling(words):
    kwargs = dict.fromkeys(spellings(words), SECRET)
    assert stored(f"reward.kwargs={kwargs}")["reward"]["kwargs"] == dict.fromkeys(kwargs, PLACEHOLDER)


@pytest.mark.parametrize(
    "words",
    [
        "end token",
        "answer key",
        "reward key",
        "stop tokens",
        "api key env",
        "token file",
        "tokenizer",
        "author",
    ],
)
def test_an_ordinary_name_keeps_its_value(words):
    kwargs = dict.fromkeys(spellings(words), "text")
    assert stored(f"reward.kwargs={kwargs}")["reward"]["kwargs"] == kwargs


def test_numbers_and_bools_are_no_secrets():
    kwargs = {"penalty_per_token": 0.01, "token": 7, "use_auth": True, "api_key": None, "password": ""}
    tree = stored(
        f"reward.kwargs={json.dumps(kwargs)}",
        "cluster.env={IB_PKEY: 0, USE_AUTH: true, PGPASSWORD: 31415926}",
    )
    assert tree["reward"]["kwargs"] == kwargs
    assert tree["cluster"]["env"] == {"IB_PKEY": "0", "USE_AUTH": "true", "PGPASSWORD": PLACEHOLDER}


@pytest.mark.parametrize(
    "url",
    [
        "https://{}@host/path",
        "postgres://{}@host:5432/db",
        "{}@host:30000",
        "https://host/v1?version=2&accessToken={}&page=3",
        "https://host/blob?X-Amz-Signature={}",
        "clone it from https://{}@host/repo first",
    ],
)
def test_a_urls_credentials_are_hidden(url):
    assert hide_url_credentials(url.format(SECRET)) == url.format(PLACEHOLDER)
    assert hide_url_credentials(url.format(PLACEHOLDER)) == url.format(PLACEHOLDER)


def test_a_password_may_hold_any_character_and_an_ordinary_url_stays():
    for password in ("p@ss", "p/s#s?", "12345"):
        assert hide_url_credentials(f"http://me:{password}@host/a") == f"http://{PLACEHOLDER}@host/a"
    for text in (
        "http://host:80/@me?page=1",
        "hf://datasets/a@main",
        "a@b.org",
        "http://[::1]:80/@a",
        "at@9:30",
    ):
        assert hide_url_credentials(text) == text


def test_every_key_is_covered_and_must_be_given_again(tmp_path):
    envs = [f"{section}.env" for section in ("cluster", "rollout", "actor", "critic", "teacher", "reference")]
    arguments = ["reward.kwargs", "rollout.environment_args", "rollout.agent_args", "data.chat_template_args"]
    mappings = [*envs, "rollout.sglang", *arguments, *(f"tasks.a.{key}" for key in arguments)]
    settings = [f"{key}.accessToken={SECRET}" for key in mappings] + [
        f"reward.kwargs.judges=[{{headers: {{Authorization: {SECRET}}}}}]",
        f"reward.kwargs.credentials.user={SECRET}",
        *(f"{key}=http://me:{SECRET}@host" for key in ("rollout.urls", "algorithm.teacher", "data.train")),
    ]
    run = store_run(tmp_path / "run", BATCH, *settings, "tasks.b={}", steps=1)
    store_run(run, BATCH, *settings, "tasks.b={}", "reward.kwargs.bonus=1", steps=2)
    write_report([run], tmp_path / "report.html")
    assert "bonus" in str(replay_rollouts(run).comparison["history"])
    assert not files_with(SECRET, tmp_path) and len(files_with(PLACEHOLDER, run)) == 4

    with pytest.raises(InputError) as error:
        load_config(run / "config.yaml")
    assert set(str(error.value).partition(":")[0].split(", ")) == {s.partition("=")[0] for s in settings}
    rotated = load_config(run / "config.yaml", [setting.replace(SECRET, "new") for setting in settings])
    assert rotated.for_task("b").reward.kwargs["accessToken"] == "new"
    assert not find_start(rotated, run, DATA).changes


def test_a_secret_may_move_into_a_variable_but_its_removal_is_a_change():
    def config(kwargs):
        return load_config(None, [f"reward.kwargs={kwargs}"])

    literal = config({"api_key": SECRET, "url": f"http://{SECRET}@host"})
    referring = config({"api_key": "${oc.env:KEY}", "url": "${oc.env:URL}"})
    renamed = config({"api_key": "${oc.env:NEW_KEY}", "url": "${oc.env:URL}"})
    for before, after in ((literal, referring), (referring, literal), (referring, renamed)):
        assert not changes_between(before, after)
    [change] = changes_between(literal, config({"url": f"http://{SECRET}@host"}))
    assert SECRET not in str(change)


@pytest.mark.parametrize("release", ["0.1.0", "58f637b"])
def test_what_an_earlier_release_dropped_may_be_given_again(tmp_path, release):
    run = shutil.copytree(Path(__file__).parents[1] / "releases" / release / "live", tmp_path / "run")
    data = json.loads((run / "checkpoints/step_000002/state.json").read_text())["data"]
    given = [
        "reward.kwargs.penalty_per_token=0.1",
        "reward.kwargs.api_key=abc",
        "reward.kwargs.url=http://me:pw@host",
        "rollout.environment_args.ANSWER_KEY=gold",
    ]
    config = load_config(run / "config.yaml", given)
    assert not find_start(config, run, data).changes
    check_same_training(config, read_history(run).latest, run)

    start = find_start(load_config(run / "config.yaml", [*given, "reward.kwargs.bonus=1"]), run, data)
    assert [change.after.keys() - change.before.keys() for change in start.changes] == [{"bonus"}]
    assert start.previous_config.rollout.environment_args == {"ANSWER_KEY": "gold"}
    [change] = find_start(configure(run := store_run(tmp_path / "new", BATCH), given[0]), run, DATA).changes
    assert change.before == {}  # this release drops nothing, so there they are new


def test_references_are_stored_as_written_and_a_reader_needs_no_variable(tmp_path, monkeypatch):
    variables = {"MODEL": "some/model", "URL": f"http://{SECRET}:1", "PROMPT": SECRET, "CAP": "9"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    keys = {"model.path": "MODEL", "rollout.urls": "URL", "data.system_prompt": "PROMPT"}
    keys |= {"rollout.max_new_tokens": "CAP", "reward.kwargs.a": "ON_NODES", "cluster.env.A": "ON_NODES"}
    run = store_run(tmp_path / "run", BATCH, *(f"{key}=${{oc.env:{name}}}" for key, name in keys.items()))
    config = pickle.loads(pickle.dumps(load_config(run / "config.yaml")))  # as a sweep hands it on
    assert (config.model.path, config.rollout.urls) == ("some/model", [variables["URL"]])
    assert (config.rollout.max_new_tokens, config.reward.kwargs) == (9, {"a": "${oc.env:ON_NODES}"})
    assert "path: ${oc.env:MODEL}" in dump_config(config) and not files_with(SECRET, run)
    assert not find_start(config, run, DATA).changes
    with pytest.raises(InputError, match=r"cluster\.env\.A: the environment variable ON_NODES is not set"):
        check_references(config, ["actor"])

    monkeypatch.setenv("MODEL", "another/model")
    with pytest.raises(InputError, match=r"model\.path: is 'another/model'"):
        find_start(load_config(run / "config.yaml"), run, DATA)
    for name in variables:
        monkeypatch.delenv(name)
    with pytest.raises(InputError, match=r"model\.path: the environment variable MODEL is not set"):
        load_config(run / "config.yaml")
    assert replay_rollouts(run).steps == 2 and write_report([run], tmp_path / "report.csv")


def test_only_a_whole_value_is_a_reference(caplog):
    assert load_config(None, ["model.path=${oc.env:HOME}/model"]).model.path == "${oc.env:HOME}/model"
    assert "model.path is used as it stands" in caplog.text
    with pytest.raises(InputError, match="a reference needs quotes"):
        load_config(None, ["reward.kwargs={key: ${oc.env:KEY}}"])


def test_a_grader_resolves_its_references_and_its_errors_hold_no_secret(plugins, monkeypatch):
    async def grade():
        graders = GraderPool(f"{plugins}:reward", 1, 60, {"api_key": "${oc.env:PLAIN}"})
        try:
            return [await graders.grade(RewardRequest("", text, None, {})) for text in ("", "fail")]
        finally:
            await graders.close()

    monkeypatch.setenv("PLAIN", SECRET)
    graded, failed = asyncio.run(grade())
    assert graded.reward == len(SECRET)
    assert failed.error.endswith(f"refused {PLACEHOLDER} at https://{PLACEHOLDER}@host")


def test_agents_environments_and_engines_resolve_theirs(plugins, monkeypatch):
    monkeypatch.setenv("PLAIN", SECRET)
    arguments = {"login": {"password": "${oc.env:PLAIN}"}}
    for call in (
        AgentHost(f"{plugins}:agent", arguments)._agent.run,
        EnvironmentHost(f"{plugins}:Environment", arguments, ImageStore(None))._make,
    ):
        with pytest.raises(SystemExit) as given:
            call()
        assert given.value.code == {"password": SECRET}

    def options(value):
        return as_arguments({"a": value, "b": {"key": value}, "c": [1, value], "d": True, "e": "{x"})

    assert resolve_arguments(options("${oc.env:PLAIN}")) == options(SECRET)


def test_grading_again_needs_the_rewards_secrets_and_no_others(plugins, tmp_path):
    function = f"reward.function={plugins}:reward"
    settings = [
        function,
        "reward.workers=1",
        f"reward.kwargs.api_key={SECRET}",
        f"cluster.env.HF_TOKEN={SECRET}",
    ]
    run = store_run(tmp_path / "run", BATCH, *settings)
    with pytest.raises(InputError, match=r"^reward\.kwargs\.api_key: may hold a secret"):
        replay_rollouts(run, [function])
    assert replay_rollouts(run, ["reward.kwargs.api_key=abc"]).metrics["reward/mean"] == 3


@pytest.mark.parametrize(
    "arguments",
    [
        [f"cluster.env.HF_TOKEN={SECRET}"],
        ["cpu/demo", f"cluster.env=HF_TOKEN={SECRET}"],
        ["cpu/demo", f"reward.kwargs={{api_key: {SECRET}"],
        ["cpu/demo", f"reward.kwargs={{api_key={SECRET}}}"],
        ["cpu/demo", f"tasks.a.reward.kwargs=[{SECRET}]"],
        ["cpu/demo", f"run.steps=http://me:{SECRET}@host"],
    ],
)
def test_a_refusal_repeats_no_secret(arguments):
    with pytest.raises(InputError) as error:
        load_config(arguments[0], arguments[1:])
    assert SECRET not in str(error.value)


def test_an_error_that_quotes_a_log_hides_the_configs_secrets():
    config = load_config(None, [f"cluster.env.HF_TOKEN={SECRET}"])
    assert str(RunError(f"401 for {SECRET}")) == f"401 for {PLACEHOLDER}"
    assert config.cluster.env == {"HF_TOKEN": SECRET} != without_secrets(config).cluster.env


def test_a_sweep_names_no_run_after_a_secret(tmp_path, capsys):
    def write(first):
        grid = {"reward.kwargs.api_key": [first, "other"], "reward.kwargs.end_token": ["END"]}
        tree = {"extends": "cpu/demo", "run": {"dir": str(tmp_path), "steps": 2}, "sweep": {"grid": grid}}
        tree["checkpoint"] = {"every": 0}
        (tmp_path / "sweep.yaml").write_text(yaml.safe_dump(tree))
        return str(tmp_path / "sweep.yaml")

    cells = read_sweep(read_tree(write(SECRET)), "")[1]
    names = [f"reward.kwargs.api_key=value-{n},reward.kwargs.end_token=END" for n in (1, 2)]
    assert list(cells) == [Path(config.run.dir).parent.name for [config] in cells.values()] == names
    (run := Path(cells[names[0]][0].run.dir)).mkdir(parents=True)
    (run / "config.yaml").write_text(dump_config(cells[names[0]][0]))
    (run / "metrics.jsonl").write_text('{"step": 2, "val/reward/mean": 1}\n')
    sweep(write("rotated"), train=False, json=True)
    assert [row["seeds"] for row in json.loads(capsys.readouterr().out)["rows"]] == [[0], []]
