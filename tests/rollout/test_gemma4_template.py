"""Gemma 4's published template, which puts tool results inside the model's turn and thinking in a channel."""

import pytest

from megarl.chat.thinking import after_thinking
from megarl.chat.tokenizer import ChatTokenizer
from megarl.config.schema.data import DataConfig
from megarl.data import Prompt
from megarl.rollout.sft_rows import SFTRowBuilder
from tests.support.published_templates import TOOLS, PublishedTemplate

TEMPLATE = PublishedTemplate("gemma4_v10", "gemma4", "<bos>", ("<eos>", "<turn|>", "<|tool_response>"))
THINKING = DataConfig(chat_template_args={"enable_thinking": True})
CALL = {"id": "c0", "type": "function", "function": {"name": "look_up", "arguments": {"query": "q"}}}
CALL_TEXT = '<|tool_call>call:look_up{query:<|"|>q<|"|>}<tool_call|>'
RESULT = {"role": "tool", "tool_call_id": "c0", "content": "r"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return TEMPLATE.save_tokenizer(tmp_path_factory.mktemp("gemma4"))


@pytest.mark.parametrize(("ending", "answer"), [("<channel|>4<turn|>", "4"), ("", None)])
def test_only_what_follows_the_thinking_is_graded(folder, ending, answer):
    chat = ChatTokenizer(folder, THINKING)
    ids = chat.encode(f"<|channel>thought\nIt is 5?\n{ending}")
    assert after_thinking(chat.decode_with_tags(ids)) == answer


def test_sft_trains_the_call_and_the_answer_but_not_the_result(folder):
    messages = [
        {"role": "user", "content": "?"},
        {"role": "assistant", "content": "", "reasoning_content": "a", "tool_calls": [CALL]},
        RESULT,
        {"role": "assistant", "content": "c", "reasoning_content": "b"},
    ]
    [row] = SFTRowBuilder(folder, THINKING).render(Prompt(messages, extra_info={"tools": TOOLS}))
    assert row.trained == [
        f"<|channel>thought\na\n<channel|>{CALL_TEXT}<|tool_response>",
        "b\n<channel|>c<turn|>",
    ]


@pytest.mark.parametrize(
    ("message", "calls", "end", "expected"),
    [
        ({"role": "user", "content": "u"}, [], "<turn|>", "\n<|turn>user\nu<turn|>\n<|turn>model\n"),
        (
            RESULT,
            [CALL],
            "<|tool_response>",
            'response:look_up{value:<|"|>r<|"|>}<tool_response|><|channel>thought\n',
        ),
    ],
)
def test_an_observation_is_what_the_template_writes_after_the_turn(folder, message, calls, end, expected):
    chat = ChatTokenizer(folder, THINKING)
    ids = chat.encode_observation([message], chat.encode(end)[0], 1000, calls)
    assert chat.decode(ids, special=True) == expected


@pytest.mark.workers
def test_its_calls_are_read_only_by_a_parser_that_the_config_names(ray, folder):
    from megarl.rollout.parser.parser_host import ParserHost

    def parse(name):
        return ParserHost(folder, THINKING, name, None).parse("", CALL_TEXT, "", TOOLS)

    assert "look_up" in parse(None)[1]  # the example that the run's error shows
    parts, unreadable = parse("gemma4")
    assert parts.calls == [("look_up", {"query": "q"})] and unreadable is None
