"""Chat completions, Responses and Messages, through their real clients. The engine is scripted."""

import asyncio
import copy
import json
import random

import aiohttp
import anthropic
import openai
import pytest
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from megarl.errors import RunError
from megarl.rollout.agents import keep_alive, turn_matching
from megarl.rollout.agents.protocols import anthropic_messages, chat_completions, responses
from tests.support.agent_endpoint import assistant, on_loop, user
from tests.support.protocol_chats import ABOUT, CHATS, PROTOCOLS, SCHEMA, Turn
from tests.support.scripted_model import as_sampled, decode, tool_call_text
from tests.support.unruly import PNG, PNG_URL

ASKED = "<user>q</s><assistant>"
CALL = tool_call_text("multiply", '{"b":5,"a":7.0}')
REFUSED = (openai.BadRequestError, anthropic.BadRequestError)
CACHED = {"cache_control": {"type": "ephemeral"}}
each_chat = pytest.mark.parametrize("chat", CHATS.values(), ids=CHATS)
each_protocol = pytest.mark.parametrize("protocol", PROTOCOLS)

FUNCTION = {"name": "multiply", "arguments": '{"a": 7}'}
# A request with everything that each protocol has, as frameworks send it.
REQUESTS = {
    "chat/completions": {
        "messages": [
            {"role": "system", "content": [{"type": "text", "text": "s"} | CACHED]},
            user("q"),
            assistant("t", reasoning_content="r", tool_calls=[{"id": "c", "function": FUNCTION}]),
            {"role": "tool", "tool_call_id": "c", "content": "35"},
            user("on"),
        ],
        "tools": [{"type": "function", "function": {"strict": False, "parameters": SCHEMA} | ABOUT}],
        "stop": ["x"],
        "n": 1,
        "reasoning_effort": "low",
        "verbosity": "low",
    },
    "responses": {
        "instructions": "s",
        "input": [
            {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "q"}]},
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "r"}]},
            {"type": "function_call", "call_id": "c", "status": None} | FUNCTION,
            {"role": "assistant", "content": [{"type": "output_text", "text": "t", "annotations": []}]},
            {
                "type": "function_call_output",
                "call_id": "c",
                "output": [{"type": "input_text", "text": "35"}],
            },
            user("on"),
        ],
        "tools": [{"type": "function", "strict": True, "parameters": SCHEMA} | ABOUT],
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "low", "summary": "auto"},
        "text": {"format": {"type": "text"}, "verbosity": "low"},
        "store": False,
        "truncation": "auto",
        "metadata": {"a": "b"},
        "prompt_cache_key": "k",
    },
    "messages?beta=true": {
        "system": [{"type": "text", "text": "s"} | CACHED],
        "messages": [
            user([{"type": "text", "text": "q"} | CACHED]),
            assistant(
                [
                    {"type": "thinking", "thinking": "r", "signature": "x"},
                    {"type": "redacted_thinking", "data": "x"},
                    {"type": "text", "text": "t", "citations": None},
                    {"type": "tool_use", "id": "c", "name": "multiply", "input": {"a": 7}},
                ]
            ),
            user(
                [
                    {"type": "tool_result", "tool_use_id": "c", "content": "35", "is_error": False},
                    {"type": "text", "text": "on"},
                ]
            ),
        ],
        "tools": [{"input_schema": SCHEMA} | ABOUT | CACHED],
        "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
        "max_tokens": 32000,
        "thinking": {"type": "enabled", "budget_tokens": 2000},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015"}]},
        "metadata": {"user_id": "me"},
        "stop_sequences": ["x"],
    },
}


async def post(http, server, episode, path, body, **headers):
    data = body if isinstance(body, bytes) else json.dumps(body)
    headers |= {"x-api-key": episode.client.api_key}
    async with http.post(f"{server.endpoint.url}/{path}", data=data, headers=headers) as reply:
        return reply.status, await reply.json()


def check_error_shape(path, body):
    if path.startswith("messages"):
        anthropic.types.ErrorResponse.model_validate(body)
    else:
        openai.types.ErrorObject.model_validate(body["error"])
        assert body.keys() == {"error"}


