"""Rows whose prompt lies in several columns, or whose messages have `from` and `value`."""

import json

import pandas as pd
import pytest

from megarl.config import Config, load_config
from megarl.config.schema.data import DataConfig
from megarl.data import load_prompts
from megarl.errors import InputError
from megarl.runs.resuming import with_stored_defaults
from tests.support.stored_runs import copy_release

TOOL = {"name": "add", "parameters": {"type": "object"}}
ADD = {"name": "add", "arguments": {"x": 1}}
ALPACA = {
    "instruction": "Add.",
    "input": "1, 2",
    "output": "three",
    "system": "Be brief.",
    "history": [["Hi.", "Hello."], ["Ready?", "Yes."]],
}
ALPACA_PROMPT = [
    ("system", "Be brief."),
    ("user", "Hi."),
    ("assistant", "Hello."),
    ("user", "Ready?"),
    ("assistant", "Yes."),
    ("user", "Add.\n1, 2"),
]


def sharegpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


def messages(*turns):
    return [{"role": role, "content": content} for role, content in turns]


def calling(*calls, content=""):
    tool_calls = [{"type": "function", "function": call} for call in calls]
    return {"role": "assistant", "content": content, "tool_calls": tool_calls}


@pytest.fixture
def load(tmp_path):
    def load(*rows, suffix="jsonl", supervised=True, **settings):
        table, path = pd.DataFrame(rows), tmp_path / f"rows.{suffix}"
        if suffix == "jsonl":
            table.to_json(path, orient="records", lines=True)
        else:
            getattr(table, f"to_{suffix}")(path, index=False)
        return load_prompts([str(path)], DataConfig(**settings), supervised=supervised)

    return load


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_alpaca_rows_are_read_whole(load, suffix):
    bare = {"instruction": "Count.", "input": "", "output": "one", "system": "", "history": []}
    whole, short = load(ALPACA, bare, suffix=suffix)
    assert (whole.messages, whole.extra_info) == (messages(*ALPACA_PROMPT, ("assistant", "three")), {})
    assert short.messages == messages(("user", "Count."), ("assistant", "one"))
    [for_rl] = load(ALPACA, suffix=suffix, supervised=False, system_prompt="Not this.")
    assert (for_rl.messages, for_rl.ground_truth) == (messages(*ALPACA_PROMPT), "three")


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_sharegpt_rows_are_read_whole(load, suffix):
    turns = sharegpt(
        ("human", "Add."),
        ("function_call", json.dumps(ADD)),
        ("observation", "1"),
        ("function_call", f"<think>Again.</think>\n{json.dumps([ADD, ADD])}"),
        ("observation", "2"),
        ("gpt", "Two."),
    )
    [prompt] = load(
        {"conversations": turns, "system": "Be brief.", "tools": json.dumps([TOOL])}, suffix=suffix
    )
    assert prompt.messages == [
        *messages(("system", "Be brief."), ("user", "Add.")),
        calling(ADD),
        *messages(("tool", "1")),
        calling(ADD, ADD, content="<think>Again.</think>"),
        *messages(("tool", "2"), ("assistant", "Two.")),
    ]
    assert prompt.tools == [{"type": "function", "function": TOOL}]


def test_a_sharegpt_row_keeps_its_weights_and_can_be_a_prompt_for_rl(load):
    turns = sharegpt(("system", "S"), ("human", "q"), ("gpt", "x"), ("human", "r"))
    turns[2]["weight"] = 0
    [prompt] = load({"conversations": turns, "system": "S", "answer": "y"}, supervised=False)
    expected = messages(("system", "S"), ("user", "q"), ("assistant", "x"), ("user", "r"))
    expected[2]["weight"] = 0
    assert (prompt.messages, prompt.ground_truth) == (expected, "y")


def test_other_columns_stay_out_of_a_prompt_that_a_reward_or_the_user_may_want_without_them(load):
    row = {"question": "q", "response": "x", "system": "Linux", "history": "Coughs at night."}
    [for_sft], [for_rl] = load(row), load(row, supervised=False)
    assert for_sft.messages == messages(("system", "Linux"), ("user", "q"), ("assistant", "x"))
    assert (for_rl.messages, for_rl.extra_info["system"]) == (messages(("user", "q")), "Linux")
    [named] = load(ALPACA, prompt_key="instruction")
    assert named.messages == messages(("user", "Add."), ("assistant", "three"))
    assert named.extra_info.keys() == {"input", "system", "history"}


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ALPACA | {"history": [["only a question"]]}, r"'history' must hold \[question, answer\] pairs"),
        (ALPACA | {"input": {"a": 1}}, "'input' is a part of the prompt, so it must be text"),
        ({"conversations": sharegpt(("system", "a"), ("gpt", "x")), "system": "b"}, "second system message"),
        ({"conversations": sharegpt(("human", "q"), ("function_call", "add(1)"))}, "must hold a name"),
        ({"conversations": [{"from": "human"}]}, "a message needs a role and content"),
        ({"messages": [*messages(("user", "q")), calling("add")]}, "a list of calls with names"),
    ],
)
def test_a_row_that_cannot_be_read_whole_is_refused(load, row, message):
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        load(row)


def test_a_run_of_an_earlier_release_goes_on_reading_its_rows_as_it_did(tmp_path):
    run = copy_release("58f637b", tmp_path) / "live"
    row = {"instruction": "q", "output": "a", "system": "s"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    for config in (load_config(run / "config.yaml"), with_stored_defaults(Config(), run)):
        [prompt] = load_prompts([str(tmp_path / "rows.jsonl")], config.data)
        assert (prompt.messages, prompt.extra_info) == ([{"role": "user", "content": "q"}], {"system": "s"})
