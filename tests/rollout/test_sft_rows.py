"""Supervised rows: how they are read, and which of their tokens train."""

import json
import random

import pandas as pd
import pytest

from megarl.cli.data import data
from megarl.config.schema.data import DataConfig
from megarl.data import Prompt, dataset, load_prompts
from megarl.errors import InputError
from megarl.rollout.sft_checks import check_sft_rows
from megarl.rollout.sft_rows import SFTRowBuilder
from tests.support.scripted_model import PLAIN, VOCAB, WITH_TOOLS, decode, save_tokenizer

CALL = {"type": "function", "function": {"name": "add", "arguments": {"x": 1}}}
CALL_TEXT = '<tool_call>\n{"name": "add", "arguments": {"x": 1}}\n</tool_call>'
CUTS_EARLIER = PLAIN.replace("m.content", "m.content if loop.last else m.content.split('</think>')[-1]")


def conversation(*contents):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]


@pytest.fixture
def render_rows(tmp_path):
    """Gives a function that decodes each row of a conversation, with the tokens that train in brackets."""

    def render(template, messages, **settings):
        builder = SFTRowBuilder(save_tokenizer(tmp_path, template), DataConfig(**settings))
        check_sft_rows(builder, [Prompt(messages)])
        texts = []
        for row in map(builder.tokenize, builder.render(Prompt(messages))):
            tokens = zip(row.response_ids, row.response_mask, strict=True)
            response = "".join(f"[{decode([i])}]" if trains else decode([i]) for i, trains in tokens)
            texts.append(decode(row.prompt_ids) + response.replace("][", ""))
        return texts

    return render


@pytest.mark.parametrize(
    ("template", "rows"),
    [
        (PLAIN, ["<user>q</s><assistant>[x</s>]<user>r</s><assistant>[y</s>]"]),
        (PLAIN.replace("</s>", "</s>."), ["<user>q</s>.<assistant>[x</s>].<user>r</s>.<assistant>[y</s>]"]),
        # The end of a turn is not the tokenizer's EOS.
        (
            PLAIN.replace("</s>", "<eos2>"),
            ["<user>q<eos2><assistant>[x<eos2>]<user>r<eos2><assistant>[y<eos2>]"],
        ),
        # The generation prompt is always there, or never.
        (
            PLAIN.replace(" if add_generation_prompt", ""),
            ["<user>q</s><assistant>[x</s>]<user>r</s><assistant>[y</s>]"],
        ),
        (
            "{% for m in messages %}{{ '(%s)' % m.content if m.role == 'user' else m.content + '</s>' }}"
            "{% endfor %}",
            ["(q)[x</s>](r)[y</s>]"],
        ),
        # Nothing ends a turn, so the EOS must.
        (
            "{% for m in messages %}{{ m.role[0] }}:{{ m.content }} {% endfor %}"
            "{{ 'a:' if add_generation_prompt }}",
            ["u:q a:[x</s>]", "u:q a:x u:r a:[y</s>]"],
        ),
        # As GLM-5's: the model is asked to think, and a turn without thinking is written another way.
        (
            PLAIN.replace("<assistant>'", "<assistant>+'").replace(
                "{{ m.c", "{{ '-' if loop.index0 % 2 }}{{ m.c"
            ),
            ["<user>q</s><assistant>-[x</s>]<user>r</s><assistant>-[y</s>]"],
        ),
        # As Mistral's: a preamble stands only before a question that is still open.
        (
            PLAIN.replace("{{ m.content }}", "{{ '!' if loop.last and m.role == 'user' }}{{ m.content }}"),
            ["<user>!q</s><assistant>[x</s>]", "<user>q</s><assistant>x</s><user>!r</s><assistant>[y</s>]"],
        ),
    ],
)
def test_each_turn_trains_including_its_end_token(render_rows, template, rows):
    assert render_rows(template, conversation("q", "x", "r", "y")) == rows