@each_chat
@on_loop
async def test_one_conversation_gives_the_same_row_in_every_protocol(server, chat):
    huge = 10**30 + 1
    script = [
        f"<think>ab</think>So:{CALL}{tool_call_text('multiply', '{}')}</s>",
        tool_call_text("multiply", f'{{"a":{huge},"b":"x y"}}') + "</s>",
        "</s>",
        "<think>too long</think>",
        "ab</s>",
    ]
    async with server.episode(*script) as episode:
        chat = chat(episode, system="s", tools=True).add("user", "q")
        assert await chat.turn() == Turn("So:", "ab", ({"a": 7, "b": 5}, {}))
        chat.add_results("35")
        assert await chat.turn() == Turn("", calls=({"a": huge, "b": "x y"},))
        chat.add_results("no")
        assert await chat.turn() == Turn("")
        assert await chat.add("user", "r").turn(max_tokens=10) == Turn("", "too", is_cut=True)
        assert await chat.add("user", "t").turn() == Turn("ab")
    assert episode.rows == [
        f"<system>multiply</s><system>s</s>{ASKED}|«{script[0]}»<tool>35</s><tool>35</s><assistant>"
        f"«{script[1]}»<tool>no</s><assistant>«</s>»<user>r</s><assistant>«<think>too»</s>"
        "<user>t</s><assistant>«ab</s>»"
    ]
    (row,) = episode.conversation.rows
    assert chat.usage == (row.length - 3, 3) and row.ids[-3:] == as_sampled("ab</s>")


@on_loop
async def test_requests_as_frameworks_send_them_are_read_as_the_same_messages_and_tools(server):
    requests = []
    async with server.episode("1</s>") as episode, aiohttp.ClientSession() as http:
        sample_turn = episode.conversation.sample_turn
        episode.conversation.sample_turn = lambda request: requests.append(request) or sample_turn(request)
        for path, body in REQUESTS.items():
            status, reply = await post(http, server, episode, path, body)
            assert status == 200, reply
    chat, *others = requests
    assert len(others) == 2 and all(other.messages == chat.messages for other in others)
    # A template writes a tool's keys in their order.
    expected = [{"type": "function", "function": ABOUT | {"parameters": SCHEMA}}]
    assert {json.dumps(request.tools) for request in requests} == {json.dumps(expected)}


@pytest.mark.parametrize(
    ("module", "schema"),
    [
        (chat_completions, CompletionCreateParamsStreaming),
        (responses, ResponseCreateParamsStreaming),
        (anthropic_messages, MessageCreateParamsStreaming),
    ],
)
def test_every_parameter_of_the_clients_is_honoured_ignored_or_refused_on_purpose(module, schema):
    headers = {"user_profile_id", "workspace_id"}
    assert not schema.__annotations__.keys() - headers - module.PARAMETERS.names


@on_loop
async def test_anthropics_own_options(server, caplog):
    async with server.episode("1;2</s>", CALL + CALL + "</s>") as episode:
        ask = {"model": "any", "max_tokens": 200, "messages": [user("q")]}
        messages = episode.anthropic.beta.messages
        reply = await messages.create(stop_sequences=[";"], thinking={"type": "disabled"}, betas=["x"], **ask)
        assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == ("1", "stop_sequence", ";")
        assert episode.rows == [f"{ASKED}<think></think>|«1;»"]
        ask["tools"] = [{"input_schema": SCHEMA} | ABOUT]
        reply = await messages.create(tool_choice={"type": "auto", "disable_parallel_tool_use": True}, **ask)
        assert (reply.stop_reason, [block.type for block in reply.content]) == ("tool_use", ["tool_use"])
        reply = await messages.create(tool_choice={"type": "none"}, **ask)
        assert (reply.stop_reason, reply.content[0].text) == ("end_turn", CALL + CALL)
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
            await messages.create(**ask | {"messages": [user("x" * 900)]})


