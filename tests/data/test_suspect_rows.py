"""Rows that would not train as they were meant are refused, and rows that only resemble them are not."""

import csv
import json

import pytest

from megarl.config import load_config
from megarl.controller.sources import choose_prompt_source
from megarl.errors import InputError

MATH, OWN = "reward.function=math", "reward.function=mine.py:reward"
PLAIN = {"prompt": "q", "answer": "1"}
VERL = {"prompt": [{"role": "user", "content": "q"}], "reward_model": {"ground_truth": "1"}}
TOOLS_KWARGS = {"tools_kwargs": {"search": {"create_kwargs": {"top": 3}}}}


def read(path, *settings):
    config = load_config(None, settings)
    return list(choose_prompt_source(config).read_files(config, "data.train", [str(path)]))


@pytest.fixture
def jsonl(tmp_path):
    def read_rows(rows, *settings):
        (tmp_path / "a.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return read(tmp_path / "a.jsonl", *settings)

    return read_rows


@pytest.fixture
def table(tmp_path):
    def read_answers(answers, separator, *settings):
        with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
            rows = [("prompt", "answer"), *(("q", answer) for answer in answers)]
            csv.writer(file, delimiter=separator).writerows(rows)
        return read(tmp_path / "a.csv", *settings)

    return read_answers


@pytest.mark.parametrize("column", ["prompt", "answer"])
@pytest.mark.parametrize(
    ("typed", "command"),
    [
        (r"\frac{1}{2}", "frac"),
        (r"\boxed{4}", "boxed"),
        (r"2\times3", "times"),
        (r"5 \text{ cm}", "text"),
        (r"\tfrac12", "tfrac"),
        (r"\\left(1\right)", "right"),
        (r"$x \neq 0$", "neq"),
        (r"$\tan x$", "tan"),
    ],
)
def test_latex_that_lost_its_backslash_is_refused(tmp_path, column, typed, command):
    path = tmp_path / "a.jsonl"
    path.write_text(json.dumps(PLAIN) + "\n" + json.dumps(PLAIN | {column: "HERE"}).replace("HERE", typed))
    for reward in (MATH, OWN):
        with pytest.raises(InputError, match=rf"a\.jsonl, line 2: .* write \\\\{command} for \\{command}"):
            read(path, reward)


@pytest.mark.parametrize("answer", ["x\neq 1", "\tan x", ["1", "\frac12"], "2\nu"])
def test_an_answer_under_a_maths_grader_is_a_formula_without_dollars(jsonl, answer):
    with pytest.raises(InputError, match="backslash was not doubled"):
        jsonl([PLAIN | {"answer": answer}], MATH)


@pytest.mark.parametrize(
    "text",
    [
        r"$\frac{1}{2} \times \theta \neq \nu$",
        "d) $5\ne) $6",
        "It costs $5\ne and $7",
        "d = 1\ne = 2",
        "def f():\n\treturn 1\neq = f()",
        "first\tan apple\nsecond\ta pear",
        "page one\fChapter 2\r\nright, N\bNA\bA",
    ],
)
def test_intended_line_breaks_and_tabs_are_accepted(jsonl, caplog, text):
    (prompt,) = jsonl([{"prompt": text, "answer": text}], MATH)
    assert (prompt.answer, caplog.messages) == (text, [])


@pytest.mark.parametrize(
    ("answer", "separator", "cause"),
    [
        ("0,5", ";", "decimal comma"),
        ("0,5", ",", "decimal comma"),
        ("-3,25", "\t", "decimal comma"),
        ("0,125", ";", "decimal comma"),
        ("1.234,567", ";", "decimal comma"),
        ("1,125", ";", "either thousands or decimals"),
        ("1.234", ";", "either thousands or decimals"),
        ("1.234.567", ",", "points between its thousands"),
        ("(7)", ",", "accountants"),
        ("7-", ",", "accountants"),
        ("1.23E+15", ",", "rounded"),
        ("2-Jan", ",", "a date"),
        ("1/2/2024", ",", "a date"),
        ("n/a", ",", "a missing value"),
    ],
)
def test_a_cell_that_a_maths_grader_would_misread(table, caplog, answer, separator, cause):
    with pytest.raises(InputError, match=rf"a\.csv, line 3: .*{cause}.* \(also line 4; 2 in all\)"):
        table(["4", answer, answer], separator, MATH)
    assert len(table(["4", answer, answer], separator, OWN)) == 3  # it may be what that reward expects
    (warning,) = caplog.messages
    assert cause in warning


@pytest.mark.parametrize(
    ("answers", "separator"),
    [
        (
            [
                "1,000",
                "1.234",
                "1,234,567",
                "1, 2",
                "(1,2)",
                "(0.5,12)",
                "1/2",
                "1.5E+01",
                "1E-07",
                "6.02e23",
            ],
            ",",
        ),
        (["1,2", r"\frac{1}{2}"], ","),  # a list, as MATH writes them
        (["1,000", "1.234", "0.5"], ";"),
        (["1, 2", "1.2340", "['4' '5']"], ";"),
    ],
)
def test_unambiguous_cells_are_accepted(table, caplog, answers, separator):
    assert len(table(answers, separator, MATH)) == len(answers)
    assert not caplog.messages


def test_a_decimal_comma_is_refused_beside_latex_if_the_file_has_semicolons(table):
    with pytest.raises(InputError, match="line 3: '0,5' looks like a number with a decimal comma"):
        table([r"\frac{1}{2}", "0,5"], ";", MATH)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("prompt,answer\nq,#DIV/0!\n", "line 2: '#DIV/0!' is a spreadsheet's error"),
        ("prompt,answer\nq,12\nTotal,12\n", "line 3: 'Total' looks like a row of totals"),
        ("prompt,answer\nq,1\n\ufeffprompt,answer\nr,2\n", "line 3: this is the header again"),
        ("a,1\nprompt,answer\nr,2\n", "line 1: this row would be ignored, since the header is on line 2"),
    ],
)
def test_what_a_spreadsheet_added_is_refused_under_any_reward(tmp_path, caplog, text, message):
    (tmp_path / "a.csv").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=rf"{message}.*data\.strict=false"):
        read(tmp_path / "a.csv", OWN)
    assert read(tmp_path / "a.csv", OWN, "data.strict=false") and message in caplog.text


