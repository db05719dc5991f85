import json
import math
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megarl.algorithms import add_advantages, apply_mask
from megarl.batch import Batch, Ragged, rollout_files
from megarl.batch.rollout_files import read_rollouts, write_rollouts
from megarl.config import Config
from megarl.errors import InputError
from megarl.runs.run_folder import RunFolder

ROW = {"group": 0, "prompt_ids": [1], "response_ids": [2, 3], "reward": 1.0}
FULL = Batch(
    group=[7, -2, 7],
    prompt_ids=[[1, 2], [], [3]],
    response_ids=[[4, 5, 6], [], [2**31 - 1]],
    reward=[0.1, math.nan, -math.inf],
    components={"точность": [1, math.nan, 0.3], "a.b": [math.nan] * 3},
    truncated=[1, 0, 0],
    turns=[3, 0, 1],
    cut_turns=[2, 0, 0],
    out_of_turns=[0, 0, 1],
    tool_calls=[2, -1, 0],
    broken_calls=[1, -1, 0],
    messages=['[{"role": "assistant", "content": "答案"}]', "", ""],
    graded_turn=['{"text": "答案"}', "", ""],
    mask_sample=[0, 0, 1],
    loss_multiplier=[0.3, 0, 1],
    weight_version=[4, 0, 5],
    response_mask=[[1, 0, 1], [], [1]],
    logprobs=[[-0.1, math.nan, -0.2], [], [-3]],
    routed_experts=[[1, -1], [], [300]],
    prompt_index=[9, 8, 9],
    data_source=["a", "b", ""],
    response_text=["答案", "", "x\ny"],
    error=["", "", "boom"],
    info=['{"pred": "答"}', "", ""],
    old_logprobs=[[-0.3, math.nan, -0.2], [], [math.nan]],
    ref_logprobs=[[-0.4, math.nan, -0.2], [], [math.nan]],
    values=[[0.7, math.nan, 0.2], [], [math.nan]],
    next_value=[0.1, math.nan, math.nan],
    logprob_gap=[0.01, math.nan, math.nan],
)


def contents(batch):
    """As text, in which NaN equals NaN."""

    def plain(value):
        if isinstance(value, dict):
            return {name: plain(item) for name, item in value.items()}
        return value if isinstance(value, list) else value.tolist()

    return {name: repr(plain(value)) for name, value in batch.fields.items()}


def jsonl(tmp_path, *rows):
    path = tmp_path / "r.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("row_group_values", [1, 2**24])
def test_round_trip_is_exact_and_derived_fields_are_not_read_back(tmp_path, monkeypatch, row_group_values):
    monkeypatch.setattr(rollout_files, "_ROW_GROUP_VALUES", row_group_values)
    path = tmp_path / "rollouts" / "step_000003.parquet"
    write_rollouts(path, add_advantages(apply_mask(FULL, Config()), Config()), 3)
    (read,) = read_rollouts(path)
    assert (read.step, read.rows, contents(read.batch)) == (3, [0, 1, 2], contents(FULL))
    assert list(path.parent.iterdir()) == [path]
    table = pq.read_table(path)
    assert table["reasons"].to_pylist() == [[], ["prompt"], ["env", "reward_error"]]
    assert table["reward"][1].as_py() is None
    assert pa.types.is_large_list(table.schema.field("routed_experts").type)
    assert contents(next(read_rollouts(jsonl(tmp_path, *table.to_pylist()))).batch) == contents(FULL)


@pytest.mark.parametrize("rollout", [{}, {"store_experts": True}])
def test_a_run_stores_the_experts_only_when_asked(tmp_path, rollout):
    config = Config(run={"dir": str(tmp_path)}, actor={"replay_experts": True}, rollout=rollout)
    RunFolder(config).write_rollouts(FULL, 1)
    expected = contents(FULL)
    if not rollout:
        del expected["routed_experts"]
    assert contents(next(read_rollouts(tmp_path)).batch) == expected


