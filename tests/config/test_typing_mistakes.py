"""Each ordinary way to type a setting gives what was meant, or a message that says how to fix it."""

import json
import random
import re
from pathlib import Path

import pytest
import yaml

from megarl.config import Config, load_config
from megarl.config.comparing import check_resumable
from megarl.config.keys import KINDS
from megarl.config.loading import dump_config
from megarl.errors import InputError, suggest

RELEASED = Path(__file__).parent / "released_config.yaml"


def value_of(config, key):
    section, name = key.split(".")
    return getattr(getattr(config, section), name)


@pytest.fixture
def recipe(tmp_path):
    def load(text, *overrides):
        (tmp_path / "r.yaml").write_text(text, encoding="utf-8")
        return load_config(tmp_path / "r.yaml", overrides)

    return load


@pytest.mark.parametrize("word", ["null", "None", "none", "~"])
def test_null_unsets_every_key(recipe, word):
    for key in KINDS:
        section, name = key.split(".")
        expected = None if key in ("critic.value_clip", "model.processor") else value_of(Config(), key)
        assert value_of(load_config(None, [f"{key}={word}"]), key) == expected, key
        assert value_of(recipe(f"{section}:\n  {name}: {word}\n"), key) == expected, key


def test_null_removes_what_a_recipe_set(recipe):
    text = "data: {prompt_suffix: Go.}\ncluster: {env: {A: 1, B: 2}}\nrollout: {sglang: {a: 1}}"
    overrides = "data.prompt_suffix=null cluster.env.A=null actor.env.PLUGIN=none rollout.sglang.a=null"
    config = recipe(text, *overrides.split())
    assert (config.data.prompt_suffix, config.cluster.env) == ("", {"B": "2"})
    assert (config.actor.env, config.rollout.sglang) == ({"PLUGIN": "none"}, {"a": None})
    assert load_config(None, ["data.prompt_suffix='null'"]).data.prompt_suffix == "null"
    assert recipe("data: {prompt_suffix: 'none'}").data.prompt_suffix == "none"


@pytest.mark.parametrize(
    "command", ["boxed", "frac", "times", "text{a}", "neq", "rho", "alpha", "end{x}", "sqrt", "underline"]
)
def test_latex_in_double_quotes_is_refused_and_both_fixes_work(recipe, command):
    text = f"Use \\{command} here."
    with pytest.raises(InputError, match=r"r\.yaml:2: .*double it, or use single quotes"):
        recipe(f'data:\n  system_prompt: "{text}"')
    with pytest.raises(InputError, match="double it"):
        load_config(None, [f'reward.kwargs={{rubric: "{text}"}}'])
    for fixed in (f"'{text}'", json.dumps(text), text):
        assert recipe(f"data:\n  system_prompt: {fixed}").data.system_prompt == text


def test_line_breaks_and_tabs_in_double_quotes_are_meant(recipe):
    text = "\n\nnext\tand\r\nuse \\boxed{}\ne.g. so"
    assert recipe(f"data: {{prompt_suffix: {json.dumps(text)}}}").data.prompt_suffix == text


def test_a_line_break_outside_double_quotes_is_refused(recipe):
    for attempt in (
        lambda: load_config(None, [r"data.prompt_suffix=\nAnswer:"]),
        lambda: load_config(None, [r"rollout.stop=[END, '\n\n']"]),
        lambda: recipe(r"data: {prompt_suffix: \nAnswer}"),
    ):
        with pytest.raises(InputError, match="a backslash and an n"):
            attempt()
    for given, text in ((r"a \neq b", r"a \neq b"), (r'"\nA"', "\nA"), (r'"\\nA"', r"\nA")):
        assert load_config(None, [f"data.prompt_suffix={given}"]).data.prompt_suffix == text


@pytest.mark.parametrize(
    ("text", "meant"),
    [
        ("{enable_thinking:false}", {"enable_thinking": False}),
        ("{a:1,b:{c:1e-3},d:[1,2]}", {"a": 1, "b": {"c": 1e-3}, "d": [1, 2]}),
        ('{a:"x, y:z",url:http://h:1}', {"a": "x, y:z", "url": "http://h:1"}),
        ('{"a:b": null, c: }', {"a:b": None, "c": None}),
    ],
)
def test_hydras_mappings_without_spaces_are_read(recipe, text, meant):
    assert load_config(None, [f"+data.chat_template_args={text}"]).data.chat_template_args == meant
    assert recipe(f"data:\n  chat_template_args: {text}").data.chat_template_args == meant