@on_loop
async def test_counting_tokens_gives_what_the_model_would_read_and_changes_nothing(server):
    async with server.episode("<think>ab</think>1</s>") as episode:

        async def count(*messages):
            counts = [
                await episode.anthropic.messages.count_tokens(model="other", messages=messages),
                await episode.client.responses.input_tokens.count(model="other", input=messages),
            ]
            (tokens,) = {each.input_tokens for each in counts}
            return tokens

        history = [user("q")]
        for _ in range(2):
            assert await count(*history) == (await episode.ask(*history)).usage.prompt_tokens
            history += [assistant("1"), user("r")]
        assert await count(user("x" * 5000)) == 5003
        with pytest.raises(anthropic.BadRequestError, match="too long"):
            await count(user("x" * 2_000_000))
    assert (episode.conversation.turns, episode.conversation.truncated) == (2, False)


@on_loop
async def test_stored_responses_belong_to_their_episode_and_share_their_messages(server):
    async with server.episode("1</s>") as episode, server.episode("2</s>") as other:
        create = episode.client.responses.create
        first = await create(model="any", instructions="s", input="q")
        unstored = await create(model="any", input="q", store=False)
        for client, response in ((other.client, first), (episode.client, unstored)):
            with pytest.raises(openai.BadRequestError, match="previous_response_not_found"):
                await client.responses.create(model="any", previous_response_id=response.id, input="r")
            with pytest.raises(openai.BadRequestError, match="item_not_found"):
                await client.responses.create(model="any", input=[{"id": response.output[0].id}])
        await create(model="any", previous_response_id=first.id, instructions="other", input="r")
        assert episode.rows[-1] == f"<system>other</s>{ASKED}1</s><user>r</s><assistant>|«1</s>»"
        await create(model="any", input=[user("q"), assistant("1"), user("r")])
    kept = [text for history in episode.session.responses._histories.values() for text in history]
    assert (len(kept), len(set(map(id, kept)))) == (10, 3)


@each_chat
@on_loop
async def test_a_prefill_is_continued_and_does_not_train(server, chat):
    async with server.episode("1}</s>", " 2</s>", "3</s>") as episode:
        chat = chat(episode).add("user", "q")
        assert await chat.add("assistant", '{"x": ').turn() == Turn("1}")
        assert await chat.add("user", "r").add("assistant", "So").turn() == Turn(" 2")
        graded = episode.conversation.last_turn
        await chat.add("user", "t").turn()
    assert episode.rows == [
        f'{ASKED}{{"x": |«1}}</s>»<user>r</s><assistant>So« 2</s>»<user>t</s><assistant>«3</s>»'
    ]
    assert server.context.turn_text(graded.completion) == "So 2" and graded.messages[-1] == user("r")


@pytest.mark.parametrize(
    ("prefill", "sampled", "options", "reply", "row"),
    [
        ("```\n", "1```2</s>", {"stop": "```"}, (None, "1"), "```\n|«1```»</s>"),
        ("<think>a", "b</think>1</s>", {}, ("b", "1"), "<think>a|«b</think>1</s>»"),
        ("", "1</s>", {}, (None, "1"), "|«1</s>»"),
        (CALL[:20], CALL[20:] + "</s>", {}, (None, None), f"{CALL[:20]}|«{CALL[20:]}</s>»"),
    ],
    ids=["with the stop string", "of thinking", "empty", "of a call"],
)
@on_loop
async def test_a_prefill_and_its_reply_may_come_back_as_one_message(
    server, prefill, sampled, options, reply, row
):
    async with server.episode(sampled, "2</s>") as episode:
        options = options | {"tools": [ABOUT]}
        message = await episode.say(user("q"), assistant(prefill), **options)
        assert (getattr(message, "reasoning_content", None), message.content) == reply
        joined = assistant(prefill + (message.content or ""), tool_calls=message.tool_calls)
        await episode.say(user("q"), joined, user("r"), **options)
    assert episode.rows == [f"<system>multiply</s>{ASKED}{row}<user>r</s><assistant>«2</s>»"]


@on_loop
async def test_a_prefill_is_an_answer_even_if_the_template_opens_thinking(server):
    async with server.episode("1</s>") as episode:
        options = {"extra_body": {"chat_template_kwargs": {"open_thinking": True}}}
        assert (await episode.say(user("q"), assistant("So "), **options)).content == "1"
        await episode.say(user("q"), assistant("<think>So "), **options)
    assert episode.rows == [f"{ASKED}So |«1</s>»", f"{ASKED}<think>So |«1</s>»"]