def test_the_next_turns_opening_token_trains_if_the_model_stops_on_it(render_rows, tmp_path):
    stops = {"eos_token_id": [VOCAB.index(token) for token in ("</s>", "<user>", "<tool>")]}
    (tmp_path / "generation_config.json").write_text(json.dumps(stops))
    messages = [*conversation("q", "x", "r"), {"role": "assistant", "content": "", "tool_calls": [CALL]}]
    assert render_rows(WITH_TOOLS.replace("</s>", ""), messages) == [
        f"<user>q<assistant>[x<user>]r<assistant>[{CALL_TEXT}<tool>]"
    ]


@pytest.mark.parametrize(
    ("template", "settings", "first", "second"),
    [
        (CUTS_EARLIER, {}, "[<think>t</think>x</s>]", "[<think>u</think>y</s>]"),
        (WITH_TOOLS, {}, "[<think>t</think>x</s>]", "[<think>u</think>y</s>]"),  # it cuts the last turn's too
        (WITH_TOOLS, {"open_thinking": True}, "<think>[t</think>x</s>]", "<think>[u</think>y</s>]"),
    ],
)
def test_thinking_that_the_template_cuts_trains_in_a_row_of_its_own(
    render_rows, template, settings, first, second
):
    messages = conversation("q", "<think>t</think>x", "r", "<think>u</think>y")
    assert render_rows(template, messages, chat_template_args=settings) == [
        f"<user>q</s><assistant>{first}",
        f"<user>q</s><assistant>x</s><user>r</s><assistant>{second}",
    ]


def test_calls_train_and_their_results_do_not(render_rows):
    call = {"role": "assistant", "content": "", "tool_calls": [CALL]}
    messages = [
        *conversation("q"),
        call,
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "y"},
    ]
    assert render_rows(WITH_TOOLS, messages) == [
        f"<user>q</s><assistant>[{CALL_TEXT}</s>]<tool>2</s><assistant>[y</s>]"
    ]
    with pytest.raises(InputError, match="leaves out the call of 'add'"):
        render_rows(PLAIN, messages)


def test_without_a_template_a_token_that_straddles_the_border_trains(render_rows):
    assert render_rows(PLAIN, conversation("q", "x", "ra", "by</s>"), chat_template=False) == [
        "q[x</s>]r[aby</s>]"
    ]


def test_a_turn_with_a_weight_of_0_is_only_context(render_rows):
    messages = conversation("q", "x", "r", "y")
    messages[1]["weight"] = 0
    assert render_rows(PLAIN, messages) == ["<user>q</s><assistant>x</s><user>r</s><assistant>[y</s>]"]


@pytest.mark.parametrize("template", [PLAIN, CUTS_EARLIER, WITH_TOOLS])
def test_every_turn_trains_once_whatever_it_says(tmp_path, template):
    builder = SFTRowBuilder(save_tokenizer(tmp_path, template), DataConfig())
    choose = random.Random(0)
    pieces = ["a", "b", " ", "\n", "é", "🙂", "</s>", "<assistant>", "same", "{{"]
    for _ in range(50):
        contents = ["".join(choose.choices(pieces, k=choose.randint(0, 4))) for _ in range(6)]
        contents[1::2] = [choose.choice(["", "<think>t</think>"]) + text for text in contents[1::2]]
        rows = map(builder.tokenize, builder.render(Prompt(conversation(*contents))))
        trained = [
            i for r in rows for i, trains in zip(r.response_ids, r.response_mask, strict=True) if trains
        ]
        assert decode(trained) == "".join(f"{text}</s>" for text in contents[1::2])


def test_thinking_in_a_field_that_the_template_ignores_is_refused(tmp_path, caplog):
    messages = [*conversation("q"), {"role": "assistant", "content": "x", "reasoning_content": "hm"}]
    prompts = [Prompt(conversation("q", "x")), Prompt(messages, origin="a.jsonl, line 2")]
    with pytest.raises(InputError, match="line 2: the chat template leaves out a turn's reasoning_content"):
        check_sft_rows(SFTRowBuilder(save_tokenizer(tmp_path, PLAIN), DataConfig()), prompts)
    check_sft_rows(SFTRowBuilder(tmp_path, DataConfig(strict=False)), prompts)
    assert "leaves out a turn's reasoning_content" in caplog.text