def test_a_file_longer_than_one_read_chunk_is_read_whole(tmp_path):
    batch = Batch.cat([FULL.replace(components={})] * 100)
    write_rollouts(tmp_path / "r.parquet", batch, 1)
    assert contents(next(read_rollouts(tmp_path / "r.parquet")).batch) == contents(batch)


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def fail(writer, table):
        raise OSError("disk full")

    write_rollouts(tmp_path / "r.parquet", FULL, 1)
    monkeypatch.setattr(pq.ParquetWriter, "write_table", fail)
    with pytest.raises(OSError, match="disk full"):
        write_rollouts(tmp_path / "r.parquet", FULL, 2)
    assert [read.step for path in tmp_path.iterdir() for read in read_rollouts(path)] == [1]


def test_a_run_folder_is_read_in_step_order(tmp_path):
    for step, batch in {1_000_000: FULL, 2: FULL.select([]), 999_999: FULL.select([0])}.items():
        write_rollouts(tmp_path / "rollouts" / f"step_{step:06}.parquet", batch, step)
    steps = [(read.step, read.rows) for read in read_rollouts(tmp_path)]
    assert steps == [(999_999, [0]), (1_000_000, [1, 2, 3])]


def test_interleaved_steps_and_named_groups(tmp_path):
    rows = [ROW | {"step": step, "group": group} for step, group in [(2, "a"), (1, 5), (2, 0), (2, "a")]]
    steps = [(s.step, s.rows, s.batch.group.tolist()) for s in read_rollouts(jsonl(tmp_path, *rows))]
    assert steps == [(1, [1], [5]), (2, [0, 2, 3], [0, 1, 0])]