@each_chat
@on_loop
async def test_a_cut_turn_that_is_sent_back_goes_on_in_its_row(server, chat):
    async with server.episode("<think>abc", "d</think>x y", "ab</s>", "2</s>") as episode:
        chat = chat(episode).add("user", "q")
        assert await chat.turn(max_tokens=9) == Turn("", "ab", is_cut=True)
        assert await chat.turn(max_tokens=11) == Turn("x ", "d", is_cut=True)
        assert await chat.turn() == Turn("ab")
        assert server.context.turn_text(episode.conversation.last_turn.completion) == "<think>abd</think>x ab"
        await chat.add("user", "r").turn()
    assert episode.rows == [f"{ASKED}|«<think>abd</think>x ab</s>»<user>r</s><assistant>«2</s>»"]
    assert not episode.conversation.truncated


@on_loop
async def test_a_prefill_counts_against_the_limits_and_cannot_make_calls(server):
    async with server.episode("1</s>", cap=30) as episode:
        with pytest.raises(openai.BadRequestError, match="max_prompt_tokens"):
            await episode.say(user("q"), assistant("x" * 200))
        await episode.say(user("q"))
        with pytest.raises(openai.BadRequestError, match="max_new_tokens"):
            await episode.say(user("q"), assistant("1"), user("r"), assistant("x" * 30))
        with pytest.raises(openai.BadRequestError, match="their results must follow"):
            await episode.say(user("q"), assistant("", tool_calls=[{"function": FUNCTION}]))


@pytest.mark.parametrize("stream", [False, True])
@on_loop
async def test_each_of_n_samples_is_a_turn_that_trains_once(server, stream):
    async with server.episode("0</s>", "1</s>", "2</s>", "3" * 20, "4</s>", cap=40, turns=5) as episode:
        await episode.say(user("q"))
        history = [user("q"), assistant("0"), user("r")]
        reply = await episode.ask(*history, n=3, stream=stream)
        if stream:
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            async for chunk in reply:
                state.handle_chunk(chunk)
            reply = state.current_completion_snapshot
        # Each has a third of the 38 tokens left, of which its observation takes 4.
        endings = [(choice.index, choice.message.content, choice.finish_reason) for choice in reply.choices]
        assert endings == [(0, "1", "stop"), (1, "2", "stop"), (2, "3" * 8, "length")]
        assert decode(episode.conversation.last_turn.completion.token_ids) == "1</s>"
        await episode.say(*history, reply.choices[1].message, user("t"))
        assert not episode.conversation.truncated
    asked = "<user>r</s><assistant>"
    assert episode.rows == [
        f"{ASKED}|«0</s>»{asked}«1</s>»",
        f"{ASKED}0</s>|{asked}«2</s>»<user>t</s><assistant>«4</s>»",
        f"{ASKED}0</s>|{asked}«{'3' * 8}»",
    ]
    assert episode.conversation.turns == 5


@on_loop
async def test_more_samples_than_there_are_turns_are_refused(server):
    async with server.episode("1</s>", turns=2) as episode:
        with pytest.raises(openai.BadRequestError, match=r"n=3 .* rollout\.max_turns \(2\)"):
            await episode.say(user("q"), n=3)
    assert not episode.engine.requests


@on_loop
async def test_logprobs_are_those_that_train(server):
    async with server.episode("a é</s>") as episode:
        engine = episode.conversation._generate

        async def with_logprobs(*arguments):
            completion = await engine(*arguments)
            completion.logprobs[:] = [-0.1, -0.2, -0.3, -0.4, -0.5]
            return completion

        episode.conversation._generate = with_logprobs
        chat = await episode.ask(user("q"), logprobs=True)
        include = ["message.output_text.logprobs"]
        response = await episode.client.responses.create(model="any", input="q", include=include)
    for tokens in (chat.choices[0].logprobs.content, response.output[0].content[0].logprobs):
        assert [token.logprob for token in tokens] == episode.conversation.rows[0].logprobs
        assert [bytes(token.bytes) for token in tokens] == [b"a", b" ", b"", b"", b"</s>"]


