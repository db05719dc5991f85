"""Under every published template, what trains is what it writes for the turn, or the row is refused.

The expected text of a turn is what TRL's version of the template marks as generated, and its expected context
is the published template's generation prompt. transformers renders both, without any code of megarl's.
"""

import itertools
import json
import re

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from megarl.chat.stop_tokens import read_stop_tokens
from megarl.config.schema.data import DataConfig
from megarl.data import Prompt
from megarl.errors import InputError
from megarl.models.registry import FAMILIES
from megarl.rollout.sft_checks import check_sft_rows
from megarl.rollout.sft_rows import SFTRowBuilder
from tests.support.published_templates import CASES, FOLDER, TEMPLATES, TOOLS, conversation

CALLS = CASES.keys() - {"no_call"}
TWO_CALLS = {"several_calls", "one_function_twice"}
# DeepSeek's earliest templates write a call only if the content is null, which megarl's messages never are.
WITHOUT_CALLS = (
    r"deepseekv3_v3|deepseek_r1.*|gemma3|llama3|llama3_1_v2|smollm2|smolvlm_v2|tinyllama|mistral(_v.)?"
    r"|qwen2(_base)?"
)
MISTRAL_WITH_CALLS = r"mistral_(7b_v0_3|nemo)"


def expected_refusal(name, case, thinking, has_system):
    """Returns the cause for which such a conversation is refused, or None if it must train."""

    def named(pattern):
        return re.fullmatch(pattern, name)

    drops_content = named(f"llama3_[12]|{MISTRAL_WITH_CALLS}") and case in CALLS
    causes = {
        "roles must alternate": name == "mistral_v3" and has_system,
        "content must be non-empty": name == "mistral_v2"
        and case in CALLS - {"call_with_text"}
        and not thinking,
        "leaves out the call of": (named(WITHOUT_CALLS) and case in CALLS)
        or (name == "gptoss" and case in TWO_CALLS),
        "leaves out its message with the role 'system'": named(MISTRAL_WITH_CALLS)
        and case in CALLS
        and has_system,
        "only supports single tool-calls": named("llama3_[12]") and case in TWO_CALLS,
        "both content and thinking": (name, case, thinking) == ("gptoss", "call_with_text", "thinking"),
        "leaves out a turn's content": drops_content and case == "call_with_text",
        "leaves out a turn's <think> block": drops_content and thinking == "tags",
        "not a JSON object": case == "broken_call"
        and not named(r"deepseekv3.*|qwen3(_v2|_vl|_(instruct|thinking)_2507.*)?"),
        "ends the thinking before a turn's <think> block": thinking == "tags"
        and (named("qwen3_8.*") or (named("deepseekv3_v[56]") and case in CALLS)),
    }
    return next((cause for cause, applies in causes.items() if applies), None)


def settings_for(thinking):
    """Thinking is on if the data have some. The date is fixed, or midnight could fail a test."""
    return {"enable_thinking": bool(thinking), "thinking": bool(thinking), "strftime_now": lambda _: "today"}


def trained_turns(builder, messages, tools):
    """Returns the decoded context and text of each run of tokens that train."""
    prompt = Prompt(messages, extra_info={"tools": tools})
    check_sft_rows(builder, [prompt])
    turns = []
    for row in map(builder.tokenize, builder.render(prompt)):
        ids = row.prompt_ids
        for trains, run in itertools.groupby(
            zip(row.response_ids, row.response_mask, strict=True), key=lambda token: token[1]
        ):
            run = [token for token, _ in run]
            if trains:
                turns.append(tuple(builder.chat.decode(part, special=True) for part in (ids, run)))
            ids = ids + run
    return turns


def expected_turns(template, messages, tools, thinking):
    marked = FOLDER / f"{template.name}_training.jinja"
    if not marked.exists():  # TRL has one for both revisions
        marked = FOLDER / marked.name.replace("_v2", "")
    settings = settings_for(thinking) | {"tools": tools, "bos_token": template.bos}
    settings["eos_token"] = template.stops[0]
    for index in (i for i, message in enumerate(messages) if message["role"] == "assistant"):
        history = messages[:index]
        if template.model_type.startswith("deepseek_v3"):
            history = list(map(with_arguments_as_text, history))
        [context], _ = render_jinja_template(
            [history], chat_template=template.source, add_generation_prompt=True, **settings
        )
        [whole], [spans] = render_jinja_template(
            [messages[: index + 1]],
            chat_template=marked.read_text(),
            return_assistant_tokens_mask=True,
            **settings,
        )
        text = whole[slice(*spans[-1])].removesuffix("\n")  # the model stops before this line break
        yield where_trl_differs(template.name, messages[index], thinking, context, text)


def where_trl_differs(name, turn, thinking, context, text):
    if name in ("deepseekv3", "deepseek_r1_distill") and not thinking:
        context = context.removesuffix("<think>\n")  # they ask for thinking, but write this turn without
    if name in ("deepseekv3_v5", "deepseekv3_v6") and context.endswith("<think>"):
        text = text.removeprefix("<think>\n")  # TRL repeats the prompt's tag
    if name == "qwen3_thinking_2507" and not thinking:
        text = "\n" + text  # the prompt ends after the first of two line breaks, and TRL marks neither
    for call in turn.get("tool_calls", ()):
        if isinstance(broken := call["function"]["arguments"], str):  # TRL quotes what DeepSeek's leave as is
            text = text.replace(json.dumps(broken, ensure_ascii=False), broken)
    return context, text