def test_a_template_that_cuts_thinking_and_has_it_turned_off_is_followed_with_a_warning(tmp_path, caplog):
    template = WITH_TOOLS.replace("{{ m.content.", "{{ '<think></think>' if loop.index0 % 2 }}{{ m.content.")
    builder = SFTRowBuilder(
        save_tokenizer(tmp_path, template), DataConfig(chat_template_args={"enable_thinking": False})
    )
    prompt = Prompt(conversation("q", "<think>t</think>x"))
    check_sft_rows(builder, [Prompt(conversation("q", "x")), prompt])
    assert [text.trained for text in builder.render(prompt)] == [["x</s>"]]
    assert len(caplog.messages) == 1 and "leaves out a turn's <think> block" in caplog.text


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "q", "completion": "4"},
        {"question": "q", "answer": 4},
        {"prompt": conversation("q"), "completion": conversation("q", "4")[1:]},
        {"prompt": "q", "messages": conversation("q", "4"), "answer": "not this"},
        {"messages": [*conversation("q"), {"role": "gpt", "content": "4"}]},
    ],
)
def test_each_kind_of_row_is_read_from_each_format(tmp_path, row, suffix):
    table = pd.DataFrame([row])
    path = tmp_path / f"rows.{suffix}"
    if suffix.startswith("json"):
        table.to_json(path, orient="records", lines=suffix == "jsonl")
    else:
        getattr(table, f"to_{suffix}")(path, index=False)
    (prompt,) = load_prompts([str(path)], DataConfig(), supervised=True)
    assert prompt.messages == conversation("q", "4")


@pytest.mark.parametrize(
    ("row", "supervised", "message"),
    [
        ({"messages": conversation("q", "x", "r")}, True, "the assistant does not have the last turn"),
        ({"prompt": "q", "completion": " "}, True, "the completion is empty"),
        ({"prompt": "q", "completion": conversation("r")}, True, "must end with the assistant's turn"),
        ({"messages": conversation("q", "x")[1:]}, True, "no turn trains"),
        ({"messages": conversation("q", "x")}, False, "algorithm.objective=sft trains on such rows"),
    ],
)
def test_a_bad_row_is_refused_with_its_line(tmp_path, row, supervised, message):
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        load_prompts([str(tmp_path / "a.jsonl")], DataConfig(), supervised=supervised)


def test_a_large_data_set_reads_the_same_from_its_temporary_file(monkeypatch):
    in_memory = list(load_prompts(["arithmetic:train"], DataConfig(), supervised=True))
    monkeypatch.setattr(dataset, "_BYTES_IN_MEMORY", 500)
    on_disk = load_prompts(["arithmetic:train"], DataConfig(), supervised=True)
    assert list(on_disk) == in_memory and on_disk[-1] == in_memory[-1] and on_disk[3:9:2] == in_memory[3:9:2]


def test_the_data_command_shows_what_trains(tmp_path, capsys):
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": conversation("q", "t</think>x", "r", "y")}))
    settings = [f"model.path={save_tokenizer(tmp_path, CUTS_EARLIER)}", "algorithm.objective=sft"]
    data(str(tmp_path / "a.jsonl"), settings, render=True)
    assert (
        "12 tokens, of which the 2 in [[ ]] train):\n  "
        "<user>q</s><assistant>x</s><user>r</s><assistant>[[y</s>]]" in capsys.readouterr().out
    )
    data(str(tmp_path / "a.jsonl"), settings, json=True, render=True)
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert (row["trained"], row["trained_tokens"]) == (["t</think>x</s>", "y</s>"], 13)
    assert row["earlier_texts"] == ["<user>q</s><assistant>t</think>x</s>"]