def test_no_number_takes_a_boolean(recipe):
    numbers = [key for key, kinds in KINDS.items() if kinds & {int, float} and not kinds & {dict, tuple}]
    assert {"actor.lr", "algorithm.importance_cap", "run.steps"} <= set(numbers)
    for key in numbers:
        with pytest.raises(InputError, match=f"{key}: takes a number"):
            load_config(None, [f"{key}=true"])
        with pytest.raises(InputError, match=f"{key}: takes a number"):
            recipe("{}:\n  {}: off".format(*key.split(".")))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("actor.betas=[0.9,no]", "takes a number"),
        ("algorithm.component_weights.format=yes", "takes a number"),
        ("data.chat_template_args={enable_thinking}", "enable_thinking has no value"),
        ("data.chat_template_args={enable_thinking=false}", "write {name: value}"),
        ("data.chat_template_args=enable_thinking:false", "space after the colon"),
        ("run.steps=", "has no value; to unset it, write run.steps=null"),
        ("run.steps=#5", "not '#5'"),
        ("run.seed=010", "octal"),
        ("cluster.timeout=1:30", "base 60"),
        ("--run.steps=5", "a setting is written run.steps=value"),
    ],
)
def test_a_typing_mistake_in_an_override_is_explained(override, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_config(None, [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("data:\n  prompt_suffix: Answer after ####\n", "r.yaml:2: YAML takes ### "),
        ("rollout:\n  stop: ####\n", "r.yaml:2: YAML takes ### "),
        ("data:\n  prompt_suffix: false\n", "put text in quotes"),
        ("data:\n  prompt_suffix: “Go.”\n", "curly quotes"),
        ("data:\n  prompt_suffix: End with Answer: 4\n", "holds ': ' in quotes"),
        ("```yaml\nrun: {}\n```\n", "r.yaml:1: this line is a Markdown code fence"),
        ("run:\n\tsteps: 1\n", "r.yaml:2: this line is indented with a tab"),
        ("run:\n  steps:\xa01\n", "ordinary space after the colon"),
        ("run:\n  seed: 1\n  steps:\xa01\n  dir: x\n", "no-break space"),
        ("extends:\xa0cpu/demo\nrun:\n  steps: 1\n", "the line before has a no-break space"),
        ("run:\n\xa0\xa0steps: 1\n", "r.yaml:2: this line has a no-break space"),
        ("reward: {kwargs: {a: " + "[" * 900 + "]" * 900 + "}}", "nested too deeply"),
        ('sweep: {arms: {a: {data.prompt_suffix: "\\boxed"}}}', "double it"),
    ],
    ids=lambda text: repr(text[:30]),
)
def test_a_typing_mistake_in_a_recipe_is_explained(recipe, text, message):
    with pytest.raises(InputError, match=re.escape(message)):
        recipe(text)


def test_text_that_looks_like_a_number_stays_as_typed(recipe):
    config = recipe("run: {dir: 2025_01_01}\nrollout: {stop: [007, 1.10]}\nactor: {env: {A: true, B: 0x10}}")
    assert (Path(config.run.dir).name, config.rollout.stop) == ("2025_01_01", ["007", "1.10"])
    assert config.actor.env == {"A": "true", "B": "0x10"}


def test_anchors_and_utf_16_still_work(tmp_path):
    text = "actor: &a {tp: 2, dp: &n null}\ncritic:\n  <<: *a\n  first_stage_layers: *n\n"
    (tmp_path / "r.yaml").write_text(text, encoding="utf-16")
    assert load_config(tmp_path / "r.yaml").critic.tp == 2


def test_any_text_survives_being_stored(recipe):
    rng = random.Random(0)
    pieces = [*"\\\b\n\"'#:{} \xa0“”", "boxed", "None", "null", "010", "1:30", "###", "yes"]
    for _ in range(25):
        text = "".join(rng.choices(pieces, k=rng.randint(1, 4)))
        config = Config(data={"prompt_suffix": text}, reward={"kwargs": {text: text}})
        assert recipe(dump_config(config)) == config


@pytest.mark.parametrize(
    "key",
    [
        "actor.dropout",
        "validation.top_k",
        "actor.value_clip",
        "rollout.min_new_tokens",
    ],
)
def test_no_hint_is_given_for_an_unrelated_key(key):
    with pytest.raises(InputError, match=f"{key}: unknown key") as error:
        load_config(None, [f"{key}=8"])
    assert "did you mean" not in str(error.value)


def test_a_dropped_letter_finds_its_key():
    for key in (key for key in KINDS if len(key.partition(".")[2]) > 5):
        with pytest.raises(InputError, match=rf"did you mean {key}\?"):
            load_config(None, [f"{key[:-3]}{key[-2:]}=1"])
    assert suggest("/a/long/shared/folder/train.csv", ["/a/long/shared/folder/todo.md"]) == ""


def test_a_released_config_opens_and_resumes_with_its_typing_mistakes(caplog):
    config = load_config(RELEASED)
    stored = yaml.safe_load(RELEASED.read_bytes())
    del stored["format_version"]
    ours = config.model_dump(mode="json")
    assert {section: {key: ours[section][key] for key in keys} for section, keys in stored.items()} == stored
    assert (config.data.system_prompt, config.data.prompt_suffix) == ("Put it in \boxed{}.", "None")
    assert any("double it" in message for message in caplog.messages)
    check_resumable(config, stored, RELEASED)


def test_a_resumed_run_may_reach_its_judge_elsewhere():
    def judge(kwargs):
        return load_config(None, ["reward.function=judge", f"reward.kwargs={kwargs}"])

    stored = judge("{base_url: a, model: m}").model_dump(mode="json")
    assert check_resumable(judge("{base_url: b, retries: 9, model: m}"), stored, RELEASED) == []
    [change] = check_resumable(judge("{base_url: a, model: other}"), stored, RELEASED)
    assert change.key == "reward.kwargs"


@pytest.mark.parametrize(
    ("setting", "others"),
    [
        ("validation.before_training=false", []),
        ("reward.kwargs={a: 1}", []),
        ("rollout.top_k=5", ["rollout.from_file=x"]),
        ("reward.special_tokens=true", ["rollout.from_file=x"]),
        ("rollout.env={A: b}", ["rollout.urls=http://127.0.0.1:1"]),
    ],
)
def test_unused_keys_cause_a_warning(caplog, setting, others):
    load_config(None, [setting, *others])
    assert [message.partition(":")[0] for message in caplog.messages] == [
        f"{setting.partition('=')[0]} has no effect"
    ]
