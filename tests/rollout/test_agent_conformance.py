"""Agents and environments under the chat templates that models were published with.

The engine is scripted: it samples a turn as transformers renders it with the template. The endpoint and the
parsers are real.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import random
import re
from types import SimpleNamespace

import anthropic
import openai
import pytest

from megarl.data import Prompt
from megarl.errors import InputError
from megarl.rollout.parser import turn_parser
from megarl.rollout.turns import EnvironmentRunner
from tests.support.protocol_chats import PROTOCOLS
from tests.support.published_models import CALLS_WITHOUT_CONTENT, QUESTION, PublishedModels, Refused
from tests.support.published_templates import CASES, STRINGS, TEMPLATES, TOOLS, conversation

pytestmark = pytest.mark.xdist_group("agent_conformance")  # one import of SGLang serves all

# These have no role for a tool's result, so such a message is refused. A user's message can carry the result.
NO_TOOL_ROLE = {
    "gemma3": "roles must alternate",
    "mistral": "roles must alternate",
    "mistral_v2": "Unexpected role 'tool'",
    "mistral_v3": "roles must alternate",
    "tinyllama": "leaves out its message with the role 'tool'",
}
# These write no calls, so a call is read in Hermes' format.
NO_CALL_FORMAT = [*NO_TOOL_ROLE, "llama3", "llama3_1_v2", "qwen2", "qwen2_base", "smollm2", "smolvlm_v2"]
WITH_CALLS = [name for name in TEMPLATES if name not in NO_CALL_FORMAT]
# These never show the model its tools, so a request with tools is refused unless a system message names them.
IGNORES_TOOLS = [*NO_CALL_FORMAT, *(name for name in TEMPLATES if name.startswith("deepseek"))]
ONE_OF_EACH_FORMAT = ["deepseekv3_v5", "glm4moe", "gptoss", "llama3_1", "mistral_nemo", "qwen3", "qwen3_6"]
ONE_CALL_A_TURN = ["gptoss", "llama3_1", "llama3_2"]
CALLS_IN_ONE_LIST = ["mistral_7b_v0_3", "mistral_nemo"]

MARK = re.compile(r"#\d{6}")  # each text of a conversation ends in one
HARD_STRINGS = [
    *STRINGS,
    *["", " padded ", "\nline\n", "None", "True", "1e5", "[1, 2]", '"quoted"', "'single'", "\\n", "C:\\new"],
    *["}]", "it's", "<think>", "</think>", "<tool_call>x</tool_call>", "```json\n{}\n```", "\t\r\u2028"],
]


def call(name, **arguments):
    return {"id": "call00000", "type": "function", "function": {"name": name, "arguments": arguments}}


def calling(*calls, content=""):
    return {"role": "assistant", "content": content, "tool_calls": list(calls)}


def names_and_arguments(message):
    """As JSON, in which 1 differs from true and from 1.0."""
    functions = [each["function"] for each in message.get("tool_calls") or ()]
    read = [(f["name"], json.loads(a) if isinstance(a := f["arguments"], str) else a) for f in functions]
    return [json.dumps(each, ensure_ascii=False) for each in read]


def results_for(message):
    calls = message.get("tool_calls") or ()
    results = [{"role": "tool", "tool_call_id": c["id"], "content": f"result {c['id']}"} for c in calls]
    return results or [{"role": "user", "content": "Go on."}]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    async def start():
        return PublishedModels(tmp_path_factory.mktemp("models"))

    with asyncio.Runner() as runner, pytest.MonkeyPatch.context() as patch:
        models = runner.run(start())
        models.run = runner.run
        patch.setattr(turn_parser, "ProcessPool", models.parsers.borrow)
        yield models
        runner.run(models.close())


def on_loop(test):
    @functools.wraps(test)
    def run(models, **arguments):
        models.run(test(models, **arguments))

    return run


async def round_trip(model, text, end):
    """Returns the reply for a sampled turn, having checked that nothing is lost and that it is taken back."""
    answer = "".join(model.write({"role": "assistant", "content": "Done."}))
    async with model.episode() as episode:
        reply = await episode.ask(model.opening, text + end)
        assert sorted(MARK.findall(json.dumps(reply))) == sorted(MARK.findall(text)), (text, reply)
        history = [*model.opening, reply, *results_for(reply)]
        await episode.ask(history, answer)
        assert episode.trained == [text + end + answer]
        # An agent may also edit its history. The template must then write the reply, in a new row.
        edited = [
            *model.opening[:-1],
            {"role": "user", "content": "In short?"},
            *history[len(model.opening) :],
        ]
        await episode.ask(edited, answer)
        assert episode.trained == [text + end + answer, answer]
    return reply


@pytest.mark.parametrize("name", WITH_CALLS)
@on_loop
async def test_a_conversation_is_read_back_as_the_template_writes_it_and_trains_in_one_row(models, name):
    model = await models.get(name)
    cases = [case for case in CASES if case != "broken_call"]
    cases = [case for case in cases if len(CASES[case]) < 2 or name not in ONE_CALL_A_TURN]
    for seed, case in enumerate(cases * 2):
        thinks = seed >= len(cases) and not (name == "gptoss" and case == "call_with_text")  # it refuses both
        messages = conversation(case, 2 * seed, model.template.thinking_field if thinks else None)
        history, sampled = model.opening[:-1], ""
        async with model.episode() as episode:
            for message in messages:
                if message["role"] != "assistant":
                    history.append(message)
                    continue
                text, end = model.write(message)
                reply = await episode.ask(history, text + end)
                assert names_and_arguments(reply) == names_and_arguments(message), text
                check_text(name, message, text, reply)
                history.append(reply)
                sampled += text + end
            assert episode.trained == [sampled]


def check_text(name, message, sampled, reply):
    """The reply has the content and the thinking that the template wrote, without any markup."""
    thinking = message.get("reasoning_content") or message.get("thinking") or ""
    thinking, content = (
        text if text and MARK.search(text)[0] in sampled else "" for text in (thinking, message["content"])
    )
    if name == "gptoss" and "tool_calls" in message:
        thinking, content = thinking or content, ""  # its template writes both as analysis
    assert (reply.get("reasoning_content") or "").strip() == thinking, sampled
    assert (reply["content"] or "").strip() == content, sampled


@pytest.mark.parametrize("name", WITH_CALLS)
@on_loop
async def test_the_model_reads_results_and_questions_as_the_template_writes_them(models, name):
    model = await models.get(name)
    calls = [call("look_up", query="q", limit=limit) for limit in (1, 2)]
    turns = [{"role": "assistant", "content": "So."}, calling(calls[0]), calling(*calls)]
    for message in turns[:2] if name in ONE_CALL_A_TURN else turns:
        text, end = model.write(message)
        async with model.episode() as episode:
            reply = await episode.ask(model.opening, text + end)
            prompt = episode.last_input
            await episode.ask([*model.opening, reply, *results_for(reply)], text + end)
        observation = episode.last_input.removeprefix(prompt + text + end)
        written = model.render([QUESTION, message, *results_for(reply)], prompt=True)
        # Mistral's templates move the tools to the last question, but the row has them already.
        written = re.sub(r"\[AVAILABLE_TOOLS\].*\[/AVAILABLE_TOOLS\]", "", written)
        if name in CALLS_WITHOUT_CONTENT and message == turns[1]:
            end = ""  # see `write`
        assert written.endswith(text[-3:] + end.replace("<|return|>", "<|end|>") + observation)


@pytest.mark.parametrize("name", WITH_CALLS)
@on_loop
async def test_a_string_argument_is_verbatim(models, name):
    model = await models.get(name)
    for string in HARD_STRINGS:
        arguments = {"text": string, "pinned": False, "tags": [string, {"a": [None, 1.5]}]}
        turn = await model.parse("".join(model.write(calling(call("write_note", **arguments)))))
        assert [(c.name, c.arguments) for c in turn.calls] == [("write_note", arguments)], turn
        assert (turn.content, turn.reasoning.strip(), turn.broken_calls) == ("", "", 0)


@pytest.mark.parametrize("name", WITH_CALLS)
@on_loop
async def test_a_broken_call_and_text_after_a_call_stay_in_the_content(models, name):
    model = await models.get(name)
    good, other = call("look_up", query="#000001", limit=1), call("look_up", query="#000002", limit=2)
    first, end = model.write(calling(good))
    if name == "gptoss":
        second = "<|end|><|start|>assistant" + model.write(calling(other))[0]
        both, after = first + second, "<|end|><|start|>assistant<|channel|>final<|message|>So #000003"
    else:
        both = "; ".join([first, model.write(calling(other))[0]])
        both = both if name in ONE_CALL_A_TURN else model.write(calling(good, other))[0]
        after = "So #000003"
    cut_short = both[: both.index("#000002") + len("#000002")]
    unknown_tool = "look_at".join(both.rsplit("look_up", 1))
    kept = [] if name in CALLS_IN_ONE_LIST else [good]
    for text, calls, broken_calls in [
        (first + after, [good], 0),
        (cut_short + after, kept, 1),
        (unknown_tool + after, kept, 1),
        (both + after, *(([good], 1) if name in ONE_CALL_A_TURN else ([good, other], 0))),
    ]:
        reply = await round_trip(model, text, end)
        assert names_and_arguments(reply) == names_and_arguments(calling(*calls)), text
        assert reply["content"].endswith("So #000003") and (broken_calls or reply["content"] == "So #000003")
        assert (await model.parse(text + end)).broken_calls == broken_calls


@pytest.mark.parametrize("name", WITH_CALLS)
@on_loop
async def test_a_damaged_turn_loses_nothing_and_is_accepted_back(models, name):
    model = await models.get(name)
    choose = random.Random(name)
    for seed in range(8):
        case = "one_call" if name in ONE_CALL_A_TURN else "several_calls"
        message = conversation(case, 2 * seed, model.template.thinking_field)[1]
        for number, each in enumerate(message["tool_calls"]):
            arguments = each["function"]["arguments"]
            arguments[next(iter(arguments))] += f" #{number:06}"
        text, end = model.write(message)
        pieces = re.findall(r'<[^<>\s]+>|"call\d+"|#\d+|\w+|.', text, re.DOTALL)
        start = choose.randrange(len(pieces))
        stop = start + choose.choice([1, 1, 2, 5, 999])
        pieces[start:stop] = choose.choice([[], [" #999999 "], [*pieces[start:stop], " #999999 "]])
        await round_trip(model, "".join(pieces), end)


@pytest.mark.parametrize("name", TEMPLATES)
@on_loop
async def test_tools_are_refused_only_if_the_model_would_not_see_them(models, name):
    model = await models.get(name)
    refusal = pytest.raises(Refused, match="the chat template ignores tools")
    async with model.episode() as episode:
        with refusal if name in IGNORES_TOOLS else contextlib.nullcontext():
            await episode.ask([QUESTION], "".join(model.write({"role": "assistant", "content": "So."})))


@pytest.mark.parametrize("name", NO_CALL_FORMAT)
@on_loop
async def test_a_template_without_a_format_for_calls_gets_that_of_hermes(models, name):
    model = await models.get(name)
    text = '<tool_call>{"name": "look_up", "arguments": {"query": "3.10"}}</tool_call>So.'
    turn = text + model.write({"role": "assistant", "content": "So."})[1]
    question = {"role": "user", "content": f"You may call {json.dumps(TOOLS)}"}
    async with model.episode() as episode:
        reply = await episode.ask([question], turn)
        assert names_and_arguments(reply) == ['["look_up", {"query": "3.10"}]'] and reply["content"] == "So."
        results = results_for(reply)
        if name in NO_TOOL_ROLE:
            with pytest.raises(Refused, match=NO_TOOL_ROLE[name]):
                await episode.ask([question, reply, *results], turn)
            results = [{"role": "user", "content": results[0]["content"]}]
        await episode.ask([question, reply, *results], turn)
        assert episode.trained == [turn + turn] and results[0]["content"] in episode.last_input


@pytest.mark.parametrize("name", ONE_OF_EACH_FORMAT)
@on_loop
async def test_every_protocols_client_sends_back_calls_and_broken_calls_into_the_same_row(models, name):
    model = await models.get(name)
    thinking = {model.template.thinking_field or "unread": "Hm."}
    text, end = model.write(calling(call("multiply", b=5, a=7)) | thinking)
    answer = "".join(model.write({"role": "assistant", "content": "35"} | thinking))
    turns = [text + end, text.replace("multiply", "divide") + end, answer]
    rows = set()
    async with (
        openai.AsyncOpenAI(base_url=model.endpoint.url, api_key="none") as openais,
        anthropic.AsyncAnthropic(base_url=model.endpoint.url, api_key="none") as anthropics,
    ):
        for protocol, stream in itertools.product(PROTOCOLS.values(), (False, True)):
            async with model.episode() as episode:
                clients = SimpleNamespace(
                    client=openais.with_options(api_key=episode.key),
                    anthropic=anthropics.with_options(api_key=episode.key),
                )
                chat = protocol(clients, stream=stream, system="You may multiply.", tools=True)
                episode.next_turn = turns[0]
                assert (await chat.add("user", "7 * 5?").turn()).calls == ({"b": 5, "a": 7},)
                chat.add_results("35")
                episode.next_turn = turns[1]
                assert "divide" in (await chat.turn()).text
                episode.next_turn = turns[2]
                assert (await chat.add("user", "No such tool.").turn()).text.strip() == "35"
            assert episode.trained == ["".join(turns)]
            rows.add(re.sub(r'"call_id": "\w+"', "", episode.last_input))  # Mistral's template shows it
    assert len(rows) == 1


@pytest.mark.parametrize("name", ONE_OF_EACH_FORMAT)
@on_loop
async def test_an_environment_gets_the_same_calls_and_answers_them_in_the_same_row(models, name):
    rollout = {"agent": None, "environment": "tests.support.echoing_environment:EchoingEnvironment"}
    model = await models.get(name, rollout=rollout)
    turns = [calling(call("look_up", query="3.10", limit=7)), {"role": "assistant", "content": "So."}]
    texts = ["".join(model.write(turn)) for turn in turns]
    script = iter(texts)

    async def generate(input_ids, max_tokens, stop=(), images=()):
        return model.completion(next(script))

    runner = EnvironmentRunner(model.context)
    try:
        result = await runner.run_episode(
            Prompt(model.opening, ""), [0], generate, lambda episode: asyncio.sleep(0, episode)
        )
    finally:
        await runner.close()
    assert not result.score.error and model.trained(result.rows) == ["".join(texts)]
    assert "look_up got ['3.10', 7]" in model.context.chat.decode(result.rows[0].response_ids)


@on_loop
async def test_calls_in_the_formats_of_kimi_and_of_newer_mistrals_are_read(models):
    def kimi(name, arguments):
        return (
            f"<|tool_call_begin|>functions.{name}:0<|tool_call_argument_begin|>{arguments}<|tool_call_end|>"
        )

    def mistral(name, arguments):
        return f"[TOOL_CALLS]{name}[ARGS]{arguments}"

    section = "<|tool_calls_section_begin|>{}<|tool_calls_section_end|>"
    for name, write, around in [("kimi_k2", kimi, section), ("mistral", mistral, "{}")]:
        model = await models.get("smollm2", rollout={"tool_call_parser": name})
        good, broken = write("look_up", '{"query": "a}"}'), write("look_up", '{"query": }')
        turn = await model.parse("Now " + around.format(good + broken + good) + " so.<|im_end|>")
        assert [(c.name, c.arguments) for c in turn.calls] == [("look_up", {"query": "a}"})] * 2
        assert (turn.content, turn.broken_calls) == (f"Now\n{broken}\nso.", 1)


@pytest.mark.parametrize(
    ("parser", "text"),
    [
        ("hermes", '<tool_call>{"name": "look_up", "args": {"query": "a"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "look_up", "arguments": {"limit": NaN}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "look_up", "arguments": {"query": "\\ud83d"}}</tool_call>'),
        ("hermes", '<tool_call>{"name": "look_up", "arguments": {"query": "\\<"}}</tool_call>'),
        ("glm45", "<tool_call>look_up\n<arg_key>query</arg_key>\n<arg_value>a\n</tool_call>"),
        (
            "glm47",
            "<tool_call>look_up" + "<arg_key>query</arg_key><arg_value>a</arg_value>" * 2 + "</tool_call>",
        ),
        ("qwen3_coder", "<tool_call>\n<function=look_up>\n<parameter=query>\na\n</parameter>\n"),
        ("llama3", '<|python_tag|>brave_search.call(query="a")'),
        ("pythonic", "[look_up(query='a'), look_up(query=b)]"),
    ],
)
@on_loop
async def test_a_call_that_sglang_would_read_only_in_part_is_broken(models, parser, text):
    model = await models.get("smollm2", rollout={"tool_call_parser": parser})
    turn = await model.parse(text + "<|im_end|>")
    assert (turn.calls, turn.content, turn.broken_calls) == ([], text, 1)


@pytest.mark.parametrize(("name", "text"), [("llama3_1", '{"answer": 4}'), ("qwen3_5_nothink", "It is 4.")])
@on_loop
async def test_an_answer_is_neither_a_broken_call_nor_reasoning(models, name, text):
    model = await models.get(name)
    turn = await model.parse(text + model.template.stops[0])
    assert (turn.content, turn.reasoning, turn.broken_calls) == (text, "", 0)


@pytest.mark.parametrize("name", ["qwen3", "glm4moe", "qwen3_coder"])
@on_loop
async def test_a_stop_string_may_close_a_call(models, name):
    model = await models.get(name)
    text, _ = model.write(calling(call("look_up", query="a")))
    turn = await model.parse(text, stop_string="</tool_call>")
    assert [(c.name, c.arguments) for c in turn.calls] == [("look_up", {"query": "a"})]


@on_loop
async def test_a_template_whose_calls_no_parser_reads_is_refused_once_there_are_tools(models):
    source = (
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}"
        "RUN {{ c.function.name }} WITH {{ c.function.arguments.text }}{% endfor %}<|im_end|>{% endfor %}"
    )
    data, rollout = {"chat_template_args": {"chat_template": source}}, {"reasoning_parser": "qwen3"}
    model = await models.get("smollm2", data=data, rollout=rollout)
    assert (await model.parse("So.<|im_end|>", tools=[])).content == "So."
    with pytest.raises(InputError, match=r"none of SGLang's parsers reads .* 'RUN look_up WITH a b'"):
        await model.parse("So.<|im_end|>")


def test_a_named_parser_that_misreads_the_template_is_used_with_one_warning(models, caplog):
    model = models.run(models.get("glm4moe", rollout={"tool_call_parser": "hermes"}))
    for _ in range(2):
        turn = models.run(model.parse('<tool_call>{"name": "look_up", "arguments": {}}</tool_call><|user|>'))
        assert [each.name for each in turn.calls] == ["look_up"]
    (warning,) = caplog.messages
    assert "hermes does not read calls exactly as the chat template writes them" in warning