def test_untidy_files_read_as_clean_ones(tmp_path):
    extras = {
        "truncated": True,
        "response_mask": [True, False],
        "values": [0.5, None],
        "components": {"a": 1},
    }
    clean = [ROW | extras, ROW | {"reward": None}]
    expected = next(read_rollouts(jsonl(tmp_path, *clean))).batch
    assert isinstance(expected.values, Ragged) and expected.values.values.isnan().tolist() == [0, 1, 1, 1]
    assert expected.response_mask.tolist() == [[True, False], [True, True]]
    untidy = [
        clean[0] | {"truncated": [1], "response_mask": [1, 0], "reward": [1], "components": {"a": [True]}},
        ROW | dict.fromkeys(extras) | {"reward": [math.nan], "group": 0.0},
    ]
    path = tmp_path / "untidy.jsonl"
    path.write_bytes(("\r\n \r\n".join(map(json.dumps, untidy))).encode("utf-8-sig"))
    assert contents(next(read_rollouts(path)).batch) == contents(expected)

    untidy[0]["components"] = {"a": 1}
    table = pa.Table.from_pylist(untidy)
    as_map = pa.array([{"a": 1}, None], pa.map_(pa.string(), pa.float64()))
    for variant in (table, table.drop_columns("components").append_column("components", as_map)):
        pq.write_table(variant, tmp_path / "r.parquet")
        assert contents(next(read_rollouts(tmp_path / "r.parquet")).batch) == contents(expected)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (ROW | {"trunkated": True}, "unknown column trunkated; did you mean truncated?"),
        ({name: ROW[name] for name in ROW if name != "reward"}, "reward is missing"),
        (ROW | {"group": None}, "group is missing"),
        (ROW | {"prompt_ids": []}, "prompt_ids is empty"),
        (ROW | {"prompt_ids": "hello"}, "prompt_ids must be a list of"),
        (ROW | {"prompt_ids": [[1], [2, 3]]}, "prompt_ids must be a list of"),
        (ROW | {"response_ids": [2, -1]}, "response_ids must not be negative"),
        (ROW | {"response_ids": [2, 2**31]}, "response_ids must be a list of"),
        (ROW | {"response_ids": [2, 2**70]}, "response_ids must be a list of"),
        (ROW | {"response_ids": [2, None]}, "response_ids must be a list of"),
        (ROW | {"response_ids": [2, 1.5]}, "response_ids must be a list of"),
        (ROW | {"loss_multiplier": -1}, "loss_multiplier must not be negative"),
        (ROW | {"loss_multiplier": math.nan}, "loss_multiplier must be finite"),
        (ROW | {"logprobs": [0.0]}, "logprobs has 1 entries for 2 response tokens"),
        (ROW | {"response_mask": [1, 2]}, "response_mask must be a list of"),
        (ROW | {"truncated": "false"}, "truncated must be true or false"),
        (ROW | {"reward": [1, 2]}, "reward must be a number"),
        (ROW | {"reward": {"score": 1}}, "reward must be a number"),
        (ROW | {"components": {"a": "x"}}, "components.a must be a number"),
        (ROW | {"components": {"mean": 1}}, "components: mean is a reserved name"),
        (ROW | {"format_version": 2, "new": 1}, "format_version 2 needs a newer megarl"),
        ([1], "a row must be a JSON object"),
    ],
)
def test_bad_rows_are_named(tmp_path, row, message):
    with pytest.raises(InputError, match=re.escape(f"r.jsonl:2: {message}")):
        list(read_rollouts(jsonl(tmp_path, ROW, row)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("r.jsonl", b"\n{broken", "r.jsonl:2: not a line of UTF-8 JSON"),
        ("r.jsonl", b"\xff\xfe", "r.jsonl:1: not a line of UTF-8 JSON"),
        ("r.jsonl", b"", "holds no rollouts"),
        ("r.jsonl", None, "No such file"),
        ("r.parquet", b"PAR1 cut short", "r.parquet: cannot be read"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(read_rollouts(tmp_path / name))


@pytest.mark.parametrize(
    ("version", "message"), [("1", "row 2: prompt_ids is empty"), ("2", "needs a newer megarl")]
)
def test_a_bad_parquet_row_or_a_newer_version_is_refused(tmp_path, version, message):
    table = pa.Table.from_pylist([ROW, ROW | {"prompt_ids": []}], metadata={"format_version": version})
    pq.write_table(table, tmp_path / "r.parquet")
    with pytest.raises(InputError, match=message):
        list(read_rollouts(tmp_path / "r.parquet"))


def test_info_is_an_optional_column_and_may_be_an_object(tmp_path):
    write_rollouts(tmp_path / "plain.parquet", FULL.replace(info=[""] * 3), 1)
    assert "info" not in pq.read_schema(tmp_path / "plain.parquet").names
    assert next(read_rollouts(tmp_path / "plain.parquet")).batch.info == [""] * 3
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROW | {"info": {"pred": "12"}}))
    assert next(read_rollouts(tmp_path / "rows.jsonl")).batch.info == ['{"pred": "12"}']


@pytest.mark.parametrize("answers", [["4", '"x"', None], ["4", 4, [4]], [{"tests": [1.5]}, None, True]])
def test_answers_keep_their_types(tmp_path, answers):
    rows = [ROW | {"ground_truth": answer, "extra_info": {"level": 2}} for answer in answers]
    batch = next(read_rollouts(jsonl(tmp_path, *rows))).batch
    assert [json.loads(text or "null") for text in batch.ground_truth] == answers
    write_rollouts(tmp_path / "r.parquet", batch, 1)
    assert contents(next(read_rollouts(tmp_path / "r.parquet")).batch) == contents(batch)
    if answers[1] == '"x"':  # all are text, and stand there as it is
        assert pq.read_table(tmp_path / "r.parquet")["ground_truth"].to_pylist() == answers


@pytest.mark.parametrize("extra_info", ["{broken", "[1, 2]", 3])
def test_extra_info_is_an_object(tmp_path, extra_info):
    with pytest.raises(InputError, match=r"r\.jsonl:1: extra_info must be"):
        list(read_rollouts(jsonl(tmp_path, ROW | {"extra_info": extra_info})))


def test_messages_are_a_list_of_objects(tmp_path):
    messages = [{"role": "assistant", "content": "4"}]
    pq.write_table(pa.Table.from_pylist([ROW | {"messages": messages}]), tmp_path / "nested.parquet")
    rows = [ROW | {"messages": value} for value in (messages, json.dumps(messages))]
    for path in (tmp_path / "nested.parquet", jsonl(tmp_path, *rows)):
        assert all(json.loads(text) == messages for text in next(read_rollouts(path)).batch.messages)
    with pytest.raises(InputError, match="messages must be a JSON list"):
        next(read_rollouts(jsonl(tmp_path, ROW | {"messages": messages[0]})))