@each_protocol
@on_loop
async def test_a_second_model_name_is_refused_unless_it_is_listed(server, protocol):
    async def names_that_train(models, *names):
        async with server.episode("1</s>", models=models) as episode:
            for name in names:
                await PROTOCOLS[protocol](episode, stream=False).add("user", name).turn(model=name)
        return "".join(row[len("<user>")] for row in episode.rows)

    assert await names_that_train({}, "p", "p") == "pp"
    assert await names_that_train({"j": "serve"}, "j", "p", "j") == "p"
    assert await names_that_train({"p": "train", "h": "train"}, "h", "p") == "hp"
    for models, names in [({}, "pj"), ({"j": "serve"}, "jpt"), ({"p": "train"}, "t")]:
        with pytest.raises(REFUSED, match=rf"{names[-1]}.* besides .*p.*rollout\.agent_models"):
            await names_that_train(models, *names)


@on_loop
async def test_a_served_turn_is_not_graded_and_leaves_the_policys_limits_alone(server):
    async with server.episode("1</s>", "2" * 99, "3</s>", cap=50, turns=2, models={"j": "serve"}) as episode:
        await episode.say(user("q"))
        verdict = await episode.ask(user("x" * 237), model="j")  # longer than a prompt may be
        assert verdict.usage.total_tokens == 200 + 50  # but no longer than the engine was checked for
        with pytest.raises(openai.BadRequestError, match="context length"):
            await episode.say(user("x" * 300), model="j")
        await episode.say(user("q"), model="j")
        with pytest.raises(openai.BadRequestError, match="max_turns"):
            await episode.say(user("q"), model="j")
    conversation = episode.conversation
    assert episode.rows == [f"{ASKED}|«1</s>»"] and conversation.last_turn.row is conversation.rows[0]
    assert (conversation.turns, conversation.truncated, conversation.out_of_turns) == (1, False, False)


@each_chat
@on_loop
async def test_a_slow_turn_and_its_retry_train_once(server, chat, monkeypatch):
    monkeypatch.setattr(keep_alive, "_MAX_INTERVAL_SECONDS", 0.01)
    async with server.episode("1</s>", "2</s>") as episode:
        episode.engine.gate.clear()
        asking = asyncio.create_task(chat(episode).add("user", "q").turn())
        await episode.engine.wait_for_requests(1)
        await episode.hang_up(asking)
        retry = chat(episode).add("user", "q")
        asking = asyncio.create_task(retry.turn())
        await asyncio.sleep(0.1)  # for some keep-alives
        episode.engine.gate.set()
        assert await asking == Turn("1")
        header = {"x-stainless-retry-count": "1"}
        assert await chat(episode).add("user", "q").turn(extra_headers=header) == Turn("1")
        await retry.add("user", "r").turn()
    assert episode.rows == [f"{ASKED}|«1</s>»<user>r</s><assistant>«2</s>»"]


@each_chat
@on_loop
async def test_an_error_after_a_keep_alive_is_raised_by_every_client(server, chat, monkeypatch):
    monkeypatch.setattr(keep_alive, "_MAX_INTERVAL_SECONDS", 0.01)
    async with server.episode(RunError("broken")) as episode:
        episode.engine.gate.clear()
        asking = asyncio.create_task(chat(episode).add("user", "q").turn())
        await episode.engine.wait_for_requests(1)
        await asyncio.sleep(0.1)
        episode.engine.gate.set()
        with pytest.raises((openai.APIError, anthropic.APIStatusError), match="the run is stopping: broken"):
            await asking
    assert len(episode.engine.requests) == 1


