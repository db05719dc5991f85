import csv
import gzip
import io
import json
import re
import socket
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megarl.config.migrations import OLD_DEFAULTS
from megarl.config.schema.data import DataConfig
from megarl.data import Prompt, fingerprint, load_prompts
from megarl.errors import InputError

GSM8K = Path(__file__).parents[2] / "../shared/data/gsm8k/test.jsonl"
ROWS = [
    {"question": 'Say "hi",\nthen 2 + 2', "answer": 4.0, "topic": "sums"},
    {"question": "一の半分は\u2028いくつ", "answer": 0.5, "loss_multiplier": 0.5},
]
GOOD = '{"prompt": "q", "answer": 1}\n'


def user(text):
    return [{"role": "user", "content": text}]


EXPECTED = [
    Prompt(user(ROWS[0]["question"]), 4, "set", {"topic": "sums"}, 1.0, 0),
    Prompt(user(ROWS[1]["question"]), 0.5, "set", {}, 0.5, 1),
]


def render(rows, suffix):
    if suffix == ".jsonl":
        return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
    if suffix == ".json":
        return json.dumps(rows, indent=1)
    text = io.StringIO()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    writer = csv.DictWriter(text, columns, delimiter="," if suffix == ".csv" else "\t", lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.fixture
def load(tmp_path):
    """Saves rows, text or bytes under a name, and loads the file."""

    def load(content, name="set.jsonl", require_answer=False, **settings):
        path = tmp_path / name
        if isinstance(content, list) and path.suffix == ".parquet":
            pq.write_table(pa.Table.from_struct_array(pa.array(content)), path)
        else:
            content = render(content, path.suffix) if isinstance(content, list) else content
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return list(load_prompts([str(path)], DataConfig(**settings), require_answer=require_answer))

    return load


@pytest.mark.parametrize("suffix", [".jsonl", ".json", ".csv", ".tsv"])
def test_text_formats_agree_however_they_were_saved(load, suffix):
    text = render(ROWS, suffix)
    assert load(text, "set" + suffix) == EXPECTED
    assert load("\ufeff" + f"\n{text}\n \n".replace("\n", "\r\n"), "set" + suffix.upper()) == EXPECTED
    assert load(gzip.compress(text.encode()), f"set{suffix}.gz") == EXPECTED


def test_parquet_and_jsonl_named_json_give_the_same_prompts(load):
    assert load(ROWS, "set.parquet") == EXPECTED
    assert load(render(ROWS, ".jsonl"), "set.json") == EXPECTED


def test_a_csv_with_semicolons_an_index_and_empty_margins(load):
    text = ";Question ;Final Answer;\n0;One, two?;007;\n;;;\n1;[1, 2];4.0;\n"
    prompts = load(text, "set.csv")
    assert [(p.messages, p.answer, p.extra_info) for p in prompts] == [
        (user("One, two?"), "007", {}),
        (user("[1, 2]"), "4", {}),
    ]


@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize(
    "above",
    ["sep=,\n", "My sums, v2\n\n", "Sums,,\n,,\n", "# by me\n# today\n", "Task,Gold,\n", "Question\n"],
)
def test_a_title_above_the_csv_header_is_skipped_with_a_warning(load, caplog, above, separator):
    table = "question,answer,topic\nq,4,sums\n".replace(",", separator)
    text = above.replace(",", separator) + table
    assert load(text, "set.csv") == [Prompt(user("q"), 4, "set", {"topic": "sums"}, 1.0, 0)]
    assert len(caplog.messages) == (0 if above.startswith("sep=") else 1)
    with pytest.raises(InputError, match=f"line {text.count(chr(10)) + 1}: 1 cells"):
        load(text + "x\n", "set.csv")


@pytest.mark.parametrize("text", ["q,kind\na,text\nb,code\n", ",q,kind\n0,a,text\n1,b,code\n"])
def test_a_row_of_data_is_not_taken_for_the_header(load, text):
    with pytest.raises(InputError, match="the columns are 'q', 'kind'"):
        load(text, "set.csv")


def test_a_json_array_may_have_a_trailing_comma_and_non_breaking_spaces(load):
    text = 'a\xa0"b",\xa0]'
    row = json.dumps({"prompt": text}, ensure_ascii=False)
    prompts = load(f"[\n\xa0\xa0{row},\xa0{row},\n]\n", "set.json")
    assert [prompt.messages for prompt in prompts] == [user(text)] * 2


def test_a_jsonl_file_may_hold_an_array_or_indented_objects(load):
    indented = "\n".join(json.dumps(row, indent=2) for row in ROWS)
    joined = "".join("\ufeff" + json.dumps(row) + "\n" for row in ROWS)
    for text in (json.dumps(ROWS), "\ufeff\n" + render(ROWS, ".json"), indented, joined):
        assert load(text) == load(gzip.compress(text.encode()), "set.jsonl.gz") == EXPECTED


@pytest.mark.parametrize("content", ["a", "it's \"}\n {\" or '} {' array([1]) \\" * 9])
def test_nested_columns_survive_a_pandas_export_to_csv(load, tmp_path, content):
    import pandas

    row = {
        "prompt": [{"role": "system", "content": "s"}, *user(content)],
        "reward_model": {"ground_truth": ["4", "5"] * 30},
        "extra_info": {"grid": [[1], [2, 3]], "weights": [1.5, 2.0], "tools": [{"a": 1}, {"a": 2}]},
    }
    expected = load([row], "set.parquet")
    assert load(pandas.read_parquet(tmp_path / "set.parquet").to_csv(), "set.csv") == expected
    load([row | {"extra_info": {"ids": list(range(2000))}}], "set.parquet")
    with pytest.raises(InputError, match="NumPy shortened a list"):
        load(pandas.read_parquet(tmp_path / "set.parquet").to_csv(), "set.csv")


@pytest.mark.parametrize("depth", [250, 900, 100_000])
@pytest.mark.parametrize("column", ["answer", "other"])
def test_deep_rows_are_refused_with_their_line(load, column, depth):
    text = GOOD + f'{{"prompt": "q", "{column}": {"[" * depth}{"]" * depth}}}'
    for name in ("a.jsonl", "a.json"):
        with pytest.raises(InputError, match="line 2: the row is nested too deeply"):
            load(text, name)


def test_answers_keep_their_stored_type(load):
    stored = [6, 4.0, False, "6", ["a"]]
    prompts = load([{"prompt": "q", "answer": value} for value in stored])
    assert [repr(p.ground_truth) for p in prompts] == list(map(repr, stored))
    assert [p.answer for p in prompts] == ["6", "4", "false", "6", '["a"]']
    prompts = load("prompt,answer\nq,6\nq,-0.5\nq,007\nq,1/2\n", "a.csv")
    assert [repr(p.ground_truth) for p in prompts] == ["6", "-0.5", "'007'", "'1/2'"]


def test_the_fingerprint_is_that_of_the_release(load):
    """The hash was computed by commit 7f0e9f5. A checkpoint resumes only if it stays."""
    rows = [
        {"prompt": "q", "answer": 6, "a": {"b": [1, None]}},
        {"prompt": "r", "answer": 1e-7},
        {"prompt": "s", "answer": [True]},
    ]
    table = "prompt,answer\nq,4.0\nr,4E+00\ns,['4' '5']\nTotal,n/a\n"
    prompts = load(rows, **OLD_DEFAULTS) + load(table, "a.csv", **OLD_DEFAULTS)
    assert fingerprint(prompts) == "6e2a380084a8891aa555e3f523b0af714f8dc00a1e285ff3ae8c6a895279bda6"


def test_a_hand_typed_csv_may_have_spaces_after_its_commas(load):
    (prompt,) = load('prompt, answer\n"a, b", 1e-07\n', "set.csv")
    assert (prompt.messages, prompt.answer) == (user("a, b"), "0.0000001")


@pytest.mark.parametrize("name", ["set.jsonl", "set.parquet", "set.csv"])
def test_verl_rows_with_nested_nulls(load, name):
    chat = [*user("a"), {"role": "assistant", "content": "b", "name": "bot"}, *user("c")]
    rows = [
        {
            "prompt": chat,
            "data_source": "openai/gsm8k",
            "reward_model": {"ground_truth": "72"},
            "extra_info": {"index": 7, "note": None},
        },
        {"prompt": user("d"), "data_source": None, "reward_model": {"ground_truth": "1"}, "ability": "math"},
    ]
    assert load(rows, name) == [
        Prompt(chat, "72", "openai/gsm8k", {"index": 7, "reward_model": {"ground_truth": "72"}}, 1.0, 0),
        Prompt(user("d"), "1", "set", {"ability": "math", "reward_model": {"ground_truth": "1"}}, 1.0, 1),
    ]


@pytest.mark.parametrize("metadata", [{"tools": 2}, '{"tools": 2}'])
def test_slime_rows(load, metadata):
    rows = [{"prompt": "q", "label": 3, "metadata": metadata, "gap": float("nan")}]
    assert load(rows) == [Prompt(user("q"), 3, "set", {"tools": 2}, 1.0, 0)]


def test_keys_choose_nested_and_flattened_columns(load):
    keys = {"prompt_key": "task.text", "answer_key": "gold"}
    for row in ({"task": {"text": "q"}}, {"task.text": "q"}):
        (prompt,) = load([row | {"gold": "g", "answer": "other"}], **keys)
        assert (prompt.messages, prompt.answer, prompt.extra_info["answer"]) == (user("q"), "g", "other")


@pytest.mark.parametrize(
    ("value", "truth", "answer"),
    [
        (0, "0", "0"),
        (100.0, "100", "100"),
        (1e-7, "0.0000001", "0.0000001"),
        (2**70, "1180591620717411303424", "1180591620717411303424"),
        (False, "false", "false"),
        ("3.0", "3.0", "3.0"),
        (["é", 2], ["é", 2], '["é", 2]'),
        ({"target": 24}, {"target": 24}, '{"target": 24}'),
        (None, None, ""),
    ],
)
def test_answers_as_text(load, value, truth, answer):
    (prompt,) = load([{"prompt": "q", "answer": value}], answers_as_text=True)
    assert (prompt.ground_truth, prompt.answer) == (truth, answer)


@pytest.mark.parametrize("column", [pa.array([0.1], pa.float32()), pa.array([Decimal("0.100")])])
def test_parquet_number_types(tmp_path, column):
    pq.write_table(pa.table({"prompt": ["q"], "answer": column}), tmp_path / "a.parquet")
    assert load_prompts([str(tmp_path / "a.parquet")], DataConfig())[0].answer == "0.1"


def test_system_prompt_and_suffix(load):
    own = {"role": "system", "content": "own"}
    turn = {"role": "assistant", "content": [{"type": "text", "text": "b"}]}
    rows = [{"prompt": "q"}, {"prompt": [own, *user("a"), turn, *user("c")]}]
    plain, chat = load(rows, system_prompt="S", prompt_suffix="!")
    assert plain.messages == [{"role": "system", "content": "S"}, *user("q!")]
    assert chat.messages == [own, *user("a"), {"role": "assistant", "content": "b"}, *user("c!")]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", GOOD + '\n{"prompt": "q\n' + GOOD, "a.jsonl, line 3: broken JSON at column 12"),
        ("a.jsonl", GOOD + '{"prompt": null}', "line 2: no prompt: 'prompt' is missing or empty"),
        ("a.jsonl", GOOD + '{"text": "notes"}', "line 2: the prompt would come from 'text' here"),
        ("a.jsonl", '{"q": "x", "a": 1}', "line 1: no prompt; the columns are 'q', 'a'; set data.prompt_key"),
        ("a.jsonl", '{"prompt": " "}', "line 1: the prompt is empty"),
        ("a.jsonl", '{"prompt": 4}', "line 1: a prompt is text or a list of messages, not 4"),
        ("a.jsonl", '{"prompt": ["q"]}', "line 1: a message needs a role and content"),
        ("a.jsonl", '{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "an image must be"),
        ("a.jsonl", '{"prompt": [{"role": "assistant", "content": "4"}]}', "ends with the assistant's"),
        ("a.jsonl", r'{"prompt": "\ud83d"}', "line 1: the text holds half of a character"),
        ("a.jsonl", '{"prompt": "q", "loss_multiplier": -1}', "line 1: loss_multiplier must be"),
        ("a.jsonl", GOOD + "[1]", "line 2: a row must be an object"),
        ("a.jsonl", GOOD.encode() + b'{"prompt": "caf\xe9"}', "line 2: not UTF-8"),
        ("a.jsonl", "```json\n" + GOOD, "Markdown code fence"),
        ("a.jsonl", "// mine\n" + GOOD, "JSON has no comments"),
        ("a.jsonl", '{"prompt": "q"},\n', "no comma after the last item"),
        ("a.jsonl", "{'prompt': 'q'}", "Python's notation"),
        ("a.jsonl", r'{"prompt": "\sqrt{2}"}', "must be doubled"),
        ("a.jsonl", r'{"prompt": "\underline{2}"}', "must be doubled"),
        ("a.json", '{"prompt": {"0": "q"}}', "orient='records'"),
        ("a.csv", "```csv\nprompt\nq\n```", "line 1: this line is a Markdown code fence"),
        (
            "a.csv",
            "My sums\nq,a\nx,1\n",
            "line 1 was read as the header; delete a title, or set data.prompt_key",
        ),
        ("a.jsonl", "\n", "a.jsonl holds no prompts"),
        ("a.json", f"[\n{GOOD},\n{{}}]", "a.json, row 2: no prompt"),
        ("a.json", f"{GOOD}\n{{\n}}", "a.json, line 3: no prompt"),
        ("a.json", b'[{"prompt": "q"},\n{"prompt": "q", "x": "\xe9"}]', "a.json, line 2: not UTF-8"),
        ("a.json", '[{"prompt": "q", "answer": 1\xa0000}]', "line 1: broken JSON"),
        pytest.param("a.json", "[" * 100_000, "a.json: the row is nested too deeply", id="deep-array"),
        ("a.json", f"[\n{GOOD}{GOOD}]", "line 3: broken JSON"),
        ("a.json", f"[\n{GOOD}", "line 3: broken JSON"),
        ("a.json", f"[{GOOD}][{GOOD}]", "line 2: broken JSON at column 2 (Extra data)"),
        ("a.json", "[]", "holds no prompts"),
        ("a.csv", 'prompt,answer\n"a\nb",1\nc,d,2\n', "a.csv, line 4: 3 cells, but the header has 2"),
        ("a.csv", "prompt,answer,\nc,d,2\n", "line 2: 3 cells, but the header has 2"),
        ("a.csv", "prompt,answer\nc\n", "line 2: 1 cell"),
        ("a.csv", 'prompt,answer\n"a,1\nb,2\n', "line 2: broken CSV"),
        ("a.csv", "prompt,prompt\na,b\n", "line 1: two columns are named 'prompt'"),
        ("a.csv", "prompt\n[{'role': 'user'\n", "starts as JSON but is broken"),
        ("a.csv", "question,answer\n,1\n", "line 2: no prompt: 'question' is missing or empty"),
        ("a.csv", "", "holds no prompts"),
        ("a.parquet", [{"prompt": "q"}, {"prompt": None}], "a.parquet, row 2: no prompt"),
        ("a.parquet", b"PAR1", "a.parquet: cannot be read as Parquet"),
        ("a.jsonl.gz", gzip.compress(GOOD.encode(), mtime=0)[:-4], "a.jsonl.gz: cannot be read"),
        ("a.xlsx", b"", "a.xlsx: unknown format"),
    ],
)
def test_bad_input_is_named(load, name, content, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load(content, name)


def test_a_missing_answer_is_refused_only_if_it_is_required(load):
    assert [p.answer for p in load(GOOD + '{"prompt": "q"}')] == ["1", ""]
    with pytest.raises(InputError, match="line 2: no answer: 'answer' is missing"):
        load(GOOD + '{"prompt": "q"}', require_answer=True)
    with pytest.raises(InputError, match=r"columns are 'prompt', 'gold'; set data\.answer_key"):
        load([{"prompt": "q", "gold": 1}], require_answer=True)
    with pytest.raises(InputError, match=r"data\.answer_key.*did you mean answer\?"):
        load(GOOD, answer_key="anser")


@pytest.mark.parametrize(
    ("name", "place"),
    [("a.jsonl", "line 2"), ("a.json", "row 2"), ("a.csv", "line 3"), ("a.parquet", "row 2")],
)
def test_a_row_over_the_limit_is_refused(load, name, place):
    rows = [{"prompt": "q"}, {"prompt": "é" * 150_000}]
    assert len(load(rows, name)) == 2
    with pytest.raises(InputError, match=f"{place}: the row is larger than data.max_row_bytes"):
        load(rows, name, max_row_bytes=200_000)


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([], "data.validation: no prompts"),
        (["arithmetic:valid"], "did you mean arithmetic:validation?"),
        (["hf:name"], "hf:NAME[:CONFIG]:SPLIT"),
        (["."], "the folder holds"),
    ],
)
def test_a_bad_source_name_is_refused(sources, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_prompts(sources, DataConfig(), key="data.validation")


def test_sources_are_concatenated_and_editing_a_prompt_does_not_change_the_data_set(tmp_path):
    (tmp_path / "mine.jsonl").write_text('{"q": "x"}')
    prompts = load_prompts(
        ["arithmetic:validation", str(tmp_path / "mine.jsonl")], DataConfig(prompt_key="q")
    )
    assert [(p.index, p.data_source) for p in prompts[-2:]] == [(19, "arithmetic"), (20, "mine")]
    prompts[20].messages.append({})
    assert prompts[20].messages == user("x")


@pytest.mark.parametrize(
    ("task", "pattern", "solve", "sizes"),
    [
        ("arithmetic", r"What is (\d) \+ (\d)\? Answer briefly\.", int.__add__, (61, 20)),
        ("products", r"What is (\d\d) \* (\d\d)\?", int.__mul__, (7680, 64)),
    ],
)
def test_generated_tasks(task, pattern, solve, sizes):
    sides = []
    for split in ("train", "validation"):
        sides.append(set())
        for prompt in load_prompts([f"{task}:{split}"], DataConfig(), require_answer=True):
            a, b = map(int, re.fullmatch(pattern, prompt.messages[0]["content"]).groups())
            assert (prompt.ground_truth, prompt.data_source) == (str(solve(a, b)), task)
            sides[-1].add((a, b))
    train, validation = sides
    assert (len(train), len(validation)) == sizes
    assert not train & validation
    assert validation == {(b, a) for a, b in validation}


def test_a_hugging_face_data_set_in_a_folder(tmp_path, monkeypatch):
    import datasets
    import huggingface_hub.constants

    contacted = []

    def refuse(*args, **kwargs):
        contacted.append(args)
        raise OSError("no network in this test")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "set"
    folder.mkdir()
    (folder / "train.jsonl").write_text(render(ROWS, ".jsonl"), encoding="utf-8")

    assert list(load_prompts([f"hf:{folder}:train"], DataConfig())) == EXPECTED
    assert list(load_prompts([f"hf:{folder}:default:train[:1]"], DataConfig())) == EXPECTED[:1]
    with pytest.raises(InputError, match='Unknown split "test"'):
        load_prompts([f"hf:{folder}:test"], DataConfig())
    assert not contacted


@pytest.mark.skipif(not GSM8K.exists(), reason="needs the GSM8K files")
def test_gsm8k_keeps_its_worked_solutions():
    prompts = load_prompts([str(GSM8K)], DataConfig(), require_answer=True)
    assert len(prompts) == 1319
    assert all("\n#### " in prompt.answer for prompt in prompts)


def test_running_sums_are_worked_out_step_by_step_and_validation_is_unseen():
    seen = {}
    for split in ("train", "validation"):
        prompts = load_prompts([f"sums:{split}"], DataConfig(), require_answer=True)
        seen[split] = set()
        for prompt in prompts:
            numbers = [int(word) for word in re.findall(r"\d+", prompt.messages[0]["content"])]
            assert (prompt.ground_truth, prompt.extra_info["difficulty"]) == (str(sum(numbers)), len(numbers))
            seen[split].add(frozenset(numbers))
            total, *left = numbers
            for step in prompt.extra_info["solution"].split(" so "):
                carried, *added, result = map(int, re.findall(r"\d+", step))
                assert (carried, added, result) == (total, left[: len(added)], total + sum(added))
                total, left = result, left[len(added) :]
            assert not left
        assert len(prompts) == {"train": 48_000, "validation": 144}[split]
    assert not seen["train"] & seen["validation"]
