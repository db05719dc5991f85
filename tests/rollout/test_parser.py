"""SGLang's parsers under models' own templates and the recipe's, with a token for each byte."""

import asyncio
import json
import re

import pytest
from tokenizers import Tokenizer

from megarl.chat.tokenizer import ChatTokenizer
from megarl.config import load_config
from megarl.config.schema.data import DataConfig
from megarl.data import Prompt
from megarl.envs.calculator_agent import CALL
from megarl.errors import InputError
from megarl.rollout import parser
from megarl.rollout.groups import GroupSampler
from tests.support.published_templates import TEMPLATES
from tests.support.scripted_model import PLAIN, TOKENIZER, ScriptedEngine, save_tokenizer

pytestmark = pytest.mark.slow  # importing SGLang takes a while

QWEN = "\n<|im_start|>user\n<tool_response>\n35\n</tool_response><|im_end|>\n<|im_start|>assistant\n"
LLAMA = '<|start_header_id|>ipython<|end_header_id|>\n\n"35"<|eot_id|><|start_header_id|>assistant'
GPT_OSS = '<|start|>functions.multiply to=assistant<|channel|>commentary<|message|>"35"<|end|>'
DEEPSEEK = "<｜tool▁outputs▁begin｜><｜tool▁output▁begin｜>35"  # noqa: RUF001


@pytest.mark.parametrize(
    ("name", "end_of_call", "parsers", "after_call"),
    [
        ("qwen2_5", "<|im_end|>", "hermes None", QWEN),
        ("qwen3", "<|im_end|>", "qwen qwen3", QWEN),
        ("qwen3_5_think", "<|im_end|>", "qwen3_coder qwen3", QWEN + "<think>\n"),
        ("llama3_1", "<|eom_id|>", "llama3 None", LLAMA),
        ("gptoss", "<|call|>", "gpt-oss gpt-oss", GPT_OSS),
        ("glm4moe", "<|observation|>", "glm45 glm45", "\n<tool_response>\n35\n</tool_response><|assistant|>"),
        ("deepseekv3", "<｜end▁of▁sentence｜>", "deepseekv3 deepseek-r1", DEEPSEEK),  # noqa: RUF001
    ],
)
def test_parsers_are_chosen_and_tool_results_encoded_for_published_templates(
    tmp_path, capsys, name, end_of_call, parsers, after_call
):
    from megarl.rollout.parser_host import ParserHost

    template = TEMPLATES[name].source
    tokenizer = Tokenizer.from_str(TOKENIZER.to_str())
    tokenizer.add_special_tokens([end_of_call, *re.findall(r"<[|\uff5c][\w▁]+[|\uff5c]>", template)])
    tokenizer.add_tokens(re.findall(r"</?(?:tool_call|think|arg_key|arg_value)>", template))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    eos = "<|eot_id|>" if name == "llama3_1" else end_of_call
    settings = {"eos_token": eos, "bos_token": "<s>", "chat_template": template}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))

    ParserHost(tmp_path, DataConfig(), None, None)
    assert "{} for tool calls, {} for reasoning".format(*parsers.split()) in capsys.readouterr().out
    chat = ChatTokenizer(tmp_path, DataConfig())
    result = {"role": "tool", "tool_call_id": CALL["id"], "content": "35"}
    ids = chat.encode_observation([result], chat.encode(end_of_call)[0], 999, [CALL])
    assert chat.decode(ids, special=True).startswith(after_call)


def test_an_unknown_parser_is_refused(tmp_path):
    from megarl.rollout.parser_host import ParserHost

    with pytest.raises(InputError, match=r"rollout\.tool_call_parser: .* did you mean hermes"):
        ParserHost(save_tokenizer(tmp_path, PLAIN), DataConfig(), "hermez", None)


def test_a_turn_that_times_out_in_the_parser_is_plain_text_and_fails_no_other_episode(tmp_path, monkeypatch):
    monkeypatch.setattr(parser, "_TIMEOUT_SECONDS", 3)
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