IMAGE_BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": PNG}}


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("responses", {"tool_choice": {"type": "function", "name": "f"}}, "tool_choice.*constrained"),
        ("responses", {"text": {"format": {"type": "json_object"}}}, r"text\.format.*constrained"),
        ("responses", {"tools": [{"type": "web_search"}]}, r"tools\.0\.type"),
        ("responses", {"background": True}, "background"),
        ("responses", {"conversation": "c"}, "use previous_response_id"),
        ("responses", {"input": []}, "input: is empty"),
        ("responses", {"input": [{"type": "computer_call"}]}, r"input\.0\.type"),
        ("responses", {"input": [{"type": "function_call", "name": "f"}]}, r"input\.0\.arguments"),
        ("responses", {"input": [user([{"type": "input_image", "image_url": "x"}])]}, r"input\.0.*image"),
        (
            "responses",
            {"input": [{"type": "function_call_output", "call_id": "c", "output": PNG_URL}]},
            "image",
        ),
        ("messages", {"tool_choice": {"type": "any"}}, "tool_choice.*constrained"),
        ("messages", {"output_config": {"format": {"type": "json_schema"}}}, "format.*constrained"),
        ("messages", {"tools": [{"type": "bash_20250124", "name": "bash"}]}, r"tools\.0\.type"),
        ("messages", {"thinking": {"type": "sometimes"}}, "thinking"),
        ("messages", {"stop": ["x"]}, "stop is not supported"),
        ("messages", {"messages": [user([IMAGE_BLOCK])]}, r"messages\.0\.content.*image"),
        (
            "messages",
            {"messages": [user([{"type": "tool_result", "tool_use_id": "c", "content": [IMAGE_BLOCK]}])]},
            r"messages\.0\.content\.0\.content.*image",
        ),
    ],
)
@on_loop
async def test_what_cannot_be_honoured_is_refused_with_the_cause(server, path, body, cause):
    async with server.episode("1</s>") as episode:
        with pytest.raises(REFUSED, match=cause):
            await PROTOCOLS[path](episode, stream=False).add("user", "q").turn(extra_body=body)
    assert not episode.engine.requests


def damaged(value, rng):
    """Returns the request with one value, anywhere in it, left out or replaced by one of another kind."""
    parent = value = copy.deepcopy(value)
    while True:
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
        if not (parent[key] and isinstance(parent[key], dict | list)) or rng.random() < 0.2:
            break
        parent = parent[key]
    if rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = rng.choice(
            [None, True, -1, 1e300, "", "{", "assistant", [], [[]], [None], {}, {"type": []}]
        )
    return value


@pytest.mark.parametrize("path", REQUESTS)
@on_loop
async def test_a_bad_request_gets_its_protocols_error_and_ends_nothing(server, path, monkeypatch):
    rng = random.Random(0)
    statuses = []
    async with server.episode("1</s>", turns=400, cap=10**4) as episode, aiohttp.ClientSession() as http:

        async def send(body, **headers):
            status, reply = await post(http, server, episode, path, body, **headers)
            if status != 200:
                assert status == 400
                check_error_shape(path, reply)
            return status, str(reply)

        for _ in range(300):
            status, text = await send(damaged(REQUESTS[path], rng))
            assert "cannot be read" not in text  # each names the parameter at fault
            statuses.append(status)
        for body in (
            b"",
            b"[]",
            b'{"model": "\\ud800"}',
            b'{"tools": %s}' % (b"[" * 99 + b"]" * 99),
            b" " * 10**7,
        ):
            assert (await send(body))[0] == 400
        assert (await send(b"not gzip", **{"Content-Encoding": "gzip"}))[0] == 400
        monkeypatch.setattr(turn_matching, "_canonical_form", lambda message: 1 / 0)
        assert "ZeroDivisionError" in (await send(REQUESTS[path]))[1]
    assert min(statuses.count(200), statuses.count(400)) > 30 and not episode.session.fatal_error.done()


@on_loop
async def test_anthropics_client_gets_its_own_errors_for_a_wrong_key_or_path(server):
    async with server.episode("1</s>") as episode:
        with pytest.raises(anthropic.NotFoundError) as refusal:
            await episode.anthropic.messages.batches.list()
        check_error_shape("messages", refusal.value.body)
        assert [model.id async for model in episode.anthropic.models.list()] == ["policy"]
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        await episode.anthropic.messages.create(model="any", max_tokens=1, messages=[user("q")])
