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

from megarl.config.schema import DataConfig
from megarl.data import Prompt, load_prompts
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
    Prompt(user(ROWS[0]["question"]), "4", "set", {"topic": "sums"}, 1.0, 0),
    Prompt(user(ROWS[1]["question"]), "0.5", "set", {}, 0.5, 1),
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


def test_other_shapes_of_the_same_rows(load):
    assert load(ROWS, "set.parquet") == EXPECTED
    assert load(render(ROWS, ".jsonl"), "set.json") == EXPECTED


def test_a_spreadsheets_csv(load):
    text = ";Question ;Final Answer;\n0;One, two?;007;\n;;;\n1;[1, 2];4.0;\n"
    prompts = load(text, "set.csv")
    assert [(p.messages, p.answer, p.extra_info) for p in prompts] == [
        (user("One, two?"), "007", {}),
        (user("[1, 2]"), "4", {}),
    ]


def test_a_typed_csv(load):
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
    assert load(rows) == [Prompt(user("q"), "3", "set", {"tools": 2}, 1.0, 0)]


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
def test_answers(load, value, truth, answer):
    (prompt,) = load([{"prompt": "q", "answer": value}])
    assert (prompt.ground_truth, prompt.answer) == (truth, answer)


@pytest.mark.parametrize("column", [pa.array([0.1], pa.float32()), pa.array([Decimal("0.100")])])
def test_parquet_number_types(tmp_path, column):
    pq.write_table(pa.table({"prompt": ["q"], "answer": column}), tmp_path / "a.parquet")
    assert load_prompts([str(tmp_path / "a.parquet")], DataConfig())[0].ground_truth == "0.1"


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
        ("a.jsonl", '{"prompt": [{"role": "user", "content": [{"type": "image"}]}]}', "must be text"),
        ("a.jsonl", '{"prompt": [{"role": "assistant", "content": "4"}]}', "ends with the assistant's"),
        ("a.jsonl", r'{"prompt": "\ud83d"}', "line 1: the prompt holds half of a character"),
        ("a.jsonl", '{"instruction": "Add.", "input": "1, 2"}', "both 'instruction' and 'input'"),
        ("a.jsonl", '{"prompt": "q", "loss_multiplier": -1}', "line 1: loss_multiplier must be"),
        ("a.jsonl", GOOD + "[1]", "line 2: a row must be an object"),
        ("a.jsonl", GOOD.encode() + b'{"prompt": "caf\xe9"}', "line 2: not UTF-8"),
        ("a.jsonl", "\n", "a.jsonl holds no prompts"),
        ("a.json", f"[\n{GOOD},\n{{}}]", "a.json, line 4: no prompt"),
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


def test_a_missing_answer(load):
    assert [p.answer for p in load(GOOD + '{"prompt": "q"}')] == ["1", ""]
    with pytest.raises(InputError, match="line 2: no answer: 'answer' is missing"):
        load(GOOD + '{"prompt": "q"}', require_answer=True)
    with pytest.raises(InputError, match=r"columns are 'prompt', 'gold'; set data\.answer_key"):
        load([{"prompt": "q", "gold": 1}], require_answer=True)
    with pytest.raises(InputError, match=r"data\.answer_key.*did you mean answer\?"):
        load(GOOD, answer_key="anser")


@pytest.mark.parametrize(
    ("name", "place"),
    [("a.jsonl", "line 2"), ("a.json", "line 5"), ("a.csv", "line 3"), ("a.parquet", "row 2")],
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
        (["."], "is a folder"),
    ],
)
def test_bad_sources(sources, message):
    with pytest.raises(InputError, match=re.escape(message)):
        load_prompts(sources, DataConfig(), key="data.validation")


def test_sources_are_concatenated_and_edits_do_not_stick(tmp_path):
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
