"""Roles, tools, dates and the ends of turns, under templates of several shapes."""

import json
from datetime import date
from unittest import mock

import pytest

from megarl.chat import template as template_module
from megarl.chat.tokenizer import ChatTokenizer
from megarl.cli.data import data
from megarl.config.schema.data import DataConfig
from megarl.data import Prompt, load_prompts
from megarl.errors import InputError
from megarl.rollout.template_checks import check_chat_template
from tests.support.scripted_model import PLAIN, VOCAB, WITH_TOOLS, decode, save_tokenizer

BRANCHES = PLAIN.replace("in messages", "in messages if m.role in ['system', 'user', 'assistant']")
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}
CALLS = [{"id": "1", "type": "function", "function": {"name": "add", "arguments": '{"x":1}'}}]


@pytest.fixture
def chat(tmp_path):
    return lambda template, **options: ChatTokenizer(
        save_tokenizer(tmp_path, template), DataConfig(), **options
    )


def messages(*roles):
    return [{"role": role, "content": str(number)} for number, role in enumerate(roles)]


@pytest.mark.parametrize("template", [PLAIN, BRANCHES])
def test_other_names_for_a_role_reach_the_model(chat, template):
    text = chat(template).template.render(messages("developer", "human", "gpt", "User"), "")
    assert text == "<system>0</s><user>1</s><assistant>2</s><user>3</s><assistant>"


def test_a_role_that_the_template_knows_stays(chat):
    template = chat(BRANCHES.replace("'system'", "'developer'")).template
    assert template.render(messages("developer"), "").startswith("<developer>0")


@pytest.mark.parametrize(
    ("template", "roles", "lost"),
    [
        (BRANCHES, ["critic", "user"], "critic"),
        (
            PLAIN.replace("in messages", "in messages[:1] + messages[2:]"),
            ["user", "system", "user"],
            "system",
        ),
    ],
)
def test_a_row_whose_message_would_vanish_is_refused_at_the_start(tmp_path, template, roles, lost):
    prompts = [Prompt(messages("user")), Prompt(messages(*roles), data_source="quiz", index=1)]
    with pytest.raises(InputError, match=f"prompt 1 of quiz: .* the role '{lost}'"):
        check_chat_template(save_tokenizer(tmp_path, template), DataConfig(), prompts)


@pytest.mark.parametrize(
    "column",
    [[TOOL], [TOOL["function"]], json.dumps([TOOL]), [{"name": "add", "parameters": '{"type": "object"}'}]],
)
def test_a_column_of_tools_is_in_the_prompt(tmp_path, capsys, caplog, column):
    (tmp_path / "a.jsonl").write_text(json.dumps({"prompt": "ab", "tools": column}))
    data(
        str(tmp_path / "a.jsonl"),
        [f"model.path={save_tokenizer(tmp_path, WITH_TOOLS)}"],
        json=True,
        render=True,
    )
    (row,) = json.loads(capsys.readouterr().out)["rows"]
    assert (row["text"], row["tokens"]) == ("<system>add</s><user>ab</s><assistant>", 9)
    assert row["tools"] == [TOOL] and not caplog.messages


def test_tools_that_the_model_cannot_see_are_refused_by_file_and_line(tmp_path, caplog):
    def check(template, content, role="user", has_agent=False, **settings):
        prompt = [{"role": role, "content": content}, {"role": "user", "content": "q"}]
        rows = [{"prompt": "q"}, {"prompt": prompt, "tools": [TOOL]}]
        (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, rows)))
        config = DataConfig(**settings)
        prompts = load_prompts(["arithmetic:validation", str(tmp_path / "a.jsonl")], config)
        check_chat_template(save_tokenizer(tmp_path, template), config, prompts, has_agent=has_agent)

    for settings in ({}, {"chat_template": False}):
        with pytest.raises(InputError, match=r"a\.jsonl, line 3 has tools, but the chat template ignores"):
            check(PLAIN, "Please add 2 and 3.", **settings)
    check(WITH_TOOLS, "q")
    check(PLAIN, "q", has_agent=True)
    check(PLAIN, "You may call add(x, y).", role="system")
    check(PLAIN, f"<tools>{json.dumps(TOOL)}</tools>", chat_template=False)
    assert not caplog.messages
    check(PLAIN, "q", strict=False)
    assert "ignores tools" in caplog.text


def test_the_data_command_shows_the_text_and_the_lengths(tmp_path, capsys):
    data(
        "products:validation",
        [f"model.path={save_tokenizer(tmp_path, PLAIN)}", "data.max_prompt_tokens=5"],
        render=True,
    )
    out = capsys.readouterr().out
    assert "tokens: 19 to 19, median 19; 64 over data.max_prompt_tokens\n" in out
    assert out.count("text (19 tokens):\n  <user>What is") == 3
    with pytest.raises(InputError, match=r"--render: needs model\.path"):
        data("products:validation", render=True)


def test_a_run_has_one_date_even_if_it_is_resumed(chat, tmp_path):
    def on(day):
        return mock.patch.object(
            template_module, "date", mock.Mock(wraps=date, today=lambda: date(2030, 1, day))
        )

    def start():
        template = chat("{{ strftime_now('%d %b %H') }}", run_folder=str(tmp_path)).template
        return lambda: template.render(messages("user"), "")

    first = start()
    second = start()
    with on(1):
        assert first() == "01 Jan 00"
    with on(2):
        assert first() == second() == "01 Jan 00"


@pytest.mark.parametrize("written", ["c.function.arguments | tojson", "'' + c.function.arguments"])
def test_a_calls_arguments_come_as_the_template_wants_them(chat, written):
    template = chat(WITH_TOOLS.replace("c.function.arguments | tojson", written)).template
    text = template.render([{"role": "assistant", "content": "", "tool_calls": CALLS}], "")
    assert '"arguments":{"x":1}' in text.replace(" ", "")


@pytest.mark.parametrize(
    ("template", "end", "calls", "text"),
    [
        (WITH_TOOLS, "</s>", CALLS, "<tool>0</s><assistant>"),
        (WITH_TOOLS, "<eos2>", CALLS, "<tool>0</s><assistant>"),
        (WITH_TOOLS, None, CALLS, "</s><tool>0</s><assistant>"),
        (WITH_TOOLS.replace("</s>", "</s>."), "<eos2>", [], ".<tool>0</s>.<assistant>"),
        (PLAIN, "</s>", CALLS, "<tool>0</s><assistant>"),
        # As GLM's: nothing closes a turn, and the model's EOS opens the next.
        (WITH_TOOLS.replace("</s>", ""), "<tool>", CALLS, "0<assistant>"),
        (WITH_TOOLS.replace("</s>", ""), "<eos2>", CALLS, "<tool>0<assistant>"),
        # As gpt-oss's: a result needs the call before it.
        (
            "{{ messages[1].tool_calls[0].id[:0] if messages[2:] }}" + WITH_TOOLS,
            "</s>",
            CALLS,
            "<tool>0</s><assistant>",
        ),
    ],
)
def test_an_observation_does_not_repeat_the_turns_end_token(chat, template, end, calls, text):
    assert (
        decode(chat(template).encode_observation(messages("tool"), end and VOCAB.index(end), 99, calls))
        == text
    )


def test_a_huge_observation_is_not_tokenised_whole(chat):
    model = chat(PLAIN)
    with mock.patch.object(model, "encode", wraps=model.encode) as encode:
        assert model.encode_observation([{"role": "user", "content": "word " * 200_000}], None, 100) is None
    assert max(len(each.args[0]) for each in encode.call_args_list) < 2000