def with_arguments_as_text(message):
    message = json.loads(json.dumps(message))
    for function in (call["function"] for call in message.get("tool_calls", ())):
        if isinstance(function["arguments"], dict):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    return message


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_what_trains_is_what_the_template_writes_or_the_row_is_refused(tmp_path, template):
    template.save_tokenizer(tmp_path)
    for thinking in dict.fromkeys([None, "tags", template.thinking_field]):
        builder = SFTRowBuilder(tmp_path, DataConfig(chat_template_args=settings_for(thinking)))
        for case, seed in itertools.product(CASES, (0, 1)):
            messages, tools = conversation(case, seed, thinking), TOOLS if case in CALLS else None
            cause = expected_refusal(template.name, case, thinking, messages[0]["role"] == "system")
            try:
                turns = trained_turns(builder, messages, tools)
            except InputError as error:
                assert cause and cause in str(error), (case, seed, thinking)
                continue
            assert cause is None, (case, seed, thinking)
            assert turns == list(expected_turns(template, messages, tools, thinking)), (case, seed, thinking)
            assert all(text.endswith(template.stops) for _, text in turns)


def test_every_family_has_a_template():
    def files(model_types):
        return {FAMILIES[model_type].partition(":")[0] for model_type in model_types}

    others = {"kimi_k25", "minimax_m2", "gemma4"}  # TRL lacks two, and the last has test_gemma4_template.py
    assert files(template.model_type for template in TEMPLATES.values()) == files(FAMILIES) - others


@pytest.mark.parametrize("template", TEMPLATES.values(), ids=TEMPLATES)
def test_a_base_model_stops_on_the_token_that_its_turns_train_to_end_with(tmp_path, template):
    builder = SFTRowBuilder(template.save_tokenizer(tmp_path, ["<|base_eos|>"]), DataConfig())
    stop_ids = read_stop_tokens(tmp_path, builder.chat).ids
    stops = {builder.chat.decode([token], special=True) for token in stop_ids}
    assert stops <= {"<|base_eos|>", *template.stops}
    case = "no_call" if re.fullmatch(WITHOUT_CALLS, template.name) else "one_call"
    for _, text in trained_turns(builder, conversation(case, 0), TOOLS):
        [stop] = re.findall("|".join(map(re.escape, stops)), text)
        assert text.endswith(stop)


QUESTION = {"role": "user", "content": "Is it?"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {}}}
CALLED = {"role": "assistant", "content": "", "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "no"}
ANSWER = {"role": "assistant", "content": "No."}
THOUGHT = ANSWER | {"reasoning_content": "Hm."}
GPT_OSS_CALL = (
    "<|channel|>analysis<|message|>Hm.<|end|>"
    "<|start|>assistant to=functions.f<|channel|>commentary json<|message|>{}<|call|>"
)
GPT_OSS_ANSWER = "<|channel|>final<|message|>No.<|return|>"


@pytest.mark.parametrize(
    ("name", "turns", "end_of_context", "trained"),
    [
        (
            "gptoss",
            [CALLED | {"content": "Hm."}, RESULT, ANSWER],
            "assistant",
            [GPT_OSS_CALL, GPT_OSS_ANSWER],
        ),
        (
            "gptoss",
            [CALLED | {"thinking": "Hm."}, RESULT, ANSWER],
            "assistant",
            [GPT_OSS_CALL, GPT_OSS_ANSWER],
        ),
        ("gptoss", [ANSWER | {"tool_calls": []}], "assistant", [GPT_OSS_ANSWER]),
        # Text after a call, with no result between them.
        ("gptoss", [CALLED | {"thinking": "Hm."}, ANSWER], "assistant", [GPT_OSS_CALL, GPT_OSS_ANSWER]),
        (
            "qwen3",
            [CALLED, ANSWER],
            "assistant\n",
            [
                '<think>\n\n</think>\n\n<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call><|im_end|>',
                "<think>\n\n</think>\n\nNo.<|im_end|>",
            ],
        ),
        # The turn thinks though the template's default is not to, or the other way round.
        ("qwen3_5_nothink", [THOUGHT], "assistant\n<think>\n", ["Hm.\n</think>\n\nNo.<|im_end|>"]),
        ("glm4_7", [ANSWER], "<|assistant|></think>", ["No.<|user|>"]),
    ],
)
def test_turns_written_out_in_full(tmp_path, name, turns, end_of_context, trained):
    builder = SFTRowBuilder(TEMPLATES[name].save_tokenizer(tmp_path), DataConfig())
    contexts, texts = zip(*trained_turns(builder, [QUESTION, *turns], None), strict=True)
    assert list(texts) == trained and all(context.endswith(end_of_context) for context in contexts)


@pytest.mark.parametrize(
    ("name", "fine", "lossy", "cause"),
    [
        ("gptoss", CALLED, CALLED | {"tool_calls": [CALL, CALL]}, "leaves out the call of 'f'"),
        (
            "llama3_1",
            CALLED,
            CALLED | {"content": "name"},
            "leaves out a turn's content",
        ),  # a word of the call
        (
            "qwen3",
            ANSWER | {"content": "<think>a</think>b"},
            ANSWER | {"content": "<think>a</think>b</think>c"},
            "leaves out a turn's <think> block",
        ),
    ],
)
def test_one_row_that_would_lose_a_part_is_found_among_others(tmp_path, name, fine, lossy, cause):
    builder = SFTRowBuilder(TEMPLATES[name].save_tokenizer(tmp_path), DataConfig())
    prompts = [Prompt([QUESTION, turn], index=i) for i, turn in enumerate([fine, fine, lossy, fine])]
    check_sft_rows(builder, prompts[:2])
    with pytest.raises(InputError, match=cause) as error:
        check_sft_rows(builder, prompts)
    assert "prompt 2" in str(error.value)