def test_a_message_lists_the_first_rows_and_skips_those_that_do_not_train(jsonl):
    damaged = {"prompt": "\frac12", "answer": "\frac12"}
    with pytest.raises(InputError, match=r"line 2: .*\(also line 3, 4, 5, 6, 7, \.\.\.; 9 in all\)"):
        jsonl([damaged | {"loss_multiplier": 0}, *[damaged] * 9], MATH)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "<image>\nq", "picture": "a.jpg"}, "<image> would stay.*data.image_key"),
        ({"prompt": "<video>q", "videos": [{"video": "a.mp4"}]}, "<video> would stay"),
        ({"audio": ["data:audio/wav;base64,AAAA"]}, "cannot train on audio.*rename it"),
        ({"prompt": [{"role": "user", "content": "q", "images": ["a.jpg"]}]}, "as parts of the content"),
        ({"prompt": [{"role": "user", "content": [{"type": "video", "text": ""}]}]}, "cannot train on video"),
        ({"agent_name": "tool_agent"}, "agent_name: tool_agent.* set rollout.agent"),
        ({"extra_info": TOOLS_KWARGS}, "tools_kwargs.* set rollout.agent"),
        ({"extra_info": {"interaction_kwargs": {"name": "gsm8k"}}}, "interaction_kwargs"),
        ({"tools": [{"title": "add"}]}, "the model gets no tools"),
        ({"extra_info": {"truncated": False}}, "'truncated' would not reach the reward function"),
    ],
)
def test_a_row_with_a_column_that_the_run_would_ignore_is_refused(jsonl, row, message):
    with pytest.raises(InputError, match=f"line 2: .*{message}"):
        jsonl([PLAIN, PLAIN | row], OWN)


@pytest.mark.parametrize(
    ("row", "setting"),
    [
        (PLAIN | {"prompt": "What does SVG's <image> do?", "images": []}, OWN),
        (PLAIN | {"image": "python:3.12-slim", "videos": 3}, OWN),
        (PLAIN | {"agent_name": "Alice", "tools": 2}, OWN),
        (VERL | {"agent_name": "single_turn_agent", "extra_info": {"tools_kwargs": {"a": None}}}, OWN),
        (VERL | {"agent_name": "tool_agent", "extra_info": TOOLS_KWARGS}, "rollout.agent=mine.py:run"),
        (PLAIN | {"agent_name": "tool_agent"}, "algorithm.objective=sft"),
        (PLAIN | {"tools": [{"title": "add"}]}, "rollout.environment=mine.py:Shop"),
        (PLAIN | {"truncated": False}, MATH),
    ],
)
def test_rows_that_only_resemble_suspect_ones_are_accepted(jsonl, caplog, row, setting):
    assert len(jsonl([row], setting)) == 1
    assert not caplog.messages
