"""The parts of parsing that need no chat template. `test_agent_conformance` has the published ones."""

import asyncio
import itertools
from typing import Literal

import pydantic
import pytest

from megarl.config import load_config
from megarl.config.schema.data import DataConfig
from megarl.data import Prompt
from megarl.errors import InputError
from megarl.rollout.groups import GroupSampler
from megarl.rollout.parser import turn_parser
from megarl.rollout.parser.harmony import read_harmony
from megarl.rollout.parser.raw_arguments import typed_value
from megarl.rollout.parser.turn_parts import TurnParts
from tests.support.published_templates import TOOLS
from tests.support.scripted_model import PLAIN, ScriptedEngine, save_tokenizer

NEXT_MESSAGE = "<|end|><|start|>assistant"


def harmony(text, tools=TOOLS):
    parts = TurnParts(tools)
    read_harmony(text, parts)
    return parts.reasoning, parts.content, parts.calls, parts.broken_calls


def test_every_legal_header_of_a_gpt_oss_call_is_read():
    for thinks, channel, recipient_first, content_type in itertools.product(
        (False, True),
        ("<|channel|>commentary", "<|channel|>analysis"),
        (False, True),
        ("", " json", " <|constrain|>json", "<|constrain|>json", " <|constrain|> json"),
    ):
        recipient = " to=functions.look_up"
        header = (recipient + channel if recipient_first else channel + recipient) + content_type
        before = f"<|channel|>analysis<|message|>Hm.{NEXT_MESSAGE}" if thinks else ""
        read = harmony(before + header + '<|message|>{"query": "3.10"}')
        assert read == ("Hm." if thinks else "", "", [("look_up", {"query": "3.10"})], 0), header


def test_gpt_oss_has_its_preamble_and_its_answer_as_content():
    messages = [("analysis", "a"), ("commentary", "b"), ("analysis", "c"), ("final", "d")]
    text = NEXT_MESSAGE.join(f"<|channel|>{channel}<|message|>{body}" for channel, body in messages)
    assert harmony(text) == ("a\nc", "b\nd", [], 0)


@pytest.mark.parametrize(
    "text",
    [
        "<|channel|>analysis to=python code<|message|>print(1)",
        "<|channel|>commentary to=functions.look_up json<|message|>{oops",
        "<|channel|>commentary to=functions.look_up json<|message|>[1]",
        " to=functions.look_up<|channel|>comment",
    ],
)
def test_a_broken_call_of_gpt_oss_stays_whole_in_the_content(text):
    assert harmony(text) == ("", text, [], 1)
    assert harmony(text, tools=[]) == ("", text, [], 0)


type Version = Literal["3.10", "3.11"]  # pydantic writes it as a $ref


@pytest.mark.parametrize(
    ("annotation", "text", "value"),
    [
        (str, "null", "null"),
        (str | None, "null", None),
        (str | None, "None", None),  # as Qwen3.5's template writes it
        (str | None, "3.10", "3.10"),
        (str | int, "3", 3),
        (str | int, "3.10", "3.10"),
        (Version, "3.10", "3.10"),
        (Version | None, "3.10", "3.10"),
        (Literal["1", 2.5], "true", "true"),
        (float, "3.10", 3.1),
        (int, "3 # or 4", "3 # or 4"),
        (bool, "True", True),
        (bool, "maybe", "maybe"),
        (list[str], "['a', \"b\"]", ["a", "b"]),
        (object, "[1]", [1]),
        (object, "inf", "inf"),
    ],
)
def test_an_argument_without_quotes_gets_its_type_from_the_schema(annotation, text, value):
    parameters = pydantic.create_model("Arguments", a=annotation).model_json_schema()
    read = typed_value(text, parameters["properties"]["a"], parameters)
    assert (read, type(read)) == (value, type(value))


@pytest.mark.slow  # importing SGLang takes a while
def test_an_unknown_parser_is_refused(tmp_path):
    from megarl.rollout.parser.parser_host import ParserHost

    with pytest.raises(InputError, match=r"rollout\.tool_call_parser: .* did you mean hermes"):
        ParserHost(save_tokenizer(tmp_path, PLAIN), DataConfig(), "hermez", None)


@pytest.mark.slow  # importing SGLang takes a while
def test_a_turn_that_times_out_in_the_parser_is_plain_text_and_fails_no_other_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(turn_parser, "_TIMEOUT_SECONDS", 3)
    config = load_config("cpu/agent", [f"model.path={save_tokenizer(tmp_path, PLAIN)}"]).for_task("products")
    config = config.updated({"rollout.max_new_tokens": 999})
    prompt = Prompt([{"role": "user", "content": "What is 12 * 13?"}], "156")
    engines = [
        ScriptedEngine("[multiply(a=12, b=13)]</s>", "It is 156.</s>"),
        ScriptedEngine("[f(" + "a=1, " * 60 + "</s>"),
    ]

    async def sample():
        sampler = GroupSampler(config, 999)
        try:
            return await asyncio.gather(*(sampler.run_group(prompt, 0, 1, engine) for engine in engines))
        finally:
            await sampler.close()

    well_formed, looping = asyncio.run(sample())
    assert (well_formed.reward.tolist(), looping.reward.tolist()) == ([1], [0])
    assert "Result: 156" in well_formed.response_text[0] and len(engines[1].requests) == 1
